use std::path::Path;

use strata_models::{Amount, Reasoning, Result, Settings, Size};

use crate::support::*;

const FILE: &str = r#"version = 1
[model]
weights = "weights/a b.gguf"
context = 512

[generate]
prompt = """
two
lines"""
temperature = 1
reasoning = "off"

[runtime]
device = [0, 1]
"#;

fn parse(text: &str) -> Result<Settings> {
    Settings::parse(text, Path::new("folder/model.toml"))
}

#[test]
fn keys_are_read_and_paths_are_relative_to_the_file() {
    let settings = parse(FILE).unwrap();
    assert_eq!(settings.model.weights.unwrap(), Path::new("folder/weights/a b.gguf"));
    assert_eq!(settings.model.context, Some(512));
    assert_eq!(settings.generate.prompt.unwrap(), "two\nlines");
    assert_eq!(settings.generate.temperature, Some(1.0));
    assert_eq!(settings.generate.reasoning, Some(Reasoning::Off));
    assert_eq!(settings.generate.top_p, None);
    assert_eq!(settings.runtime.device.unwrap(), "0,1");
    let remote = parse("model.weights = 'hf:a/b'").unwrap();
    assert_eq!(remote, Settings::for_model("hf:a/b").unwrap());
}

#[test]
fn a_leading_tilde_is_the_home_folder_unless_the_file_is_under_a_real_one() {
    let home = std::env::home_dir().unwrap();
    let folder = tempfile::TempDir::new().unwrap();
    let real = folder.path().join("~/real.gguf");
    std::fs::create_dir_all(folder.path().join("~/cache")).unwrap();
    std::fs::write(&real, "").unwrap();
    let text = "[model]\nweights = '~/real.gguf'\nchat_template = '~/a'\ndraft_weights = '~b/c'\n\
                [runtime]\nprompt_cache_dir = '~/cache'";
    let mut settings = Settings::parse(text, &folder.path().join("model.toml")).unwrap();
    settings.set("expert_profile=~/d").unwrap();
    assert_eq!(settings.model.weights, Some(real));
    assert_eq!(settings.model.chat_template, Some(home.join("a")));
    assert_eq!(settings.model.draft_weights, Some(folder.path().join("~b/c")));
    assert_eq!(settings.runtime.prompt_cache_dir, Some(home.join("cache")));
    assert_eq!(settings.runtime.expert_profile, Some(home.join("d")));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    assert_eq!(parse(&as_saved_on_windows(FILE)).unwrap(), parse(FILE).unwrap());
}

#[test]
fn mistakes_get_their_line_and_advice() {
    for (right, wrong, line, advice) in [
        ("temperature", "temprature", 10, "unknown key `temprature`; did you mean `temperature`?"),
        ("[runtime]", "[runtmie]", 13, "did you mean `runtime`?"),
        ("context", "max_new", 4, "`max_new` belongs under [generate]"),
        ("context", "zzz", 4, "expected one of weights, "),
        ("\"off\"", "\"of\"", 11, "did you mean `off`?"),
        ("512", "0", 4, "1 or more"),
        ("512", "\"many\"", 4, "invalid type"),
        ("temperature = 1", "temperature = nan", 10, "0 or more"),
        ("temperature = 1", "top_p = 95", 10, "from 0 to 1"),
        ("[model]", "[model", 2, "expected `]`"),
        ("version = 1", "future = true\nversion = 2", 2, "newer strata-graph"),
    ] {
        let text = as_saved_on_windows(&FILE.replace(right, wrong));
        assert_refused(parse(&text), &[&format!("model.toml:{line}: "), advice]);
    }
}

#[test]
fn set_overrides_one_key_and_leaves_the_rest() {
    let mut settings = parse(FILE).unwrap();
    let assignments = [
        "generate.seed=18446744073709551615",
        "top_p=0.9",
        "raw=true",
        "prompt=42",
        "system=a=b",
        "device=2",
    ];
    assignments.iter().for_each(|assignment| settings.set(assignment).unwrap());
    let mut expected = parse(FILE).unwrap();
    expected.generate.seed = Some(u64::MAX);
    expected.generate.top_p = Some(0.9);
    expected.generate.raw = Some(true);
    expected.generate.prompt = Some("42".into());
    expected.generate.system = Some("a=b".into());
    expected.runtime.device = Some("2".into());
    assert_eq!(settings, expected);

    settings.set("prompt=[1,  2]").unwrap();
    assert_eq!(settings.generate.prompt.as_deref(), Some("[1,  2]"));
    assert_refused(settings.set("runtime.thread=2"), &["did you mean `runtime.threads`?"]);
    assert_refused(settings.set("threads=0"), &["--set threads=0", "1 or more"]);
    assert_refused(settings.set("threads"), &["KEY=VALUE"]);
}

#[test]
fn sizes_and_lists_are_read_as_people_write_them() {
    let mut settings = parse("[runtime]\nram = '1.5 GiB'\nlayers = [20, 12]").unwrap();
    for (text, bytes) in
        [("8GiB", 8 << 30), ("8gb", 8_000_000_000), ("512 MiB", 512 << 20), ("0", 0)]
    {
        settings.set(&format!("vram={text}")).unwrap();
        assert_eq!(settings.runtime.vram, Some(Size(bytes)));
    }
    settings.set("expert_cache=12.5%").unwrap();
    settings.set("shares=3, 1").unwrap();
    assert_eq!(settings.runtime.ram, Some(Size(3 << 29)));
    assert_eq!(settings.runtime.expert_cache, Some(Amount::Percent(12.5)));
    assert_eq!(settings.runtime.layers, Some(vec![20, 12]));
    assert_eq!(settings.runtime.shares, Some(vec![3, 1]));
    for wrong in ["vram=8", "vram=-1GiB", "vram=lots", "vram="] {
        assert_refused(settings.set(wrong), &["a size with its unit"]);
    }
    assert_refused(settings.set("expert_cache=120%"), &["0% to 100%"]);
    assert_refused(settings.set("layers=1.5"), &["whole numbers"]);
}

#[test]
fn a_model_that_is_not_there_is_named() {
    assert_refused(try_open(fixture("absent.toml")), &["absent.toml"]);
    assert_refused(try_open(fixture("absent.gguf")), &["absent.gguf"]);
    assert_refused(try_open(fixture("blocks")), &["blocks", "no config.json"]);
    assert_refused(try_open(fixture("llama/model.safetensors")), &["not a GGUF", "folder"]);
    assert_refused(try_open("hf:gpt2"), &["expected owner/name"]);
    assert_refused(try_open("hf:../name"), &["expected owner/name"]);
}
