//! Decides how many tokens a request drafts, and from which source.

use super::costs::DraftCosts;
use super::mtp::MtpDraft;
use super::suffix::SuffixIndex;
use crate::Engine;

/// The classes of suffix matches: the shortest length of each, and its initial acceptance rate.
const CLASSES: [(usize, f32); 6] = [(2, 0.2), (3, 0.3), (4, 0.45), (6, 0.6), (8, 0.75), (16, 0.9)];
/// The initial acceptance rate of the MTP head.
const MTP_CHANCE: f32 = 0.7;
/// Each further MTP draft rests on the one before, so its chance is multiplied by this.
const MTP_DECAY: f32 = 0.9;
/// The tokens of the first pause of an MTP head that does not pay, and of the longest.
const FIRST_PAUSE: usize = 16;
const LONGEST_PAUSE: usize = 256;
/// The most tries that still count after a pause, so that a few hits can end the pauses.
const TRIES_AFTER_PAUSE: f32 = 8.0;

/// A moving average of how often one kind of draft has been right.
#[derive(Clone, Copy)]
struct AcceptanceRate {
    hits: f32,
    tries: f32,
}

impl AcceptanceRate {
    fn new(chance: f32, tries: f32) -> Self {
        Self { hits: tries * chance, tries }
    }

    fn record(&mut self, is_hit: bool) {
        self.hits = 0.97 * self.hits + f32::from(u8::from(is_hit));
        self.tries = 0.97 * self.tries + 1.0;
    }

    fn chance(self) -> f32 {
        self.hits / self.tries
    }

    /// Returns the highest chance that the tries so far leave likely: two standard errors more.
    fn best_chance(self) -> f32 {
        (self.chance() + self.tries.sqrt().recip()).min(1.0)
    }
}

/// The drafts that a [`Drafter`] proposes for the next step.
pub(crate) enum Proposal {
    /// These tokens, from a suffix match. There may be none.
    Tokens(Vec<u32>),
    /// This many tokens from the MTP head, which has already made the first.
    Mtp(MtpDraft, usize),
}

/// The drafting state of one request.
///
/// Each source's next draft is scored against the real token, whether or not it was verified in a
/// step. So the drafter learns at no cost when drafts have begun to pay. Only the MTP head takes
/// time to draft, so it pauses for longer and longer while it clearly does not pay.
pub(crate) struct Drafter {
    suffixes: Option<SuffixIndex>,
    suffix_rates: [AcceptanceRate; CLASSES.len()],
    /// The MTP head's draft of the next token.
    pub mtp_draft: Option<MtpDraft>,
    mtp_rate: AcceptanceRate,
    /// The tokens until the MTP head runs again, or `None` if the engine has no head.
    pause: Option<usize>,
    next_pause: usize,
    costs: DraftCosts,
}

impl Drafter {
    pub fn new(engine: &Engine, prompt: &[u32]) -> Self {
        let mut suffixes = engine.layout().drafts.by_suffix.then(SuffixIndex::default);
        suffixes.iter_mut().for_each(|suffixes| suffixes.update(prompt));
        Self {
            suffixes,
            suffix_rates: CLASSES.map(|(_, chance)| AcceptanceRate::new(chance, 4.0)),
            mtp_draft: None,
            mtp_rate: AcceptanceRate::new(MTP_CHANCE, 2.0),
            pause: engine.layout().drafts.mtp_hidden_size.map(|_| 0),
            next_pause: FIRST_PAUSE,
            costs: DraftCosts::new(engine),
        }
    }

    /// Returns whether the MTP head should follow the next step.
    pub fn uses_head(&self) -> bool {
        self.pause == Some(0)
    }

    /// Counts the expert cache's misses since the last decode step, which make rows dearer.
    pub fn count_misses(&mut self, engine: &Engine) {
        self.costs.count(engine.activity());
    }

