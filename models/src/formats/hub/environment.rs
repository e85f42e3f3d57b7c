//! The variables that Hugging Face's own tools read.

use std::env;
use std::fs;
use std::path::PathBuf;

/// Returns a variable's value. An empty one counts as not set.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned())
}

pub(super) fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

pub(super) fn token() -> Option<String> {
    let saved = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(homes().first()?.join("token")))?;
        fs::read_to_string(file).ok()
    };
    let token = variable("HF_TOKEN").or_else(saved)?;
    Some(token.trim_start_matches('\u{feff}').trim().to_owned()).filter(|token| !token.is_empty())
}

/// Returns the folders in which a model may be cached. New downloads go to the first.
pub(super) fn caches() -> Vec<PathBuf> {
    match path("HF_HUB_CACHE") {
        Some(folder) => vec![folder],
        None => homes().iter().map(|home| home.join("hub")).collect(),
    }
}

fn homes() -> Vec<PathBuf> {
    if let Some(home) = path("HF_HOME") {
        return vec![home];
    }
    // Version 0.1 put its downloads under ~/.cache even where `XDG_CACHE_HOME` was set.
    let folders = [path("XDG_CACHE_HOME"), env::home_dir().map(|home| home.join(".cache"))];
    folders.into_iter().flatten().map(|folder| folder.join("huggingface")).collect()
}

/// Returns the path in a variable, in which `~` stands for the home folder.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}
