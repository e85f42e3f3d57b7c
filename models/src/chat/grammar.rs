//! The replies that a request allows, as a grammar in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::dialect::{Form, Opening, Turn};
use super::reply::{CALL, END_CALL, END_THINK, THINK};
use super::tools::{Tool, is_text, items};
use crate::error::{Error, Result, excerpt, suggestion};

/// Room for any usual layout, but not for a model that would write blank space for ever.
const JSON_SPACE: &str = r" |\n[ \t]{0,24}";

/// Whether the model has to call a tool.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// What a reply has to be.
#[derive(Clone, Debug, Default)]
pub struct Demands {
    /// Whether it has to call a tool.
    pub choice: ToolChoice,
    /// Whether it ends with its first call.
    pub single_call: bool,
    /// The JSON schema of an answer that calls no tool.
    pub schema: Option<Value>,
}

impl Turn {
    /// `None` where any reply will do. Reasoning is left free, and comes before the rest.
    pub fn grammar(&self, demands: &Demands) -> Result<Option<String>> {
        let tools = self.callable(&demands.choice)?;
        let may_answer = demands.choice == ToolChoice::Auto;
        if may_answer && demands.schema.is_none() && !tools.iter().any(|tool| tool.is_strict) {
            return Ok(None);
        }
        if self.opening == Opening::InAnswer {
            let problem = "a message that the assistant has begun cannot be held to a schema, a \
                           strict tool or a required tool";
            return Err(Error::invalid("messages", problem));
        }
        let mut rules = Rules(String::new());
        let answer = match &demands.schema {
            _ if !may_answer => Answer::Forbidden,
            Some(schema) => Answer::Json(json_rule(schema.clone(), true)),
            None => Answer::Prose,
        };
        let repeats = !demands.single_call && !matches!(demands.choice, ToolChoice::Named(_));
        match self.form {
            Form::Harmony => self.harmony(&mut rules, &tools, answer)?,
            _ => self.tagged(&mut rules, &tools, answer, repeats),
        }
        Ok(Some(rules.0))
    }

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

    fn tagged(&self, rules: &mut Rules, tools: &[&Tool], answer: Answer, repeats: bool) {
        let thought = format!("{} {}", without(END_THINK), quoted(END_THINK));
        let thought = match self.opening {
            Opening::MayThink => rules.terminal(format!("{} {thought}", quoted(THINK))) + "?",
            Opening::InThought => rules.terminal(thought),
            Opening::BeforeAnswer | Opening::InAnswer => String::new(),
        };
        let gap = if thought.is_empty() { "" } else { r"/\n{1,2}/?" };

        let mut bodies = Vec::new();
        if let Answer::Json(schema) = &answer {
            bodies.push(rules.rule(schema));
        }
        if !tools.is_empty() {
            let calls: Vec<_> = tools.iter().map(|tool| call(rules, self.form, tool)).collect();
            let call = rules.rule(calls.join(" | "));
            let (first, next) = (quoted(CALL), quoted(&format!("\n{CALL}")));
            bodies.push(match (self.form, answer) {
                (Form::Llama3, Answer::Prose) => format!(r"{call} | /\s*[^{{\s](?s:.*)/"),
                (Form::Llama3, _) => call,
                (_, Answer::Prose) => {
                    let prose = without(&format!("({CALL}|<function=)"));
                    let lead = rules.terminal(format!("{prose} {first}"));
                    let rest = rules.terminal(format!("{prose} & /(?s:.+)/"));
                    format!("({lead} {call})* {rest}?")
                }
                _ if repeats => format!("{first} {call} ({next} {call})*"),
                _ => format!("{first} {call}"),
            });
        }
        rules.start(format!("{thought} {gap} ({})", bodies.join(" | ")));
    }

