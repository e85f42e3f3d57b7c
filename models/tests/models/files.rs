use serde_json::json;
use strata_models::{Chat, Checkpoint, Result, read_token_ids};

use crate::support::*;

/// Opens llama3's GGUF with the bytes that come `skip` after the first `marker` overwritten.
fn patched(marker: &str, skip: usize, bytes: &[u8]) -> Result<Checkpoint> {
    let copy = Copy::of("llama3").edit("model.gguf", |file| {
        let at = find(file, marker) + marker.len() + skip;
        file[at..at + bytes.len()].copy_from_slice(bytes);
    });
    try_open(copy.path("model.gguf"))
}

fn find(file: &[u8], marker: &str) -> usize {
    file.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap()
}

#[test]
fn a_gguf_that_lies_or_is_unsupported_is_refused_by_name() {
    let huge = (1_u64 << 60).to_le_bytes();
    // After a key comes its type (4 bytes). After this tensor's name come its number of axes (4),
    // their lengths (16), its type (4) and its offset.
    let tensor = "blk.0.ffn_up.weight";
    let cases: &[(&str, usize, &[u8], &[&str])] = &[
        ("GGUF", 0, &[9], &["GGUF version 9"]),
        ("GGUF", 0, &[0, 0, 0, 3], &["big-endian"]),
        ("GGUF", 4, &huge, &["tensors; the limit is"]),
        ("GGUF", 12, &huge, &["keys; the limit is"]),
        ("GGUF", 20, &huge, &["bytes in a string"]),
        ("tokenizer.ggml.tokens", 8, &huge, &["items in a list"]),
        ("tokenizer.ggml.tokens", 8, &[0, 0, 16], &["cut off"]),
        ("general.architecture", 0, &[99], &["unknown type 99"]),
        ("general.architecture", 12, b"mamba", &["\"mamba\"", "supported: llama"]),
        ("tokenizer.ggml.pre", 12, b"llama-xyz", &["`tokenizer.ggml.pre` = \"llama-xyz\""]),
        ("tokenizer.ggml.bos_token_id", 4, &[0, 9], &["bos token 2304"]),
        ("llama.rope.dimension_count", 4, &[8], &["`llama.rope.dimension_count` = 8"]),
        ("llama.rope.freq_base", 4, &f32::NAN.to_le_bytes(), &["`llama.rope.freq_base`", "NaN"]),
        ("llama.rope.freq_", 0, b"skew", &["`llama.rope.freq_skew`", "not supported"]),
        (tensor, 0, &[200], &[tensor, "200 axes"]),
        (tensor, 4, &huge, &[tensor, "2^40"]),
        (tensor, 4, &[0], &[tensor, "empty"]),
        (tensor, 20, &[34], &["type TQ1_0", tensor, "supported: F32"]),
        (tensor, 20, &[250], &["type 250", tensor]),
        (tensor, 20, &[12], &[tensor, "whole blocks of 256"]),
        (tensor, 24, &[255; 8], &[tensor, "cut off"]),
        (tensor, 24, &[0; 8], &["overlaps"]),
    ];
    for (marker, skip, bytes, parts) in cases {
        assert_refused(patched(marker, *skip, bytes), &[parts, &["model.gguf"][..]].concat());
    }
}

#[test]
fn a_gguf_may_have_no_tokenizer() {
    let model = patched("tokenizer.ggml.model", 12, b"none").unwrap();
    assert!(model.tokenizer().is_none());
    assert_eq!(model.vocabulary(), 384);
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    for name in ["model.gguf", "model.safetensors"] {
        let copy = Copy::of("llama3");
        let file = std::fs::File::options().write(true).open(copy.path(name)).unwrap();
        let len = file.metadata().unwrap().len();
        for cut in (0..160).map(|step| 4 + 97 * step).chain([len / 2, len - 1]).rev() {
            file.set_len(cut).unwrap();
            let result = if name == "model.gguf" { try_open(copy.path(name)) } else { copy.open() };
            assert_refused(result, &[name, "cut off"]);
        }
    }
}

#[test]
fn missing_or_misplaced_parts_are_named() {
    let [first, second] = ["model-00001-of-00002.gguf", "model-00002-of-00002.gguf"];
    assert_refused(try_open(fixture("qwen3").join(second)), &["give the first", "-00001-of-00002"]);
    assert_refused(try_open(Copy::of("qwen3").without(second).path(first)), &[second, "missing"]);

    let shard = "model-00002-of-00002.safetensors";
    assert_refused(Copy::of("mistral").without(shard).open(), &[shard, "missing"]);
    let escape = json!({"weight_map": {"x": "../model.safetensors"}});
    let copy = Copy::of("mistral").with("model.safetensors.index.json", escape);
    assert_refused(copy.open(), &["outside the model"]);
}

