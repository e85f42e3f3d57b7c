//! The files in which sentence-transformers describes the steps around an encoder.

use serde::Deserialize;
use serde_json::{Value, json};

use super::head::{Activation, Head, Pooling};
use crate::error::{Error, Result, excerpt};
use crate::families::MAX_CONTEXT;
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::formats::text_file::read_text;

/// Each way to pool: its name in `pooling_mode`, and its flag in older files.
const POOLINGS: &[(&str, &str, Option<Pooling>)] = &[
    ("cls", "pooling_mode_cls_token", Some(Pooling::Cls)),
    ("max", "pooling_mode_max_tokens", Some(Pooling::Max)),
    ("mean", "pooling_mode_mean_tokens", Some(Pooling::Mean)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Some(Pooling::MeanSqrtLen)),
    ("lasttoken", "pooling_mode_lasttoken", Some(Pooling::Last)),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

/// What a folder says of the steps before and after its transformer.
pub(super) struct Modules {
    pub head: Head,
    pub max_seq_length: Option<usize>,
    pub lowercases: bool,
}

/// An entry of modules.json.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    /// Returns the name of a class of sentence-transformers' own without its module, which differs
    /// between versions. Any other class keeps its full name.
    fn name(&self) -> &str {
        match self.class.rsplit_once('.') {
            Some((module, name)) if module.starts_with("sentence_transformers.") => name,
            _ => &self.class,
        }
    }
}

impl Modules {
    /// Reads the files of `folder`, whose config.json is `config`.
    pub fn read(folder: &mut Folder, config: &Metadata) -> Result<Self> {
        let Some(path) = folder.find("modules.json")? else {
            let head = default_head(config)?;
            return Ok(Self { head, max_seq_length: None, lowercases: false });
        };
        let place = path.display();
        let modules: Vec<Module> = serde_json::from_str(&read_text(&path)?)
            .map_err(|error| Error::invalid(&place, error))?;
        if let Some(first) = modules.first().filter(|first| !first.path.is_empty()) {
            let what = format!("a first module in the subfolder `{}`", excerpt(&first.path));
            return Err(Error::unsupported(&place, what, &[]));
        }
        let model = folder.optional_json("config_sentence_transformers.json")?;
        refuse_prompt_and_cut(&model)?;
        let names = Vec::from_iter(modules.iter().map(Module::name));
        let head = match names[..] {
            ["Transformer"] if is_classifier(config)? => score_head(config, &model)?,
            ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"] => {
                let file = folder.require(&format!("{}/config.json", modules[1].path))?;
                let pooling = pooling(&Metadata::read_json(&file)?)?;
                Head::Embedding { pooling, normalizes: names.len() == 3 }
            }
            _ => {
                let what = format!("the list of modules [{}]", excerpt(&names.join(", ")));
                let known = ["Transformer, Pooling and an optional Normalize", "a cross-encoder"];
                return Err(Error::unsupported(&place, what, &known));
            }
        };
        let transformer = folder.optional_json("sentence_bert_config.json")?;
        check_transformer(&transformer, head)?;
        Ok(Self {
            head,
            max_seq_length: transformer.size("max_seq_length", MAX_CONTEXT)?,
            lowercases: transformer.get("do_lower_case")?.unwrap_or(false),
        })
    }
}

fn architecture(config: &Metadata) -> Result<&str> {
    let names: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    Ok(names.first().copied().unwrap_or("Model"))
}

fn is_classifier(config: &Metadata) -> Result<bool> {
    Ok(architecture(config)?.ends_with("ForSequenceClassification"))
}

/// Returns the head that sentence-transformers gives to a folder without modules.json.
fn default_head(config: &Metadata) -> Result<Head> {
    if is_classifier(config)? {
        return score_head(config, &Metadata::default());
    }
    let name = architecture(config)?;
    if !["Model", "ForMaskedLM", "ForPreTraining"].iter().any(|end| name.ends_with(end)) {
        return Err(config.unsupported("architectures", &["embedding models", "cross-encoders"]));
    }
    tracing::warn!("the model has no modules.json, so an embedding is the mean of its tokens");
    Ok(Head::Embedding { pooling: Pooling::Mean, normalizes: false })
}

