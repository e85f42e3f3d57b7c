//! `hf:` models, fetched by the binary from a hub on loopback.

mod cache;
mod headers;
mod hub;
mod names;
mod network;
