//! Reads the tables of a model.toml that describe a graph, without building it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

use super::syntax::{Expression, LineResult, check_name};
use crate::error::{Error, Result, excerpt, suggestion};
use crate::formats::model_toml::settings::{FORMAT_VERSION, explain};

/// The tables of a model.toml that describe a graph.
pub(crate) const TABLES: [&str; 6] = ["graph", "constants", "inputs", "nodes", "outputs", "blocks"];
/// The line of a block that gives its result.
pub(super) const RETURN: &str = "return";
/// The ops that operators stand for. A block may hide any other op, so that a new op breaks no file.
const OPERATORS: [&str; 5] = ["add", "sub", "mul", "div", "neg"];
const MAX_PARAMETERS: usize = 64;

/// A graph as it is written, not yet built.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GraphFile {
    /// The file, for messages.
    pub(super) place: String,
    pub(super) header: GraphHeader,
    pub(super) constants: Vec<Line>,
    pub(super) inputs: Vec<Line>,
    pub(super) nodes: Vec<Line>,
    pub(super) outputs: Vec<Line>,
    pub(super) blocks: BTreeMap<String, Block>,
}

/// The `[graph]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct GraphHeader {
    pub(super) kind: GraphKind,
    pub(super) max_tokens: Option<std::num::NonZeroUsize>,
    pub(super) prompt_input: Option<String>,
    pub(super) truncate: bool,
    pub(super) unused_weights: Vec<String>,
    /// Whether the weights are arranged as their built-in family arranges them.
    pub(super) stack_experts: bool,
}

/// Whether a graph generates text, or is a plain function of its inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum GraphKind {
    #[default]
    Function,
    LanguageModel,
}

/// One line of a table, `name = "expression"`, with its number in the file.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Line {
    pub(super) number: usize,
    pub(super) name: String,
    pub(super) expr: Expression,
}

/// A named list of lines with parameters, which other lines call like a function.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Block {
    pub(super) name: String,
    pub(super) parameters: Vec<String>,
    /// The last one is [`RETURN`].
    pub(super) lines: Vec<Line>,
}

impl GraphFile {
    /// Takes the graph's tables out of `root`, which was parsed from `text`.
    pub fn take(root: &mut DeTable, text: &str, path: &Path) -> Result<Option<Self>> {
        let breaks = text.match_indices('\n').map(|(at, _)| at).collect();
        let reader = TableReader { place: path.display().to_string(), breaks };
        let tables = TABLES.map(|name| root.remove(name));
        if tables.iter().all(Option::is_none) {
            return Ok(None);
        }
        if !root.contains_key("version") {
            let advice = format!("a file with a graph starts with `version = {FORMAT_VERSION}`");
            return Err(reader.error_at(0, advice));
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
        self.header.kind == GraphKind::LanguageModel
    }

    /// Overrides a key of `[graph]` or `[constants]`.
    pub fn set(&mut self, table: &str, key: &str, text: &str) -> LineResult<()> {
        if table == "graph" {
            let mut tree = serde_json::json!(self.header);
            tree[key] = serde_json::from_str(text).unwrap_or_else(|_| text.into());
            self.header =
                GraphHeader::deserialize(tree).map_err(|error| explain(&error.to_string()))?;
            return Ok(());
        }
        let Some(place) = self.constants.iter().position(|line| line.name == key) else {
            return Err(unknown("constant", key, self.constants.iter().map(|line| &*line.name)));
        };
        self.constants[place].expr = Expression::parse(text)?;
        Ok(())
    }

    pub(super) fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(&self.place, problem)
    }
}

/// Says that there is no such name, and which is nearest.
pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let name = excerpt(name);
    let mut known = Vec::from_iter(known);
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

/// Reads TOML tables into lines and blocks, with errors that give the line number.
struct TableReader {
    place: String,
    /// The offset of each line break.
    breaks: Vec<usize>,
}

impl TableReader {
    fn header(&self, table: Spanned<DeValue>) -> Result<GraphHeader> {
        GraphHeader::deserialize(ValueDeserializer::from(table)).map_err(|error| {
            self.error_at(error.span().map_or(0, |span| span.start), explain(error.message()))
        })
    }

