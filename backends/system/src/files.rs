//! Reads the small text files of `/proc` and `/sys`. A file that cannot be read gives `None`.

use std::path::PathBuf;

pub(crate) fn read_text(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// Reads a file that holds one number and nothing else.
pub(crate) fn read_number(path: PathBuf) -> Option<u64> {
    read_text(path)?.trim().parse().ok()
}

/// Returns the first number on the line that starts with the word `key`.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split([' ', '\t', ':']).filter(|word| !word.is_empty());
        words.next().filter(|&word| word == key).and(words.next())?.parse().ok()
    })
}
