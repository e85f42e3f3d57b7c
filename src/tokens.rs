//! The iterator over the tokens of a reply.

use strata_core::Mode;
use strata_engine::{Generation, Sampled};
use strata_models::{TextStream, Tokenizer};

use crate::{Finish, Loop, Result, Timings};

/// One generated token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    pub id: u32,
    /// The whole characters that it completes, which may be none. A stop token has no text.
    pub text: String,
    /// The row that it was drawn from, before penalties, if [`crate::Options::logits`] is set.
    pub logits: Vec<f32>,
}

/// The reply to a prompt, a token at a time. It ends after an error, and may be dropped early.
pub struct Tokens<'a> {
    generation: Generation<'a>,
    stream: Option<TextStream>,
    seed: u64,
}

impl<'a> Tokens<'a> {
    pub(crate) fn new(
        generation: Generation<'a>,
        tokenizer: Option<&Tokenizer>,
        seed: u64,
    ) -> Self {
        Self { generation, stream: tokenizer.map(Tokenizer::stream), seed }
    }

    /// Returns the seed that gives these tokens again: the one in the settings, or the one drawn.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Returns the ids of the prompt.
    pub fn prompt(&self) -> &[u32] {
        self.generation.prompt()
    }

    /// Returns the ids of the tokens so far.
    pub fn ids(&self) -> &[u32] {
        self.generation.tokens()
    }

    /// Returns why it ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.generation.finish()
    }

    /// Returns the first place where the output has begun to repeat itself.
    pub fn found_loop(&self) -> Option<Loop> {
        self.generation.found_loop()
    }

    /// Returns the mode that the tokens are decoded in. It is eager if a recording has failed its
    /// check.
    pub fn mode(&self) -> Mode {
        self.generation.mode()
    }

    /// Returns the time taken so far, and how many drafts have been right.
    pub fn timings(&self) -> Timings {
        self.generation.timings()
    }

    /// Returns what the expert cache has done for the prompt, and since, if the model has one.
    pub fn experts(&self) -> Option<[crate::Activity; 2]> {
        self.generation.experts()
    }

    fn with_text(&mut self, Sampled { id, logits, .. }: Sampled) -> Token {
        let text = match (&mut self.stream, self.generation.finish()) {
            (None, _) => String::new(),
            (Some(stream), None) => stream.push(id),
            (Some(stream), Some(Finish::Stop)) => stream.finish(),
            (Some(stream), Some(_)) => stream.push(id) + &stream.finish(),
        };
        Token { id, text, logits }
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.generation.next()?.map(|sampled| self.with_text(sampled)))
    }
}