    fn harmony(&self, rules: &mut Rules, tools: &[&Tool], answer: Answer) -> Result<()> {
        let mark = |name: &str| match self.tokenizer.token_id(&format!("<|{name}|>")) {
            Some(id) => Ok(format!("<[{id}]>")),
            None => Err(Error::invalid("tokenizer", format!("Harmony's `<|{name}|>` is missing"))),
        };
        let (channel, message, constrain) =
            (mark("channel")?, mark("message")?, mark("constrain")?);
        let next = format!(r#"{} {} "assistant""#, mark("end")?, mark("start")?);
        let text = rules.terminal("/(?s:.+)/");

        let mut bodies = Vec::new();
        for tool in tools {
            let header = quoted(&format!("commentary to=functions.{} ", tool.name));
            let arguments = rules.rule(arguments_rule(tool));
            bodies.push(format!(r#"{header} {constrain}? "json" {message} {arguments}"#));
        }
        bodies.extend(match answer {
            Answer::Json(schema) => {
                let json = rules.rule(schema);
                Some(format!(r#""final" (" " {constrain} "json")? {message} {json}"#))
            }
            Answer::Prose => Some(format!(r#""final" {message} {text}?"#)),
            Answer::Forbidden => None,
        });
        let thought = format!(r#"{channel} "analysis" {message} {text}? {next}"#);
        rules.start(format!("({thought})? {channel} ({})", bodies.join(" | ")));
        Ok(())
    }
}

/// What may stand in place of a call.
enum Answer {
    Forbidden,
    Prose,
    Json(String),
}

/// Each definition gets a name of its own.
struct Rules(String);

impl Rules {
    fn rule(&mut self, body: impl AsRef<str>) -> String {
        self.define(format!("rule_{}", self.0.len()), body.as_ref())
    }

    /// One lexeme, which is far quicker to match than a rule.
    fn terminal(&mut self, body: impl AsRef<str>) -> String {
        self.define(format!("TERMINAL_{}", self.0.len()), body.as_ref())
    }

    fn start(&mut self, body: String) {
        self.define("start".into(), &body);
    }

    fn define(&mut self, name: String, body: &str) -> String {
        self.0 += &format!("{name}: {body}\n");
        name
    }
}

/// What follows `<tool_call>`, or for Llama 3 the whole call.
fn call(rules: &mut Rules, form: Form, tool: &Tool) -> String {
    let name = &tool.name;
    let (head, arguments, tail) = match form {
        Form::Xml => {
            let tail = format!("</function>\n{END_CALL}");
            (format!("\n<function={name}>\n"), xml_parameters(rules, tool), tail)
        }
        Form::Llama3 => {
            let head = format!(r#"{{"name": "{name}", "parameters": "#);
            (head, rules.rule(arguments_rule(tool)), "}".into())
        }
        Form::Json | Form::Harmony => {
            let head = format!("\n{{\"name\": \"{name}\", \"arguments\": ");
            (head, rules.rule(arguments_rule(tool)), format!("}}\n{END_CALL}"))
        }
    };
    format!("{} {arguments} {}", quoted(&head), quoted(&tail))
}

fn xml_parameters(rules: &mut Rules, tool: &Tool) -> String {
    let end = quoted("\n</parameter>\n");
    let parameters = tool.parameter_names().into_iter().map(|(name, is_required)| {
        let schema = tool.parameter(name);
        let value = if is_text(schema) {
            rules.terminal(format!("({}) {end}", unquoted_text(schema)))
        } else {
            let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
            for key in ["$defs", "definitions"] {
                if let Some(definitions) = tool.parameters.get(key) {
                    schema[key] = definitions.clone();
                }
            }
            format!("{} {end}", rules.rule(json_rule(schema, tool.is_strict)))
        };
        let start = quoted(&format!("<parameter={name}>\n"));
        format!("({start} {value}){}", if is_required { "" } else { "?" })
    });
    parameters.collect::<Vec<_>>().join(" ")
}

fn unquoted_text(schema: &Value) -> String {
    let options = items(&schema["enum"]).chain(schema.get("const")).filter_map(Value::as_str);
    let options: Vec<_> = options.map(quoted).collect();
    if !options.is_empty() {
        return options.join(" | ");
    }
    let least = schema["minLength"].as_u64().unwrap_or(0);
    let most = schema["maxLength"].as_u64().map_or(String::new(), |most| most.to_string());
    let mut text = format!("{} & /(?s:.{{{least},{most}}})/", without("</parameter>"));
    if let Some(pattern) = schema["pattern"].as_str() {
        let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |x| ("", x));
        let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (after, pattern) = anchored.map_or(("(?s:.*)", pattern), |rest| ("", rest));
        let pattern = pattern.replace(r"\/", "/").replace('/', r"\/").replace('\n', r"\n");
        text += &format!(" & /{before}(?:{pattern}){after}/");
    }
    text
}

fn arguments_rule(tool: &Tool) -> String {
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
    json_rule(schema, tool.is_strict)
}

/// Unless it is strict, a keyword that cannot be enforced is passed over rather than refused.
fn json_rule(mut schema: Value, is_strict: bool) -> String {
    if let Some(keywords) = schema.as_object_mut() {
        let options = json!({"whitespace_pattern": JSON_SPACE, "lenient": !is_strict});
        keywords.insert("x-guidance".into(), options);
    }
    format!("%json {schema}")
}

/// Any text in which the regular expression `pattern` does not occur.
fn without(pattern: &str) -> String {
    format!("(/(?s:.*)/ & ~/(?s:.*){}(?s:.*)/)", pattern.replace('/', r"\/"))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
