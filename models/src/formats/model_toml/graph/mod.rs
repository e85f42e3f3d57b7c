//! Graphs that are written in a model.toml. docs/model-toml.md describes the format.

mod call;
mod eval;
mod export;
mod item;
mod language;
mod open;
mod ops;
mod syntax;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

use crate::error::{Error, Result, excerpt, suggestion};
use crate::formats::model_toml::settings::{FORMAT_VERSION, explain};
pub use export::export;
pub(crate) use language::LanguageGraph;
pub use open::{GraphModel, PromptInput};
use syntax::{Checked, Expr, check_name};

/// The tables of a model.toml that describe a graph.
pub(crate) const TABLES: [&str; 6] = ["graph", "constants", "inputs", "nodes", "outputs", "blocks"];
/// The line of a block that gives its result.
const RETURN: &str = "return";
const MAX_PARAMETERS: usize = 64;

/// A graph as it is written, not yet built.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GraphFile {
    /// The file, for messages.
    place: String,
    header: Header,
    constants: Vec<Line>,
    inputs: Vec<Line>,
    nodes: Vec<Line>,
    outputs: Vec<Line>,
    blocks: BTreeMap<String, Block>,
}

/// The `[graph]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Header {
    kind: Kind,
    max_tokens: Option<std::num::NonZeroUsize>,
    prompt_input: Option<String>,
    truncate: bool,
    unused_weights: Vec<String>,
    /// Whether the weights are arranged as their built-in family arranges them.
    stack_experts: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    #[default]
    Function,
    LanguageModel,
}

/// `name = "expression"`.
#[derive(Clone, Debug, PartialEq)]
struct Line {
    number: usize,
    name: String,
    expr: Expr,
}

#[derive(Clone, Debug, PartialEq)]
struct Block {
    name: String,
    parameters: Vec<String>,
    /// The last one is [`RETURN`].
    lines: Vec<Line>,
}

impl GraphFile {
    /// Takes the graph's tables out of `root`, which was parsed from `text`.
    pub fn take(root: &mut DeTable, text: &str, path: &Path) -> Result<Option<Self>> {
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        let reader = Reader { place: path.display().to_string(), breaks };
        let tables = TABLES.map(|name| root.remove(name));
        if tables.iter().all(Option::is_none) {
            return Ok(None);
        }
        if !root.contains_key("version") {
            let advice = format!("a file with a graph starts with `version = {FORMAT_VERSION}`");
            return Err(reader.fault(0, advice));
        }
        let [header, constants, inputs, nodes, outputs, blocks] = tables;
        let lines = |table: Option<_>| table.map_or(Ok(Vec::new()), |table| reader.lines(&table));
        Ok(Some(Self {
            header: header.map(|table| reader.header(table)).transpose()?.unwrap_or_default(),
            constants: lines(constants)?,
            inputs: lines(inputs)?,
            nodes: lines(nodes)?,
            outputs: lines(outputs)?,
            blocks: blocks.map(|table| reader.blocks(&table)).transpose()?.unwrap_or_default(),
            place: reader.place,
        }))
    }

    pub fn is_language_model(&self) -> bool {
        self.header.kind == Kind::LanguageModel
    }

    /// Overrides a key of `[graph]` or `[constants]`.
    pub fn set(&mut self, table: &str, key: &str, text: &str) -> Checked<()> {
        if table == "graph" {
            let mut tree = serde_json::json!(self.header);
            tree[key] = serde_json::from_str(text).unwrap_or_else(|_| text.into());
            self.header = Header::deserialize(tree).map_err(|error| explain(&error.to_string()))?;
            return Ok(());
        }
        let Some(place) = self.constants.iter().position(|line| line.name == key) else {
            return Err(unknown("constant", key, self.constants.iter().map(|line| &*line.name)));
        };
        self.constants[place].expr = Expr::parse(text)?;
        Ok(())
    }

    fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(&self.place, problem)
    }
}

/// Says that there is no such name, and which is nearest.
fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let (name, mut known) = (excerpt(name), Vec::from_iter(known));
    known.sort_unstable();
    known.dedup();
    let nearest = known.iter().map(|other| (strsim::osa_distance(&name, other), other)).min();
    let advice = match nearest {
        None => return format!("unknown {what} `{name}`; there are none"),
        Some((distance, _)) if distance > 1 + name.len() / 4 && known.len() <= 60 => {
            suggestion(&name, &known)
        }
        Some((_, nearest)) => format!("did you mean `{nearest}`?"),
    };
    format!("unknown {what} `{name}`; {advice}")
}

