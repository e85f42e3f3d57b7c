//! Reads the input as a model.toml, and its last line as a `--set` argument.
#![no_main]

use strata_models::Settings;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut settings = Settings::parse(text, "folder/model.toml".as_ref()).unwrap_or_default();
    let _ = settings.set(text.lines().last().unwrap_or_default());
});
