//! Shortens the deadline of stalled clients while others wait for what they hold.
//!
//! A client normally has [`client_timeout`](crate::serve::Options::client_timeout) to go on.
//! While something has to wait for stalled clients, such as a new connection, a request's body or
//! the shutdown, they get only [`GRACE`].

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// How long a client may stall while the server is under pressure.
const GRACE: Duration = Duration::from_millis(500);
/// How often pressure is signalled while it lasts.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The signal that something waits for what stalled clients hold.
#[derive(Default)]
pub struct Pressure(Notify);

impl Pressure {
    /// Waits for `resource`, and signals pressure meanwhile.
    pub async fn wait_for<T>(&self, resource: impl Future<Output = T>) -> T {
        let mut resource = pin!(resource);
        loop {
            match timeout(SIGNAL_INTERVAL, &mut resource).await {
                Ok(resource) => return resource,
                Err(_) => self.0.notify_waiters(),
            }
        }
    }

    /// Signals pressure once, and waits until the next signal is due.
    pub async fn signal(&self) {
        self.0.notify_waiters();
        sleep(SIGNAL_INTERVAL).await;
    }

    /// Becomes ready at the first signal after the grace period.
    pub async fn after_grace(&self) {
        sleep(GRACE).await;
        self.0.notified().await;
    }
}
