//! Expected values come from tests/fixtures, which tools/make_fixtures.py writes.

mod chat;
mod families;
mod files;
mod replies;
mod settings;
mod support;
mod tokenizer;
