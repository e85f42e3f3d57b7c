//! Reads llama.cpp's sampling fields: the penalty window, DRY, more filters, and their order.

use serde_json::Value;
use strata_engine::{SamplerChain, SamplerStage};

use crate::GenerateSettings;
use crate::serve::error::Result;
use crate::serve::request::fields::JsonFields;
use crate::serve::request::limits::{self, MAX_BREAKER_BYTES, MAX_BREAKERS, MAX_SAMPLERS};

/// Each sampler's letter, and its names without their `_` or `-`.
const SAMPLERS: [(char, &[&str]); 10] = [
    ('e', &["penalties"]),
    ('d', &["dry"]),
    ('t', &["temperature", "temp"]),
    ('s', &["topnsigma"]),
    ('k', &["topk"]),
    ('y', &["typp", "typ", "typicalp", "typical"]),
    ('p', &["topp", "nucleus"]),
    ('m', &["minp"]),
    ('x', &["xtc"]),
    ('a', &["adaptivep"]),
];
/// The order without `samplers`. The temperature comes first, as it does on the device.
const USUAL_ORDER: &str = "edtskypmx";
const USUAL_XTC_THRESHOLD: f32 = 0.1;

/// Reads the fields into `settings`, and returns a chain if the device cannot do what they ask.
pub fn read(
    fields: &mut JsonFields,
    settings: &mut GenerateSettings,
) -> Result<Option<SamplerChain>> {
    read_penalties(fields, settings)?;
    let order = order(fields)?;
    let min_keep = fields.integer("min_keep", 0..=i32::MAX)?.unwrap_or(0) as usize;
    let mut number = |key, range, usual: f32| -> Result<f32> {
        Ok(fields.number(key, range)?.map_or(usual, |number| number as f32))
    };
    let typical_p = number("typical_p", 0.0..=1.0, 1.0)?;
    let sigmas = number("top_n_sigma", -1.0..=100.0, 0.0)?;
    let probability = number("xtc_probability", 0.0..=1.0, 0.0)?;
    let threshold = number("xtc_threshold", 0.0..=1.0, USUAL_XTC_THRESHOLD)?;
    let range = number("dynatemp_range", 0.0..=100.0, 0.0)?;
    let exponent = number("dynatemp_exponent", 0.0..=100.0, 1.0)?;
    let adaptive_target = number("adaptive_target", -1.0..=1.0, -1.0)?;

    let filters =
        typical_p < 1.0 || sigmas > 0.0 || probability > 0.0 || range > 0.0 || min_keep > 1;
    if order.is_none() && !filters {
        return Ok(None);
    }
    let order = order.as_deref().unwrap_or(USUAL_ORDER);
    if order.contains('a') && adaptive_target >= 0.0 {
        let problem = "this server does not support it; leave it out or give -1";
        return Err(fields.invalid("adaptive_target", problem).with_code("unsupported_parameter"));
    }
    if !order.contains('e') {
        settings.repeat_last_n = Some(0);
    }
    if !order.contains('d') {
        settings.dry_multiplier = None;
    }
    let stage = |letter| match letter {
        't' => Some(SamplerStage::Temperature { range, exponent }),
        's' => Some(SamplerStage::TopNSigma(sigmas)),
        'k' => Some(SamplerStage::TopK),
        'y' => Some(SamplerStage::Typical(typical_p)),
        'p' => Some(SamplerStage::TopP),
        'm' => Some(SamplerStage::MinP),
        'x' => Some(SamplerStage::Xtc { probability, threshold }),
        _ => None,
    };
    Ok(Some(SamplerChain { stages: order.chars().filter_map(stage).collect(), min_keep }))
}

fn read_penalties(fields: &mut JsonFields, settings: &mut GenerateSettings) -> Result<()> {
    for (key, window) in [
        ("repeat_last_n", &mut settings.repeat_last_n),
        ("dry_penalty_last_n", &mut settings.dry_penalty_last_n),
    ] {
        *window = fields.integer(key, -1..=i32::MAX)?.or(*window);
    }
    let multiplier = fields.number("dry_multiplier", 0.0..=1000.0)?;
    settings.dry_multiplier = multiplier.map(|number| number as f32).or(settings.dry_multiplier);
    // To llama.cpp, a base below 1 means the default.
    let base = fields.number("dry_base", 0.0..=1000.0)?.filter(|&base| base >= 1.0);
    settings.dry_base = base.map(|number| number as f32).or(settings.dry_base);
    let allowed = fields.integer("dry_allowed_length", 0..=i32::MAX)?;
    settings.dry_allowed_length = allowed.map(|len| len as usize).or(settings.dry_allowed_length);
    settings.dry_sequence_breakers = breakers(fields)?.or(settings.dry_sequence_breakers.take());
    Ok(())
}

/// Takes DRY's breakers, which some clients send as the JSON text of their list.
fn breakers(fields: &mut JsonFields) -> Result<Option<Vec<String>>> {
    const KEY: &str = "dry_sequence_breakers";
    let breakers: Vec<String> = match fields.value(KEY) {
        None => return Ok(None),
        Some(Value::String(json)) if json.is_empty() => return Ok(None),
        Some(Value::String(json)) => {
            limits::check(KEY, json.len(), 8 * MAX_BREAKERS * MAX_BREAKER_BYTES, "bytes")?;
            serde_json::from_str(&json)
        }
        Some(list) => serde_json::from_value(list),
    }
    .map_err(|_| fields.invalid(KEY, "expected a list of texts"))?;
    limits::check(KEY, breakers.len(), MAX_BREAKERS, "items")?;
    let longest = breakers.iter().map(String::len).max().unwrap_or(0);
    limits::check(KEY, longest, MAX_BREAKER_BYTES, "bytes in one string")?;
    Ok(Some(breakers))
}

/// Takes `samplers`, and returns a letter for each. As in llama.cpp, an unknown name is skipped.
fn order(fields: &mut JsonFields) -> Result<Option<String>> {
    fields.check_len("samplers", MAX_SAMPLERS)?;
    if let Some(letters) = fields.peek("samplers").as_str() {
        limits::check("samplers", letters.len(), MAX_SAMPLERS, "letters")?;
        return fields.take("samplers");
    }
    let letter = |name: String| {
        let name = name.to_lowercase().replace(['_', '-'], "");
        SAMPLERS.iter().find(|(_, names)| names.contains(&name.as_str())).map(|&(letter, _)| letter)
    };
    let names = fields.take::<Vec<String>>("samplers")?;
    Ok(names.map(|names| names.into_iter().filter_map(letter).collect()))
}
