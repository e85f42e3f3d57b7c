//! An HTTP server that speaks OpenAI's API and Anthropic's. docs/server.md describes both.
//!
//! A request passes through four folders. `http` accepts its connection, checks its access and
//! reads its body. `request` parses the body within limits. `api` reads the fields of one API, and
//! writes the response in that API's shape. `generation` runs the model on a thread of its own, and
//! parses the tokens into replies. `routes` joins these steps, and `monitor` counts what happens.
//! `page` is the web page at `/`, and `stats` has the figures that it shows.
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

mod api;
mod encoder;
mod error;
mod generation;
mod http;
mod ids;
mod lease;
mod monitor;
mod options;
mod page;
mod request;
mod routes;
mod state;
mod stats;

use std::sync::Arc;
use std::{fmt, io};

use strata_core::{Device, DeviceKind};
use strata_engine::Engine;
use strata_models::{Checkpoint, WeightFiles};
use tokio::net::TcpListener;

use crate::graph::Function;
use crate::{Encoder, Model, Result};
use api::openai::embeddings::Embedder;
use api::openai::responses::store::ResponseStore;
use generation::generator::Generator;
use http::pressure::Pressure;
use ids::unix_time;
use lease::{LoadedModel, Queue, ServedModel};
use monitor::Monitor;
pub use options::Options;
use state::AppState;

/// A model that has passed the gate, and is ready for requests.
pub struct Server(AppState);

impl Server {
    /// Loads the weights and checks every kernel and recording. The model's `sequences` setting
    /// is how many replies are generated at once, and its `[generate]` settings are the defaults.
    pub fn new(model: Model, options: Options) -> Result<Self> {
        let (checkpoint, engine, defaults) = model.into_parts();
        let monitor = Arc::new(Monitor::new(files_in_use(&checkpoint, &engine)));
        let generator = Generator::new(checkpoint, engine, defaults, &options, &monitor)?;
        let capacity = generator.capacity;
        Ok(Self::of(ServedModel::Language(generator.into()), capacity, monitor, options))
    }

    /// Serves a graph that turns a text into a vector.
    pub fn for_embeddings(function: Function, options: Options) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(function.files().clone()));
        let served = ServedModel::Embedding(Embedder::new(function)?.into());
        Ok(Self::of(served, options.capacity(1), monitor, options))
    }

    /// Serves an embedding model, or a cross-encoder for `/v1/rerank`.
    pub fn for_encoder(encoder: Encoder, options: Options) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(encoder.function.files().clone()));
        let served = ServedModel::Embedding(Embedder::of_encoder(encoder)?.into());
        Ok(Self::of(served, options.capacity(1), monitor, options))
    }

    fn of(served: ServedModel, capacity: usize, monitor: Arc<Monitor>, options: Options) -> Self {
        let queue = Queue::new(capacity);
        Self(AppState {
            model: Arc::new(LoadedModel { served, monitor: monitor.clone(), queue: queue.clone() }),
            queue,
            body_budget: http::body::budget(options.max_body),
            pressure: Pressure::default(),
            responses: Arc::new(ResponseStore::new(options.response_store)),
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
        let app = Arc::new(AppState { is_loopback, ..self.0 });
        http::connections::serve(app.clone(), routes::router(app), listener, stop).await;
        Ok(())
    }
}

/// Returns the files that every step reads. A GPU that holds all of the model needs none.
fn files_in_use(checkpoint: &Checkpoint, engine: &Engine) -> WeightFiles {
    let reads_host = |device: &Arc<dyn Device>| {
        device.info().kind == DeviceKind::Cpu || device.expert_cache().is_some()
    };
    let is_read = checkpoint.host_input().is_some()
        || strata_core::members(engine.device()).iter().any(reads_host);
    if is_read { checkpoint.files() } else { WeightFiles::default() }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Server").field(&self.0.options).finish()
    }
}
