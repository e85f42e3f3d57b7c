//! Text that is piped to the command.

use std::io::{self, BufRead, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use strata_models::read_text_from;

use crate::failure::Result;
use crate::io::console::note;

/// How long stdin may stay silent before the user is told what the command is waiting for.
const NOTICE_DELAY: Duration = Duration::from_secs(1);

/// Reads stdin to its end. A terminal is not read, and gives no text.
pub fn piped_text() -> Result<String> {
    if io::stdin().is_terminal() {
        return Ok(String::new());
    }
    let (started, waiting) = mpsc::channel::<()>();
    thread::spawn(move || {
        if waiting.recv_timeout(NOTICE_DELAY) == Err(RecvTimeoutError::Timeout) {
            note("note: waiting for text on stdin; if none is meant, add </dev/null");
        }
    });
    let mut stdin = io::stdin().lock();
    // The read below reports any error.
    let _ = stdin.fill_buf();
    drop(started);
    Ok(read_text_from(stdin, Path::new("stdin"))?)
}

/// Returns whether `path` is another name for stdin.
pub fn is_named_by(path: &Path) -> bool {
    ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].map(Path::new).contains(&path)
}
