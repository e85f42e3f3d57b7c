//! The subcommands. Each has an `Args` with its flags, and a `main` that runs it.
//!
//! A command is a thin layer over the library: it turns its flags into settings, loads the model,
//! and prints the result as text or JSON. Flags that several commands share are in `crate::args`.

pub mod bench;
mod bench_graph;
mod bench_image;
pub mod calibrate;
pub mod chat;
pub mod completions;
pub mod devices;
pub mod export;
pub mod inspect;
#[cfg(feature = "download")]
pub mod list;
pub mod parity;
pub mod perplexity;
pub mod plan;
#[cfg(feature = "download")]
pub mod pull;
pub mod report;
#[cfg(feature = "download")]
pub mod rm;
pub mod run;
pub mod selftest;
#[cfg(feature = "serve")]
pub mod serve;
