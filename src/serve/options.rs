//! The settings of a server.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::Size;

/// Whom a [`Server`](super::Server) answers, and how much it takes on.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The names of the model, of which there must be one. Several models have one name each.
    pub names: Vec<String>,
    /// Whether a request for a model of another name is answered too. With several models it
    /// never is.
    pub answers_any_name: bool,
    /// What every request but one for `/health` has to present.
    pub api_key: Option<String>,
    /// The origins whose web pages may call the server. `*` stands for all.
    pub origins: Vec<String>,
    /// The names, besides the local ones, under which a server on loopback with no key may be
    /// called. `*` stands for all.
    pub hosts: Vec<String>,
    /// The folder whose images a request may name by a `file:` URL. By default there is none.
    pub media_path: Option<PathBuf>,
    /// How long a client may stay idle, stall in a request, or not read its reply.
    pub client_timeout: Duration,
    /// The largest body of a request, in bytes.
    pub max_body: usize,
    /// How many replies may wait, beyond those that are being generated.
    pub max_queue: usize,
    /// The most bytes that the stored responses of `/v1/responses` may take.
    pub response_store: usize,
    /// The longest that a stream stays silent.
    pub keep_alive: Duration,
    /// The most that all models together may take of each device. This and the next four apply
    /// only to [`Server::for_models`](super::Server::for_models).
    pub vram: Option<Size>,
    /// The most RAM that all models together may take.
    pub ram: Option<Size>,
    /// The most tokens in a sequence of any model. One whose own limit is lower keeps that.
    pub context: Option<usize>,
    /// The most models that are loaded at once.
    pub max_loaded: Option<usize>,
    /// How long a model stays loaded without a request.
    pub idle_unload: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            names: vec!["model".into()],
            answers_any_name: true,
            api_key: None,
            origins: Vec::new(),
            hosts: Vec::new(),
            media_path: None,
            client_timeout: Duration::from_secs(30),
            max_body: 32 << 20,
            max_queue: 256,
            response_store: 64 << 20,
            keep_alive: Duration::from_secs(10),
            vram: None,
            ram: None,
            context: None,
            max_loaded: None,
            idle_unload: None,
        }
    }
}

impl Options {
    /// Returns how many replies may run or wait, if `at_once` of them can run.
    pub(super) fn capacity(&self, at_once: usize) -> usize {
        at_once.saturating_add(self.max_queue).min(Semaphore::MAX_PERMITS)
    }
}

/// Leaves the key out.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Options").field("names", &self.names).finish_non_exhaustive()
    }
}
