//! Finds the `mmproj` GGUF that lies beside a model.

/// Returns those of `files` that may be the projector of the GGUF `model`, likeliest first. A file
/// whose name has a word that the model's lacks, such as another size, is another model's.
pub(crate) fn candidates(model: &str, files: impl IntoIterator<Item = String>) -> Vec<String> {
    let own = words(model);
    let ranked = files.into_iter().filter_map(|file| {
        let mut words = words(&file);
        let is_projector = words.iter().any(|word| word == "mmproj") && words.pop()? == "gguf";
        words.retain(|word| !is_general(word));
        let is_alike = words.iter().all(|word| own.contains(word));
        // F32 holds no more than the 16-bit weights that it was made from.
        let rank = (usize::MAX - words.len(), file.to_lowercase().contains("f32"));
        (is_projector && is_alike && !file.starts_with('.')).then_some((rank, file))
    });
    std::collections::BTreeSet::from_iter(ranked).into_iter().map(|(_, file)| file).collect()
}

fn words(name: &str) -> Vec<String> {
    let name = name.to_lowercase().replace("q8_0", "f16");
    name.split(['-', '_', '.', ' ']).map(str::to_owned).collect()
}

/// Returns whether a word says nothing of which model a file is for.
fn is_general(word: &str) -> bool {
    ["", "mmproj", "model", "f32", "f16", "fp16", "bf16"].contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_its_own_projector_or_one_without_a_name() {
        let files = [
            "._mmproj-F16.gguf",
            "Qwen3.5-2B-Q4_K_M.gguf",
            "Qwen3.5-2B.mmproj-Q8_0.gguf",
            "mmproj-F16.gguf",
            "mmproj-F16.gguf.part",
            "mmproj-F32.gguf",
            "mmproj-Qwen3.5-35B-A3B-F16.gguf",
        ];
        let found = candidates("Qwen3.5-2B-Q4_K_M.gguf", files.map(String::from));
        assert_eq!(found, ["Qwen3.5-2B.mmproj-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]);
    }
}
