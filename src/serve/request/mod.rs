//! Parses and checks a request's body, for any API.
//!
//! [`json`] parses the bytes, and [`fields::JsonFields`] hands out the values so that an error
//! names its field. [`conversation::Conversation`] is what a chat request becomes. [`limits`]
//! bounds them all.

pub mod conversation;
pub mod fields;
pub mod images;
pub mod json;
pub mod limits;
pub mod truncation;
