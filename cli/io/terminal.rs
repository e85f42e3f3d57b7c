//! Reads the lines that a person types, however long they are.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::failure::{Failure, Result};

pub use mode::restore;

const PROMPT: &str = "> ";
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
}

impl Terminal {
    /// Returns `None` if stdin is not a terminal.
    pub fn open() -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let editor = editor().map_err(|error| Failure::system(format!("stdin: {error}")))?;
        mode::leave_canonical().map_err(|error| Failure::system(format!("stdin: {error}")))?;
        Ok(Some(Self { editor }))
    }

    /// Returns the next line, or `None` after Ctrl-D.
    pub fn read_line(&mut self) -> Result<Option<String>> {
        let Some(editor) = &mut self.editor else { return read_plain_line().map_err(failure) };
        match editor.readline(PROMPT) {
            Ok(line) => Ok(Some(line)),
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => Err(Failure::Interrupted),
            Err(error) => Err(failure(error)),
        }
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
    let config = Config::builder().behavior(behavior).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    // A tab is part of the text. By default it asks for a completion, and is dropped.
    editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".into()));
    Ok(Some(editor))
}

/// Reads a line in which only Backspace and Ctrl-D have a meaning.
fn read_plain_line() -> io::Result<Option<String>> {
    let _ = write!(io::stderr(), "{PROMPT}");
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
