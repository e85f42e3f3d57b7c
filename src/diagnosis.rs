//! Advice for the user after a device has failed.

use crate::Error;

/// Returns what usually makes a device hang, get lost or run short of RAM, and what to try. It is
/// [`Error::likely_cause`], followed by any known fault of the device's vendor.
pub fn diagnose(error: &Error) -> Option<String> {
    match error {
        Error::Graph(cause) | Error::Step { cause, .. } => {
            strata_backends::system::likely_cause(cause)
        }
        _ => None,
    }
}
