//! Rewrites those of llama.cpp's spellings that clap cannot take as aliases.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, Command};

/// The flags and values with which llama.cpp asks for what is the default here.
const DEFAULTS: [(&str, &str); 5] =
    [("-n", "-1"), ("-n", "-2"), ("-s", "-1"), ("-t", "-1"), ("-t", "0")];

/// Returns the process's arguments, with the value of `-m` in the model's place.
pub fn arguments(mut root: Command) -> Result<Vec<OsString>, clap::Error> {
    root.build();
    let mut words = std::env::args_os().peekable();
    let mut rewritten = Vec::from_iter(words.by_ref().take(2));
    let command = rewritten.get(1).and_then(|name| root.find_subcommand(name));
    let Some(command) = command.filter(|command| flag(command, "--context").is_some()) else {
        return Ok(rewritten.into_iter().chain(words).collect());
    };
    let error = |kind, message: String| command.clone().error(kind, message);
    let mut models = Vec::new();
    while let Some(word) = words.next() {
        let name = match word.to_str().unwrap_or_default() {
            "-sys" => "--system",
            name => name,
        };
        if name == "--" {
            rewritten.push(word);
            break;
        } else if name == "-m" || name == "--model" {
            let missing = || error(ErrorKind::InvalidValue, format!("`{name}` needs a model"));
            models.push(words.next().ok_or_else(missing)?);
        } else if let Some(model) = name.strip_prefix("--model=") {
            models.push(model.into());
        } else if let Some(arg) = flag(command, name) {
            let mut value = if arg.get_action().takes_values() { words.next() } else { None };
            // Older versions of llama.cpp take the scale as a word of its own.
            if let Some(path) = value.as_mut().filter(|_| name == "--lora-scaled")
                && let Some(scale) = words.next_if(is_number)
            {
                path.extend([":".into(), scale]);
            }
            let given = (name, value.as_ref().and_then(|x| x.to_str()).unwrap_or_default());
            // The `-n` of `bench` is another flag, which has a default of its own.
            if !(DEFAULTS.contains(&given) && arg.get_default_values().is_empty()) {
                rewritten.push(name.into());
                rewritten.extend(value);
            }
        } else if is_word_after_one_dash(name) || is_rope_flag(name) {
            // Otherwise `-fa` would be read as `-f a`, and clap would suggest an unrelated flag.
            let advice = "docs/from-llama-cpp.md lists what replaces llama.cpp's flags";
            return Err(error(
                ErrorKind::UnknownArgument,
                format!("unknown flag `{name}`; {advice}"),
            ));
        } else {
            rewritten.push(word);
        }
    }
    if models.len() > 1 {
        return Err(error(ErrorKind::ArgumentConflict, "`-m` is given more than once".into()));
    }
    rewritten.splice(2..2, models);
    Ok(rewritten.into_iter().chain(words).collect())
}

/// Returns the flag that is spelled `word`.
fn flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| {
        let mut longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        longs.any(|long| word.strip_prefix("--") == Some(long))
            || arg.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

fn is_word_after_one_dash(word: &str) -> bool {
    let is_word = |name: &str| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    word.strip_prefix('-').is_some_and(|x| x.len() > 1 && !x.starts_with('-') && is_word(x))
}

fn is_rope_flag(word: &str) -> bool {
    word.starts_with("--rope-") || word.starts_with("--yarn-")
}

fn is_number(word: &OsString) -> bool {
    word.to_str().is_some_and(|word| word.parse().is_ok_and(f32::is_finite))
}
