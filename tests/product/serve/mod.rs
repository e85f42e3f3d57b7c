//! The server, through its sockets.

mod clients;
mod crowd;
mod dialects;
mod failures;
mod http;
mod routes;
