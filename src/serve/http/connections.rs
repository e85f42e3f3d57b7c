//! Accepts connections, and closes those whose clients have stalled.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_io_timeout::TimeoutWriter;

use crate::serve::http::pressure::Pressure;
use crate::serve::request::limits::MAX_HEAD_BYTES;
use crate::serve::state::AppState;

/// How many connections may be open beyond one for each reply that may run or wait.
const SPARE_CONNECTIONS: usize = 256;

/// Serves connections until `stop` is ready, and then waits for the requests under way.
pub async fn serve(
    app: Arc<AppState>,
    router: Router,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) {
    let (stopping, stopped) = watch::channel(());
    let mut connections = JoinSet::new();
    let accept_all = async {
        loop {
            let socket = accept(&listener, &app.pressure).await;
            while connections.try_join_next().is_some() {}
            if connections.len() >= app.queue.capacity() + SPARE_CONNECTIONS {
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
            Err(_) => pressure.signal().await,
        }
    }
}

/// Serves one connection. `stopped` closes when the server shuts down.
async fn serve_one(
    app: Arc<AppState>,
    router: Router,
    socket: TcpStream,
    mut stopped: watch::Receiver<()>,
) {
    // Each token is a small write, which would otherwise wait for the last to be acknowledged.
    _ = socket.set_nodelay(true);
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(app.options.client_timeout));
    let router = TowerToHyperService::new(router);
    let has_request = AtomicBool::new(false);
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
