//! Chooses where drafts come from, if the user has not said.

use strata_models::{Checkpoint, Draft};

use super::budget::Budget;
use super::explain::{PlanChoice, Severity};
use super::machine::Machine;
use crate::{Config, Result};

/// The least of an expert cache that has to be left beside the memory for drafts.
const KEPT_EXPERT_CACHE: f64 = 0.875;

impl Budget {
    /// Plans `model` on `machine`, and keeps whatever `config` sets. A model that cannot fit gives
    /// [`crate::Error::NoRoom`].
    pub fn new(model: &Checkpoint, machine: &Machine, config: &Config) -> Result<Self> {
        let plain = Self::search(model, machine, config)?;
        if config.draft.is_some() || config.scores {
            return Ok(plain);
        }
        let has_head = model.draft_hidden_size().is_some();
        let sources = [
            has_head.then_some((Draft::Auto, "auto", "the model has an MTP head, and it fits")),
            has_head.then_some((Draft::Suffix, "suffix", "the MTP head would take too much room")),
            (!has_head).then_some((Draft::Suffix, "suffix", "the model has no MTP head")),
        ];
        for (source, value, reason) in sources.into_iter().flatten() {
            let config = Config { draft: Some(source), ..config.clone() };
            let drafting = Self::search(model, machine, &config).ok();
            if let Some(budget) = drafting.filter(|budget| budget.is_as_large_as(&plain)) {
                return Ok(budget.with_draft_choice(value, reason));
            }
        }
        Ok(plain.with_draft_choice("none", "drafts would take too much room"))
    }

    /// Returns whether it has given up nothing that `other` has, but for a few cached experts.
    fn is_as_large_as(&self, other: &Self) -> bool {
        let sizes = |budget: &Self| (budget.config().prefill_chunk, budget.usual_sizes);
        let cached =
            |budget: &Self| budget.first_device().expert_cache.as_ref().map_or(0.0, |x| x.share);
        let tower = |budget: &Self| budget.choice("vision_device").map(|x| x.value.clone());
        self.is_placed_like(other)
            && tower(self) == tower(other)
            && sizes(self) == sizes(other)
            && cached(self) >= KEPT_EXPERT_CACHE * cached(other)
    }

    fn with_draft_choice(mut self, value: &str, reason: &str) -> Self {
        let [value, reason] = [value, reason].map(String::from);
        self.choices.push(PlanChoice { key: "draft", value, reason, severity: Severity::Usual });
        self
    }
}
