//! A digest of a crate's own source, for its build script to compute.
//!
//! The gate keys its verdicts by these digests, so changed code never inherits an earlier pass.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

/// Sets `SOURCE_DIGEST` for the crate that is being built. It covers the files under `folders`,
/// the version of the compiler, and the compiler's flags.
pub fn emit(folders: &[&str]) -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
        hash_tree(Path::new(folder), &mut hasher)?;
    }
    let compiler = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    Command::new(compiler).arg("-vV").output()?.stdout.hash(&mut hasher);
    ["TARGET", "OPT_LEVEL", "CARGO_ENCODED_RUSTFLAGS"].map(env::var_os).hash(&mut hasher);
    println!("cargo::rustc-env=SOURCE_DIGEST={:016x}", hasher.finish());
    Ok(())
}

/// Hashes the names and contents of a file or a folder, in an order that no file system changes.
pub fn hash_tree(path: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    if !path.is_dir() {
        fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    // Editors keep hidden files and dangling links beside the source.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    names.hash(hasher);
    names.iter().try_for_each(|name| hash_tree(&path.join(name), hasher))
}
