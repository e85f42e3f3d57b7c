//! Embeds a batch of sentences with a BERT in ONNX, such as Xenova/all-MiniLM-L6-v2:
//! `cargo run --release --example embed_sentences -- model.onnx tokenizer.json`

use strata_graph::graph::{Function, Tensor};
use tokenizers::{Encoding, PaddingParams, Tokenizer};

const SENTENCES: [&str; 3] =
    ["A ship is sailing into the harbour.", "The boat enters port.", "Bread needs flour."];

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let [_, model, tokenizer] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: embed_sentences MODEL.onnx TOKENIZER.json".into());
    };
    let mut tokenizer = Tokenizer::from_file(tokenizer)?;
    tokenizer.with_padding(Some(PaddingParams::default()));
    let batch = tokenizer.encode_batch(SENTENCES.to_vec(), true)?;
    let tensor = |part: fn(&Encoding) -> &[u32]| {
        Tensor::from_u32(
            &[batch.len(), batch[0].len()],
            batch.iter().flat_map(part).copied().collect(),
        )
    };
    let outputs = Function::load(model)?.run(&[
        ("input_ids", tensor(Encoding::get_ids)?),
        ("attention_mask", tensor(Encoding::get_attention_mask)?),
        ("token_type_ids", tensor(Encoding::get_type_ids)?),
    ])?;

    // An embedding is the mean over a sentence's own tokens, scaled to unit length.
    let hidden = &outputs["last_hidden_state"];
    let len = hidden.spec().row_len();
    let mut embeddings = Vec::new();
    for (tokens, encoding) in hidden.to_f32().chunks(batch[0].len() * len).zip(&batch) {
        let own = &tokens[..len * encoding.get_attention_mask().iter().sum::<u32>() as usize];
        let sum = Vec::from_iter((0..len).map(|i| own[i..].iter().step_by(len).sum::<f32>()));
        embeddings.push(Vec::from_iter(sum.iter().map(|x| x / dot(&sum, &sum).sqrt())));
    }
    for (sentence, embedding) in SENTENCES.iter().zip(&embeddings) {
        println!("{:.2} {sentence}", dot(embedding, &embeddings[0]));
    }
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
