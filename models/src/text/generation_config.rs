//! What a model's files say about generating with it: its tokenizer, template, stop tokens and
//! sampling defaults.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::error::Result;
use crate::formats::folder::Folder;
use crate::formats::metadata::Metadata;
use crate::text::chat::ChatTemplate;
use crate::text::tokenizer::Tokenizer;

/// How the model's makers would have it sampled. `None` where they do not say.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// 0 for a model that is meant to be decoded greedily.
    pub temperature: Option<f32>,
    /// 0 keeps all.
    pub top_k: Option<usize>,
    /// 1 keeps all.
    pub top_p: Option<f32>,
    /// 0 keeps all.
    pub min_p: Option<f32>,
    /// 1 is off.
    pub repetition_penalty: Option<f32>,
}

/// What it takes to generate text with a model, apart from its weights.
#[derive(Default)]
pub(crate) struct GenerationConfig {
    pub tokenizer: Option<Tokenizer>,
    pub template: Option<ChatTemplate>,
    /// `bos_token` and the like, which templates use.
    pub named_tokens: BTreeMap<String, String>,
    pub stop_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
}

/// A role's name in transformers, and in GGUF.
const ROLES: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];

/// The converter keeps only one of a model's stop tokens, so the others are known by name.
const ENDINGS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|observation|>",
];
/// Gemma 4 stops at this token after its tool calls. The converter does not mark it as special.
const GEMMA4_AWAITS_TOOLS: &str = "<|tool_response>";

/// A token such as `bos_token`, in either of the forms that tokenizer_config.json uses.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text")]
enum NamedToken {
    Text(String),
    Described { content: String },
}

/// One entry of a `chat_template` that is a list.
#[derive(Deserialize)]
struct NamedTemplate<'a> {
    name: &'a str,
    template: &'a str,
}

impl GenerationConfig {
    pub fn from_folder(folder: &mut Folder, config: &Metadata) -> Result<Self> {
        let tokenizer_config = folder.optional_json("tokenizer_config.json")?;
        let named_tokens = named_tokens(folder, &tokenizer_config)?;
        let named = named_tokens.values().map(String::as_str);
        let model_type = config.get("model_type")?.unwrap_or_default();
        let tokenizer = folder.find("tokenizer.json")?;
        let tokenizer = tokenizer
            .map(|path| Tokenizer::from_json(&path, model_type, &tokenizer_config, named))
            .transpose()?;

        let generation = folder.optional_json("generation_config.json")?;
        let mut stop_tokens = generation.token_ids("eos_token_id")?;
        stop_tokens.extend(config.token_ids("eos_token_id")?);
        if let (Some(tokenizer), Some(eos)) = (&tokenizer, named_tokens.get("eos_token")) {
            stop_tokens.extend(tokenizer.token_id(eos));
        }
        let mut sampling = sampling(&generation, "temperature", "repetition_penalty")?;
        match generation.get("do_sample")? {
            Some(true) => sampling.temperature = sampling.temperature.or(Some(1.0)),
            Some(false) => sampling.temperature = Some(0.0),
            None => {}
        }
        let template = folder_template(folder, &tokenizer_config)?;
        Ok(Self { tokenizer, template, named_tokens, stop_tokens, sampling })
    }

    /// Takes the template of a model that sees from its processor's own file, if it has that.
    pub fn read_processor_template(&mut self, folder: &mut Folder) -> Result<()> {
        if folder.find("chat_template.jinja")?.is_none() {
            let keys = folder.optional_json("chat_template.json")?;
            let own = keys.get("chat_template")?.map(|x| ChatTemplate::new(&keys.place, x));
            self.template = own.or(self.template.take());
        }
        Ok(())
    }

    /// Takes `own` in place of the model's template if it is given, and makes the template's
    /// end-of-turn token a stop token.
    pub fn choose_template(&mut self, own: Option<ChatTemplate>) {
        let chosen = own.or(self.template.take());
        self.template = chosen.map(|chosen| chosen.with_named_tokens(self.named_tokens.clone()));
        if let (Some(template), Some(tokenizer)) = (&self.template, &self.tokenizer) {
            self.stop_tokens.extend(template.end_of_turn(tokenizer));
        }
        self.stop_tokens.sort_unstable();
        self.stop_tokens.dedup();
    }

