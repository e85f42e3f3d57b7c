//! The server, through its sockets.

mod access;
mod call_forms;
mod clients;
mod connections;
mod crowd;
mod dialects;
mod editors;
mod encoders;
mod evaluation;
mod failures;
mod fuzz;
mod grammars;
mod history;
pub mod http;
mod images;
mod limits;
mod page;
mod pool;
mod responses;
#[cfg(unix)]
mod restarts;
mod routes;
mod schemas;
mod scripted;
