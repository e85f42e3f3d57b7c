//! An HTTP server that speaks OpenAI's API and Anthropic's. docs/server.md describes both.
//!
//! ```no_run
//! use strata_graph::serve::{Options, Server};
//! use strata_graph::{Model, Settings};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let mut settings = Settings::for_model("model.gguf")?;
//! settings.runtime.sequences = Some(8);
//! let server = Server::new(Model::load_with(settings, |_| {})?, Options::default())?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
//! server.run(listener, std::future::pending()).await?;
//! # Ok(())
//! # }
//! ```

mod access;
mod anthropic;
mod chat;
mod completions;
mod connections;
mod content;
mod embeddings;
mod endpoint;
mod error;
mod fields;
mod guide;
mod job;
mod json;
mod limits;
mod messages;
mod monitor;
mod openai;
mod replies;
mod routes;
mod upload;
mod worker;

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::graph::Function;
use crate::{Model, Result};
use connections::Pressure;
use embeddings::Embedder;
use job::Generator;
use monitor::Monitor;

/// Whom a [`Server`] answers, and how much it takes on.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The names of the model, of which there must be one.
    pub names: Vec<String>,
    /// Whether a request for a model of another name is answered too.
    pub answers_any_name: bool,
    /// What every request but one for `/health` has to present.
    pub api_key: Option<String>,
    /// The origins whose web pages may call the server. `*` stands for all.
    pub origins: Vec<String>,
    /// The names, besides the local ones, under which a server on loopback with no key may be
    /// called. `*` stands for all.
    pub hosts: Vec<String>,
    /// How long a client may stay idle, stall in a request, or not read its reply.
    pub client_timeout: Duration,
    /// The largest body of a request, in bytes.
    pub max_body: usize,
    /// How many replies may wait, beyond those that are being generated.
    pub max_queue: usize,
    /// The longest that a stream stays silent.
    pub keep_alive: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            names: vec!["model".into()],
            answers_any_name: true,
            api_key: None,
            origins: Vec::new(),
            hosts: Vec::new(),
            client_timeout: Duration::from_secs(30),
            max_body: 32 << 20,
            max_queue: 256,
            keep_alive: Duration::from_secs(10),
        }
    }
}

impl Options {
    /// Returns how many replies may run or wait, if `at_once` of them can run.
    fn capacity(&self, at_once: usize) -> usize {
        at_once.saturating_add(self.max_queue).min(Semaphore::MAX_PERMITS)
    }
}

/// A model that has passed the gate, and is ready for requests.
pub struct Server(App);

/// The state that all requests share.
struct App {
    options: Options,
    served: Served,
    /// It has a permit for each reply that may run or wait, which is `capacity` in all.
    queue: Arc<Semaphore>,
    capacity: usize,
    upload_budget: Arc<Semaphore>,
    pressure: Pressure,
    /// Whether the server listens on a loopback address.
    is_loopback: bool,
    monitor: Arc<Monitor>,
    started: u64,
}

enum Served {
    Language(Box<Generator>),
    Embedding(Box<Embedder>),
}

impl Server {
    /// Loads the weights and checks every kernel and recording. The model's `sequences` setting
    /// is how many replies are generated at once, and its `[generate]` settings are the defaults.
    pub fn new(model: Model, options: Options) -> Result<Self> {
        let monitor = Arc::default();
        let generator = Generator::new(model, &options, &monitor)?;
        let capacity = generator.capacity;
        Ok(Self::of(Served::Language(generator.into()), capacity, monitor, options))
    }

    /// Serves a graph that turns a text into a vector.
    pub fn for_embeddings(function: Function, options: Options) -> Result<Self> {
        let served = Served::Embedding(Embedder::new(function)?.into());
        Ok(Self::of(served, options.capacity(1), Arc::default(), options))
    }

    fn of(served: Served, capacity: usize, monitor: Arc<Monitor>, options: Options) -> Self {
        Self(App {
            served,
            queue: Arc::new(Semaphore::new(capacity)),
            capacity,
            upload_budget: upload::budget(options.max_body),
            pressure: Pressure::default(),
            is_loopback: true,
            monitor,
            started: unix_time(),
            options,
        })
    }

    /// Answers requests until `stop` is ready. It then takes no more, and ends those under way.
    pub async fn run(
        self,
        listener: TcpListener,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let is_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        connections::serve(Arc::new(App { is_loopback, ..self.0 }), listener, stop).await;
        Ok(())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Server").field(&self.0.options).finish()
    }
}

/// Leaves the key out.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Options").field("names", &self.names).finish_non_exhaustive()
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Good for seeds and ids, but not for secrets.
fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", random(), random() as u32)
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
