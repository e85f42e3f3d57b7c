//! Puts each choice of a plan into words.

use strata_core::DType;
use strata_models::{Residence, Split};

use super::assignment::Assignment;
use super::calibration::Calibration;
use super::candidate::CandidatePlan;
use crate::expert_cache::is_measurable;
use crate::kv_cache::{PAGE_SIZE, PromptCacheOptions};
use crate::{Bytes, Config, DEFAULT_CONTEXT};

/// The value that a plan has for a key of model.toml, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanChoice {
    pub key: &'static str,
    pub value: String,
    pub reason: String,
    pub severity: Severity,
}

/// How much a user should hear of a [`PlanChoice`] without asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Severity {
    /// The choice is shown only on request.
    Usual,
    /// The user may not expect the choice, and gets a notice.
    Notable,
    /// The choice costs much speed or some accuracy, and the user gets a warning.
    Costly,
}

use Severity::{Costly, Notable, Usual};

const AS_REQUESTED: &str = "as it was set";

fn choice(
    key: &'static str,
    value: impl ToString,
    severity: Severity,
    reason: impl Into<String>,
) -> PlanChoice {
    PlanChoice { key, value: value.to_string(), reason: reason.into(), severity }
}

fn comma_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")
}

fn percentages(shares: impl Iterator<Item = f64>) -> String {
    comma_list(shares.map(|share| format!("{:.1}%", 100.0 * share)))
}

/// Explains a plan by comparing it with what was requested. Most methods return the choice for one
/// key, or `None` where that key plays no part.
pub(super) struct Explainer<'a> {
    pub plan: &'a CandidatePlan<'a>,
    pub requested: &'a Config,
    pub calibration: &'a Calibration,
}

