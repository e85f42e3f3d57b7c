//! Finds the markers around a reply's reasoning and text.

use serde_json::{Value, json};

use super::{Probe, QUESTION, REASONING, TEXT, calls, message};
use crate::text::chat::markup::{END_THINK, Markup, THINK};
use crate::text::chat::pattern::{
    NAME, between, common_prefix, is_in_word, is_marker, marked_prefixes, markers, units,
};
use crate::text::tokenizer::Tokenizer;

/// The tags of models whose templates take reasoning only in a shape that clients do not send.
const UNSHOWN_TAGS: [(&str, &str); 2] =
    [("[THINK]", "[/THINK]"), ("<|inner_prefix|>", "<|inner_suffix|>")];
/// No more of what follows an answer is taken for its end. Some templates go on with instructions.
const MAX_CLOSER_UNITS: usize = 8;

/// How a template lays out the assistant's turn.
pub(super) struct Layout {
    pub markup: Markup,
    /// What stands between the question and every reply.
    turn_head: String,
    /// What follows the text of the last message.
    pub after_answer: String,
    /// What stands between an answer and the next question.
    pub between_turns: String,
}

impl Layout {
    pub fn new(probe: &Probe, tokenizer: &Tokenizer) -> Self {
        let prompt = |thinks: bool| {
            let variables = json!({"add_generation_prompt": true, "enable_thinking": thinks});
            probe.after_question(&[], variables)
        };
        let prompts = [prompt(true), prompt(false)];
        let plain = probe.reply(message(TEXT, &[])).unwrap_or_default();
        let (before_answer, after_answer) = plain.split_once(TEXT).unwrap_or_default();
        let reasoned = reasoned_reply(probe);
        let reasoned = reasoned.as_ref().and_then(|reply| reply.split_once(REASONING));
        let starts = prompts.iter().flatten().map(String::as_str).chain([before_answer]);
        let starts: Vec<&str> = starts.chain(reasoned.map(|(before, _)| before)).collect();
        let history = [message(TEXT, &[]), json!({"role": "user", "content": QUESTION})];
        let history = probe.after_question(&history, json!({})).unwrap_or_default();
        let mut layout = Self {
            markup: Markup::common(),
            turn_head: turn_head(&starts).into(),
            after_answer: after_answer.trim().into(),
            between_turns: between(&history, TEXT, QUESTION).unwrap_or_default().into(),
        };

        let prompt = prompts[0].as_deref().unwrap_or_default();
        let has = |tag: &str| probe.source().contains(tag);
        let shown = reasoned.and_then(|reply| layout.reasoning_tags(reply, prompt, before_answer));
        let unshown = UNSHOWN_TAGS.into_iter().find(|(opener, closer)| has(opener) && has(closer));
        if let Some((opener, closer)) = shown.or(unshown) {
            layout.markup.think = opener.into();
            layout.markup.end_think = closer.into();
        }
        layout.markup.thinks = shown.or(unshown).is_some()
            || has(THINK)
            || has(END_THINK)
            || tokenizer.token_id(THINK).is_some();
        layout.markup.end_think_opens_turn =
            layout.turn_head.trim_end().ends_with(&layout.markup.end_think)
                && !layout.turn_head.contains(&layout.markup.think)
                && layout.markup.end_think != END_THINK;

        let answer_opener = layout.answer_part(before_answer).trim();
        if markers(answer_opener).next().is_some() {
            layout.markup.answer_openers.push(answer_opener.into());
            layout.add_answer_closers();
        }
        layout
    }

    /// Returns the tags around reasoning, given the text on both sides of it in a sample.
    fn reasoning_tags<'a>(
        &self,
        (before, after): (&'a str, &'a str),
        prompt: &'a str,
        before_answer: &str,
    ) -> Option<(&'a str, &'a str)> {
        let gap = after.split(TEXT).next()?.split(NAME).next()?.trim();
        if gap.starts_with(END_THINK) {
            return Some((THINK, END_THINK));
        }
        let tag = first_tag(gap)?;
        let answer_opener = self.after_head(before_answer).trim();
        let is_own_message = !answer_opener.is_empty() && !answer_opener.contains(tag);
        let closer = gap.strip_suffix(answer_opener).filter(|_| is_own_message).unwrap_or(tag);
        // The opener may be in the generation prompt alone, or in every turn.
        let openers = [self.after_head(before).trim(), self.after_head(prompt).trim()];
        let opener = openers.into_iter().find(|text| !text.is_empty()).or(last_tag(before))?;
        let closer = closer.trim();
        (!closer.is_empty() && !opener.contains(closer)).then_some((opener, closer))
    }

    fn after_head<'a>(&self, reply: &'a str) -> &'a str {
        &reply[common_prefix(reply, &self.turn_head).len()..]
    }

    /// Returns the start of a sample reply without the turn's head, and without empty reasoning.
    pub fn answer_part<'a>(&self, start: &'a str) -> &'a str {
        let start = self.after_head(start);
        match start.split_once(&self.markup.end_think) {
            Some((_, rest)) => rest,
            None => start.trim_start().strip_prefix(&self.markup.think).unwrap_or(start),
        }
    }

    /// Takes what follows an answer for markup. The reply may stop at any of its markers.
    pub fn add_answer_closers(&mut self) {
        let closer: String = units(&self.after_answer).take(MAX_CLOSER_UNITS).collect();
        self.markup.answer_closers = marked_prefixes(&closer).map(String::from).collect();
    }
}

/// Returns a sample reply with reasoning. Some templates show that only before calls.
fn reasoned_reply(probe: &Probe) -> Option<String> {
    let render = |mut message: Value| {
        message["reasoning"] = REASONING.into();
        probe.reply(message).filter(|reply| reply.contains(REASONING))
    };
    render(message(TEXT, &[])).or_else(|| render(message("", &[calls::arguments()])))
}

/// Returns what all of `starts` begin with, short of a marker that a word completes.
fn turn_head<'a>(starts: &[&'a str]) -> &'a str {
    let head = starts.iter().fold(starts[0], |head, start| common_prefix(head, start));
    let splits_tag = starts.iter().all(|start| start[head.len()..].starts_with(is_in_word));
    let marker = units(head).last().filter(|unit| splits_tag && is_marker(unit));
    &head[..head.len() - marker.map_or(0, str::len)]
}

/// Returns the marker that `text` starts with, or a word between two, as in `<close>think<end>`.
fn first_tag(text: &str) -> Option<&str> {
    Some(&text[..tag_len(units(text))?])
}

fn last_tag(text: &str) -> Option<&str> {
    let text = text.trim_end();
    let units: Vec<&str> = units(text).collect();
    Some(&text[text.len() - tag_len(units.into_iter().rev())?..])
}

fn tag_len<'a>(mut units: impl Iterator<Item = &'a str>) -> Option<usize> {
    let first = units.next().filter(|unit| is_marker(unit))?;
    Some(match (units.next(), units.next()) {
        (Some(word), Some(last)) if word.starts_with(is_in_word) && is_marker(last) => {
            first.len() + word.len() + last.len()
        }
        _ => first.len(),
    })
}
