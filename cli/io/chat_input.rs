//! Tells the commands of `chat` from messages.

use std::path::PathBuf;

use crate::failure::{Failure, Result};

pub const HELP: &str = r#"/image FILE  attach an image to the next message
/retry       answer the latest message again
/drop        forget the older half of the turns
/clear       start a new conversation
/save FILE   save the conversation
/load FILE   go on with a saved conversation
/bye         end the chat, as Ctrl-D does

Alt-Enter starts a new line. So does Enter between two lines of """.
Up and Down recall messages, and Ctrl-R searches them.
Ctrl-C clears the line, or stops a reply."#;

/// What a person has entered at the prompt.
pub enum Input {
    Blank,
    Message(String),
    Help,
    Bye,
    Clear,
    Drop,
    Retry,
    Image(PathBuf),
    Save(PathBuf),
    Load(PathBuf),
}

impl Input {
    /// Whatever is not exactly a command is a message, even if it starts with a slash.
    pub fn parse(text: String) -> Result<Self> {
        let line = text.trim();
        let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        Ok(match (name, rest.trim_start()) {
            _ if line.contains('\n') => Self::Message(text),
            ("", _) => Self::Blank,
            ("/help" | "/?", "") => Self::Help,
            ("/bye" | "/exit" | "/quit", "") => Self::Bye,
            ("/clear", "") => Self::Clear,
            ("/drop", "") => Self::Drop,
            ("/retry", "") => Self::Retry,
            ("/save" | "/load", "") => {
                return Err(Failure::input(format!("name a file, as in `{name} chat.json`")));
            }
            ("/image", "") => return Err(Failure::input("name a file, as in `/image a.png`")),
            ("/image", file) => Self::Image(path_of(file)),
            ("/save", file) => Self::Save(path_of(file)),
            ("/load", file) => Self::Load(path_of(file)),
            _ => Self::Message(text),
        })
    }
}

/// Returns the first word of a message if it has the form of a command, as `/set` does.
pub fn command_like(message: &str) -> Option<&str> {
    let word = message.split_whitespace().next()?;
    let name = word.strip_prefix('/')?;
    (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase())).then_some(word)
}

/// Reads a path that may be in quotes, or start with `~/`.
fn path_of(text: &str) -> PathBuf {
    let unquote = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    let text = unquote('"').or(unquote('\'')).unwrap_or(text);
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => text.into(),
    }
}
