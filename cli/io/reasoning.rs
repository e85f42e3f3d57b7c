//! Shows a model's reasoning dimmed on a terminal.

use std::io::{self, IsTerminal, Write};

use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::Style;
use strata_graph::Chat;
use strata_models::{ChatFormat, Checkpoint, ReplyParser, ReplyPart};

use crate::failure::{Failure, Result};

const DIM: Style = Style::new().dimmed();

/// What it takes to tell a model's reasoning from its answer.
pub struct ReasoningStyle(ChatFormat);

impl ReasoningStyle {
    /// Returns `None` if stdout is not a terminal, or if `NO_COLOR` or `TERM` rules styles out.
    pub fn for_stdout(checkpoint: &Checkpoint) -> Option<Self> {
        if !io::stdout().is_terminal() || AutoStream::choice(&io::stdout()) == ColorChoice::Never {
            return None;
        }
        let parts = checkpoint.chat_template().zip(checkpoint.tokenizer());
        parts.map(|(template, tokenizer)| Self(ChatFormat::new(template, tokenizer)))
    }

    /// Returns the printer of the reply to `chat`, unless the template refuses it.
    pub fn printer(&self, chat: &Chat) -> Option<ReasoningPrinter> {
        let parser = self.0.prompt(chat.clone()).ok()?.parser();
        Some(ReasoningPrinter { parser, is_after_reasoning: false })
    }
}

/// Prints one reply: the reasoning dimmed and without its tags, a blank line, and the answer.
pub struct ReasoningPrinter {
    parser: ReplyParser,
    is_after_reasoning: bool,
}

impl ReasoningPrinter {
    pub fn push(&mut self, id: u32) -> Result {
        let parts = self.parser.push(id);
        self.print(parts).map_err(Failure::writing("the output"))
    }

    /// Prints what was held back because it might have become a tag.
    pub fn finish(mut self) -> Result {
        let parts = self.parser.finish_cut();
        self.print(parts).map_err(Failure::writing("the output"))
    }

    fn print(&mut self, parts: Vec<ReplyPart>) -> io::Result<()> {
        let mut stdout = anstream::stdout().lock();
        for part in parts {
            match part {
                // Each piece ends its own style, so that no exit leaves the terminal dimmed.
                ReplyPart::Reasoning(text) => {
                    write!(stdout, "{DIM}{text}{DIM:#}")?;
                    self.is_after_reasoning = true;
                }
                ReplyPart::Text(text) | ReplyPart::Call(text) | ReplyPart::Arguments(text) => {
                    let gap = if self.is_after_reasoning { "\n\n" } else { "" };
                    write!(stdout, "{gap}{text}")?;
                    self.is_after_reasoning = false;
                }
            }
        }
        stdout.flush()
    }
}
