//! The library as an embedder uses it.

use std::path::Path;

use strata_graph::{Chat, ErrorKind, Finish, Model, Options, Settings, Tokens};

use crate::support::*;

fn load(path: &Path, keys: &[&str]) -> Model {
    let mut settings = Settings::for_model(path).unwrap();
    keys.iter().chain(&["backend=cpu"]).for_each(|key| settings.set(key).unwrap());
    Model::load_with(settings, |_| {}).unwrap()
}

#[test]
fn a_generation_runs_on_one_thread_and_is_cancelled_from_another() {
    fn is_send<T: Send>() {}
    is_send::<(Model, Tokens, strata_graph::Error, strata_graph::graph::Function)>();

    let mut model = load(&fixture("qwen3"), &["ignore_eos=true"]);
    let options = Options::default();
    let mut tokens = model.generate_with("Go on.", &options, |_, _| {}).unwrap();
    std::thread::scope(|scope| {
        assert_eq!(scope.spawn(|| tokens.by_ref().take(3).count()).join().unwrap(), 3)
    });
    options.cancel.cancel();
    assert!(tokens.next().is_none());
    assert_eq!(tokens.finish(), Some(Finish::Cancelled));
}

#[test]
fn streamed_text_is_the_decoded_tokens() {
    let mut model =
        load(&fixture("qwen3"), &["seed=0", "max_new=300", "temperature=2", "ignore_eos=true"]);
    let mut tokens = model.generate("Say anything.").unwrap();
    let text: String = tokens.by_ref().map(|token| token.unwrap().text).collect();
    let tokenizer = checkpoint(fixture("qwen3")).tokenizer().unwrap().clone();
    let shown = tokens.ids().iter().filter(|&&id| !tokenizer.is_special(id));
    let bytes: Vec<_> = shown.flat_map(|&id| tokenizer.token_bytes(id).to_vec()).collect();
    assert!(text.chars().any(|letter| letter.len_utf8() == 2), "no character spans two tokens");
    assert_eq!(text, String::from_utf8_lossy(&bytes));
}

#[test]
fn each_unseeded_request_draws_a_seed_that_repeats_it() {
    let mut model = load(&fixture("qwen3"), &["max_new=16", "temperature=5", "ignore_eos=true"]);
    let mut generate = |seed| {
        model.settings_mut().seed = seed;
        let tokens = model.generate("Say anything.").unwrap();
        (tokens.seed(), Vec::from_iter(tokens.map(|token| token.unwrap().id)))
    };
    let first = generate(None);
    assert_ne!(generate(None).1, first.1);
    assert_eq!(generate(Some(first.0)), first);
}

#[test]
fn a_system_message_is_placed_as_transformers_places_it() {
    let prompts = std::fs::read(fixture("qwen3/prompts.json")).unwrap();
    let case = &serde_json::from_slice::<serde_json::Value>(&prompts).unwrap()["chats"][1];
    let messages = case["messages"].as_array().unwrap()[1..].to_vec();
    let chat = Chat { messages, ..Chat::default() };
    let model = load(&fixture("qwen3"), &["system=Count the ships."]);
    assert_eq!(serde_json::json!(model.encode(&chat).unwrap()), case["ids"]);
}

#[test]
fn the_context_grows_unless_it_was_set() {
    let long = vec![7; 9000];
    assert_eq!(
        load(&fixture("mistral"), &["max_new=2", "ignore_eos=true"])
            .generate(long.clone())
            .unwrap()
            .count(),
        2
    );
    let error = load(&fixture("mistral"), &["context=8192"]).generate(long).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Input);
}

#[test]
fn a_model_works_on_after_a_callers_mistake() {
    let mut model = load(&fixture("qwen3"), &["max_new=3", "ignore_eos=true"]);
    for prompt in [vec![], vec![1, 384], vec![u32::MAX]] {
        assert_eq!(model.generate(prompt).err().unwrap().kind(), ErrorKind::Input);
    }
    model.settings_mut().temperature = Some(f32::NAN);
    assert_eq!(model.generate("Hello").err().unwrap().kind(), ErrorKind::Input);
    model.settings_mut().temperature = None;
    assert_eq!(model.generate("Hello").unwrap().count(), 3);
}

#[cfg(target_os = "linux")]
#[test]
fn dropping_a_model_lets_go_of_its_weights() {
    let folder = copy_of("qwen3");
    let is_mapped = || {
        std::fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains(folder.path().to_str().unwrap())
    };
    let mut model = load(folder.path(), &[]);
    model.generate("Hello").unwrap().next();
    assert!(is_mapped());
    drop(model);
    assert!(!is_mapped());
}