struct Reader {
    place: String,
    /// The offset of each line break.
    breaks: Vec<usize>,
}

impl Reader {
    fn header(&self, table: Spanned<DeValue>) -> Result<Header> {
        Header::deserialize(ValueDeserializer::from(table)).map_err(|error| {
            self.fault(error.span().map_or(0, |span| span.start), explain(error.message()))
        })
    }

    fn lines(&self, table: &Spanned<DeValue>) -> Result<Vec<Line>> {
        let line = |(key, value): (&Spanned<DeString>, _)| {
            check_name(key.get_ref()).map_err(|problem| self.fault(key.span().start, problem))?;
            self.line(key.get_ref(), value)
        };
        self.table(table)?.iter().map(line).collect()
    }

    fn line(&self, name: &str, value: &Spanned<DeValue>) -> Result<Line> {
        let start = value.span().start;
        let expr = expression(value.get_ref())
            .map_err(|problem| self.fault(start, format!("node \"{name}\": {problem}")))?;
        Ok(Line { number: self.line_number(start), name: name.into(), expr })
    }

    fn blocks(&self, table: &Spanned<DeValue>) -> Result<BTreeMap<String, Block>> {
        let mut blocks = BTreeMap::new();
        for (key, body) in self.table(table)? {
            let fault = |problem: String| self.fault(key.span().start, problem);
            let (name, parameters) = signature(key.get_ref()).map_err(fault)?;
            let lines = match body.get_ref() {
                DeValue::Table(_) => self.lines(body)?,
                _ => vec![self.line(RETURN, body)?],
            };
            if lines.last().is_none_or(|line| line.name != RETURN) {
                return Err(fault(format!("block `{name}` must end with `{RETURN} = \"...\"`")));
            }
            if ops::find(&name).is_some() || blocks.contains_key(&name) {
                return Err(fault(format!("there is already an op or a block named `{name}`")));
            }
            blocks.insert(name.clone(), Block { name, parameters, lines });
        }
        Ok(blocks)
    }

    fn table<'a, 'i>(&self, value: &'a Spanned<DeValue<'i>>) -> Result<&'a DeTable<'i>> {
        value.get_ref().as_table().ok_or_else(|| self.fault(value.span().start, "expected a table"))
    }

    fn line_number(&self, offset: usize) -> usize {
        1 + self.breaks.partition_point(|&at| at < offset)
    }

    fn fault(&self, offset: usize, problem: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}:{}", self.place, self.line_number(offset)), problem)
    }
}

fn expression(value: &DeValue) -> Checked<Expr> {
    let number = match value {
        DeValue::String(text) => return Expr::parse(text),
        DeValue::Boolean(flag) => return Ok(Expr::Name(flag.to_string())),
        DeValue::Array(items) => {
            let items = items.iter().map(|item| expression(item.get_ref()));
            return items.collect::<Checked<_>>().map(Expr::List);
        }
        DeValue::Integer(x) => i64::from_str_radix(x.as_str(), x.radix()).ok().map(|x| x as f64),
        DeValue::Float(x) => x.as_str().parse().ok().filter(|x: &f64| x.is_finite()),
        DeValue::Table(_) => {
            return Err("expected an expression, found a table; quote a name with dots".into());
        }
        DeValue::Datetime(_) => None,
    };
    number.map(Expr::Number).ok_or_else(|| "expected a finite number or an expression".into())
}

/// `linear(x, name)` is the block `linear` with two parameters.
fn signature(key: &str) -> Checked<(String, Vec<String>)> {
    let malformed = || format!("`{}` should read like \"layer(x, i)\"", excerpt(key));
    let Ok(Expr::Call(name, arguments)) = Expr::parse(key) else { return Err(malformed()) };
    if arguments.len() > MAX_PARAMETERS {
        return Err(format!("block `{name}` is over the limit of {MAX_PARAMETERS} parameters"));
    }
    let mut parameters = Vec::new();
    for argument in arguments {
        let (None, Expr::Name(parameter)) = argument else { return Err(malformed()) };
        check_name(&parameter)?;
        if parameters.contains(&parameter) {
            return Err(format!("block `{name}` has two parameters named `{parameter}`"));
        }
        parameters.push(parameter);
    }
    Ok((name, parameters))
}
