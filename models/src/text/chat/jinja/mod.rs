//! The dialect of Jinja that transformers gives to chat templates, within limits.
//!
//! A [`JinjaTemplate`] runs on minijinja. [`source`] checks and rewrites the template before it is
//! compiled, [`filters`] and [`python`] supply what Jinja2 and Python do differently, and
//! [`values`] bounds the data that a template builds.

mod filters;
mod python;
mod source;
mod values;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, merge_maps};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use strata_core::Error::Internal;

use crate::error::{Error, Result};
use crate::formats::text_file::normalize_text;

pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_PROMPT_BYTES: usize = 64 << 20;
const FUEL: u64 = 10_000_000;
/// The stack that a template runs on, so that its limits hold whichever thread asks for it.
const STACK_BYTES: usize = 32 << 20;
/// The name of a variable with the characters that `tojson` must never escape.
pub(super) const UNESCAPED: &str = "_unescaped";

/// The reason that a template gave no prompt.
#[derive(Debug)]
pub(super) struct RenderError {
    pub error: Error,
    /// Whether the template failed on this chat within its limits, and so might take another.
    pub is_refusal: bool,
}

impl From<Error> for RenderError {
    fn from(error: Error) -> Self {
        Self { error, is_refusal: false }
    }
}

impl From<RenderError> for Error {
    fn from(failure: RenderError) -> Self {
        failure.error
    }
}

/// A template, compiled when it is first rendered. Its faults show only then, so they leave raw
/// prompts usable.
#[derive(Clone, Debug)]
pub(super) struct JinjaTemplate {
    name: String,
    source: String,
    compiled: OnceLock<Result<Environment<'static>, String>>,
}

impl JinjaTemplate {
    pub fn new(name: &str, source: &str) -> Self {
        Self { name: name.to_owned(), source: normalize_text(source), compiled: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Renders the template on a thread of its own, whose stack is large enough for the limits.
    pub fn render(
        &self,
        named_tokens: &BTreeMap<String, String>,
        context: &serde_json::Value,
    ) -> Result<String, RenderError> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.render_here(named_tokens, context))
                .map_err(|why| Error::from(Internal(format!("cannot start a thread: {why}"))))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn render_here(
        &self,
        named_tokens: &BTreeMap<String, String>,
        context: &serde_json::Value,
    ) -> Result<String, RenderError> {
        let invalid = |problem: &str| Error::invalid(&self.name, problem);
        if self.source.len() > MAX_SOURCE_BYTES {
            return Err(invalid("the template is over the limit of 1 MiB").into());
        }
        let compiled = self.compiled.get_or_init(|| compile(&self.source).map_err(describe));
        let environment = compiled.as_ref().map_err(|problem| invalid(problem))?;
        let context = merge_maps([Value::from(Serde(named_tokens)), Value::from(Serde(context))]);
        let mut prompt = BoundedBuffer(Vec::new());
        environment
            .get_template("chat")
            .and_then(|template| template.render_captured_to(context, &mut prompt).map(drop))
            .map_err(|error| RenderError {
                is_refusal: !matches!(error.kind(), ErrorKind::OutOfFuel | ErrorKind::WriteFailure),
                error: invalid(&describe(error)),
            })?;
        Ok(String::from_utf8(prompt.0).map_err(|error| invalid(&error.to_string()))?)
    }
}

fn compile(text: &str) -> Result<Environment<'static>, minijinja::Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    let mut environment = Environment::new();
    environment.set_syntax(syntax.clone());
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment
        .set_formatter(|output, state, value| Ok(output.write_str(&python::text(state, value)?)?));
    environment.set_unknown_method_callback(python::call_method);
    filters::add_to(&mut environment);
    environment.add_filter("_checked", values::checked);
    environment.add_filter("_checked_attribute", values::checked_attribute);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_template_owned("chat", source::prepare(text, syntax)?)?;
    Ok(environment)
}

fn describe(error: minijinja::Error) -> String {
    let problem = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel | ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (ErrorKind::OutOfFuel, None) => format!("stopped at the limit of {FUEL} steps"),
        (ErrorKind::WriteFailure, _) => "the prompt is over the limit of 64 MiB".to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error.line().map_or(problem.clone(), |line| format!("line {line}: {problem}"))
}

fn failure(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Makes the error for an exceeded limit, which no repair of the conversation is tried for.
fn past_limit(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::OutOfFuel, message.into())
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

/// A buffer for the prompt, which refuses to grow past [`MAX_PROMPT_BYTES`].
struct BoundedBuffer(Vec<u8>);

impl io::Write for BoundedBuffer {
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
