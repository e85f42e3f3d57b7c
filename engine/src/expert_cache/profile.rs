//! The file format of an expert profile, which counts how often each expert was chosen.
//!
//! After the title, each line is for one stack: a fingerprint, the number of tokens, and a count
//! for each expert.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use strata_core::{Error, Result, Tensor};

use super::policy::ExpertUsage;

const TITLE: &str = "strata-graph expert profile";
const VERSION: &str = "1";
const MAX_BYTES: u64 = 64 << 20;
const SAMPLED_BYTES: usize = 4096;

/// The usage of each stack, by its [`fingerprint`].
#[derive(Default)]
pub(super) struct ExpertProfile(pub BTreeMap<u64, ExpertUsage>);

/// Returns a hash that tells a stack from the others, and from those of other models. It is FNV-1a,
/// which no release of Rust can change.
pub(super) fn fingerprint(stack: &Tensor) -> Result<u64> {
    let first = stack.narrow(0..1)?;
    let spec = stack.spec().to_string();
    let first = first.read();
    let bytes = spec.bytes().chain(first.iter().copied().take(SAMPLED_BYTES));
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Ok(bytes.fold(0xcbf2_9ce4_8422_2325, mix))
}

/// Returns the error for a profile that cannot be used.
pub(super) fn refusal(path: &Path, problem: impl std::fmt::Display) -> Error {
    let advice = "`run --save-expert-profile` makes one";
    Error::Input(format!("{}: {problem}; {advice}", path.display()))
}

impl ExpertProfile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = contents(path).map_err(|error| refusal(path, error))?;
        let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        match lines.next().and_then(|(_, line)| line.strip_prefix(TITLE)).map(str::trim) {
            Some(VERSION) => {}
            Some(other) => {
                let problem = format!("is of version {other}, and this release reads {VERSION}");
                return Err(refusal(path, problem));
            }
            None => return Err(refusal(path, "is not an expert profile")),
        }
        let entries = lines.filter(|(_, line)| !line.trim().is_empty()).map(|(number, line)| {
            entry(line).ok_or_else(|| refusal(path, format!("line {number} is damaged")))
        });
        entries.collect::<Result<_>>().map(Self)
    }

    /// Replaces the file at `path` atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut text = format!("{TITLE} {VERSION}\n");
        for (fingerprint, ExpertUsage { tokens, counts }) in &self.0 {
            let counts = Vec::from_iter(counts.iter().map(u64::to_string)).join(" ");
            text += &format!("{fingerprint:016x} {tokens} {counts}\n");
        }
        let replace = || -> io::Result<()> {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            let mut file = tempfile::NamedTempFile::new_in(folder.unwrap_or(".".as_ref()))?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            Ok(file.persist(path).map(drop)?)
        };
        replace().map_err(|error| Error::Input(format!("cannot write {}: {error}", path.display())))
    }
}

fn contents(path: &Path) -> io::Result<String> {
    // Opening a pipe would wait for ever.
    let about = path.metadata()?;
    if !about.is_file() || about.len() > MAX_BYTES {
        return Err(io::Error::other(format!("is not a file of {} MiB or less", MAX_BYTES >> 20)));
    }
    std::fs::read_to_string(path)
}

fn entry(line: &str) -> Option<(u64, ExpertUsage)> {
    let mut words = line.split_whitespace();
    let fingerprint = u64::from_str_radix(words.next()?, 16).ok()?;
    let tokens = words.next()?.parse().ok()?;
    let counts = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    Some((fingerprint, ExpertUsage { tokens, counts }))
}
