//! Says why a model does not fit, and what would make it.

use strata_core::DType;
use strata_models::{Residence, Split};

use super::account::Account;
use super::assignment::Assignment;
use super::candidate::{CandidatePlan, LOOKUP_TABLE_PART};
use crate::{Bytes, Config, Error};

/// Makes the error for a model that does not fit. `first` is the plan as it was requested, and
/// `last` is the smallest one that the settings allow.
pub(super) fn refusal(first: &CandidatePlan, last: &CandidatePlan, requested: &Config) -> Error {
    let asked = shortfall(first);
    let short = shortfall(last);
    let mut message = match asked.excess() > 0 && asked.name != short.name {
        true => format!("the model {asked}\n  with less on that device, it {short}"),
        false => format!("the model {short}"),
    };
    message += &format!("\n  try: {}", suggestions(last, &short, requested).join(", or "));
    if let Some(remark) = last.machine.driver_pool_remark() {
        message += &format!("\n  {remark}");
    }
    Error::NoRoom(message)
}

/// Returns the account of the first memory that is too small.
fn shortfall(plan: &CandidatePlan) -> Account {
    let mut devices = plan.assignments.iter().map(Assignment::account);
    devices.find(|account| account.excess() > 0).unwrap_or_else(|| plan.ram())
}

/// Lists the changes that would make up the shortfall in `short`.
fn suggestions(plan: &CandidatePlan, short: &Account, requested: &Config) -> Vec<String> {
    let excess = short.excess();
    let is_ram = short.name == "RAM";
    let kv = short.part("KV");
    let context = plan.config.context.unwrap_or(0) as f64;
    let shorter =
        (context * kv.saturating_sub(excess) as f64 / kv.max(1) as f64) as usize / 256 * 256;
    let helps = |part: &str| short.part(part) >= excess;
    let unset = |key: &str, is_set: bool| is_set.then(|| format!("leave `{key}` to the planner"));
    let prompt_cache = short.part("prompt cache");
    let cache_ram = requested.cache_ram.unwrap_or(0).min(prompt_cache);
    let disk_buffers = prompt_cache - cache_ram;
    let fits_no_model = prompt_cache > short.usable();
    let blames_prompt_cache = fits_no_model || helps("prompt cache");

    let (flag, cap) = if is_ram { ("--ram", requested.ram) } else { ("--vram", requested.vram) };
    // A larger cap has a larger reserve.
    let enough = (short.total() + short.reserve.max(short.total() / 30)).div_ceil(1 << 20);
    let suggestions = [
        (shorter > 0).then(|| format!("--context {shorter}")),
        (plan.config.kv != DType::Int8 && excess < kv * 2 / 5).then(|| "--kv int8".into()),
        (cap.is_some() && cap == short.limit).then(|| format!("{flag} {enough}MiB")),
        (blames_prompt_cache && cache_ram > 0).then(|| "a smaller --cache-ram".into()),
        (blames_prompt_cache && disk_buffers > 0)
            .then(|| format!("no --prompt-cache-dir, whose buffers take {}", Bytes(disk_buffers))),
        unset("layers", requested.layers.is_some()),
        unset("shares", requested.shares.is_some()),
        unset("split", requested.split == Some(Split::Tensor)),
        unset("kv_in_ram", requested.kv_in_ram.is_some() && kv > 0),
        unset("expert_cache", requested.expert_cache.is_some() && !is_ram),
        unset("prefill_chunk", requested.prefill_chunk.is_some() && helps("scratch")),
        unset("cache_tokens", requested.cache_tokens.is_some() && helps("KV")),
        unset("reserve", requested.reserve.is_some() && !is_ram && short.reserve >= excess),
        unset(
            "ram_floor",
            is_ram && requested.ram_floor.is_some_and(|x| (excess..=short.reserve).contains(&x)),
        ),
        unset("experts", requested.experts == Some(Residence::Ram) && is_ram),
        unset("ngram_table", short.part(LOOKUP_TABLE_PART) > 0),
        (is_ram
            && plan.sum(Assignment::converted_on_host) > 0
            && requested.split != Some(Split::Tensor))
        .then(|| {
            "the model as a GGUF, whose experts need no conversion and can stay on disk".into()
        }),
        (is_ram && helps("weights") && requested.cpu_weights != Some(Residence::Disk)).then(|| {
            let read = Bytes(excess);
            format!("--set cpu_weights=disk, which reads at least {read} from disk for each token")
        }),
        (!fits_no_model).then(|| "a smaller model".into()),
    ];
    suggestions.into_iter().flatten().collect()
}
