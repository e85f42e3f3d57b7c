//! The grammar of a reply whose calls are in a [`CallForm`].
//!
//! The lexer never goes back, so texts that start alike are each written as one whole literal.

use serde_json::Value;

use super::{
    AllowedAnswer, GrammarRules, arguments_rule, json_rule, parameter_schemas, quoted, regex_for,
    unquoted_text, without,
};
use crate::error::Result;
use crate::text::chat::call_form::{
    ArgumentForm, CDATA, CallForm, LiteralForm, PairForm, VALUE_TYPES,
};
use crate::text::chat::pattern::{ID, INDEX, NAME, SLOTS, units};
use crate::text::chat::prompt::ChatPrompt;
use crate::text::chat::tools::{Tool, is_text};

/// The blank space that may stand before a part of the reply.
pub(super) const LAYOUT: &str = r"/[ \n]{1,4}/?";

const SINGLE_QUOTED: &str = r#"/'([^'\\\n]|\\[\\'"nrt])*'/"#;

impl ChatPrompt {
    pub(super) fn probed(
        &self,
        rules: &mut GrammarRules,
        form: &CallForm,
        tools: &[&Tool],
        answer: AllowedAnswer,
        repeats: bool,
    ) -> Result<()> {
        let markup = &self.markup;
        let openers = any_of(markup.answer_openers.iter().map(String::as_str));
        let mut bodies = Vec::new();
        if let AllowedAnswer::Json(schema) = &answer {
            let closers = any_of(markup.answer_closers.iter().map(String::as_str));
            let json = rules.rule(schema);
            bodies.push(format!("{} {json} {}", optional(&openers), optional(&closers)));
        }
        let mut after_trigger = None;
        if !tools.is_empty() {
            let calls = self.calls(rules, form, tools, repeats)?;
            let trigger = form.trigger.as_deref();
            match (answer, trigger) {
                (AllowedAnswer::Prose, Some(trigger)) => {
                    let (lead, prose) = prose_before(rules, trigger);
                    bodies.push(format!("{lead} {calls} | {prose}?"));
                }
                (AllowedAnswer::Prose, None) => {
                    let text = match &markup.preamble_closer {
                        Some(closer) => {
                            let (lead, prose) = prose_before(rules, closer);
                            format!("({lead} {LAYOUT} {calls}? | {prose}?)")
                        }
                        None => rules.terminal("/(?s:.+)/") + "?",
                    };
                    bodies.push(format!("{calls} | {openers} {text}"));
                }
                _ => {
                    // The prompt may already have opened the text.
                    let opener = markup.answer_openers.first().map_or("", String::as_str);
                    let rest = markup.empty_text.strip_prefix(opener).unwrap_or_default();
                    let empty_text = optional(&any_of([markup.empty_text.as_str(), rest]));
                    bodies.push(format!("{empty_text} {} {calls}", any_of(trigger)));
                }
            }
            after_trigger = trigger.map(|trigger| (trigger, calls));
        }
        let body = format!("({})", bodies.join(" | "));
        let start = self.after_reasoning(rules, body, after_trigger);
        rules.start(format!("{LAYOUT} ({start})"));
        Ok(())
    }

    /// Returns the rule for all the calls of a reply, from the end of the form's trigger.
    fn calls(
        &self,
        rules: &mut GrammarRules,
        form: &CallForm,
        tools: &[&Tool],
        repeats: bool,
    ) -> Result<String> {
        let opener = &form.opener[form.trigger.as_ref().map_or(0, String::len)..];
        let (before, after) = match &form.arguments {
            ArgumentForm::Object { before, after } => (before.as_str(), after.as_str()),
            _ => ("", ""),
        };
        let mut firsts = Vec::new();
        let mut others = Vec::new();
        for &tool in tools {
            let sorted = form.sorts_keys.then(|| {
                let mut sorted = tool.clone();
                sorted.parameters.sort_all_objects();
                sorted
            });
            let tool = sorted.as_ref().unwrap_or(tool);
            let arguments = match &form.arguments {
                ArgumentForm::Pairs(pairs) => pair_arguments(rules, pairs, tool)?,
                ArgumentForm::Literal(literal) => literal_arguments(rules, literal, tool)?,
                ArgumentForm::Json | ArgumentForm::Object { .. } => arguments_rule(rules, tool)?,
            };
            let head = [&form.head, before].concat().replace(NAME, &tool.name);
            let rest = format!("{arguments} {}", filled(rules, after));
            firsts.push(format!("{} {rest}", filled(rules, &[opener, &head].concat())));
            others.push(format!("{} {rest}", filled(rules, &head)));
        }
        let first = rules.rule(firsts.join(" | "));
        let more = match form.separator.as_deref().filter(|_| repeats) {
            Some(separator) => {
                format!("({} {})*", any_of([separator]), rules.rule(others.join(" | ")))
            }
            None => String::new(),
        };
        // The closer's last token may be one of the model's stop tokens, which is never text.
        let is_special = |unit: &&str| {
            self.tokenizer.token_id(unit).is_some_and(|id| self.tokenizer.is_special(id))
        };
        let last = units(&form.closer).last().filter(is_special).unwrap_or_default();
        let closer = match &form.closer[..form.closer.len() - last.len()] {
            "" => optional(&any_of([last])),
            short => any_of([form.closer.as_str(), short]),
        };
        Ok(rules.rule(format!("{first} {more} {closer}")))
    }
}

