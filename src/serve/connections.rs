//! Accepts connections, and closes those whose clients have stalled.
//!
//! A client normally has [`Options::client_timeout`](super::Options::client_timeout) to go on.
//! While something has to wait for stalled clients, such as a new connection, an upload or the
//! shutdown, they get only [`GRACE`].

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::limits::MAX_HEAD_BYTES;
use super::{App, routes};

/// How many connections may be open beyond one for each reply that may run or wait.
const SPARE_CONNECTIONS: usize = 256;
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

    /// Becomes ready at the first signal after the grace period.
    pub async fn after_grace(&self) {
        sleep(GRACE).await;
        self.0.notified().await;
    }
}

/// Serves connections until `stop` is ready, and then waits for the requests under way.
pub async fn serve(app: Arc<App>, listener: TcpListener, stop: impl Future<Output = ()>) {
    let (router, (stopping, stopped)) = (routes::router(app.clone()), watch::channel(()));
    let mut connections = JoinSet::new();
    let accept_all = async {
        loop {
            let socket = accept(&listener, &app.pressure).await;
            while connections.try_join_next().is_some() {}
            if connections.len() >= app.capacity + SPARE_CONNECTIONS {
                app.pressure.wait_for(connections.join_next()).await;
            }
            connections.spawn(serve_one(app.clone(), router.clone(), socket, stopped.clone()));
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept_all => {}
    }
    drop((listener, stopping));
    while app.pressure.wait_for(connections.join_next()).await.is_some() {}
}

async fn accept(listener: &TcpListener, pressure: &Pressure) -> TcpStream {
    loop {
        match listener.accept().await.map_err(|error| error.kind()) {
            Ok((socket, _)) => return socket,
            Err(ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            // The process has run out of file descriptors, or the system out of buffers.
            Err(_) => {
                pressure.0.notify_waiters();
                sleep(SIGNAL_INTERVAL).await;
            }
        }
    }
}

/// Serves one connection. `stopped` closes when the server shuts down.
async fn serve_one(
    app: Arc<App>,
    router: Router,
    socket: TcpStream,
    mut stopped: watch::Receiver<()>,
) {
    // Each token is a small write, which would otherwise wait for the last to be acknowledged.
    _ = socket.set_nodelay(true);
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(app.options.client_timeout));
    let (router, has_request) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(app.options.client_timeout)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(Box::pin(socket)), service);
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = stopped.changed() => {}
        () = app.pressure.after_grace() => {}
    }
    // hyper closes a connection between requests at once, and one with a request once that is
    // answered. It would wait for the rest of a first request's headers, so that case is dropped.
    if has_request.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