    pub fn from_gguf(file: &Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::from_gguf(file)?;
        let id_of = |role| file.get::<u32>(&format!("tokenizer.ggml.{role}_token_id"));
        let mut stop_tokens: Vec<u32> =
            [id_of("eos")?, id_of("eot")?, id_of("eom")?].into_iter().flatten().collect();
        let mut named_tokens = BTreeMap::new();
        if let Some(tokenizer) = &tokenizer {
            let endings = ENDINGS.iter().filter_map(|name| tokenizer.token_id(name));
            stop_tokens.extend(endings.filter(|&id| tokenizer.is_special(id)));
            if file.get("tokenizer.ggml.model")? == Some("gemma4") {
                stop_tokens.extend(tokenizer.token_id(GEMMA4_AWAITS_TOOLS));
            }
            for (name, role) in ROLES {
                let text = |id| String::from_utf8_lossy(tokenizer.token_bytes(id)).into_owned();
                named_tokens.extend(id_of(role)?.map(|id| (name.to_owned(), text(id))));
            }
        }
        let tool_use = file.get("tokenizer.chat_template.tool_use")?;
        let template = file.get("tokenizer.chat_template")?.map(|source| {
            ChatTemplate::new(&format!("{}: chat template", file.place), source)
                .with_tool_use(tool_use)
        });
        let sampling = sampling(&file.under("general.sampling."), "temp", "penalty_repeat")?;
        Ok(Self { tokenizer, template, named_tokens, stop_tokens, sampling })
    }
}

fn named_tokens(folder: &mut Folder, config: &Metadata) -> Result<BTreeMap<String, String>> {
    // As in transformers, the older file counts only where the newer key is absent.
    let older = match config.values.get("added_tokens_decoder") {
        Some(_) => Metadata::default(),
        None => folder.optional_json("special_tokens_map.json")?,
    };
    let mut tokens = BTreeMap::new();
    for (role, _) in ROLES {
        if let Some(NamedToken::Text(content) | NamedToken::Described { content }) =
            older.get(role)?.or(config.get(role)?)
        {
            tokens.insert(role.to_owned(), content);
        }
    }
    Ok(tokens)
}

fn folder_template(folder: &mut Folder, config: &Metadata) -> Result<Option<ChatTemplate>> {
    if let Some(path) = folder.find("chat_template.jinja")? {
        let tool_use = folder.find("additional_chat_templates/tool_use.jinja")?;
        let tool_use = tool_use.map(|path| ChatTemplate::read_source(&path)).transpose()?;
        return Ok(Some(ChatTemplate::read(&path)?.with_tool_use(tool_use.as_deref())));
    }
    let place = format!("{}: chat_template", config.place);
    if config.values.get("chat_template").is_none_or(|value| !value.is_array()) {
        return Ok(config.get("chat_template")?.map(|source| ChatTemplate::new(&place, source)));
    }
    let templates: Vec<NamedTemplate> = config.require("chat_template")?;
    let named =
        |name| templates.iter().find(|entry| entry.name == name).map(|entry| entry.template);
    Ok(named("default")
        .map(|source| ChatTemplate::new(&place, source).with_tool_use(named("tool_use"))))
}

fn sampling(keys: &Metadata, temperature: &str, penalty: &str) -> Result<SamplingDefaults> {
    let up_to = |key, highest: f32| match keys.get::<f32>(key)? {
        Some(value) if !(0.0..=highest).contains(&value) => {
            Err(keys.invalid(format!("`{key}` = {value} is out of range")))
        }
        value => Ok(value),
    };
    Ok(SamplingDefaults {
        temperature: up_to(temperature, f32::MAX)?,
        // Some files write -1 for "all".
        top_k: keys.get::<i32>("top_k")?.map(|count| count.max(0) as usize),
        top_p: up_to("top_p", 1.0)?,
        min_p: up_to("min_p", 1.0)?,
        repetition_penalty: keys.positive(penalty)?.map(|penalty| penalty as f32),
    })
}