impl Explainer<'_> {
    /// Returns every choice, in the order in which `plan` prints them.
    pub fn all(&self) -> Vec<PlanChoice> {
        let choices = [
            Some(self.context()),
            Some(self.kv()),
            self.cache_tokens(),
            self.reserved_tokens(),
            self.cache_ram(),
            self.cache_disk(),
            Some(self.prefill_chunk()),
            self.reserved_chunk(),
            self.split(),
            self.layers(),
            self.shares(),
            self.kv_in_ram(),
            self.expert_cache(),
            self.experts(),
            self.bus_share(),
            self.cpu_weights(),
            self.lookup_table(),
            self.vram(),
            self.reserve(),
            self.calibrated(),
        ];
        let mut choices = Vec::from_iter(choices.into_iter().flatten());
        let unused = self.unused();
        choices.retain(|choice| unused.iter().all(|other| other.key != choice.key));
        choices.extend(unused);
        choices
    }

    /// Returns the keys that were set, but do not apply to this model on this machine.
    fn unused(&self) -> Vec<PlanChoice> {
        let Self { requested, plan, .. } = *self;
        let one_device = (self.plan.devices().count() == 1).then_some("one device is used");
        let dense = (!plan.has_experts()).then_some("the model has no experts");
        let uncached = (!plan.has_expert_cache()).then_some("there is no expert cache");
        let no_host_experts =
            (plan.sum(Assignment::experts_on_host) == 0).then_some("the host keeps no experts");
        let no_table = (plan.lookup_table_bytes == 0).then_some("the model has no such table");
        let overruled = requested.layers.is_some().then_some("`layers` is set");
        let unsupported = self.plan.devices().all(|x| x.target.device.bus().is_none());
        let unsupported = unsupported.then_some("this backend cannot have an expert cache");
        let no_folder =
            requested.prompt_cache_dir.is_none().then_some("`prompt_cache_dir` is not set");
        let fixed_kv = (plan.config.kv_sizes.len() < 2).then_some("the KV cache does not grow");
        let keys = [
            ("cache_disk", requested.cache_disk.is_some(), no_folder),
            ("split", requested.split.is_some(), one_device),
            ("shares", requested.shares.is_some(), one_device.or(overruled)),
            ("expert_cache", requested.expert_cache.is_some(), dense.or(unsupported)),
            ("experts", requested.experts.is_some(), no_host_experts),
            ("bus_share", requested.bus_share.is_some(), uncached),
            ("expert_profile", requested.expert_profile.is_some(), uncached),
            ("reserved_tokens", requested.reserved_tokens.is_some(), fixed_kv),
            ("ngram_table", requested.ngram_table.is_some(), no_table),
        ];
        let unused = keys.into_iter().filter(|&(_, is_set, _)| is_set);
        unused.filter_map(|(key, _, why)| Some(choice(key, "unused", Notable, why?))).collect()
    }

    fn context(&self) -> PlanChoice {
        let context = self.plan.config.context.unwrap_or(0);
        let reason = match self.requested.context {
            Some(_) => AS_REQUESTED,
            None if self.plan.has_borrowed_context => {
                "as long as the model and the memory allow, since KV takes memory only as it fills"
            }
            None if context < DEFAULT_CONTEXT => "the longest that the model was made for",
            None if context > DEFAULT_CONTEXT => {
                "the default for several sequences, since there is room"
            }
            None => "the default; `run` and `chat` plan again for a prompt that needs more",
        };
        choice("context", context, Usual, reason)
    }

    fn kv(&self) -> PlanChoice {
        match self.plan.config.kv {
            kv if kv != self.requested.kv => choice(
                "kv",
                "int8",
                Costly,
                "f16 does not fit; int8 takes about half, and rounds more",
            ),
            DType::Int8 => choice("kv", "int8", Usual, AS_REQUESTED),
            kv => choice(
                "kv",
                kv,
                Usual,
                if self.requested.may_round_kv { "the default" } else { AS_REQUESTED },
            ),
        }
    }

    fn cache_tokens(&self) -> Option<PlanChoice> {
        let config = &self.plan.config;
        let full = config.context? * config.sequences;
        let (severity, reason) = match (self.requested.cache_tokens, config.cache_tokens) {
            (Some(_), _) => (Usual, AS_REQUESTED.into()),
            (None, None) => (Usual, "a whole context for each sequence".into()),
            _ if self.plan.has_borrowed_context => (Usual, "at least one whole context".into()),
            _ => {
                (Notable, format!("there is no room for {full}, so long requests may have to wait"))
            }
        };
        let tokens = config.cache_tokens.unwrap_or(full);
        (config.sequences > 1).then(|| choice("cache_tokens", tokens, severity, reason))
    }

    fn reserved_tokens(&self) -> Option<PlanChoice> {
        let [first, .., last] = &self.plan.config.kv_sizes[..] else { return None };
        let reason = match self.plan.sum(Assignment::lent_kv) {
            0 => "the KV cache grows from there as it fills".into(),
            lent => format!(
                "the KV cache grows from there, and takes up to {} from the expert cache, which then holds {}",
                Bytes(lent),
                percentages(last.expert_shares.iter().copied().take(self.plan.devices().count())),
            ),
        };
        Some(choice("reserved_tokens", first.pages * PAGE_SIZE, Usual, reason))
    }

    fn cache_ram(&self) -> Option<PlanChoice> {
        let bytes = self.plan.config.cache_ram.filter(|_| self.requested.serves)?;
        let usual = "a part of the RAM that is left, for conversations that leave the KV cache";
        let reason = self.requested.cache_ram.map_or(usual, |_| AS_REQUESTED);
        Some(choice("cache_ram", Bytes(bytes), Usual, reason))
    }

    fn cache_disk(&self) -> Option<PlanChoice> {
        let requested = self.requested;
        let bytes = Bytes(PromptCacheOptions::of(requested).disk);
        let reason = requested.cache_disk.map_or("the default", |_| AS_REQUESTED);
        (requested.serves && requested.prompt_cache_dir.is_some())
            .then(|| choice("cache_disk", bytes, Usual, reason))
    }

    fn prefill_chunk(&self) -> PlanChoice {
        let config = &self.plan.config;
        let has_expert_cache = self.plan.has_expert_cache();
        let chunk = config.prefill_chunk.unwrap_or(0);
        let reason = match self.requested.prefill_chunk {
            Some(_) => AS_REQUESTED,
            None if self.calibration.chunk(has_expert_cache) == Some(chunk) => "calibrated",
            None if config.context.map(|x| x * config.sequences) == Some(chunk) => {
                "the whole context"
            }
            None if has_expert_cache && !self.plan.assignments[0].target.is_cpu() => {
                "missing experts cross the bus once a chunk, so it is as large as the device allows"
            }
            None => "the usual size for this device, or less where its scratch has no room",
        };
        choice("prefill_chunk", chunk, Usual, reason)
    }

    fn reserved_chunk(&self) -> Option<PlanChoice> {
        let loan = Bytes(self.plan.sum(|x| x.loan() - x.uncovered_loan()));
        let rows = self.plan.config.reserved_rows().filter(|_| loan.0 > 0)?;
        let reason = format!("a longer step borrows up to {loan} from the expert cache");
        Some(choice("reserved_chunk", rows, Usual, reason))
    }

    fn split(&self) -> Option<PlanChoice> {
        let count = self.plan.devices().count();
        let name = format!("{:?}", self.plan.config.split.unwrap_or(Split::Layer)).to_lowercase();
        let (severity, reason) = match self.requested.split {
            Some(_) => (Usual, AS_REQUESTED.into()),
            None if count == 1 => return None,
            None if count > self.plan.machine.named.len() => {
                (Notable, format!("one GPU is too small, so all {count} are used"))
            }
            None => (Usual, "it sends the least between devices".into()),
        };
        Some(choice("split", name, severity, reason))
    }

    fn layers(&self) -> Option<PlanChoice> {
        let counts = self.plan.config.layers.as_ref()?;
        let blocks = self.plan.layers.iter().filter(|layer| layer.is_block()).count();
        let (severity, reason) =
            match (blocks - counts.iter().sum::<usize>(), &self.requested.layers) {
                (_, Some(_)) => (Usual, AS_REQUESTED.into()),
                (0, None) if counts.len() == 1 => {
                    (Usual, "all of them; the CPU holds the embedding".into())
                }
                (0, None) => (Usual, "in proportion to each device's memory".into()),
                (rest, None) => (
                    Costly,
                    format!("no more fit, so {rest} of {blocks} run on the CPU, which is slower"),
                ),
            };
        Some(choice("layers", comma_list(counts), severity, reason))
    }

    fn shares(&self) -> Option<PlanChoice> {
        let reason = self
            .requested
            .shares
            .as_ref()
            .map_or("in proportion to each device's memory", |_| AS_REQUESTED);
        Some(choice("shares", comma_list(self.plan.config.shares.as_ref()?), Usual, reason))
    }

    fn kv_in_ram(&self) -> Option<PlanChoice> {
        let moved = self.plan.config.kv_in_ram.filter(|&moved| moved > 0)?;
        let cause =
            self.requested.kv_in_ram.map_or("a full KV cache is too large", |_| AS_REQUESTED);
        let (severity, cost) = if self.plan.has_added_cpu() {
            (
                Costly,
                "attend on the CPU, which grows slow as the context fills, above all in prefill",
            )
        } else if self.plan.has_sparse_kv() {
            (Notable, "each token reads the blocks that it chose over the bus")
        } else {
            (Costly, "each token reads all of it over the bus, which grows slow")
        };
        let mut sizes = self.plan.config.kv_sizes.iter();
        // Layers that attend on the CPU do so from the first token on.
        let when = match sizes.rfind(|size| size.layers_in_ram == 0 && !self.plan.has_added_cpu()) {
            Some(size) => format!("past {} tokens, up to ", size.pages * PAGE_SIZE),
            None => String::new(),
        };
        let reason = format!("{cause}: {when}that many layers keep their KV in RAM, and {cost}");
        Some(choice("kv_in_ram", moved, severity, reason))
    }

    fn expert_cache(&self) -> Option<PlanChoice> {
        let has_experts = self.plan.has_experts();
        let shares = percentages(self.plan.devices().map(|x| x.share_with(x.unused_kv)));
        let all = Bytes(self.plan.sum(Assignment::experts_on_host));
        let (severity, reason) = match self.requested.expert_cache {
            Some(_) => (Usual, AS_REQUESTED.into()),
            None if self.plan.devices().any(|x| x.lent_kv() < x.unused_kv) => (
                Notable,
                format!("the {all} of experts do not fit beside the KV cache of a full context"),
            ),
            None if self.plan.has_expert_cache() => (
                Notable,
                format!("the {all} of experts do not fit, so the cache has all that is left"),
            ),
            None if has_experts && !self.plan.assignments[0].target.is_cpu() => {
                (Usual, "all experts fit".into())
            }
            None => return None,
        };
        Some(choice("expert_cache", shares, severity, reason))
    }

    fn experts(&self) -> Option<PlanChoice> {
        let bytes = Some(self.plan.sum(Assignment::experts_on_host))
            .filter(|&bytes| bytes > 0)
            .map(Bytes)?;
        let is_pinned =
            self.plan.devices().any(|x| x.expert_cache.as_ref().is_some_and(|options| options.pin));
        let converted = Bytes(self.plan.sum(Assignment::converted_on_host));
        Some(match (self.plan.config.experts?, self.requested.experts) {
            (Residence::Ram, Some(_)) => choice("experts", "ram", Usual, AS_REQUESTED),
            (Residence::Disk, Some(_)) if converted.0 > 0 => {
                let reason =
                    format!("{AS_REQUESTED}, but {converted} are converted and stay in RAM");
                choice("experts", "disk", Costly, reason)
            }
            (Residence::Disk, Some(_)) => choice("experts", "disk", Usual, AS_REQUESTED),
            (Residence::Ram, None) if is_pinned => choice(
                "experts",
                "ram",
                Usual,
                format!("their {bytes} fit, and are pinned for the bus"),
            ),
            (Residence::Ram, None) => choice("experts", "ram", Usual, format!("their {bytes} fit")),
            (Residence::Disk, None) => {
                let left = Bytes(self.plan.ram().left());
                let reason = format!(
                    "they take {bytes} and RAM has {left} left, so some are read as they are used"
                );
                choice("experts", "disk", Costly, reason)
            }
        })
    }

    fn bus_share(&self) -> Option<PlanChoice> {
        let (options, needs) =
            self.plan.devices().find_map(|x| Some((x.expert_cache.as_ref()?, &x.needs)))?;
        Some(match (self.requested.bus_share, self.calibration.bus_share(options.pin)) {
            (Some(share), _) => choice("bus_share", share, Usual, AS_REQUESTED),
            (None, Some(share)) => choice("bus_share", format!("{share:.2}"), Usual, "calibrated"),
            (None, None) if options.pin && !needs.expert_weights.iter().all(is_measurable) => {
                choice("bus_share", options.bus_share(), Usual, "the experts are too small to time")
            }
            (None, None) if options.pin => {
                choice("bus_share", "auto", Usual, "measured when the model starts")
            }
            (None, None) => {
                choice("bus_share", options.bus_share(), Usual, "the experts are not pinned")
            }
        })
    }

    fn cpu_weights(&self) -> Option<PlanChoice> {
        let is_on_disk = self.requested.cpu_weights == Some(Residence::Disk);
        is_on_disk.then(|| choice("cpu_weights", "disk", Usual, AS_REQUESTED))
    }

    fn lookup_table(&self) -> Option<PlanChoice> {
        let usual =
            format!("a token reads a few rows of its {}", Bytes(self.plan.lookup_table_bytes));
        (self.plan.lookup_table_bytes > 0).then(|| match self.requested.ngram_table {
            Some(Residence::Ram) => choice("ngram_table", "ram", Usual, AS_REQUESTED),
            Some(Residence::Disk) => choice("ngram_table", "disk", Usual, AS_REQUESTED),
            None => choice("ngram_table", "disk", Usual, usual),
        })
    }

    /// Explains `--vram`. It is only an upper bound, but a user who sets it expects to get that
    /// much, so a device that has less is pointed out.
    fn vram(&self) -> Option<PlanChoice> {
        let cap = self.requested.vram?;
        let tighter = self
            .plan
            .devices()
            .filter_map(|x| Some((x.limit.bytes.filter(|&x| x < cap)?, x)))
            .next();
        Some(match tighter {
            Some((bytes, Assignment { target, limit, .. })) => {
                let reason =
                    format!("{} has only {} ({})", target.label, Bytes(bytes), limit.basis);
                choice("vram", Bytes(cap), Notable, reason)
            }
            None => choice("vram", Bytes(cap), Usual, AS_REQUESTED),
        })
    }

    fn reserve(&self) -> Option<PlanChoice> {
        let assignment = self.plan.devices().find(|assignment| assignment.limit.bytes.is_some())?;
        let is_guess = assignment.target.memory.free.is_none() && !assignment.target.is_cpu();
        let reason = match self.requested.reserve {
            Some(_) => AS_REQUESTED,
            None if is_guess => "the driver does not tell what other programs hold",
            None => "for other programs, and for the steps that prompts of other lengths add",
        };
        Some(choice("reserve", Bytes(assignment.limit.reserve), Usual, reason))
    }

    fn calibrated(&self) -> Option<PlanChoice> {
        let file = self.calibration.file.as_ref()?.display();
        let reason = format!("using {} from {file}", self.calibration.summary()?);
        Some(choice("calibration", true, Notable, reason))
    }
}
