//! Takes out of a report what could tell whose machine it is.
//!
//! The report asks for no such thing, not even a serial number. But a driver's error may quote a
//! path, and a kernel's version may hold the name of the machine that built it.

use strata_backends::system::HostInfo;

/// Replaces private words with placeholders.
pub struct Redactor {
    /// Each word with its placeholder, in the order in which they are replaced.
    words: Vec<(String, &'static str)>,
}

impl Redactor {
    pub fn new(host: &HostInfo) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let mut words = vec![(home.to_string_lossy().into_owned(), "/HOME")];
        let users = ["USER", "USERNAME", "LOGNAME"].map(|name| std::env::var(name).ok());
        let folder = home.file_name().map(|name| name.to_string_lossy().into_owned());
        let short_name = host.host_name.split('.').next().unwrap_or_default();
        words.extend([host.host_name.as_str(), short_name].map(|name| (name.to_owned(), "HOST")));
        words.extend(users.into_iter().chain([folder]).flatten().map(|name| (name, "USER")));
        words.retain(|(word, _)| word.len() > 1);
        Self { words }
    }

    pub fn redact(&self, text: &str) -> String {
        let replace = |text: String, (word, placeholder): &(String, &str)| {
            replace_whole(&text, word, placeholder)
        };
        let text = self.words.iter().fold(text.into(), replace);
        text.split_inclusive(char::is_whitespace).map(without_folders).collect()
    }
}

/// Replaces `word` wherever it is not part of a longer one.
fn replace_whole(text: &str, word: &str, placeholder: &str) -> String {
    let mut result = String::new();
    let mut done = 0;
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        let is_inside = text[..start].ends_with(char::is_alphanumeric)
            || text[end..].starts_with(char::is_alphanumeric);
        if !is_inside {
            result.extend([&text[done..start], placeholder]);
            done = end;
        }
    }
    result + &text[done..]
}

/// Leaves only the file's name of a word that is a path, unless that is a device such as `/dev/kfd`.
fn without_folders(word: &str) -> &str {
    let is_path = word.contains('\\') || word.matches('/').count() > 1;
    match word.rsplit_once(['/', '\\']) {
        Some((_, name)) if is_path && !word.starts_with("/dev/") && !is_case(word) => name,
        _ => word,
    }
}

/// Returns whether a word starts the name of a selftest case, such as `project/q4_k/gated`.
fn is_case(word: &str) -> bool {
    word.split('/')
        .next()
        .is_some_and(|x| !x.is_empty() && x.bytes().all(|x| x.is_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_folders_go_and_the_rest_stays() {
        let words = [(r"C:\Users\Ann Lee", "/HOME"), ("arc", "HOST"), ("ann", "USER")];
        let redactor = Redactor { words: words.map(|(word, to)| (word.into(), to)).into() };
        let text = r"C:\Users\Ann Lee\rocm\hiprtc.dll (/mnt/acme/lib/libze.so) cannot search /dev/dri/renderD128 in project/q4_k/gated on 6.1-arc for ann.";
        let expected = "hiprtc.dll libze.so) cannot search /dev/dri/renderD128 in project/q4_k/gated on 6.1-HOST for USER.";
        assert_eq!(redactor.redact(text), expected);
    }
}
