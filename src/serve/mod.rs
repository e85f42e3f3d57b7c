//! An HTTP server that speaks OpenAI's API and Anthropic's. docs/server.md describes both.
//!
//! A request passes through four folders. `http` accepts its connection, checks its access and
//! reads its body. `request` parses the body within limits. `api` reads the fields of one API, and
//! writes the response in that API's shape. `generation` runs the model on a thread of its own, and
//! parses the tokens into replies. `routes` joins these steps, and `monitor` counts what happens.
//! `page` is the web page at `/`, and `stats` has the figures that it shows.
//! A handler gets its model as a `lease`, from the `pool` if models come and go.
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
mod kind;
mod lease;
mod metrics;
mod monitor;
mod options;
mod page;
mod pool;
mod request;
mod routes;
mod state;
mod stats;

use std::collections::HashSet;
use std::sync::Arc;
use std::{fmt, io};

use strata_engine::Config;
use strata_models::{Checkpoint, WeightFiles};
use tokio::net::TcpListener;

use crate::graph::Function;
use crate::{Encoder, Error, Model, Result, Settings};
use api::openai::responses::store::ResponseStore;
use http::pressure::Pressure;
use ids::unix_time;
use lease::{LoadedModel, Queue, ServedModel};
use monitor::Monitor;
pub use options::Options;
use pool::Pool;
use state::{AppState, Models};

/// A server with its models, which is ready for requests.
pub struct Server(AppState);

impl Server {
    /// Loads the weights and checks every kernel and recording. The model's `sequences` setting
    /// is how many replies are generated at once, and its `[generate]` settings are the defaults.
    pub fn new(model: Model, options: Options) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(WeightFiles::default()));
        let capacity = options.capacity(model.sequences());
        let served = ServedModel::language(model, &options, &monitor)?;
        Ok(Self::of(served, capacity, monitor, options))
    }

    /// Serves models that are loaded when a request names them, and unloaded to make room for each
    /// other. `options.names` has a name for each. A model that is the only one may have several
    /// names, and is loaded now.
    ///
    /// ```no_run
    /// use strata_graph::Settings;
    /// use strata_graph::serve::{Options, Server};
    ///
    /// let mut options = Options::default();
    /// options.names = vec!["chat".into(), "embed".into()];
    /// let models = vec![Settings::for_model("chat.gguf")?, Settings::for_model("embed.toml")?];
    /// let server = Server::for_models(models, options)?;
    /// # Ok::<(), strata_graph::Error>(())
    /// ```
    pub fn for_models(models: Vec<Settings>, mut options: Options) -> Result<Self> {
        check_names(&options.names, models.len())?;
        models.iter().try_for_each(Self::check_settings)?;
        if options.context == Some(0) {
            return Err(Error::Input("the context must be 1 or more".into()));
        }
        options.answers_any_name &= models.len() == 1;
        let sequences = models.iter().map(|settings| settings.runtime.sequences.unwrap_or(1));
        let queue = Queue::new(options.capacity(sequences.fold(0, usize::saturating_add)));
        let monitor = Arc::new(Monitor::new(WeightFiles::default()));
        let pool = Pool::start(models, &options, &queue, &monitor)?;
        Ok(Self::with(Models::Pool(pool), queue, monitor, options))
    }

    /// Refuses settings that would fail whatever the weights hold, such as a chat template that is
    /// missing. It makes the prompt cache's folder, and opens no weights and no device.
    pub fn check_settings(settings: &Settings) -> Result<()> {
        crate::load::selections(&settings.runtime)?;
        let config = Config::from_settings(settings)?;
        if !settings.is_language_model() {
            return Ok(());
        }
        Checkpoint::check_extra_files(&settings.model)?;
        config.check_prompt_cache_dir()
    }

    /// Serves a graph that turns a text into a vector.
    pub fn for_embeddings(function: Function, options: Options) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(WeightFiles::default()));
        let served = ServedModel::graph(function, &monitor)?;
        Ok(Self::of(served, options.capacity(1), monitor, options))
    }

    /// Serves an embedding model, or a cross-encoder for `/v1/rerank`.
    pub fn for_encoder(encoder: Encoder, options: Options) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(WeightFiles::default()));
        let served = ServedModel::encoder(encoder, &monitor)?;
        Ok(Self::of(served, options.capacity(1), monitor, options))
    }

    fn of(served: ServedModel, capacity: usize, monitor: Arc<Monitor>, options: Options) -> Self {
        let queue = Queue::new(capacity);
        let model = LoadedModel { served, monitor: monitor.clone(), queue: queue.clone() };
        Self::with(Models::One(model.into()), queue, monitor, options)
    }

    fn with(models: Models, queue: Queue, monitor: Arc<Monitor>, options: Options) -> Self {
        Self(AppState {
            models,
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

    /// Returns a future that is ready, with the cause, when the device has failed and loading the
    /// model again cannot help. The server then answers 503, and its process should be restarted.
    pub fn fatal_failure(&self) -> impl Future<Output = String> + Send + use<> {
        self.0.monitor.fatal_failure()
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

/// Refuses names by which a request could not tell `models` models apart.
fn check_names(names: &[String], models: usize) -> Result<()> {
    let mut seen = HashSet::new();
    let problem = match names.iter().find(|name| !seen.insert(*name)) {
        _ if models == 0 => "there is no model to serve".into(),
        _ if models == 1 && !names.is_empty() => return Ok(()),
        _ if names.len() != models => {
            let advice = format!("give --served-model-name {models} times, not {}", names.len());
            format!("{models} models need one name each; {advice}")
        }
        Some(name) => format!("two models are named `{name}`; give each a --served-model-name"),
        None if seen.contains(&String::new()) => "a model's name is empty".into(),
        None => return Ok(()),
    };
    Err(Error::Input(problem))
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Server").field(&self.0.options).finish()
    }
}