    fn lines(&self, table: &Spanned<DeValue>) -> Result<Vec<Line>> {
        let line = |(key, value): (&Spanned<DeString>, _)| {
            check_name(key.get_ref())
                .map_err(|problem| self.error_at(key.span().start, problem))?;
            self.line(key.get_ref(), value)
        };
        self.table(table)?.iter().map(line).collect()
    }

    fn line(&self, name: &str, value: &Spanned<DeValue>) -> Result<Line> {
        let start = value.span().start;
        let expr = expression(value.get_ref())
            .map_err(|problem| self.error_at(start, format!("node \"{name}\": {problem}")))?;
        Ok(Line { number: self.line_number(start), name: name.into(), expr })
    }

    fn blocks(&self, table: &Spanned<DeValue>) -> Result<BTreeMap<String, Block>> {
        let mut blocks = BTreeMap::new();
        for (key, body) in self.table(table)? {
            let error_at = |problem: String| self.error_at(key.span().start, problem);
            let (name, parameters) = signature(key.get_ref()).map_err(error_at)?;
            let lines = match body.get_ref() {
                DeValue::Table(_) => self.lines(body)?,
                _ => vec![self.line(RETURN, body)?],
            };
            if lines.last().is_none_or(|line| line.name != RETURN) {
                return Err(error_at(format!("block `{name}` must end with `{RETURN} = \"...\"`")));
            }
            if OPERATORS.contains(&name.as_str()) || blocks.contains_key(&name) {
                return Err(error_at(format!("there is already an op or a block named `{name}`")));
            }
            blocks.insert(name.clone(), Block { name, parameters, lines });
        }
        Ok(blocks)
    }

    fn table<'a, 'i>(&self, value: &'a Spanned<DeValue<'i>>) -> Result<&'a DeTable<'i>> {
        value
            .get_ref()
            .as_table()
            .ok_or_else(|| self.error_at(value.span().start, "expected a table"))
    }

    fn line_number(&self, offset: usize) -> usize {
        1 + self.breaks.partition_point(|&at| at < offset)
    }

    fn error_at(&self, offset: usize, problem: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}:{}", self.place, self.line_number(offset)), problem)
    }
}

fn expression(value: &DeValue) -> LineResult<Expression> {
    let number = match value {
        DeValue::String(text) => return Expression::parse(text),
        DeValue::Boolean(flag) => return Ok(Expression::Name(flag.to_string())),
        DeValue::Array(items) => {
            let items = items.iter().map(|item| expression(item.get_ref()));
            return items.collect::<LineResult<_>>().map(Expression::List);
        }
        DeValue::Integer(x) => i64::from_str_radix(x.as_str(), x.radix()).ok().map(|x| x as f64),
        DeValue::Float(x) => x.as_str().parse().ok().filter(|x: &f64| x.is_finite()),
        DeValue::Table(_) => {
            return Err("expected an expression, found a table; quote a name with dots".into());
        }
        DeValue::Datetime(_) => None,
    };
    number.map(Expression::Number).ok_or_else(|| "expected a finite number or an expression".into())
}

/// Parses a block's key, such as `linear(x, name)`, into its name and its parameters.
fn signature(key: &str) -> LineResult<(String, Vec<String>)> {
    let malformed = || format!("`{}` should read like \"layer(x, i)\"", excerpt(key));
    let Ok(Expression::Call(name, arguments)) = Expression::parse(key) else {
        return Err(malformed());
    };
    if arguments.len() > MAX_PARAMETERS {
        return Err(format!("block `{name}` is over the limit of {MAX_PARAMETERS} parameters"));
    }
    let mut parameters = Vec::new();
    for argument in arguments {
        let (None, Expression::Name(parameter)) = argument else { return Err(malformed()) };
        check_name(&parameter)?;
        if parameters.contains(&parameter) {
            return Err(format!("block `{name}` has two parameters named `{parameter}`"));
        }
        parameters.push(parameter);
    }
    Ok((name, parameters))
}
