//! Ctrl-C stops the reply that is being generated. At any other time it ends the process.

use std::sync::{Mutex, MutexGuard, PoisonError};

use strata_graph::Cancel;

use crate::console::note;
use crate::failure::INTERRUPTED;
use crate::terminal;

static CURRENT: Mutex<Option<Cancel>> = Mutex::new(None);

pub fn listen() {
    // Taking the flag lets a second Ctrl-C end a step that is slow to finish.
    let handler = || match current().take() {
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

/// While this lives, Ctrl-C sets a flag.
pub struct Cancelling;

impl Cancelling {
    pub fn with(cancel: &Cancel) -> Self {
        *current() = Some(cancel.clone());
        Self
    }
}

impl Drop for Cancelling {
    fn drop(&mut self) {
        *current() = None;
    }
}

fn current() -> MutexGuard<'static, Option<Cancel>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}
