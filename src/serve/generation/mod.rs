//! Runs the language model for the routes that generate text.
//!
//! The [`generator::Generator`] turns a request into [`generator::GenerationParams`], and those
//! into one engine request for each reply, with any of the [`constraints`] on its tokens. The
//! [`scheduler_thread`] batches them with the others. [`replies::Replies`] receives the tokens, and
//! passes each reply's to its [`reader`], which yields the deltas that an endpoint writes out.

pub mod constraints;
mod fim;
mod gbnf;
pub mod generator;
pub mod line_limits;
pub mod reader;
pub mod replies;
mod samplers;
pub mod scheduler_thread;
pub mod thinking_budget;