#[test]
fn unusable_safetensors_are_refused_by_name() {
    let integers = Copy::of("llama").edit("model.safetensors", |file| {
        let at = find(file, "\"F16\"");
        file[at + 1] = b'I';
    });
    assert_refused(integers.open(), &["type I16 of tensor `lm_head.weight`"]);
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    let copy = Copy::of("llama").edit("model.safetensors", |file| *file = pointer.to_vec());
    assert_refused(copy.open(), &["git lfs pull"]);
    let copy = Copy::of("llama").edit("config.json", |file| file.truncate(100));
    assert_refused(copy.open(), &["config.json", "line"]);
}

#[test]
fn a_folder_saved_on_windows_reads_the_same() {
    let mut copy = Copy::of("mistral");
    let files =
        ["config", "generation_config", "tokenizer", "tokenizer_config", "model.safetensors.index"];
    for name in
        files.map(|name| format!("{name}.json")).iter().chain([&"chat_template.jinja".into()])
    {
        copy = copy
            .edit(name, |file| *file = as_saved_on_windows(str::from_utf8(file).unwrap()).into());
    }
    let saved = copy.open().unwrap();
    let clean = open("mistral");
    let mut chat = Chat::default();
    chat.push("user", "Why?");
    assert_eq!(saved.encode_chat(&chat).unwrap(), clean.encode_chat(&chat).unwrap());
    assert_eq!(saved.hyperparameters(), clean.hyperparameters());
}

#[test]
fn token_ids_are_read_however_they_are_separated() {
    let folder = tempfile::tempdir().unwrap();
    let read = |text: &str| {
        std::fs::write(folder.path().join("ids.txt"), text).unwrap();
        read_token_ids(folder.path().join("ids.txt"))
    };
    for text in ["1,20,300", "1 20\t300\n", "\u{feff}1\r\n20\r\n\r\n300", "[[1, 20,\n 300,]]\n"] {
        assert_eq!(read(text).unwrap(), [1, 20, 300], "{text:?}");
    }
    assert_refused(read("1\n-2"), &["ids.txt:2", "`-2` is not a token id"]);
    assert_refused(read("4294967296"), &["not a token id"]);
    assert_refused(read("[]"), &["no token ids"]);
}

#[cfg(target_os = "linux")]
#[test]
fn released_weights_leave_ram_and_stay_readable() {
    let copy = Copy::of("qwen3");
    let resident_kib = || -> usize {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, entry) = maps.split_once(copy.path("model.safetensors").to_str().unwrap()).unwrap();
        entry.split_once("Rss:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let model = copy.open().unwrap();
    let read = || model.tensors().map(|(_, tensor)| tensor.bytes().to_vec()).collect::<Vec<_>>();
    let before = read();
    assert!(resident_kib() > 300);
    model.tensors().for_each(|(_, tensor)| tensor.release());
    assert!(resident_kib() < 70);
    assert_eq!(read(), before);
}

#[cfg(target_os = "linux")]
#[test]
fn each_expert_is_read_where_its_file_is_mapped() {
    for (name, file) in [
        ("mixtral", "model.safetensors"),
        ("granite-moe", "model.safetensors"),
        ("qwen35-moe", "model.safetensors"),
        ("qwen35-moe", "model.gguf"),
    ] {
        let copy = Copy::of(name);
        let model = try_open(copy.path(if file.ends_with(".gguf") { file } else { "" })).unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.ends_with(copy.path(file).to_str().unwrap()));
        let (start, end) = line.unwrap().split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());

        let stacks = Vec::from_iter(model.tensors().filter(|(name, _)| name.contains("_exps.")));
        assert_eq!(stacks.len(), 3 * model.hyperparameters().num_layers);
        for (name, stack) in stacks {
            let experts =
                Vec::from_iter((0..stack.shape()[0]).map(|x| stack.narrow(x..x + 1).unwrap()));
            assert!(
                experts.iter().all(|x| (start..end).contains(&x.bytes().as_ptr().addr())),
                "{name}"
            );
        }
    }
}

#[test]
fn a_stack_reads_the_same_in_pieces_of_any_size() {
    for name in ["mixtral", "gpt-oss"] {
        let up = |model: Checkpoint| {
            model
                .tensors()
                .find(|(name, _)| name.ends_with("ffn_up_exps.weight"))
                .unwrap()
                .1
                .clone()
        };
        let stack = up(open(name));
        let whole = up(open(&format!("{name}/model.gguf")));
        let rows = stack.spec().rows();
        let matrix = stack.reshape(&[rows, stack.spec().row_len()]).unwrap();
        for step in [7, 100, rows] {
            let pieces = (0..rows).step_by(step).map(|first| first..rows.min(first + step));
            let read = pieces.flat_map(|rows| matrix.narrow(rows).unwrap().read().into_owned());
            assert!(read.eq(whole.bytes().iter().copied()), "{name} by {step}");
        }
        let mut copied = vec![0; whole.bytes().len()];
        copied.chunks_mut(99).zip((0..).step_by(99)).for_each(|(out, at)| stack.copy_to(at, out));
        assert_eq!(copied, whole.bytes());
        assert_eq!(stack.bytes(), whole.bytes());
    }
}
