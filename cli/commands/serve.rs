//! `serve`: runs the HTTP server until a signal stops it, or its device is lost.

use std::path::{Path, PathBuf};
use std::time::Duration;

use strata_graph::graph::Function;
use strata_graph::serve::{Options, Server};
use strata_graph::{Cancel, Error, Settings, Size};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::args::{ModelArgs, PromptCacheArgs, ReplyArgs, SamplingArgs};
use crate::failure::{Failure, Result};
use crate::io::console::{note, print_line};
use crate::io::interrupt::CancelOnInterrupt;
use crate::load;
use crate::model_list::{self, NamedModel};

const DEFAULT_SEQUENCES: usize = 8;
/// Templates and schemas are walked by recursion, as deep as a request nests them.
const STACK_BYTES: usize = 16 << 20;
/// How many requests for one model are parsed and tokenized at once. The model needs the other cores.
const BLOCKING_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// More models, each loaded when a request names it. Any argument may be a folder of models
    more_models: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    prompt_cache: PromptCacheArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// The flags that say where the server listens, whom it answers and how much it accepts.
#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
struct ServerArgs {
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that requests have to present [default: $STRATA_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The model's name; requests for another then get 404. May be repeated, once for each of
    /// several models
    #[arg(long, value_name = "NAME")]
    served_model_name: Vec<String>,
    /// Let web pages from this origin call the server; * for all. May be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Answer requests for this host name on loopback too; * for all. May be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// How many replies are generated at once [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    sequences: Option<u16>,
    /// How many more may wait before requests get 429
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// The largest body of a request; a larger one gets 413 [default: 32MiB]
    #[arg(long, value_name = "SIZE")]
    max_body: Option<Size>,
    /// The folder whose images a request may name by a file: URL [default: none]
    #[arg(long, value_name = "FOLDER")]
    media_path: Option<PathBuf>,
    /// The memory for responses that /v1/responses can continue; 0 stores none [default: 64MiB]
    #[arg(long, value_name = "SIZE")]
    response_store: Option<Size>,
    /// How long a client may stay idle, stall in a request, or not read its reply
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    #[arg(default_value_t = Options::default().client_timeout.as_secs())]
    client_timeout: u64,
    /// How long the replies under way may take after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    drain: u64,
    /// Unload a model after this long without a request [default: never]
    #[arg(long, value_name = "SECONDS")]
    idle_unload: Option<u32>,
    /// The most models that are loaded at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_loaded: Option<u16>,
}

pub fn main(args: Args) -> Result {
    let (names, mut models): (Vec<_>, Vec<_>) = args.models()?.into_iter().unzip();
    let mut options = args.server.options(names)?;
    options.vram = args.model.vram;
    options.ram = args.model.ram;
    options.context = args.model.context().filter(|_| models.len() > 1);
    let is_pool = models.len() > 1 || options.idle_unload.is_some();
    #[cfg(feature = "mpi")]
    if is_pool && crate::ranks::is_job() {
        return Err(Failure::input("an MPI job serves one model, and cannot unload it"));
    }
    // A pool also has threads that find out which model a request is for.
    let blocking_threads = BLOCKING_THREADS * (models.len() + usize::from(is_pool));
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.enable_all().worker_threads(2).max_blocking_threads(blocking_threads);
    let runtime = runtime.thread_stack_size(STACK_BYTES).build().map_err(Failure::system)?;

    // A port that is taken shows before the model loads, but no client is let in until it has.
    let host = args.server.host.as_str();
    let port = args.server.port;
    let cannot_listen = |why| Failure::input(format!("cannot listen on {host}:{port}: {why}"));
    let socket = runtime.block_on(bind(host, port)).map_err(cannot_listen)?;
    if options.api_key.is_none()
        && !socket.local_addr().map_err(Failure::system)?.ip().is_loopback()
    {
        tracing::warn!("anyone who can reach {host} may use the model; see --api-key");
    }
    let names: Vec<_> = options.names.iter().take(models.len()).cloned().collect();
    let server = match is_pool {
        true => Server::for_models(models, options)?,
        false => open(models.remove(0), options)?,
    };
    runtime.block_on(async {
        let listener = socket.listen(1024).map_err(cannot_listen)?;
        let stop = stop_signal().map_err(Failure::system)?;
        let url = format!("http://{}", listener.local_addr().map_err(Failure::system)?);
        note(format_args!("serving {} at {url}", names.join(", ")));
        if args.model.json {
            print_line(serde_json::json!({"url": url, "model": names[0], "models": names}))?;
        }
        run(server, listener, stop, args.server.drain).await
    })
}

impl Args {
    /// Returns the name and the settings of each model. The list is never empty.
    fn models(&self) -> Result<Vec<(String, Settings)>> {
        let arguments = [&self.model.model].into_iter().chain(&self.more_models);
        let listed = model_list::expand(&Vec::from_iter(arguments.map(PathBuf::as_path)))?;
        let mut models = Vec::new();
        let mut paths = Vec::new();
        let mut failure = None;
        for NamedModel { name, path, was_found } in listed {
            // One damaged file in a folder does not keep the other models from being served.
            if was_found && let Some(why) = self.fault_of(&path) {
                tracing::warn!("passing over {name}: {why}");
                failure = Some(why);
                continue;
            }
            models.push((name, self.settings(&path)?));
            paths.push(path);
        }
        // With several models, the flags' context is a cap on each model's own.
        if models.len() > 1 {
            for ((_, settings), path) in models.iter_mut().zip(paths) {
                settings.model.context = Settings::for_model(path)?.model.context;
            }
        }
        match failure {
            Some(why) if models.is_empty() => Err(why.into()),
            _ => Ok(models),
        }
    }

