//! Finds the token with which a template ends the assistant's turn.

use serde_json::{Value, json};

use super::{Chat, ChatTemplate};
use crate::text::tokenizer::Tokenizer;

const REASONING: &str = "(sample reasoning)";
const ANSWER: &str = "(sample answer)";
const ARGUMENT: &str = "(sample argument)";

impl ChatTemplate {
    /// Returns the added token that follows an answer. It is `None` if that token also stands
    /// between the parts of a turn, as Harmony's `<|end|>` does after reasoning.
    pub(crate) fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let question = json!({"role": "user", "content": "Hello."});
        let render = |rest: &[Value]| {
            let messages = std::iter::once(&question).chain(rest).cloned().collect();
            let mut chat = Chat { messages, ..Chat::default() };
            chat.variables.insert("add_generation_prompt".into(), false.into());
            self.render(&chat).ok()
        };
        let prompt = render(&[json!({"role": "assistant", "content": ANSWER}), question.clone()])?;
        let after = prompt.split_once(ANSWER)?.1.trim_start();
        let following = tokenizer.added_tokens().filter(|token| after.starts_with(token));
        let token = following.max_by_key(|token| token.len())?;

        let function = json!({"name": "sample", "arguments": {"text": ARGUMENT}});
        let calls = json!([{"id": "123456789", "type": "function", "function": function}]);
        let turns = [
            json!({"role": "assistant", "reasoning": REASONING, "content": ANSWER}),
            json!({"role": "assistant", "reasoning": REASONING, "tool_calls": calls}),
            json!({"role": "assistant", "content": ANSWER, "tool_calls": calls}),
        ];
        let is_within_turn = |prompt: String| {
            let offsets = || [REASONING, ANSWER, ARGUMENT].into_iter().flat_map(|x| prompt.find(x));
            prompt[offsets().min().unwrap_or(0)..offsets().max().unwrap_or(0)].contains(token)
        };
        let mut prompts = turns.into_iter().filter_map(|turn| render(&[turn]));
        tokenizer.token_id(token).filter(|_| !prompts.any(is_within_turn))
    }
}