/// Returns a cross-encoder's head. Its activation has had three places, of which the newest counts.
fn score_head(config: &Metadata, model: &Metadata) -> Result<Head> {
    let named = config.nested("id2label")?.map(|labels| labels.values.len());
    let labels = named.or(config.get("num_labels")?).unwrap_or(2);
    if labels != 1 {
        let what = format!("a classifier with {labels} labels");
        return Err(Error::unsupported(&config.place, what, &["a cross-encoder with one score"]));
    }
    let nested = config.nested("sentence_transformers")?.unwrap_or_default();
    let places = [
        (model, "activation_fn"),
        (&nested, "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ];
    for (file, key) in places {
        let Some(class) = file.get::<&str>(key)? else { continue };
        return match class.strip_prefix("torch.").and_then(|path| path.rsplit('.').next()) {
            Some("Identity") => Ok(Head::Score(Activation::Identity)),
            Some("Sigmoid") => Ok(Head::Score(Activation::Sigmoid)),
            Some("Tanh") => Ok(Head::Score(Activation::Tanh)),
            _ => Err(file.unsupported(key, &["Identity", "Sigmoid", "Tanh"])),
        };
    }
    Ok(Head::Score(Activation::Sigmoid))
}

fn pooling(file: &Metadata) -> Result<Pooling> {
    let mut modes: Vec<&str> = match file.values.get("pooling_mode") {
        Some(Value::Array(_)) => file.require("pooling_mode")?,
        _ => file.get("pooling_mode")?.into_iter().collect(),
    };
    if modes.is_empty() {
        for &(name, flag, _) in POOLINGS {
            modes.extend((file.get(flag)? == Some(true)).then_some(name));
        }
    }
    let found = match modes[..] {
        [] => Some(Pooling::Mean),
        [mode] => POOLINGS.iter().find(|row| row.0 == mode).and_then(|row| row.2),
        _ => None,
    };
    found.ok_or_else(|| {
        let known = Vec::from_iter(POOLINGS.iter().filter_map(|row| row.2.and(Some(row.0))));
        let what = format!("pooling by `{}`", excerpt(&modes.join(" and ")));
        Error::unsupported(&file.place, what, &known)
    })
}

/// Refuses a text that would go before every input, and a cut of every vector.
fn refuse_prompt_and_cut(model: &Metadata) -> Result<()> {
    if let Some(name) = model.get::<&str>("default_prompt_name")?
        && model.nested("prompts")?.unwrap_or_default().get(name)? != Some("")
    {
        return Err(model.unsupported("default_prompt_name", &[]));
    }
    match model.get::<usize>("truncate_dim")? {
        Some(_) => Err(model.unsupported("truncate_dim", &[])),
        None => Ok(()),
    }
}

/// Refuses the settings of sentence_bert_config.json that are not implemented.
fn check_transformer(file: &Metadata, head: Head) -> Result<()> {
    let (task, method_output, output) = match head {
        Head::Embedding { .. } => ("feature-extraction", "last_hidden_state", "token_embeddings"),
        Head::Score(_) => ("sequence-classification", "logits", "scores"),
    };
    let usual = json!({
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": method_output}},
        "module_output_name": output,
    });
    let is_usual = |key: &str, value: &Value| {
        ["max_seq_length", "do_lower_case", "unpad_inputs"].contains(&key)
            || [&usual[key], &Value::Null, &json!({})].contains(&value)
    };
    match file.values.iter().find(|(key, value)| !is_usual(key, value)) {
        Some((key, _)) => Err(file.unsupported(key, &[])),
        None => Ok(()),
    }
}
