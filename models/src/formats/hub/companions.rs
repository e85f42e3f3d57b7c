//! The files that come along with a GGUF model: its draft head and its vision projector.

use std::cmp::Reverse;

use super::quantization::{Files, bits_of, file_name, label_in, stem_and_count};

/// The files of a repository that belong to one of its models.
#[derive(Clone, Default)]
pub(crate) struct Companions {
    pub head: Option<String>,
    pub projector: Option<String>,
}

impl Companions {
    /// Finds among `files` those that suit the model of which `model` is a part.
    pub(super) fn of(model: &str, files: &Files) -> Self {
        Self { head: best(model, files, is_head), projector: best(model, files, is_projector) }
    }

    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.head.iter().chain(&self.projector)
    }
}

pub(super) fn is_head(stem: &str) -> bool {
    let name = file_name(stem).to_lowercase();
    name == "mtp" || name.starts_with("mtp-")
}

pub(super) fn is_projector(stem: &str) -> bool {
    let name = file_name(stem).to_lowercase();
    name.contains("mmproj") || name.contains("projector")
}

/// Returns the file of one kind in the nearest folder, then with the name that is most like the
/// model's, and then with the nearest number of bits.
fn best(model: &str, files: &Files, is_of_kind: fn(&str) -> bool) -> Option<String> {
    let (model, _) = stem_and_count(model)?;
    let model_words = words(model);
    let ranked = files.keys().filter_map(|file| {
        let (stem, _) = stem_and_count(file).filter(|x| x.1 == 1 && is_of_kind(x.0))?;
        let folder = &stem[..stem.len() - file_name(stem).len()];
        // Heads may have a folder of their own.
        let folder = folder.strip_suffix("MTP/").or(folder.strip_suffix("mtp/")).unwrap_or(folder);
        let foreign_words = words(stem).iter().filter(|word| !model_words.contains(word)).count();
        let rank = (Reverse(folder.len()), foreign_words, bits_of(stem).abs_diff(bits_of(model)));
        model.starts_with(folder).then_some((rank, file))
    });
    ranked.min().map(|(_, file)| file.clone())
}

/// Returns the words of a file's name, without its quantization.
fn words(stem: &str) -> Vec<String> {
    let name = file_name(stem).to_uppercase().replace(&label_in(stem).unwrap_or_default(), "");
    name.split(['-', '_', '.']).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_its_own_companions() {
        let files = [
            "MTP/mtp-a-8B-BF16.gguf",
            "MTP/mtp-a-8B-Q8_0.gguf",
            "mmproj-a-4B-F16.gguf",
            "mmproj-a-8B-F16.gguf",
            "mmproj-a-8B-F32.gguf",
            "other/mmproj-F32.gguf",
        ];
        let files = Files::from(files.map(|file| (file.to_owned(), 1)));
        let of = |model| Vec::from_iter(Companions::of(model, &files).files().cloned());
        let split = "Q4_K_M/a-8B-Q4_K_M-00001-of-00002.gguf";
        assert_eq!(of(split), ["MTP/mtp-a-8B-Q8_0.gguf", "mmproj-a-8B-F16.gguf"]);
        assert_eq!(of("other/a-8B-F16.gguf"), ["MTP/mtp-a-8B-BF16.gguf", "other/mmproj-F32.gguf"]);
    }
}
