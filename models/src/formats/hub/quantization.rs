//! The GGUF models among a repository's files, and which of them suits a name or a machine.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fancy_regex::Regex;

use super::companions::{is_head, is_projector};
use crate::formats::source::Room;

/// The names and sizes of files.
pub(super) type Files = BTreeMap<String, u64>;

static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    let types = r"[IT]?Q\d(_[A-Z\d]{1,3})*|BF16|FP?16|FP?32|(MX|NV)FP4(_MOE)?";
    Regex::new(&format!(r"(?<![A-Z\d])(UD-)?({types})(?![A-Z\d])")).expect("a valid pattern")
});

/// The starts of labels whose tensor types cannot be read.
const UNSUPPORTED: [&str; 4] = ["TQ", "Q1_", "Q4_0_", "NVFP4"];
/// The usual choice, where memory does not decide.
const USUAL: &str = "Q4_K_M";

/// One model in GGUF files.
#[derive(Clone)]
pub(super) struct Quantization {
    /// The path of its files, without the part's number and the extension.
    pub stem: String,
    /// Its type, such as `Q4_K_M`, or else the last part of its stem.
    pub label: String,
    pub parts: Vec<String>,
    pub bytes: u64,
    pub is_whole: bool,
}

impl Quantization {
    /// Returns the models among `files`. One in a single file comes before its copy in parts.
    pub fn all_in(files: &Files) -> Vec<Self> {
        let mut found = BTreeMap::new();
        for (file, size) in files {
            let Some((stem, count)) = stem_and_count(file).filter(|x| is_model(x.0)) else {
                continue;
            };
            let model = found.entry((stem, count)).or_insert_with(|| Self {
                stem: stem.to_owned(),
                label: label_in(stem).unwrap_or(file_name(stem).to_owned()),
                parts: Vec::new(),
                bytes: 0,
                is_whole: false,
            });
            model.parts.push(file.clone());
            model.bytes = model.bytes.saturating_add(*size);
            model.is_whole = model.parts.len() == count;
        }
        found.into_values().collect()
    }

    fn bits(&self) -> u32 {
        bits_of(&self.stem)
    }

    fn plain_label(&self) -> &str {
        self.label.trim_start_matches("UD-")
    }

    /// Returns whether the weights leave a fifth of `memory` for the KV cache and all else.
    pub fn fits(&self, memory: u64) -> bool {
        self.bytes <= memory / 5 * 4
    }
}

/// Returns the models that `name` means, in any case. An exact label hides the looser matches.
pub(super) fn named<'a>(all: &'a [Quantization], name: &str) -> Vec<&'a Quantization> {
    let spellings: [fn(&Quantization) -> &str; 4] = [
        |model| &model.label,
        Quantization::plain_label,
        |model| file_name(&model.stem),
        |model| model.stem.rsplit('/').nth(1).unwrap_or_default(),
    ];
    let matches = spellings.map(|spelling| {
        Vec::from_iter(all.iter().filter(|model| spelling(model).eq_ignore_ascii_case(name)))
    });
    matches.into_iter().find(|models| !models.is_empty()).unwrap_or_default()
}

/// Returns the best model for a machine. More than 8 bits cost speed and gain next to nothing, and
/// fewer than 4 lose so much that it is better to spill into RAM.
pub(super) fn best(all: &[Quantization], room: Option<Room>) -> Option<&Quantization> {
    let mut models = Vec::from_iter(all);
    prefer(&mut models, |x| !UNSUPPORTED.iter().any(|start| x.plain_label().starts_with(start)));
    prefer(&mut models, |x| x.bits() <= 8);
    models.sort_by_key(|x| std::cmp::Reverse(x.bytes));
    let largest = |is_fit: &dyn Fn(&Quantization) -> bool| models.iter().find(|x| is_fit(x));
    let total = room.map_or(u64::MAX, |room| room.total);
    room.and_then(|room| largest(&|x| x.bits() >= 4 && x.fits(room.device)))
        .or_else(|| largest(&|x| x.label == USUAL && x.fits(total)))
        .or_else(|| largest(&|x| x.bits() == 4 && x.fits(total)))
        .or_else(|| models.iter().rfind(|x| x.bits() > 4 && x.fits(total)))
        .or_else(|| largest(&|x| x.fits(total)))
        .or(models.last())
        .copied()
}

/// Keeps the models that are wanted, if any are.
fn prefer(models: &mut Vec<&Quantization>, is_wanted: impl Fn(&Quantization) -> bool) {
    if models.iter().any(|model| is_wanted(model)) {
        models.retain(|model| is_wanted(model));
    }
}

/// Returns a GGUF's path without the part's number and the extension, and its number of parts.
pub(super) fn stem_and_count(file: &str) -> Option<(&str, usize)> {
    let stem = file.strip_suffix(".gguf")?;
    let number = |text: &str| text.parse::<usize>().ok().filter(|_| text.len() == 5);
    let split = match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", part, stem] => number(part).and(number(count)).map(|count| (stem, count)),
        _ => None,
    };
    split.or(Some((stem, 1)))
}

/// Returns false for a projector, an importance matrix and a draft head.
fn is_model(stem: &str) -> bool {
    let name = file_name(stem).to_lowercase();
    // A model that was quantized with a matrix may say so beside its type.
    let is_matrix = name.starts_with("imatrix")
        || name.ends_with(".imatrix")
        || name.contains("imatrix") && label_in(&name).is_none();
    !(is_matrix || is_head(stem) || is_projector(stem))
}

/// Returns the nominal bits of a weight. A file with no label counts as unquantized.
pub(super) fn bits_of(stem: &str) -> u32 {
    let label = label_in(stem).unwrap_or_default();
    let mut numbers = label.split(|c: char| !c.is_ascii_digit());
    numbers.find_map(|number| number.parse().ok()).unwrap_or(16)
}

pub(super) fn label_in(stem: &str) -> Option<String> {
    Some(LABEL.find_iter(&stem.to_uppercase()).flatten().last()?.as_str().to_owned())
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
