//! The server, through its sockets.

mod access;
mod clients;
mod connections;
mod crowd;
mod dialects;
mod failures;
mod fuzz;
mod history;
mod http;
mod limits;
mod routes;
mod schemas;
