//! Says why a model does not fit, and what would make it.

use strata_core::DType;
use strata_models::{Residence, Split};

use super::account::Account;
use super::fit::{Fit, Member};
use crate::{Bytes, Config, Error};

/// `first` is the model as it was asked for, and `last` the thriftiest way that was open.
pub(super) fn refusal(first: &Fit, last: &Fit, wish: &Config) -> Error {
    let (asked, short) = (shortfall(first), shortfall(last));
    let mut message = match asked.excess() > 0 && asked.name != short.name {
        true => format!("the model {asked}\n  with less on that device, it {short}"),
        false => format!("the model {short}"),
    };
    message += &format!("\n  try: {}", ways_out(last, &short, wish).join(", or "));
    if let Some(pool) = last.machine.hidden_pool() {
        message += &format!("\n  {pool}");
    }
    Error::NoRoom(message)
}

/// The first memory that is too small.
fn shortfall(fit: &Fit) -> Account {
    let mut devices = fit.members.iter().map(Member::account);
    devices.find(|account| account.excess() > 0).unwrap_or_else(|| fit.ram())
}

fn ways_out(fit: &Fit, short: &Account, wish: &Config) -> Vec<String> {
    let (excess, is_ram) = (short.excess(), short.name == "RAM");
    let (kv, context) = (short.part("KV"), fit.config.context.unwrap_or(0) as f64);
    let shorter =
        (context * kv.saturating_sub(excess) as f64 / kv.max(1) as f64) as usize / 256 * 256;
    let helps = |part: &str| short.part(part) >= excess;
    let unset = |key: &str, is_set: bool| is_set.then(|| format!("leave `{key}` to the planner"));

    let (flag, cap) = if is_ram { ("--ram", wish.ram) } else { ("--vram", wish.vram) };
    // A larger cap has a larger reserve.
    let enough = (short.total() + short.reserve.max(short.total() / 30)).div_ceil(1 << 20);
    let ways = [
        (shorter > 0).then(|| format!("--context {shorter}")),
        (fit.config.kv != DType::Int8 && excess < kv * 2 / 5).then(|| "--kv int8".into()),
        (cap.is_some() && cap == short.limit).then(|| format!("{flag} {enough}MiB")),
        unset("layers", wish.layers.is_some()),
        unset("shares", wish.shares.is_some()),
        unset("split", wish.split == Some(Split::Tensor)),
        unset("kv_in_ram", wish.kv_in_ram.is_some() && kv > 0),
        unset("expert_cache", wish.expert_cache.is_some() && !is_ram),
        unset("prefill_chunk", wish.prefill_chunk.is_some() && helps("scratch")),
        unset("cache_tokens", wish.cache_tokens.is_some() && helps("KV")),
        unset("reserve", wish.reserve.is_some() && !is_ram && short.reserve >= excess),
        unset("experts", wish.experts == Some(Residence::Ram) && is_ram),
        unset("ngram_table", short.part("n-gram table") > 0),
        (is_ram && fit.sum(Member::converted_on_host) > 0 && wish.split != Some(Split::Tensor))
            .then(|| {
                "the model as a GGUF, whose experts need no conversion and can stay on disk".into()
            }),
        (is_ram && helps("weights") && wish.cpu_weights != Some(Residence::Disk)).then(|| {
            let read = Bytes(excess);
            format!("--set cpu_weights=disk, which reads at least {read} from disk for each token")
        }),
        Some("a smaller model".into()),
    ];
    ways.into_iter().flatten().collect()
}