/// Returns the terminals for prose that ends with `marker`, and for prose without it.
fn prose_before(rules: &mut GrammarRules, marker: &str) -> (String, String) {
    let prose = without(&regex_for(marker));
    let lead = rules.terminal(format!("{prose} {}", quoted(marker)));
    (lead, rules.terminal(format!("{prose} & /(?s:.+)/")))
}

/// Returns the terminal for a pattern whose name has been filled in, or nothing if it is empty.
fn filled(rules: &mut GrammarRules, pattern: &str) -> String {
    if !pattern.contains(SLOTS) {
        return any_of([pattern]);
    }
    let piece = |piece: &str| match (piece.strip_suffix(ID), piece.strip_suffix(INDEX)) {
        (Some(text), _) => any_of([text]) + " /[a-zA-Z0-9_-]{1,40}/",
        (_, Some(text)) => any_of([text]) + " /[0-9]{1,4}/",
        _ => any_of([piece]),
    };
    rules.terminal(pattern.split_inclusive(SLOTS).map(piece).collect::<Vec<_>>().join(" "))
}

fn pair_arguments(rules: &mut GrammarRules, pairs: &PairForm, tool: &Tool) -> Result<String> {
    let end = quoted(&pairs.value_closer);
    let mut parameters = Vec::new();
    for (name, is_required, schema) in parameter_schemas(rules, tool)? {
        let written = tool.parameter(name);
        let (closers, value) = if is_text(written) {
            let mut text = unquoted_text(&schema, pairs.value_closer.trim());
            if pairs.has_cdata {
                let plain = without(&regex_for(CDATA[0]));
                let [opener, closer] = CDATA.map(quoted);
                text = format!("({text}) & {plain} | {opener} ({text}) {closer}");
            }
            (&pairs.key_closers[..1], rules.terminal(format!("({text}) {end}")))
        } else {
            let kind = written["type"].as_str().map(|x| if x == "integer" { "number" } else { x });
            let index = VALUE_TYPES.iter().position(|name| Some(*name) == kind);
            let closers = index.map_or(&pairs.key_closers[1..], |at| &pairs.key_closers[at..=at]);
            (closers, format!("{} {end}", rules.rule(json_rule(schema, tool.is_strict))))
        };
        let keys: Vec<_> = closers.iter().map(|x| [&pairs.key_opener, name, x].concat()).collect();
        let key = any_of(keys.iter().map(String::as_str));
        parameters.push(format!("({key} {value}){}", if is_required { "" } else { "?" }));
    }
    Ok(parameters.join(" "))
}

/// Returns the rule for arguments in brackets. A value is JSON, unless it is a string and the form
/// has its own quote.
fn literal_arguments(rules: &mut GrammarRules, form: &LiteralForm, tool: &Tool) -> Result<String> {
    let [opener, closer] = form.brackets.map(|bracket| quoted(&bracket.to_string()));
    let comma = quoted(&form.comma);
    // The rules for the parameters from here on, with none before them and with some.
    let mut as_first = closer.clone();
    let mut as_later = closer;
    for (name, is_required, schema) in parameter_schemas(rules, tool)?.into_iter().rev() {
        let value = match form.raw_quote.as_ref().filter(|_| is_text(tool.parameter(name))) {
            Some(quote) => {
                let text = unquoted_text(&schema, quote);
                rules.terminal(format!("{0} ({text}) {0}", quoted(quote)))
            }
            None if form.raw_quote.is_none() && is_any_string(&schema) => {
                format!("({SINGLE_QUOTED} | {})", rules.rule(json_rule(schema, tool.is_strict)))
            }
            None => rules.rule(json_rule(schema, tool.is_strict)),
        };
        let key = Value::from(format!("{name}{}", form.assignment));
        let given = format!("{key} {value} {as_later}");
        let or = |rest: &str| if is_required { String::new() } else { format!(" | {rest}") };
        as_first = rules.rule(format!("{given}{}", or(&as_first)));
        as_later = rules.rule(format!("{comma} {given}{}", or(&as_later)));
    }
    Ok(format!("{opener} {as_first}"))
}

fn is_any_string(schema: &Value) -> bool {
    let is_neutral = |key: &String| ["type", "description", "title"].contains(&key.as_str());
    schema["type"] == "string" && schema.as_object().is_some_and(|all| all.keys().all(is_neutral))
}

/// Returns the choice among those of `texts` that are not empty, or nothing if there are none.
fn any_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut options: Vec<_> = texts.into_iter().filter(|x| !x.is_empty()).map(quoted).collect();
    options.dedup();
    if options.len() > 1 { format!("({})", options.join(" | ")) } else { options.concat() }
}

fn optional(rule: &str) -> String {
    if rule.is_empty() { String::new() } else { format!("{rule}?") }
}
