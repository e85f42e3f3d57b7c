//! Opens the input as a GGUF file, and uses the tokenizer and template of one that is accepted.
#![no_main]

use std::io::Write;

use strata_models::{Chat, Checkpoint, Settings};

/// Zeros to stand in for weights, so that an input can be all header and still be a whole model.
const PADDING: u64 = 1 << 20;
const TEXT: &str = "The café's 12 ships <s><|eot_id|><think>\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let settings = Settings::for_model(file.path()).unwrap();
    for padding in [0, PADDING] {
        file.as_file().set_len(bytes.len() as u64 + padding).unwrap();
        let Ok(model) = Checkpoint::open(&settings.model, |_| {}) else { continue };
        let _ = model.encode_chat(Chat::default().push("user", TEXT));
        if let (Some(tokenizer), Ok(ids)) = (model.tokenizer(), model.encode(TEXT)) {
            tokenizer.decode(&ids);
        }
    }
});
