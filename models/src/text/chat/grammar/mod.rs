//! The replies that a request allows, as a grammar in llguidance's dialect of Lark.

mod probed;

use std::collections::HashMap;

use serde_json::{Value, json};

use super::markup::{CALL, END_CALL, END_VALUE, FUNCTION, ToolCallFormat};
use super::prompt::{ChatPrompt, ReplyStart};
use super::schema::{self, SchemaBudget};
use super::tools::{Tool, is_text, items};
use crate::error::{Error, Result, excerpt, suggestion};

/// The blank space that JSON may have: enough for any usual layout, but not for a model that would
/// write blank space for ever.
const JSON_SPACE: &str = r" |\n[ \t]{0,24}";

/// Whether the model has to call a tool.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// What a request requires of its reply: a tool call, or an answer that fits a schema.
#[derive(Clone, Debug, Default)]
pub struct ReplyConstraints {
    /// Whether it has to call a tool.
    pub choice: ToolChoice,
    /// Whether it ends with its first call.
    pub single_call: bool,
    /// The JSON schema of an answer that calls no tool.
    pub schema: Option<Value>,
}

impl ChatPrompt {
    /// Returns the grammar of the allowed replies, or `None` if any reply will do. Reasoning is
    /// left free, and comes before the rest.
    pub fn grammar(&self, constraints: &ReplyConstraints) -> Result<Option<String>> {
        self.grammar_of(constraints, false).or_else(|_| self.loose_grammar(constraints))
    }

    /// Returns a grammar that holds a tool that is not strict only to the names and types of its
    /// parameters. This is for a request whose full [`Self::grammar`] does not compile.
    pub fn loose_grammar(&self, constraints: &ReplyConstraints) -> Result<Option<String>> {
        self.grammar_of(constraints, true)
    }

    fn grammar_of(&self, constraints: &ReplyConstraints, is_loose: bool) -> Result<Option<String>> {
        let tools = self.callable(&constraints.choice)?;
        let may_answer = constraints.choice == ToolChoice::Auto;
        if may_answer && constraints.schema.is_none() && !tools.iter().any(|tool| tool.is_strict) {
            return Ok(None);
        }
        if self.reply_start == ReplyStart::InAnswer {
            let problem = "a message that the assistant has begun cannot be held to a schema, a \
                           strict tool or a required tool";
            return Err(Error::invalid("messages", problem));
        }
        let outline = |tool: &&Tool| (is_loose && !tool.is_strict).then(|| tool.outline());
        let outlines: Vec<_> = tools.iter().map(outline).collect();
        let both = tools.iter().zip(&outlines);
        let tools: Vec<_> = both.map(|(tool, outline)| outline.as_ref().unwrap_or(tool)).collect();
        let mut rules = GrammarRules::default();
        let answer = match &constraints.schema {
            _ if !may_answer => AllowedAnswer::Forbidden,
            Some(schema) => {
                let schema = schema::prepare(schema, schema, true, &mut rules.budget);
                let schema = schema.map_err(|why| unenforceable("response_format", "", &why))?;
                AllowedAnswer::Json(json_rule(schema, true))
            }
            None => AllowedAnswer::Prose,
        };
        let repeats =
            !constraints.single_call && !matches!(constraints.choice, ToolChoice::Named(_));
        match (self.call_format, &self.markup.form) {
            (ToolCallFormat::Harmony, _) => self.harmony(&mut rules, &tools, answer)?,
            (_, Some(form)) => self.probed(&mut rules, form, &tools, answer, repeats)?,
            _ => self.tagged(&mut rules, &tools, answer, repeats)?,
        }
        Ok(Some(rules.text))
    }

