//! `plan`: how a model would use this machine's memory, why, and about how fast it would run.

use serde_json::{Map, Value, json};
use strata_engine::Bytes;
use strata_engine::planner::{Account, Budget, SpeedEstimate};

use crate::args::{ModelArgs, PromptCacheArgs, SamplingArgs};
use crate::failure::Result;
use crate::io::console::{print_line, print_table};
use crate::load;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The sequences that run at once, as in `serve` [default: 1]
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    prompt_cache: PromptCacheArgs,
}

pub fn main(args: Args) -> Result {
    let mut settings = args.model.settings()?;
    args.sampling.apply(&mut settings)?;
    args.prompt_cache.apply(&mut settings);
    let mut setup = load::setup_to_plan(&settings)?;
    setup.config.sequences = args.sequences.unwrap_or(setup.config.sequences);
    setup.config.serves |= args.sequences.is_some();
    let budget = setup.budget()?;
    let speed = budget.estimate_speed(&setup.checkpoint);
    let speed = speed.inspect_err(|why| tracing::warn!("the speed is unknown: {why}")).ok();
    if args.model.json {
        return print_line(to_json(&budget, speed));
    }
    print_text(&budget)?;
    speed.into_iter().try_for_each(print_speed)
}

fn print_speed(speed: SpeedEstimate) -> Result {
    let rate = speed.tokens_per_second;
    // More digits would promise too much.
    let digits = rate.log10().floor() as i32 - 1;
    let rounded = (rate / 10_f64.powi(digits)).round() * 10_f64.powi(digits);
    let decimals = (-digits).max(0) as usize;
    let bytes = Bytes(speed.bytes_per_token);
    let bound = if speed.reads_disk { "at most" } else { "roughly" };
    print_line(format_args!(
        "\ndecode: {bound} {rounded:.decimals$} tok/s in a short context, reading {bytes} for each token"
    ))?;
    let caveat = match speed.reads_disk {
        true => "weights that have to come from the disk make it slower",
        false => "`bench` gives the true speed",
    };
    print_line(format_args!("This is an estimate from a brief test of the hardware; {caveat}."))
}

fn print_text(budget: &Budget) -> Result {
    for account in budget.devices.iter().chain([&budget.ram]) {
        let limit = account.limit.map_or("no limit".into(), |bytes| Bytes(bytes).to_string());
        print_line(format_args!("{}: {limit} ({})", account.name, account.basis))?;
        let sums = [("total", account.total()), ("reserve", account.reserve)];
        for &(name, bytes) in account.parts.iter().chain(&sums).filter(|(_, bytes)| *bytes > 0) {
            print_line(format_args!("  {name:<20}{:>11}", Bytes(bytes)))?;
        }
        print_line("")?;
    }
    let rows = budget.choices.iter().map(|x| vec![x.key.into(), x.value.clone(), x.reason.clone()]);
    print_table(&["key", "value", "why"], rows)?;
    budget.remark.iter().try_for_each(|remark| print_line(format_args!("\n{remark}")))
}

fn to_json(budget: &Budget, speed: Option<SpeedEstimate>) -> Value {
    let choices = budget.choices.iter().map(|choice| {
        (choice.key.to_owned(), json!({"value": choice.value, "reason": choice.reason}))
    });
    json!({
        "devices": budget.devices.iter().map(account_json).collect::<Value>(),
        "ram": account_json(&budget.ram),
        "choices": choices.collect::<Map<_, _>>(),
        "remark": budget.remark,
        "decode_estimate": speed.map(|speed| json!({
            "tokens_per_second": speed.tokens_per_second,
            "bytes_per_token": speed.bytes_per_token,
            "reads_disk": speed.reads_disk,
        })),
    })
}

fn account_json(account: &Account) -> Value {
    let key = |name: &str| name.to_lowercase().replace("'s", "").replace([' ', '-'], "_");
    let parts = account.parts.iter().map(|&(name, bytes)| (key(name), json!(bytes)));
    json!({
        "name": account.name,
        "limit_bytes": account.limit,
        "basis": account.basis,
        "reserve_bytes": account.reserve,
        "total_bytes": account.total(),
        "bytes": parts.collect::<Map<_, _>>(),
    })
}
