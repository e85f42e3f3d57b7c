//! Each choice of a plan in words.

use strata_core::DType;
use strata_models::{Residence, Split};

use super::fit::{Fit, Member};
use crate::calibrate::Calibration;
use crate::{Bytes, Config, DEFAULT_CONTEXT};

/// The value that a plan has for a key of model.toml, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    pub key: &'static str,
    pub value: String,
    pub reason: String,
    pub weight: Weight,
}

/// How much a user should hear of a [`Choice`] without asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Usual,
    Notable,
    /// It costs much speed, or some accuracy.
    Costly,
}

use Weight::{Costly, Notable, Usual};

const ASKED: &str = "as it was set";

fn choice(
    key: &'static str,
    value: impl ToString,
    weight: Weight,
    reason: impl Into<String>,
) -> Choice {
    Choice { key, value: value.to_string(), reason: reason.into(), weight }
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")
}

pub(super) struct Reasons<'a> {
    pub fit: &'a Fit<'a>,
    pub wish: &'a Config,
    pub calibration: &'a Calibration,
}

impl Reasons<'_> {
    pub fn all(&self) -> Vec<Choice> {
        let choices = [
            Some(self.context()),
            Some(self.kv()),
            self.pool(),
            Some(self.chunk()),
            self.split(),
            self.layers(),
            self.shares(),
            self.kv_in_ram(),
            self.expert_cache(),
            self.experts(),
            self.bus_share(),
            self.cpu_weights(),
            self.table(),
            self.vram(),
            self.reserve(),
            self.calibrated(),
        ];
        let mut choices = Vec::from_iter(choices.into_iter().flatten());
        let idle = self.idle();
        choices.retain(|choice| idle.iter().all(|other| other.key != choice.key));
        choices.extend(idle);
        choices
    }

    /// What was set, but does not apply to this model on this machine.
    fn idle(&self) -> Vec<Choice> {
        let (wish, fit) = (self.wish, self.fit);
        let lone = (self.devices().count() == 1).then_some("one device is used");
        let dense = (fit.sum(|x| x.need.experts) == 0).then_some("the model has no experts");
        let uncached = (!fit.is_caching()).then_some("there is no expert cache");
        let whole = (fit.sum(Member::experts_on_host) == 0).then_some("the host keeps no experts");
        let no_table = (fit.table == 0).then_some("the model has no such table");
        let overruled = wish.layers.is_some().then_some("`layers` is set");
        let unable = self.devices().all(|x| x.card.device.bus().is_none());
        let unable = unable.then_some("this backend cannot have an expert cache");
        let keys = [
            ("split", wish.split.is_some(), lone),
            ("shares", wish.shares.is_some(), lone.or(overruled)),
            ("expert_cache", wish.expert_cache.is_some(), dense.or(unable)),
            ("experts", wish.experts.is_some(), whole),
            ("bus_share", wish.bus_share.is_some(), uncached),
            ("expert_profile", wish.expert_profile.is_some(), uncached),
            ("ngram_table", wish.ngram_table.is_some(), no_table),
        ];
        let idle = keys.into_iter().filter(|&(_, is_set, _)| is_set);
        idle.filter_map(|(key, _, why)| Some(choice(key, "unused", Notable, why?))).collect()
    }

    fn devices(&self) -> impl Iterator<Item = &Member> + Clone {
        self.fit.members.iter().filter(|member| !member.card.is_spare)
    }

    fn context(&self) -> Choice {
        let context = self.fit.config.context.unwrap_or(0);
        let reason = match self.wish.context {
            Some(_) => ASKED,
            None if context < DEFAULT_CONTEXT => "the longest that the model was made for",
            None if context > DEFAULT_CONTEXT => {
                "the default for several sequences, since there is room"
            }
            None => "the default; `run` and `chat` plan again for a prompt that needs more",
        };
        choice("context", context, Usual, reason)
    }

    fn kv(&self) -> Choice {
        match self.fit.config.kv {
            kv if kv != self.wish.kv => choice(
                "kv",
                "int8",
                Costly,
                "f16 does not fit; int8 takes about half, and rounds more",
            ),
            DType::Int8 => choice("kv", "int8", Usual, ASKED),
            kv => {
                choice("kv", kv, Usual, if self.wish.may_round_kv { "the default" } else { ASKED })
            }
        }
    }

    fn pool(&self) -> Option<Choice> {
        let config = &self.fit.config;
        let full = config.context? * config.sequences;
        let (weight, reason) = match (self.wish.cache_tokens, config.cache_tokens) {
            (Some(_), _) => (Usual, ASKED.into()),
            (None, None) => (Usual, "a whole context for each sequence".into()),
            _ => {
                (Notable, format!("there is no room for {full}, so long requests may have to wait"))
            }
        };
        let tokens = config.cache_tokens.unwrap_or(full);
        (config.sequences > 1).then(|| choice("cache_tokens", tokens, weight, reason))
    }

    fn chunk(&self) -> Choice {
        let (config, is_caching) = (&self.fit.config, self.fit.is_caching());
        let chunk = config.prefill_chunk.unwrap_or(0);
        let reason = match self.wish.prefill_chunk {
            Some(_) => ASKED,
            None if self.calibration.chunk(is_caching) == Some(chunk) => "calibrated",
            None if config.context.map(|x| x * config.sequences) == Some(chunk) => {
                "the whole context"
            }
            None if is_caching => {
                "missing experts cross the bus once a chunk, so it is as large as scratch allows"
            }
            None => "the usual size for this device, or less where its scratch has no room",
        };
        choice("prefill_chunk", chunk, Usual, reason)
    }

    fn split(&self) -> Option<Choice> {
        let count = self.devices().count();
        let name = format!("{:?}", self.fit.config.split.unwrap_or(Split::Layer)).to_lowercase();
        let (weight, reason) = match self.wish.split {
            Some(_) => (Usual, ASKED.into()),
            None if count == 1 => return None,
            None if count > self.fit.machine.named.len() => {
                (Notable, format!("one card is too small, so all {count} are used"))
            }
            None => (Usual, "it sends the least between devices".into()),
        };
        Some(choice("split", name, weight, reason))
    }

    fn layers(&self) -> Option<Choice> {
        let counts = self.fit.config.layers.as_ref()?;
        let blocks = self.fit.layers.iter().filter(|layer| layer.is_block()).count();
        let (weight, reason) = match (blocks - counts.iter().sum::<usize>(), &self.wish.layers) {
            (_, Some(_)) => (Usual, ASKED.into()),
            (0, None) if counts.len() == 1 => {
                (Usual, "all of them; the CPU holds the embedding".into())
            }
            (0, None) => (Usual, "in proportion to each device's memory".into()),
            (rest, None) => (
                Costly,
                format!("no more fit, so {rest} of {blocks} run on the CPU, which is slower"),
            ),
        };
        Some(choice("layers", listed(counts), weight, reason))
    }

    fn shares(&self) -> Option<Choice> {
        let reason =
            self.wish.shares.as_ref().map_or("in proportion to each device's memory", |_| ASKED);
        Some(choice("shares", listed(self.fit.config.shares.as_ref()?), Usual, reason))
    }

    fn kv_in_ram(&self) -> Option<Choice> {
        let moved = self.fit.config.kv_in_ram.filter(|&moved| moved > 0)?;
        let cause = self.wish.kv_in_ram.map_or("the KV cache does not fit", |_| ASKED);
        let reason = format!(
            "{cause}: that many layers keep their KV in RAM and attend on the CPU, which grows \
             slow as the context fills, above all in prefill"
        );
        Some(choice("kv_in_ram", moved, Costly, reason))
    }

    fn expert_cache(&self) -> Option<Choice> {
        let has_experts = self.fit.sum(|member| member.need.experts) > 0;
        let shares = listed(self.devices().map(|member| format!("{:.1}%", 100.0 * member.share())));
        let all = Bytes(self.fit.sum(Member::experts_on_host));
        let (weight, reason) = match self.wish.expert_cache {
            Some(_) => (Usual, ASKED.into()),
            None if self.fit.is_caching() => (
                Notable,
                format!("the {all} of experts do not fit, so the cache has all that is left"),
            ),
            None if has_experts && !self.fit.members[0].card.is_cpu() => {
                (Usual, "all experts fit".into())
            }
            None => return None,
        };
        Some(choice("expert_cache", shares, weight, reason))
    }

    fn experts(&self) -> Option<Choice> {
        let bytes =
            Some(self.fit.sum(Member::experts_on_host)).filter(|&bytes| bytes > 0).map(Bytes)?;
        let is_pinned = self.devices().any(|x| x.cache.as_ref().is_some_and(|cache| cache.pin));
        let converted = Bytes(self.fit.sum(Member::converted_on_host));
        Some(match (self.fit.config.experts?, self.wish.experts) {
            (Residence::Ram, Some(_)) => choice("experts", "ram", Usual, ASKED),
            (Residence::Disk, Some(_)) if converted.0 > 0 => {
                let reason = format!("{ASKED}, but {converted} are converted and stay in RAM");
                choice("experts", "disk", Costly, reason)
            }
            (Residence::Disk, Some(_)) => choice("experts", "disk", Usual, ASKED),
            (Residence::Ram, None) if is_pinned => choice(
                "experts",
                "ram",
                Usual,
                format!("their {bytes} fit, and are pinned for the bus"),
            ),
            (Residence::Ram, None) => choice("experts", "ram", Usual, format!("their {bytes} fit")),
            (Residence::Disk, None) => {
                let left = Bytes(self.fit.ram().left());
                let reason = format!(
                    "they take {bytes} and RAM has {left} left, so some are read as they are used"
                );
                choice("experts", "disk", Costly, reason)
            }
        })
    }

    fn bus_share(&self) -> Option<Choice> {
        let cache = self.devices().find_map(|member| member.cache.as_ref())?;
        Some(match (self.wish.bus_share, self.calibration.bus_share(cache.pin)) {
            (Some(share), _) => choice("bus_share", share, Usual, ASKED),
            (None, Some(share)) => choice("bus_share", format!("{share:.2}"), Usual, "calibrated"),
            (None, None) if cache.pin => {
                choice("bus_share", "auto", Usual, "measured when the model starts")
            }
            (None, None) => {
                choice("bus_share", cache.bus_share(), Usual, "the experts are not pinned")
            }
        })
    }

    fn cpu_weights(&self) -> Option<Choice> {
        let is_on_disk = self.wish.cpu_weights == Some(Residence::Disk);
        is_on_disk.then(|| choice("cpu_weights", "disk", Usual, ASKED))
    }

    fn table(&self) -> Option<Choice> {
        let usual = format!("a token reads a few rows of its {}", Bytes(self.fit.table));
        (self.fit.table > 0).then(|| match self.wish.ngram_table {
            Some(Residence::Ram) => choice("ngram_table", "ram", Usual, ASKED),
            Some(Residence::Disk) => choice("ngram_table", "disk", Usual, ASKED),
            None => choice("ngram_table", "disk", Usual, usual),
        })
    }

    /// A cap is a most, but whoever gave one expects to get it.
    fn vram(&self) -> Option<Choice> {
        let cap = self.wish.vram?;
        let tighter =
            self.devices().filter_map(|x| Some((x.limit.bytes.filter(|&x| x < cap)?, x))).next();
        Some(match tighter {
            Some((bytes, Member { card, limit, .. })) => {
                let reason = format!("{} has only {} ({})", card.label, Bytes(bytes), limit.basis);
                choice("vram", Bytes(cap), Notable, reason)
            }
            None => choice("vram", Bytes(cap), Usual, ASKED),
        })
    }

    fn reserve(&self) -> Option<Choice> {
        let member = self.devices().find(|member| member.limit.bytes.is_some())?;
        let is_guess = member.card.room.free.is_none() && !member.card.is_cpu();
        let reason = match self.wish.reserve {
            Some(_) => ASKED,
            None if is_guess => "the driver does not tell what other programs hold",
            None => "for other programs, and for the steps that prompts of other lengths add",
        };
        Some(choice("reserve", Bytes(member.limit.reserve), Usual, reason))
    }

    fn calibrated(&self) -> Option<Choice> {
        let file = self.calibration.file.as_ref()?.display();
        let reason = format!("using {} from {file}", self.calibration.summary()?);
        Some(choice("calibration", true, Notable, reason))
    }
}