    /// Returns the tools that `choice` allows.
    fn callable(&self, choice: &ToolChoice) -> Result<Vec<&Tool>> {
        let invalid = |problem: String| Error::invalid("tool_choice", problem);
        if *choice != ToolChoice::Auto && self.tools.is_empty() {
            return Err(invalid("a call is required, but there are no `tools`".into()));
        }
        let ToolChoice::Named(name) = choice else { return Ok(self.tools.iter().collect()) };
        let names: Vec<&str> = self.tools.iter().map(|tool| tool.name.as_str()).collect();
        let Some(tool) = self.tools.iter().find(|tool| tool.name == *name) else {
            let name = excerpt(name);
            return Err(invalid(format!("no tool is `{name}`; {}", suggestion(&name, &names))));
        };
        Ok(vec![tool])
    }

    /// Writes the grammar for the JSON, XML and Llama 3 formats.
    fn tagged(
        &self,
        rules: &mut GrammarRules,
        tools: &[&Tool],
        answer: AllowedAnswer,
        repeats: bool,
    ) -> Result<()> {
        let mut bodies = Vec::new();
        if let AllowedAnswer::Json(schema) = &answer {
            bodies.push(rules.rule(schema));
        }
        // What follows the first `<tool_call>` of a reply, in the forms that have that tag.
        let mut after_opener = None;
        if !tools.is_empty() {
            let calls = tools.iter().map(|tool| call(rules, self.call_format, tool));
            let calls: Vec<_> = calls.collect::<Result<_>>()?;
            let call = rules.rule(calls.join(" | "));
            let first = quoted(CALL);
            let next = quoted(&format!("\n{CALL}"));
            match (self.call_format, answer) {
                (ToolCallFormat::Llama3, AllowedAnswer::Prose) => {
                    bodies.push(format!(r"{call} | /\s*[^{{\s](?s:.*)/"))
                }
                (ToolCallFormat::Llama3, _) => bodies.push(call),
                (_, AllowedAnswer::Prose) => {
                    let prose = without(&format!("({CALL}|{FUNCTION})"));
                    let lead = rules.terminal(format!("{prose} {first}"));
                    let rest = rules.terminal(format!("{prose} & /(?s:.+)/"));
                    let body = format!("({lead} {call})* {rest}?");
                    after_opener = Some(format!("{call} {body}"));
                    bodies.push(body);
                }
                _ => {
                    let more = if repeats { format!("({next} {call})*") } else { String::new() };
                    bodies.push(format!("{first} {call} {more}"));
                    after_opener = Some(format!("{call} {more}"));
                }
            }
        }
        let body = format!("({})", bodies.join(" | "));
        let start = self.after_reasoning(rules, body, after_opener.map(|rest| (CALL, rest)));
        rules.start(start);
        Ok(())
    }

    /// Puts the reasoning before `body`. A call may end it too, since the parser takes a call
    /// before `</think>`, and so that call has to keep to its schema like any other. `calls` has the
    /// marker that opens a call, and the rule for what follows that marker.
    fn after_reasoning(
        &self,
        rules: &mut GrammarRules,
        body: String,
        calls: Option<(&str, String)>,
    ) -> String {
        let end_think = self.markup.end_think.as_str();
        let opener = match self.reply_start {
            ReplyStart::MayReason => quoted(&self.markup.think),
            ReplyStart::InReasoning => String::new(),
            ReplyStart::BeforeAnswer | ReplyStart::InAnswer => return body,
        };
        let ends = match &calls {
            Some((marker, _)) => format!("({}|{})", regex_for(end_think), regex_for(marker)),
            None => regex_for(end_think),
        };
        let mut reasoning =
            |end: &str| rules.terminal(format!("{opener} {} {}", without(&ends), quoted(end)));
        let optional = if self.reply_start == ReplyStart::MayReason { "?" } else { "" };
        let layout = if self.markup.form.is_some() { probed::LAYOUT } else { r"/\n{1,2}/?" };
        let closed = format!("{}{optional} {layout} {body}", reasoning(end_think));
        match calls {
            Some((marker, rest)) => format!("{closed} | {} {rest}", reasoning(marker)),
            None => closed,
        }
    }

