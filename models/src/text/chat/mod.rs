//! From a conversation to the prompt that a model was trained on, and from its reply back.
//!
//! A [`Chat`] holds messages and tools, and a [`ChatTemplate`] renders it with [`jinja`] exactly as
//! it is. A server needs more, since clients send histories that a template may refuse. So a
//! [`ChatFormat`] works out how the model writes reasoning and tool calls ([`probe`]), adapts the
//! messages to that ([`history`], [`repair`]), and gives a [`ChatPrompt`]. That prompt provides the
//! [`grammar`] that constrains the reply, and the [`ReplyParser`] that splits it into parts.

mod call_form;
mod conversation;
mod effort;
mod end_of_turn;
mod format;
mod grammar;
mod history;
mod images;
mod jinja;
mod markup;
mod pattern;
mod probe;
mod prompt;
mod repair;
mod reply;
mod schema;
mod special_tokens;
mod template;
mod tools;

pub use conversation::{Chat, Reasoning};
pub use format::ChatFormat;
pub use grammar::{ReplyConstraints, ToolChoice};
pub use prompt::ChatPrompt;
pub use reply::{ReplyParser, ReplyPart};
pub use template::ChatTemplate;
