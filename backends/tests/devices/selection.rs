//! Which kernel a step gets. A poor choice gives the right result, so no other test would see it.

use std::sync::Arc;

use strata_core::conformance::TinyDecoder;
use strata_core::decoder::{KvCacheShape, LOGITS, SEQUENCES, TOKENS, WANTED};
use strata_core::task::Work;
use strata_core::{DType, Session, Sizes};
use strata_shaders::{Shaders, Target};

use crate::support::Spy;

#[test]
fn a_prompt_gets_the_attention_for_prefill_however_many_sequences_may_run() {
    let attention = |sequences, wanted| {
        let cache =
            KvCacheShape { dtype: DType::F16, page_size: 64, pages: 4, pages_per_sequence: 4 };
        let spy = Arc::new(Spy::default());
        let session = Session::new(TinyDecoder::default().graph(cache).unwrap(), spy.clone());
        let sizes = Sizes::new().with(TOKENS, 64).with(SEQUENCES, sequences).with(WANTED, wanted);
        session.unwrap().plan(&sizes, &[LOGITS]).unwrap();
        let task = spy.tasks().into_iter().find(|x| matches!(x.work, Work::Attention(_)));
        let target = Target { subgroup: [32, 32], ..Target::default() };
        Shaders::new(target).select(&task.unwrap(), 0).unwrap().unwrap().dispatches[0].shader.name
    };
    assert_eq!([attention(1, 1), attention(512, 4), attention(1, 64)], ["flash_plain"; 3]);
    assert_eq!(attention(512, 64), "attention");
}
