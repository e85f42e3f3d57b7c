//! What happens to a request before its route sees it.
//!
//! [`connections`] accepts sockets, [`access`] checks the API key, the host and the origin, and
//! [`body`] reads the body within a deadline and a memory budget. When sockets or memory run short,
//! [`pressure`] takes them back from clients that have stalled.

pub mod access;
pub mod body;
pub mod connections;
pub mod pressure;