    /// Scores the drafts against the newest of `tokens`. It is called after each new token.
    pub fn push(&mut self, tokens: &[u32]) {
        let token = tokens[tokens.len() - 1];
        self.pause = self.pause.map(|left| left.saturating_sub(1));
        if let Some(mtp_draft) = self.mtp_draft.take() {
            self.score_head(mtp_draft.token == token);
        }
        if let Some(suffixes) = &mut self.suffixes {
            if let Some(found) = suffixes.found {
                self.suffix_rates[class(found.len)].record(tokens[found.next] == token);
            }
            suffixes.update(tokens);
        }
    }

    /// Records a draft of the MTP head, and pauses the head if it cannot be expected to pay.
    fn score_head(&mut self, is_hit: bool) {
        self.mtp_rate.record(is_hit);
        let cost = self.step_cost(1) + self.costs.head();
        if 1.0 + self.mtp_rate.chance() > cost {
            self.next_pause = FIRST_PAUSE;
        } else if !is_hit && self.uses_head() && 1.0 + self.mtp_rate.best_chance() < cost {
            self.pause = Some(self.next_pause);
            self.next_pause = (2 * self.next_pause).min(LONGEST_PAUSE);
            let tries = self.mtp_rate.tries.min(TRIES_AFTER_PAUSE);
            self.mtp_rate = AcceptanceRate::new(self.mtp_rate.chance(), tries);
        }
    }

    /// Returns the cost of a step that verifies `count` drafts, in plain steps.
    fn step_cost(&self, count: usize) -> f32 {
        1.0 + self.costs.verify + self.costs.rows((count + 1).next_power_of_two() - 1, count)
    }

    /// Returns whether drafts are likely to follow the token in flight, so that it is worth waiting
    /// for that token.
    pub fn is_promising(&self, most: usize) -> bool {
        self.suffix_length(most).0 > 0
    }

    /// Proposes as many drafts as are likely to pay, up to `most`.
    pub fn propose(&self, tokens: &[u32], most: usize) -> Proposal {
        let chances = (0..).map(|depth| self.mtp_rate.chance() * MTP_DECAY.powi(depth));
        let by_mtp = self.best_length(chances.take(most), self.costs.head());
        let by_suffix = self.suffix_length(most);
        match (&self.mtp_draft, &self.suffixes) {
            (Some(mtp_draft), _) if by_mtp.1 > by_suffix.1 => {
                Proposal::Mtp(mtp_draft.clone(), by_mtp.0)
            }
            (_, Some(suffixes)) => Proposal::Tokens(suffixes.draft(tokens, by_suffix.0)),
            _ => Proposal::Tokens(Vec::new()),
        }
    }

    /// Returns [`Self::best_length`] for drafts from the present suffix match.
    fn suffix_length(&self, most: usize) -> (usize, f32) {
        let found = self.suffixes.as_ref().and_then(|suffixes| suffixes.found);
        let lens = found.map_or(0..0, |found| found.len..found.len + most);
        self.best_length(lens.map(|len| self.suffix_rates[class(len)].chance()), 0.0)
    }

    /// Returns how many drafts with these chances give the most tokens for their cost, and that
    /// ratio.
    fn best_length(&self, chances: impl Iterator<Item = f32>, draft_cost: f32) -> (usize, f32) {
        // A head that is in use runs once after each step, whatever is drafted.
        let head = if self.uses_head() { self.costs.head() } else { 0.0 };
        let mut best = (0, 1.0 / (1.0 + head));
        let mut reached = 1.0;
        let mut expected = 1.0;
        for (count, chance) in (1_usize..).zip(chances) {
            reached *= chance;
            expected += reached;
            let cost = self.step_cost(count) + head + draft_cost * (count - 1) as f32;
            best = if expected / cost > best.1 { (count, expected / cost) } else { best };
        }
        best
    }
}

/// Returns the index in [`CLASSES`] of a match of `len` tokens.
fn class(len: usize) -> usize {
    CLASSES.iter().rposition(|&(shortest, _)| len >= shortest).unwrap_or(0)
}
