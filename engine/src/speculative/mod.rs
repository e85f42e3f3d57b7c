//! Guesses the next tokens, so that one step can check several.
//!
//! A guess is accepted if it is the token that the sampler draws there anyway, so drafts never
//! change the output. How many to make follows from the tokens so far, and never from a clock.

mod mtp;
mod suffix;

use strata_core::{DeviceKind, Op};
use strata_models::{Checkpoint, Draft};

use crate::{Config, Engine, Error, Result};
pub(crate) use mtp::{Guess, HeadPart};
use suffix::Suffixes;

/// Up to this many rows, a kernel gives each row the bits that it would have alone.
pub(crate) const MAX_ROWS: usize = 8;
/// With recurrent state, each drafted token takes a slot.
const USUAL_RECURRENT_LENGTH: usize = 3;

// Costs are in plain decode steps.
/// A step with drafts cannot be queued ahead, and the chances are only estimates.
const CHECK_COST: f32 = 0.2;
const HEAD_COST: f32 = 0.08;

/// The shortest match of each class, and how often the token after such a match is right at first.
const CLASSES: [(usize, f32); 6] = [(2, 0.2), (3, 0.3), (4, 0.45), (6, 0.6), (8, 0.75), (16, 0.9)];
const HEAD_CHANCE: f32 = 0.7;
/// Each further guess of the head rests on its own last one, and is this much less sure.
const HEAD_FADE: f32 = 0.9;

/// Where an engine's drafts come from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drafts {
    pub by_suffix: bool,
    /// The width of the rows that the draft head takes, if it is used.
    pub head: Option<usize>,
    /// The most tokens for one sequence in one step, or 0.
    pub length: usize,
    /// What one more row adds to a step, if the user knows.
    row_cost: Option<f32>,
}

impl Drafts {
    pub fn new(model: &Checkpoint, config: &Config, is_recurrent: bool) -> Result<Self> {
        let source = config.draft.unwrap_or(Draft::None);
        let head = model.draft_width().filter(|_| matches!(source, Draft::Mtp | Draft::Auto));
        let usual = if is_recurrent { USUAL_RECURRENT_LENGTH } else { MAX_ROWS - 1 };
        let length = config.draft_length.unwrap_or(usual);
        let problem = if source == Draft::Mtp && head.is_none() {
            "the model has no multi-token-prediction head; give one with --draft-weights, or use \
             --draft suffix"
                .into()
        } else if !(1..MAX_ROWS).contains(&length) {
            format!("draft_length must be from 1 to {}, not {length}", MAX_ROWS - 1)
        } else {
            let by_suffix = matches!(source, Draft::Suffix | Draft::Auto);
            return Ok(Self {
                by_suffix,
                row_cost: config.draft_cost,
                head,
                length: if source == Draft::None { 0 } else { length },
            });
        };
        Err(Error::Input(problem))
    }
}

/// How often a kind of guess has been right of late.
#[derive(Clone, Copy)]
struct Odds {
    hits: f32,
    tries: f32,
}

impl Odds {
    fn new(chance: f32) -> Self {
        Self { hits: 4.0 * chance, tries: 4.0 }
    }

    fn note(&mut self, is_hit: bool) {
        self.hits = 0.97 * self.hits + f32::from(u8::from(is_hit));
        self.tries = 0.97 * self.tries + 1.0;
    }

    fn chance(self) -> f32 {
        self.hits / self.tries
    }
}

pub(crate) enum Proposal {
    Tokens(Vec<u32>),
    /// This many from the draft head, the first of which it has made.
    Head(Guess, usize),
}

/// The drafts of one request. Every guess is scored, drafted or not, so it learns at no cost that
/// drafts have begun to pay.
pub(crate) struct Drafter {
    suffixes: Option<Suffixes>,
    suffix_odds: [Odds; CLASSES.len()],
    /// The head's guess at the next token.
    pub guess: Option<Guess>,
    head_odds: Odds,
    /// What one more row adds to a step.
    row_cost: f32,
}

