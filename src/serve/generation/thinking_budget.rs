//! Ends a reply's reasoning once it has used up its budget of tokens.

use std::collections::VecDeque;

use strata_engine::Constraint;
use strata_models::{ChatPrompt, ReplyParser, Tokenizer};

use crate::serve::error::Result;
use crate::serve::request::fields::JsonFields;

/// A character has at most this many bytes after its first, each of which may be a token.
const MAX_CONTINUATION_BYTES: usize = 3;

/// Reads the budget under any of its names: Anthropic's, OpenRouter's, llama.cpp's and vLLM's. The
/// objects that hold the first two stay in `fields`. As in llama.cpp, -1 means no limit.
pub fn read(fields: &mut JsonFields) -> Result<Option<usize>> {
    let mut budget = None;
    for (object, key) in [("thinking", "budget_tokens"), ("reasoning", "max_tokens")] {
        if let Some(value) = fields.peek(object).get(key) {
            let only = serde_json::json!({key: value});
            budget = JsonFields::at(object.into(), only)?.integer(key, -1..=i32::MAX)?.or(budget);
        }
    }
    for key in ["thinking_budget_tokens", "thinking_token_budget"] {
        budget = fields.integer(key, -1..=i32::MAX)?.or(budget);
    }
    Ok(budget.and_then(|tokens| tokens.try_into().ok()))
}

/// A budget, and the tokens that close the reasoning when it is spent.
pub struct ThinkingBudget {
    tokens: usize,
    closers: Vec<Vec<u32>>,
    tokenizer: Tokenizer,
}

impl ThinkingBudget {
    /// Returns `None` if the reply to `prompt` cannot reason.
    pub fn new(
        tokens: usize,
        prompt: &ChatPrompt,
        tokenizer: &Tokenizer,
    ) -> strata_models::Result<Option<Self>> {
        let closers = prompt.reasoning_closers()?;
        Ok((!closers.is_empty()).then(|| Self { tokens, closers, tokenizer: tokenizer.clone() }))
    }

    /// Returns the constraint for one reply, which also keeps to `inner`.
    pub fn constraint(
        &self,
        parser: ReplyParser,
        inner: Option<Box<dyn Constraint>>,
    ) -> Box<dyn Constraint> {
        Box::new(BudgetConstraint {
            budget: self.tokens,
            spent: 0,
            closers: self.closers.iter().cloned().collect(),
            forced: VecDeque::new(),
            missing_bytes: 0,
            tokenizer: self.tokenizer.clone(),
            parser,
            inner,
        })
    }
}

/// Follows one reply, and allows nothing but the closer once the budget is spent.
struct BudgetConstraint {
    budget: usize,
    spent: usize,
    /// The closers that have not been used.
    closers: VecDeque<Vec<u32>>,
    /// The rest of the closer that is being written.
    forced: VecDeque<u32>,
    /// How many bytes the reply's last character still lacks.
    missing_bytes: u32,
    tokenizer: Tokenizer,
    parser: ReplyParser,
    inner: Option<Box<dyn Constraint>>,
}

impl BudgetConstraint {
    fn is_due(&self) -> bool {
        let grace = if self.missing_bytes > 0 { MAX_CONTINUATION_BYTES } else { 0 };
        self.spent >= self.budget + grace && self.parser.is_reasoning()
    }
}

impl Constraint for BudgetConstraint {
    fn allow(&mut self, mask: &mut [u32]) -> Result<bool, String> {
        let is_masked = self.inner.as_mut().map_or(Ok(false), |inner| inner.allow(mask))?;
        let allows = |id: u32| {
            mask.get(id as usize / 32)
                .is_some_and(|word| !is_masked || word & (1 << (id % 32)) != 0)
        };
        if self.forced.is_empty() && self.is_due() {
            let may_start = |closer: &Vec<u32>| closer.first().is_some_and(|&id| allows(id));
            if self.closers.front().is_some_and(may_start) {
                self.forced.extend(self.closers.pop_front().into_iter().flatten());
            }
        }
        let Some(id) = self.forced.front().copied().filter(|&id| allows(id)) else {
            self.forced.clear();
            return Ok(is_masked);
        };
        mask.fill(0);
        mask[id as usize / 32] = 1 << (id % 32);
        Ok(true)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.forced.pop_front();
        if !self.closers.is_empty() {
            self.spent += usize::from(self.parser.is_reasoning());
            self.parser.push(token);
            for byte in self.tokenizer.token_bytes(token) {
                self.missing_bytes = match byte.leading_ones() {
                    1 => self.missing_bytes.saturating_sub(1),
                    len => len.saturating_sub(1),
                };
            }
        }
        self.inner.as_mut().map_or(Ok(()), |inner| inner.accept(token))
    }
}
