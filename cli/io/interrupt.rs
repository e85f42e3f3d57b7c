//! Ctrl-C stops the reply that is being generated. At any other time it ends the process.

use parking_lot::Mutex;
use strata_graph::Cancel;

use crate::failure::INTERRUPTED;
use crate::io::console::note;
use crate::io::terminal;

static CURRENT: Mutex<Option<Cancel>> = Mutex::new(None);

/// Installs the handler of Ctrl-C.
pub fn listen() {
    // Taking the flag lets a second Ctrl-C end a step that is slow to finish.
    let handler = || match CURRENT.lock().take() {
        Some(cancel) => cancel.cancel(),
        None => {
            terminal::restore();
            note("");
            std::process::exit(INTERRUPTED.into());
        }
    };
    if let Err(error) = ctrlc::set_handler(handler) {
        tracing::warn!("Ctrl-C will end the process at once: {error}");
    }
}

/// A guard during whose life Ctrl-C cancels a generation, and does not end the process.
pub struct CancelOnInterrupt;

impl CancelOnInterrupt {
    pub fn with(cancel: &Cancel) -> Self {
        *CURRENT.lock() = Some(cancel.clone());
        Self
    }
}

impl Drop for CancelOnInterrupt {
    fn drop(&mut self) {
        *CURRENT.lock() = None;
    }
}
