//! Reads the messages that a person types, however long they are.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};

use rustyline::error::ReadlineError;
use rustyline::{
    Behavior, Cmd, ConditionalEventHandler, Config, DefaultEditor, Event, EventContext,
    EventHandler, KeyCode, KeyEvent, Modifiers, Movement, RepeatCount,
};

use crate::failure::{Failure, Result};
use crate::io::console::note;
use crate::io::history::HistoryFile;

pub use mode::restore;

const PROMPT: &str = "> ";
const NEXT_PROMPT: &str = "... ";
/// The mark before and after a message of several lines.
const FENCE: &str = r#"""""#;
const HISTORY_ENTRIES: usize = 1000;
/// The values of `TERM` for which rustyline does no editing.
const DUMB_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

const CTRL_D: u8 = 0x04;
const BACKSPACE: u8 = 0x08;
const DELETE: u8 = 0x7f;

/// The terminal on stdin.
///
/// In canonical mode the kernel drops what a line has past 4,096 bytes (1,024 on macOS). That mode
/// is off for as long as this lives, because people also type while a model loads or replies.
pub struct Terminal {
    /// `None` where there is no screen to edit a line on.
    editor: Option<DefaultEditor>,
    history: HistoryFile,
}

impl Terminal {
    /// Returns `None` if stdin is not a terminal.
    pub fn open() -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let mut editor = editor().map_err(|error| Failure::system(format!("stdin: {error}")))?;
        mode::leave_canonical().map_err(|error| Failure::system(format!("stdin: {error}")))?;
        let mut history = HistoryFile::from_env();
        editor.iter_mut().for_each(|editor| history.load(editor));
        Ok(Some(Self { editor, history }))
    }

    /// Returns the next message, or `None` after Ctrl-D.
    pub fn read_message(&mut self) -> Result<Option<String>> {
        loop {
            match self.read_lines() {
                Ok(message) => return Ok(Some(message)),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => note("Ctrl-D or /bye ends the chat."),
                Err(error) => return Err(failure(error)),
            }
        }
    }

    /// Reads a line, or all the lines between two fences, and adds them to the history.
    fn read_lines(&mut self) -> rustyline::Result<String> {
        let mut text = self.read_line(PROMPT)?;
        // Pasted text may start with a fence of its own.
        if text.starts_with(FENCE) && text.matches(FENCE).count() == 1 && !text.contains('\n') {
            text.drain(..FENCE.len());
            while !text.trim_end().ends_with(FENCE) {
                text.push('\n');
                text += &self.read_line(NEXT_PROMPT)?;
            }
            text = text[..text.trim_end().len() - FENCE.len()].trim_matches('\n').to_owned();
        }
        if let Some(editor) = &mut self.editor {
            editor.add_history_entry(&text)?;
            self.history.append(editor);
        }
        Ok(text)
    }

    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        match &mut self.editor {
            Some(editor) => editor.readline(prompt),
            None => read_plain_line(prompt)?.ok_or(ReadlineError::Eof),
        }
    }
}

/// The handler of Ctrl-C. It leaves an empty line to the editor, which reports an interrupt.
struct ClearLine;

impl ConditionalEventHandler for ClearLine {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, context: &EventContext) -> Option<Cmd> {
        (!context.line().is_empty()).then_some(Cmd::Kill(Movement::WholeBuffer))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        restore();
    }
}

fn editor() -> rustyline::Result<Option<DefaultEditor>> {
    let name = std::env::var("TERM").unwrap_or_default().to_lowercase();
    // The editor must not draw into results that go to a file or a pipe.
    let behavior = match io::stdout().is_terminal() {
        _ if DUMB_TERMINALS.contains(&&*name) => return Ok(None),
        true => Behavior::Stdio,
        false if cfg!(windows) || File::open("/dev/tty").is_ok() => Behavior::PreferTerm,
        false => return Ok(None),
    };
    let config = Config::builder().behavior(behavior).max_history_size(HISTORY_ENTRIES)?.build();
    let mut editor = DefaultEditor::with_config(config)?;
    // A tab is part of the text. By default it asks for a completion, and is dropped.
    editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".into()));
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    editor.bind_sequence(KeyEvent::ctrl('C'), EventHandler::Conditional(Box::new(ClearLine)));
    Ok(Some(editor))
}

/// Reads a line in which only Backspace and Ctrl-D have a meaning.
fn read_plain_line(prompt: &str) -> io::Result<Option<String>> {
    let _ = write!(io::stderr(), "{prompt}");
    let mut line = Vec::new();
    for byte in io::stdin().lock().bytes() {
        match byte? {
            b'\n' => return String::from_utf8(line).map(Some).map_err(io::Error::other),
            CTRL_D if line.is_empty() => break,
            CTRL_D => {}
            // A character's later bytes go with its first.
            BACKSPACE | DELETE => while line.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
            byte => line.push(byte),
        }
    }
    Ok(None)
}

fn failure(error: impl std::fmt::Display) -> Failure {
    Failure::input(format!("stdin: {error}"))
}

#[cfg(unix)]
mod mode {
    use std::io;

    use nix::sys::termios::{self, LocalFlags, SetArg, SpecialCharacterIndices, Termios};
    use parking_lot::Mutex;

    static ORIGINAL: Mutex<Option<Termios>> = Mutex::new(None);

    pub fn leave_canonical() -> io::Result<()> {
        let mut mode = termios::tcgetattr(io::stdin())?;
        *ORIGINAL.lock() = Some(mode.clone());
        mode.local_flags.remove(LocalFlags::ICANON);
        mode.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        mode.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
        Ok(termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &mode)?)
    }

    /// Puts the terminal back as it was found, if it has been changed.
    pub fn restore() {
        if let Some(mode) = ORIGINAL.lock().take() {
            // This fails only for a terminal that is gone.
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &mode);
        }
    }
}

/// Other systems have no canonical mode.
#[cfg(not(unix))]
mod mode {
    pub fn leave_canonical() -> std::io::Result<()> {
        Ok(())
    }

    pub fn restore() {}
}