    fn settings(&self, model: &Path) -> Result<Settings> {
        let mut settings = self.model.settings_without_caps(model)?;
        self.prompt_cache.apply(&mut settings);
        self.reply.apply(&mut settings);
        self.sampling.apply(&mut settings)?;
        if settings.is_language_model() {
            let sequences = self.server.sequences.map(usize::from);
            let sequences = sequences.or(settings.runtime.sequences);
            settings.runtime.sequences = Some(sequences.unwrap_or(DEFAULT_SEQUENCES));
        }
        Ok(settings)
    }

    /// Returns what is wrong with a model's own settings, unless the flags override it.
    fn fault_of(&self, model: &Path) -> Option<Error> {
        let own = match Settings::for_model(model) {
            Ok(own) => own,
            Err(why) => return Some(why.into()),
        };
        Server::check_settings(&self.settings(model).ok()?).err()?;
        Server::check_settings(&own).err()
    }
}

impl ServerArgs {
    fn options(&self, names: Vec<String>) -> Result<Options> {
        let mut options = Options::default();
        options.answers_any_name = self.served_model_name.is_empty();
        options.names = match options.answers_any_name {
            true => names,
            false => self.served_model_name.clone(),
        };
        options.api_key = self.api_key.clone().or_else(|| std::env::var("STRATA_API_KEY").ok());
        let is_sendable = |key: &str| !key.is_empty() && key.bytes().all(|x| x.is_ascii_graphic());
        if !options.api_key.as_deref().is_none_or(is_sendable) {
            return Err(Failure::input("the API key must be printable ASCII, with no spaces"));
        }
        options.origins = self.allow_origin.clone();
        options.max_queue = self.max_queue;
        if let Some(folder) = self.media_path.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Failure::input(format!("--media-path: {} is no folder", folder.display())));
        }
        options.media_path = self.media_path.clone();
        options.hosts = self.allow_host.iter().chain([&self.host]).cloned().collect();
        options.client_timeout = Duration::from_secs(self.client_timeout);
        options.max_body = self.max_body.map_or(options.max_body, |size| size.0 as usize);
        options.response_store =
            self.response_store.map_or(options.response_store, |size| size.0 as usize);
        options.idle_unload = self.idle_unload.map(|seconds| Duration::from_secs(seconds.into()));
        options.max_loaded = self.max_loaded.map(usize::from);
        Ok(options)
    }
}

/// Loads the one model of a server. The flags' caps on memory replace its own.
fn open(mut settings: Settings, options: Options) -> Result<Server> {
    settings.runtime.vram = options.vram.or(settings.runtime.vram);
    settings.runtime.ram = options.ram.or(settings.runtime.ram);
    if !settings.is_language_model() {
        let function = Function::load_with(&settings, load::download_bar())?;
        return Ok(Server::for_embeddings(function, options)?);
    }
    Ok(match load::model_or_encoder(&settings)? {
        load::Loaded::Language(model) => Server::new(*model, options)?,
        load::Loaded::Encoder(encoder) => Server::for_encoder(*encoder, options)?,
    })
}

async fn bind(host: &str, port: u16) -> std::io::Result<TcpSocket> {
    let addresses = tokio::net::lookup_host((host, port)).await?;
    let address = addresses.min_by_key(|address| address.is_ipv6());
    let address = address.ok_or(std::io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Unix this only lets a restart have the port at once. On Windows it would share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}

/// Returns a future that is ready at SIGTERM or the first Ctrl-C. A second Ctrl-C ends the process.
fn stop_signal() -> std::io::Result<impl Future<Output = ()> + Send + 'static> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    let interrupted = Cancel::default();
    let ctrl_c = CancelOnInterrupt::with(&interrupted);
    Ok(async move {
        let _ctrl_c = ctrl_c;
        let tick = Duration::from_millis(100);
        while !interrupted.is_cancelled()
            && tokio::time::timeout(tick, terminate.recv()).await.is_err()
        {}
    })
}

/// Serves until `stop` is ready or the device has failed for good, and then gives the replies under
/// way `drain_seconds` to end.
async fn run(
    server: Server,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    drain_seconds: u64,
) -> Result {
    let (drain, draining) = oneshot::channel::<()>();
    let fatal_failure = server.fatal_failure();
    let mut failure = None;
    let deadline = async {
        failure = tokio::select! {
            () = stop => None,
            why = fatal_failure => Some(why),
        };
        drop(drain);
        note("stopping once the replies under way have ended");
        tokio::time::sleep(Duration::from_secs(drain_seconds)).await;
    };
    let served = tokio::select! {
        served = server.run(listener, async { _ = draining.await }) => served.map_err(Failure::system),
        () = deadline => Err(Failure::system(format!("replies were still under way after {drain_seconds} s"))),
    };
    failure.map_or(served, |why| Err(Failure::system(why)))
}
