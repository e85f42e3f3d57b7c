//! A model that plays one tool loop. It calls a tool, and answers once it has seen the result.
//!
//! Its layers are zero, so each token depends on the last one alone, and the output head points
//! each token of a script at the next. The chat template picks the script with its last token.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use strata_graph::serve::Options;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::http::*;
use crate::support::*;

/// The tool's result that the model waits for.
pub const FORECAST: &str = "23 degrees";
pub const ANSWER: &str = "It is warm in Paris.";

/// The scripts, a token at a time. The template writes the first token of each.
const SCRIPTS: [&[&str]; 2] = [
    &[
        "<|call_tool|>",
        "<think>",
        "I should ",
        "look it up.",
        "</think>",
        "One moment.",
        "<tool_call>",
        "\n{\"name\": \"sky__weather\", ",
        "\"arguments\": {\"city\": ",
        "\"Paris\"}}\n",
        "</tool_call>",
    ],
    &["<|answer|>", "It is warm ", "in Paris."],
];
const STOP: &str = "<|im_end|>";
const HIDDEN_SIZE: usize = 64;

const TEMPLATE: &str = r#"
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% set last = messages[-1] %}
{%- set calls = messages[-2].tool_calls if messages | length > 1 else none %}
{%- set is_answered = calls and calls[0].id == last.tool_call_id and 'FORECAST' in last.content %}
{{- '<|answer|>' if is_answered or not tools else '<|call_tool|>' }}
{%- endif %}"#;

/// Serves the model. Its folder has to last as long as the server.
pub fn serve(adjust: impl FnOnce(&mut Options)) -> (Client, (Runtime, TempDir)) {
    let folder = write_model(&SCRIPTS, &TEMPLATE.replace("FORECAST", FORECAST));
    let (client, runtime) = host(model(folder.path(), &["context=2048"], cpu()), adjust);
    (client, (runtime, folder))
}

/// Writes a model that plays any scripts. A script that ends with its own first token never stops.
pub fn write_model(scripts: &[&[&str]], template: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let tokens = write_tokenizer(folder.path(), scripts);
    write_weights(folder.path(), scripts, &tokens);
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

/// Returns each token of the scripts, with the token that follows it.
fn steps<'a>(scripts: &[&[&'a str]]) -> Vec<(&'a str, &'a str)> {
    let mut steps = Vec::new();
    for script in scripts {
        steps.extend(script.windows(2).map(|pair| (pair[0], pair[1])));
        steps.extend(script.last().filter(|&&last| last != script[0]).map(|&last| (last, STOP)));
    }
    steps
}

/// Writes a fixture's tokenizer with the scripts' tokens added. Returns every token, in id order.
fn write_tokenizer(folder: &Path, scripts: &[&[&str]]) -> Vec<String> {
    let mut tokenizer = data_of(&fs::read_to_string(fixture("dialects/tokenizer.json")).unwrap());
    let mut tokens = vec![String::new(); tokenizer["model"]["vocab"].as_object().unwrap().len()];
    let mut added = Vec::new();
    for token in ["<|im_start|>", STOP].into_iter().chain(steps(scripts).iter().map(|step| step.0))
    {
        added.push(json!({
            "id": tokens.len(), "content": token, "special": token.starts_with("<|"),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
        tokens.push(token.into());
    }
    tokenizer["added_tokens"] = added.into();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    tokens
}

fn write_weights(folder: &Path, scripts: &[&[&str]], tokens: &[String]) {
    let id = |token: &str| tokens.iter().position(|known| known == token).unwrap();
    // Each token of a script has a dimension of its own. After any other token, the model stops.
    let mut embedding = vec![[0f32; HIDDEN_SIZE]; tokens.len()];
    let mut head = embedding.clone();
    embedding.iter_mut().for_each(|row| row[0] = 1.0);
    head[id(STOP)][0] = 10.0;
    for (dimension, (token, next)) in (1..).zip(steps(scripts)) {
        embedding[id(token)].swap(0, dimension);
        head[id(next)][dimension] = 10.0;
    }

    let mut header = Map::new();
    let mut data = Vec::new();
    let mut add = |name: &str, shape: Value, values: &[f32]| {
        let offsets = [data.len(), data.len() + size_of_val(values)];
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
        header.insert(format!("{name}.weight"), entry);
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    };
    add("model.embed_tokens", json!([tokens.len(), HIDDEN_SIZE]), embedding.as_flattened());
    add("lm_head", json!([tokens.len(), HIDDEN_SIZE]), head.as_flattened());
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        add(&format!("model.{norm}"), json!([HIDDEN_SIZE]), &[1.0; HIDDEN_SIZE]);
    }
    let attention = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}"));
    let mlp = ["gate", "up", "down"].map(|name| format!("mlp.{name}"));
    for name in attention.iter().chain(&mlp) {
        let shape = json!([HIDDEN_SIZE, HIDDEN_SIZE]);
        add(&format!("model.layers.0.{name}_proj"), shape, &[0.0; HIDDEN_SIZE * HIDDEN_SIZE]);
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let file = [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat();
    fs::write(folder.join("model.safetensors"), file).unwrap();

    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama",
        "vocab_size": tokens.len(), "eos_token_id": id(STOP), "tie_word_embeddings": false,
        "hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 65536,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0,
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}
