//! The dialect of Jinja that transformers gives to chat templates, within limits.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, merge_maps};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::python;
use super::tojson::tojson;
use crate::error::{Error, Result};
use crate::files::text::tidy;

pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
pub(super) const MAX_PROMPT_BYTES: usize = 64 << 20;
const FUEL: u64 = 10_000_000;

/// Compiled on first use, so that a template we cannot read leaves raw prompts usable.
#[derive(Clone, Debug)]
pub(super) struct Program {
    name: String,
    source: String,
    compiled: OnceLock<Result<Environment<'static>, String>>,
}

impl Program {
    pub fn new(name: &str, source: &str) -> Self {
        Self { name: name.to_owned(), source: tidy(source), compiled: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(
        &self,
        named_tokens: &BTreeMap<String, String>,
        context: &serde_json::Value,
    ) -> Result<String> {
        let invalid = |problem: &str| Error::invalid(&self.name, problem);
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(invalid("the template is over the limit of 1 MiB"));
        }
        let compiled = self.compiled.get_or_init(|| compile(&self.source).map_err(describe));
        let environment = compiled.as_ref().map_err(|problem| invalid(problem))?;
        let context = merge_maps([Value::from(Serde(named_tokens)), Value::from(Serde(context))]);
        let mut prompt = Bounded(Vec::new());
        environment
            .get_template("chat")
            .and_then(|template| template.render_captured_to(context, &mut prompt).map(drop))
            .map_err(|error| invalid(&describe(error)))?;
        String::from_utf8(prompt.0).map_err(|error| invalid(&error.to_string()))
    }
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(python::call_method);
    environment.add_test("iterable", python::is_iterable);
    environment.add_test("sequence", python::is_sequence);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_template_owned("chat", without_generation_tags(source))?;
    Ok(environment)
}

/// `{% generation %}` marks the assistant's text for training, and renders as a plain scope.
fn without_generation_tags(source: &str) -> String {
    let rewritten = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    });
    rewritten.collect::<Vec<_>>().join("{%")
}

fn describe(error: minijinja::Error) -> String {
    let problem = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("stopped at the limit of {FUEL} steps"),
        (ErrorKind::WriteFailure, _) => "the prompt is over the limit of 64 MiB".to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error.line().map_or(problem.clone(), |line| format!("line {line}: {problem}"))
}

pub(super) fn failure(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

fn raise_exception(message: String) -> Result<Value, minijinja::Error> {
    Err(failure(message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut date = String::new();
    write!(date, "{}", chrono::Local::now().format(format))
        .map_err(|_| failure(format!("`{format}` is not a date format")))?;
    Ok(date)
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