    fn harmony(
        &self,
        rules: &mut GrammarRules,
        tools: &[&Tool],
        answer: AllowedAnswer,
    ) -> Result<()> {
        let control_token = |name: &str| match self.tokenizer.token_id(&format!("<|{name}|>")) {
            Some(id) => Ok(format!("<[{id}]>")),
            None => Err(Error::invalid("tokenizer", format!("Harmony's `<|{name}|>` is missing"))),
        };
        let channel = control_token("channel")?;
        let message = control_token("message")?;
        let constrain = control_token("constrain")?;
        let next = format!(r#"{} {} "assistant""#, control_token("end")?, control_token("start")?);
        let text = rules.terminal("/(?s:.+)/");

        let mut bodies = Vec::new();
        for tool in tools {
            let header = quoted(&format!("commentary to=functions.{} ", tool.name));
            let arguments = arguments_rule(rules, tool)?;
            bodies.push(format!(r#"{header} {constrain}? "json" {message} {arguments}"#));
        }
        bodies.extend(match answer {
            AllowedAnswer::Json(schema) => {
                let json = rules.rule(schema);
                Some(format!(r#""final" (" " {constrain} "json")? {message} {json}"#))
            }
            AllowedAnswer::Prose => Some(format!(r#""final" {message} {text}?"#)),
            AllowedAnswer::Forbidden => None,
        });
        let reasoning = format!(r#"{channel} "analysis" {message} {text}? {next}"#);
        rules.start(format!("({reasoning})? {channel} ({})", bodies.join(" | ")));
        Ok(())
    }
}

/// What may stand in place of a call.
enum AllowedAnswer {
    Forbidden,
    Prose,
    Json(String),
}

/// A grammar's definitions. Each gets a name, and equal ones share it.
#[derive(Default)]
struct GrammarRules {
    text: String,
    names: HashMap<(&'static str, String), String>,
    budget: SchemaBudget,
}

impl GrammarRules {
    fn rule(&mut self, body: impl AsRef<str>) -> String {
        self.define("rule", body.as_ref())
    }

    /// Defines a terminal, and returns its name. As one lexeme, it is far quicker to match than a
    /// rule.
    fn terminal(&mut self, body: impl AsRef<str>) -> String {
        self.define("TERMINAL", body.as_ref())
    }

    fn start(&mut self, body: String) {
        self.text += &format!("start: {body}\n");
    }

    fn define(&mut self, kind: &'static str, body: &str) -> String {
        let name = self.names.entry((kind, body.into())).or_insert_with(|| {
            let name = format!("{kind}_{}", self.text.len());
            self.text += &format!("{name}: {body}\n");
            name
        });
        name.clone()
    }
}

/// Returns the rule for what follows `<tool_call>`, or for Llama 3 the whole call.
fn call(rules: &mut GrammarRules, call_format: ToolCallFormat, tool: &Tool) -> Result<String> {
    let name = &tool.name;
    let (head, arguments, tail) = match call_format {
        ToolCallFormat::Xml => {
            let tail = format!("</function>\n{END_CALL}");
            (format!("\n<function={name}>\n"), xml_parameters(rules, tool)?, tail)
        }
        ToolCallFormat::Llama3 => {
            let head = format!(r#"{{"name": "{name}", "parameters": "#);
            (head, arguments_rule(rules, tool)?, "}".into())
        }
        ToolCallFormat::Json | ToolCallFormat::Harmony | ToolCallFormat::Probed => {
            let head = format!("\n{{\"name\": \"{name}\", \"arguments\": ");
            (head, arguments_rule(rules, tool)?, format!("}}\n{END_CALL}"))
        }
    };
    Ok(format!("{} {arguments} {}", quoted(&head), quoted(&tail)))
}

/// Returns each parameter's name, whether it is required, and its schema as the grammar takes it.
fn parameter_schemas<'a>(
    rules: &mut GrammarRules,
    tool: &'a Tool,
) -> Result<Vec<(&'a str, bool, Value)>> {
    let names = tool.parameter_names();
    let listed: Value = names.iter().map(|(name, _)| (*name, true)).collect();
    // The names count against the limits, as they do in the other forms.
    prepare(rules, &json!({"properties": listed}), tool)?;
    let with_schema = |(name, is_required)| {
        let written = tool.parameter(name);
        let schema = if written.is_object() { prepare(rules, written, tool)? } else { json!({}) };
        Ok((name, is_required, schema))
    };
    names.into_iter().map(with_schema).collect()
}

fn xml_parameters(rules: &mut GrammarRules, tool: &Tool) -> Result<String> {
    let end = quoted(&format!("{END_VALUE}\n"));
    let mut parameters = Vec::new();
    for (name, is_required, schema) in parameter_schemas(rules, tool)? {
        let value = if is_text(tool.parameter(name)) {
            rules.terminal(format!("({}) {end}", unquoted_text(&schema, END_VALUE)))
        } else {
            format!("{} {end}", rules.rule(json_rule(schema, tool.is_strict)))
        };
        let start = quoted(&format!("<parameter={name}>\n"));
        parameters.push(format!("({start} {value}){}", if is_required { "" } else { "?" }));
    }
    Ok(parameters.join(" "))
}

/// Returns the terminal for a string parameter that has no escapes, and that `closer` ends.
fn unquoted_text(schema: &Value, closer: &str) -> String {
    let options = items(&schema["enum"]).chain(schema.get("const")).filter_map(Value::as_str);
    let options: Vec<_> = options.map(quoted).collect();
    if !options.is_empty() {
        return options.join(" | ");
    }
    let least = schema["minLength"].as_u64().unwrap_or(0);
    let most = schema["maxLength"].as_u64().map_or(String::new(), |most| most.to_string());
    let mut text = format!("{} & /(?s:.{{{least},{most}}})/", without(&regex_for(closer)));
    if let Some(pattern) = schema["pattern"].as_str() {
        let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |x| ("", x));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (after, pattern) = anchored.map_or(("(?s:.*)", pattern), |rest| ("", rest));
        let pattern = pattern.replace(r"\/", "/").replace('/', r"\/").replace('\n', r"\n");
        text += &format!(" & /{before}(?:{pattern}){after}/");
    }
    text
}

fn arguments_rule(rules: &mut GrammarRules, tool: &Tool) -> Result<String> {
    let mut schema = tool.parameters.clone();
    // A schema allows keys that it does not list, but a function has no use for them.
    let lists = |name: &Value| name.as_str().is_some_and(|x| schema["properties"].get(x).is_some());
    let widening = ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"];
    if schema["properties"].is_object()
        && items(&schema["required"]).all(lists)
        && widening.iter().all(|key| schema.get(key).is_none())
    {
        schema["additionalProperties"] = false.into();
    }
    let schema = prepare(rules, &schema, tool)?;
    Ok(rules.rule(json_rule(schema, tool.is_strict)))
}

fn prepare(rules: &mut GrammarRules, schema: &Value, tool: &Tool) -> Result<Value> {
    let schema = schema::prepare(schema, &tool.parameters, tool.is_strict, &mut rules.budget);
    schema.map_err(|why| unenforceable("tools", &format!(" of `{}`", tool.name), &why))
}

fn unenforceable(field: &str, owner: &str, why: &str) -> Error {
    Error::invalid(field, format!("the schema{owner} cannot be enforced: {why}"))
}

/// Returns the rule for JSON that fits `schema`. Unless it is strict, a keyword that cannot be
/// enforced is passed over rather than refused.
fn json_rule(mut schema: Value, is_strict: bool) -> String {
    if let Some(keywords) = schema.as_object_mut() {
        let options = json!({"whitespace_pattern": JSON_SPACE, "lenient": !is_strict});
        keywords.insert("x-guidance".into(), options);
    }
    format!("%json {schema}")
}

/// Returns a terminal for any text in which the regular expression `pattern` does not occur.
fn without(pattern: &str) -> String {
    format!("(/(?s:.*)/ & ~/(?s:.*){}(?s:.*)/)", pattern.replace('/', r"\/").replace('\n', r"\n"))
}

/// Returns the regular expression that matches `text` alone.
fn regex_for(text: &str) -> String {
    fancy_regex::escape(text).into()
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
