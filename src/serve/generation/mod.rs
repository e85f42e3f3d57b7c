//! Runs the language model for the routes that generate text.
//!
//! The [`generator::Generator`] turns a request into [`generator::GenerationParams`], and those
//! into one engine request for each reply, with any of the [`constraints`] on its tokens. The
//! [`scheduler_thread`] batches them with the others. [`replies::Replies`] receives the tokens, and
//! passes each reply's to its [`reader`], which yields the deltas that an endpoint writes out.

pub mod constraints;
pub mod generator;
pub mod reader;
pub mod replies;
pub mod scheduler_thread;
