//! OpenAI's Responses API, `/v1/responses`. docs/responses.md describes it.
//!
//! A conversation is a list of *items* here: messages, reasoning, calls and their outputs. `input`
//! turns a request's items into chat messages, and `tools` does the same for its tools. `output`
//! turns the reply into items, and `response` wraps them, whole or as a stream. [`store`] keeps
//! finished responses for later requests to continue, and [`handlers`] joins these steps.

pub mod handlers;
mod input;
mod output;
mod response;
pub mod store;
mod tools;
