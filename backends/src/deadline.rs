//! A deadline for driver calls that take no timeout, since a hung GPU can block them for ever.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use strata_core::{Error, Options, Result};

use crate::Backend;

/// Runs `work` on a thread of its own, which is left behind if it does not end in time.
pub(crate) fn within<T: Send + 'static>(
    deadline: Option<Duration>,
    backend: Backend,
    step: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let waited = deadline.unwrap_or_else(|| Options::default().deadline);
    let device = match backend {
        Backend::Auto => "the GPU's driver".into(),
        named => format!("the {named} driver"),
    };
    let failure = |message| Error::Device { device: device.clone(), message };
    let (sender, receiver) = channel();
    // Drivers expect a stack as deep as the main thread's.
    let thread = std::thread::Builder::new().stack_size(8 << 20);
    thread
        .spawn(move || drop(sender.send(work())))
        .map_err(|error| Error::Internal(format!("cannot start a thread for {device}: {error}")))?;
    receiver.recv_timeout(waited).map_err(|error| match error {
        RecvTimeoutError::Timeout => Error::Timeout { device: device.clone(), waited }.during(step),
        RecvTimeoutError::Disconnected => failure("it crashed".into()).during(step),
    })?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_that_hangs_while_opening_is_left_behind() {
        let (_wake, wedged) = channel::<()>();
        let deadline = Some(Duration::from_millis(10));
        let error = within(deadline, Backend::Wgpu, "opening device 0", move || Ok(wedged.recv()));
        let message = "the wgpu driver gave no answer within 0.01 s, while opening device 0";
        assert_eq!(error.unwrap_err().to_string(), message);
    }
}