impl Drafter {
    pub fn new(engine: &Engine, prompt: &[u32]) -> Self {
        let mut suffixes = engine.layout().drafts.by_suffix.then(Suffixes::default);
        suffixes.iter_mut().for_each(|suffixes| suffixes.update(prompt));
        Self {
            suffixes,
            suffix_odds: CLASSES.map(|(_, chance)| Odds::new(chance)),
            guess: None,
            head_odds: Odds::new(HEAD_CHANCE),
            row_cost: engine.layout().drafts.row_cost.unwrap_or_else(|| row_cost(engine)),
        }
    }

    /// Hears of the sequence after each new token.
    pub fn push(&mut self, tokens: &[u32]) {
        let token = tokens[tokens.len() - 1];
        if let Some(guess) = self.guess.take() {
            self.head_odds.note(guess.token == token);
        }
        if let Some(suffixes) = &mut self.suffixes {
            if let Some(found) = suffixes.found {
                self.suffix_odds[class(found.len)].note(tokens[found.next] == token);
            }
            suffixes.update(tokens);
        }
    }

    /// Whether to wait for the token that is on its way, because drafts are likely to follow it.
    pub fn is_promising(&self, most: usize) -> bool {
        self.by_suffix(most).0 > 0
    }

    /// Up to `most` tokens, as many as are likely to pay.
    pub fn propose(&self, tokens: &[u32], most: usize) -> Proposal {
        let chances = (0..).map(|depth| self.head_odds.chance() * HEAD_FADE.powi(depth));
        let (by_head, by_suffix) = (self.best(chances.take(most), HEAD_COST), self.by_suffix(most));
        match (&self.guess, &self.suffixes) {
            (Some(guess), _) if by_head.1 > by_suffix.1 => Proposal::Head(guess.clone(), by_head.0),
            (_, Some(suffixes)) => Proposal::Tokens(suffixes.guess(tokens, by_suffix.0)),
            _ => Proposal::Tokens(Vec::new()),
        }
    }

    fn by_suffix(&self, most: usize) -> (usize, f32) {
        let found = self.suffixes.as_ref().and_then(|suffixes| suffixes.found);
        let lens = found.map_or(0..0, |found| found.len..found.len + most);
        self.best(lens.map(|len| self.suffix_odds[class(len)].chance()), 0.0)
    }

    /// How many guesses with these chances give the most tokens for their cost, and that ratio.
    fn best(&self, chances: impl Iterator<Item = f32>, guess_cost: f32) -> (usize, f32) {
        let (mut best, mut reached, mut expected) = ((0, 1.0), 1.0, 1.0);
        for (count, chance) in (1_usize..).zip(chances) {
            reached *= chance;
            expected += reached;
            // Rows that only fill the bucket cost as much as the others.
            let rows = ((count + 1).next_power_of_two() - 1) as f32;
            let cost = 1.0 + CHECK_COST + self.row_cost * rows + guess_cost * (count - 1) as f32;
            best = if expected / cost > best.1 { (count, expected / cost) } else { best };
        }
        best
    }
}

fn class(len: usize) -> usize {
    CLASSES.iter().rposition(|&(shortest, _)| len >= shortest).unwrap_or(0)
}

/// Rows share the reading of weights, but not arithmetic, and seldom their experts.
fn row_cost(engine: &Engine) -> f32 {
    let has_experts =
        engine.graph().nodes().iter().any(|x| matches!(x.op, Op::ExpertMatMul { .. }));
    let arithmetic = match engine.device().info().kind {
        DeviceKind::Discrete | DeviceKind::Integrated => 0.15,
        DeviceKind::Software | DeviceKind::Cpu => 0.4,
    };
    arithmetic + if has_experts { 0.15 } else { 0.0 }
}
