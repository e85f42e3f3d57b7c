//! Images as input: each family against transformers, the caches, the planner and bad files.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use strata_core::compare::relative_error;
use strata_core::task::Work;
use strata_core::{DType, Device, Group, Mode};
use strata_engine::{Config, Engine, Request, Scheduler};
use strata_graph::{Chat, Image, Model, Settings, Setup};
use strata_models::{Checkpoint, read_token_ids};
use tempfile::tempdir;

use crate::scheduler::{answer, drain, simulated_gpu};
use crate::support::*;
use crate::timeouts::Limited;
use crate::watched::Watched;

const MODELS: [&str; 6] = ["smolvlm", "qwen35", "flash-next", "gemma3", "gemma4", "gemma4-causal"];
const PICTURES: [&str; 2] = ["wide.png", "tall.png"];

fn picture(name: &str) -> Image {
    Image::open(fixture(&format!("vision/{name}"))).unwrap()
}

fn settings(model: &str, keys: &str) -> Settings {
    let mut settings = Settings::for_model(fixture(&format!("vision/{model}"))).unwrap();
    // An mmproj file does not hold Gemma 4's budget of tokens.
    let budget =
        (model.starts_with("gemma4") && model.ends_with(".gguf")).then_some("max_image_tokens=70");
    let keys = ["context=512"].into_iter().chain(budget).chain(keys.split_whitespace());
    keys.for_each(|key| settings.set(key).unwrap());
    settings
}

fn open(model: &str) -> Checkpoint {
    Checkpoint::open(&settings(model, "").model, |_| {}).unwrap()
}

fn start(model: &Checkpoint, device: &Arc<dyn Device>, adjust: impl FnOnce(&mut Config)) -> Engine {
    let mut config = Config::default();
    config.context = Some(512);
    adjust(&mut config);
    Engine::new(model, device.clone(), &config).unwrap()
}

/// The chat of `make_vision_fixtures.py`, with these pictures.
fn chat(pictures: [&str; 2]) -> Chat {
    let images = pictures.map(picture);
    let text = format!("{}Is this{}the same? ", images[0].marker(), images[1].marker());
    let mut chat = Chat { images: images.into(), ..Chat::default() };
    chat.push("user", &text);
    chat
}

fn request(model: &Checkpoint, chat: &Chat) -> Request {
    let prompt = model.encode_chat_with_images(chat).unwrap();
    let mut request = crate::scheduler::request(&prompt.tokens, 6);
    request.images = prompt.images;
    request
}

fn expected_rows(model: &str, file: &str) -> Rows {
    let folder = model.trim_end_matches("/model.gguf");
    read_rows(&fixture(&format!("vision/{folder}/{file}.npy")))
}

/// Returns the relative error of the worst row.
fn worst_error(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    relative_error(&found.concat(), &expected.concat(), expected[0].len())
}

/// Returns the errors of the tower's output and of the reply's logits, and those logits.
fn against_transformers(name: &str, model: &Checkpoint, engine: &mut Engine) -> ([f64; 2], Rows) {
    let request = request(model, &chat(PICTURES));
    let folder = fixture(&format!("vision/{}", name.trim_end_matches("/model.gguf")));
    assert_eq!(request.prompt, read_token_ids(folder.join("tokens.txt")).unwrap(), "{name}");
    let (_, logits) = generate(engine, request);
    assert_close(&logits, &expected_rows(name, "logits"), name);

    let expected = expected_rows(name, "embeddings");
    let embeddings =
        PICTURES.map(|x| engine.encode_image(&picture(x)).unwrap().embeddings).concat();
    let rows = Vec::from_iter(embeddings.chunks(expected[0].len()).step_by(3).map(<[f32]>::to_vec));
    let errors =
        [worst_error(&rows, &expected), worst_error(&logits, &expected_rows(name, "logits"))];
    println!(
        "{name} on {}: tower {:.1e}, logits {:.1e}",
        engine.device().info(),
        errors[0],
        errors[1]
    );
    (errors, logits)
}

#[test]
fn the_reference_gives_what_transformers_does() {
    let reference = open_or_skip("reference", "images").unwrap();
    for name in MODELS {
        let model = open(name);
        let mut engine = start(&model, &reference, |config| config.kv = DType::F32);
        let (errors, _) = against_transformers(name, &model, &mut engine);
        assert!(errors.iter().all(|&error| error < 1e-4), "{name}: {errors:?}");
    }
}

#[test]
fn a_gguf_with_its_mmproj_gives_what_transformers_does() {
    for name in MODELS.map(|name| format!("{name}/model.gguf")) {
        let model = open(&name);
        let mut engine = start(&model, &cpu(), |config| config.kv = DType::F32);
        let (errors, _) = against_transformers(&name, &model, &mut engine);
        assert!(errors.iter().all(|&error| error < 1e-4), "{name}: {errors:?}");
    }
}

on_backends!(eager_and_graph_give_what_transformers_does: cpu, wgpu);

/// Returns whether the emulated GPUs run every model, which takes minutes.
pub fn runs_all_families() -> bool {
    std::env::var_os("STRATA_TEST_ALL_FAMILIES").is_some()
}

pub fn eager_and_graph_give_what_transformers_does(device: Arc<dyn Device>) {
    let runs_all = !is_slow(&device) || runs_all_families();
    for name in MODELS.into_iter().filter(|&name| runs_all || name == "gemma3") {
        let model = open(name);
        let [eager, graph] = [Mode::Eager, Mode::Graph].map(|mode| {
            let mut engine = start(&model, &device, |config| {
                config.mode = Some(mode);
                config.recorded_rows = Some(512);
            });
            let ([tower, _], logits) = against_transformers(name, &model, &mut engine);
            assert!(tower < 1e-2, "{name}: {tower}");
            bits(&logits)
        });
        assert!(eager == graph, "{name}");
    }
}

#[test]
fn chunks_batches_and_splits_do_not_change_the_reply() {
    let two = Group::of(vec![cpu(), cpu()], Duration::from_secs(60)).unwrap();
    for name in MODELS {
        let model = open(name);
        // Two-way attention needs an image in one chunk. The other chunks end within images.
        let chunk = if ["gemma3", "gemma4"].contains(&name) { 72 } else { 23 };
        let adjust = |config: &mut Config| {
            config.kv = DType::F32;
            config.prefill_chunk = Some(chunk);
            config.sequences = 3;
        };
        let expected = expected_rows(name, "logits");
        let (_, alone) =
            generate(&mut start(&model, &two, adjust), request(&model, &chat(PICTURES)));
        assert!(worst_error(&alone, &expected) < 1e-4, "{name}");

        let mut scheduler = Scheduler::new(start(&model, &simulated_gpu(), adjust)).unwrap();
        let text = crate::scheduler::request(&[5; 30], 20);
        let other = request(&model, &chat(["grey.png", "wide.png"]));
        for request in [text, other, request(&model, &chat(PICTURES))] {
            scheduler.submit(request, None).unwrap();
        }
        assert!(worst_error(&drain(&mut scheduler)[2].logits, &expected) < 1e-4, "{name}");
    }
}

#[test]
fn attention_is_divided_to_stay_within_the_drivers_timeout() {
    // A head's attention among the 16,384 patches of the largest image takes 1.7e10 operations.
    for (flops, heads) in [(4e10, 2), (2e10, 1)] {
        let (watched, device) = Watched::new(Arc::new(Limited(cpu(), flops))).share();
        let model = open("qwen35");
        let mut engine = start(&model, &device, |config| config.kv = DType::F32);
        let (errors, _) = against_transformers("qwen35", &model, &mut engine);
        assert!(errors.iter().all(|&error| error < 1e-4), "{errors:?}");
        let tasks = watched.compiled.lock().unwrap();
        let each = tasks.iter().filter_map(|task| match &task.work {
            Work::Attention(attention) => Some(task.spec(attention.q).shape[1]),
            _ => None,
        });
        assert_eq!(each.min(), Some(heads));
    }
}

#[test]
fn an_image_that_cannot_run_in_one_chunk_is_refused() {
    let model = open("gemma3");
    let mut engine = start(&model, &cpu(), |config| config.prefill_chunk = Some(32));
    let error = engine.generate(request(&model, &chat(PICTURES)), |_, _| {}).err().unwrap();
    assert!(error.to_string().contains("36 tokens have to run in one step"), "{error}");
}

#[test]
fn requests_that_differ_only_in_an_image_share_nothing_after_it() {
    for name in ["smolvlm", "flash-next", "gemma3"] {
        let model = open(name);
        let folder = tempdir().unwrap();
        let restart = || {
            let engine = start(&model, &cpu(), |config| {
                config.kv = DType::F32;
                config.prompt_cache_dir = Some(folder.path().to_owned());
            });
            Scheduler::new(engine).unwrap()
        };
        let [own, other] = [PICTURES, ["wide.png", "grey.png"]].map(|x| request(&model, &chat(x)));
        assert_eq!(own.prompt, other.prompt);
        let is_first = |span: &&strata_models::ImageSpan| span.image.size() == [50, 90];
        let tiles = own.images.iter().filter(is_first).count();
        let second = own.images[tiles].start;
        let expected = expected_rows(name, "logits");

        let mut scheduler = restart();
        let first = answer(&mut scheduler, other.clone());
        assert!(worst_error(&first.logits, &expected) > 1e-2, "{name}: the image has no effect");
        assert_eq!(first.summary().timings.encoded_tiles, own.images.len());
        let check = |scheduler: &mut Scheduler| {
            let found = answer(scheduler, own.clone());
            assert!(worst_error(&found.logits, &expected) < 1e-4, "{name}");
            found.summary().timings
        };
        let timings = check(&mut scheduler);
        assert!(timings.reused_tokens <= second, "{name}: {timings:?}");
        assert_eq!(timings.encoded_tiles, own.images.len() - tiles, "{name}");
        let timings = check(&mut scheduler);
        assert!(
            timings.reused_tokens > second && timings.encoded_tiles == 0,
            "{name}: {timings:?}"
        );
        drop(scheduler);

        // The folder now has both conversations.
        let mut scheduler = restart();
        assert!(check(&mut scheduler).reused_tokens > second, "{name}");
        let third = request(&model, &chat(["wide.png", "faded.png"]));
        assert!(answer(&mut scheduler, third).summary().timings.reused_tokens <= second, "{name}");
    }
}

#[test]
fn a_chats_next_turn_keeps_its_images() {
    let mut model = Model::load_on(settings("qwen35", "max_new=3 temperature=0"), cpu()).unwrap();
    let mut chat = chat(PICTURES);
    let mut ask = |chat: &Chat| {
        let mut tokens = model.generate(chat).unwrap();
        tokens.by_ref().for_each(|token| drop(token.unwrap()));
        tokens.timings()
    };
    assert_eq!(ask(&chat).encoded_tiles, 2);
    chat.push("assistant", "No.").push_with_images("user", &[picture("wide.png")], "And this?");
    let timings = ask(&chat);
    assert!(timings.reused_tokens >= 128 && timings.encoded_tiles == 0, "{timings:?}");
}

#[test]
fn the_tower_runs_where_there_is_room_and_within_its_budget() {
    let plan = |model: &str, keys: &str| {
        let (watched, device) = Watched::new(cpu()).share();
        let keys = format!("kv=f32 draft=none prefill_chunk=256 reserve=0 {keys}");
        let setup = Setup::on(&settings(model, &keys), &device).unwrap();
        let budget = setup.budget().unwrap();
        let place = budget.choice("vision_device").unwrap().value.clone();
        let mut engine = budget.engine(&setup.checkpoint).unwrap();
        let (_, logits) = generate(&mut engine, request(&setup.checkpoint, &chat(PICTURES)));
        assert!(worst_error(&logits, &expected_rows(model, "logits")) < 1e-4, "{keys}");
        (place, budget.devices[0].clone(), watched.allocated.load(Relaxed) as u64)
    };
    let (place, account, allocated) = plan("smolvlm", "");
    assert_eq!((place.as_str(), allocated), ("main", account.total()));
    let (place, smaller, allocated) = plan("smolvlm", &format!("vram={}B", account.total() - 1));
    assert_eq!((place.as_str(), allocated), ("cpu", account.total() - account.part("vision")));
    assert_eq!(smaller.part("weights"), account.part("weights"));
    assert_eq!(plan("flash-next", "expert_cache=50% max_image_tokens=128").0, "borrowed");
}

#[test]
fn an_image_as_people_save_it_gives_the_pixels_of_a_clean_one() {
    let model = open("qwen35");
    let vision = model.vision().unwrap();
    let tiles = |image: &Image| vision.tiles(image).unwrap();
    for (saved, clean) in [
        ("tall.webp", "tall.png"),
        ("tall.sideways.png", "tall.png"),
        ("tall.sideways.webp", "tall.png"),
        ("grey.8-bit.png", "grey.png"),
        ("grey.16-bit.png", "grey.png"),
        ("faded.alpha.png", "faded.png"),
    ] {
        assert!(tiles(&picture(saved)) == tiles(&picture(clean)), "{saved}");
    }
    // Decoders of JPEG may differ by a level or two. A phone may add a video after the image.
    let photo = [picture("photo.jpg").bytes(), b"....ftypmp42"].concat();
    let [found, clean] = [Image::from_bytes(photo).unwrap(), picture("photo.png")]
        .map(|image| vec![vision.inputs(&tiles(&image)[0], 128).unwrap()[0].1.to_f32()]);
    assert!(worst_error(&found, &clean) < 1e-2);
}

#[test]
fn any_shape_of_image_stays_within_the_limit_on_tokens() {
    for name in ["smolvlm", "qwen35", "gemma4"] {
        let model = Checkpoint::open(&settings(name, "max_image_tokens=48").model, |_| {}).unwrap();
        let mut engine = start(&model, &cpu(), |_| {});
        for [width, height] in [[1, 1], [3000, 1], [2, 3000], [400, 300]] {
            let encoding =
                engine.encode_image(&Image::from_bytes(blank_png(width, height)).unwrap());
            let tokens = encoding.unwrap().tokens;
            assert!((1..=48).contains(&tokens), "{name}: {tokens} for {width} x {height}");
        }
    }
}

fn blank_png(width: u32, height: u32) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(width, height).write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

#[test]
fn a_file_that_is_cut_anywhere_in_its_pixels_is_refused() {
    for name in ["tall.png", "photo.jpg", "tall.webp"] {
        let image = picture(name);
        for len in (0..image.bytes().len() - 24).step_by(37) {
            assert!(Image::from_bytes(image.bytes()[..len].to_vec()).is_err(), "{name}: {len}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_bad_image_is_refused_at_once_under_a_memory_cap() {
    let photo = picture("photo.jpg").bytes().to_vec();
    let frame = photo.windows(4).position(|x| x == [0xff, 0xc0, 0, 17]).unwrap();
    let mut huge = photo.clone();
    huge[frame + 5..frame + 9].copy_from_slice(&[0x30, 0, 0x30, 0]);
    let folder = tempdir().unwrap();
    let path = folder.path().join("bad");
    for (bytes, cause) in [
        (&photo[..photo.len() / 2], "cut off"),
        (&huge[..], "12288 x 12288 pixels, and the limit is 67108864"),
        (&b"GIF89a"[..], "not a PNG, JPEG or WebP"),
    ] {
        fs::write(&path, bytes).unwrap();
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", r#"ulimit -d 200000 && exec "$0" run "$1" --image "$2""#]);
        shell.arg(env!("CARGO_BIN_EXE_strata-graph")).arg(fixture("vision/smolvlm")).arg(&path);
        let started = Instant::now();
        let output = shell.stdin(Stdio::null()).output().unwrap();
        println!("refused in {:?}: {}", started.elapsed(), stderr(&output));
        assert!(output.status.code() == Some(2) && stderr(&output).contains(cause), "{output:?}");
    }
}

#[test]
fn run_and_chat_show_the_same_images() {
    let flags = "vision/gemma3/model.gguf --greedy -n 4";
    let run =
        json_of(&format!("run {flags} --image vision/wide.png --image vision/tall.png Hi"), &[]);
    assert_eq!(run["encoded_tiles"], 2);
    let mut chat =
        command(&format!("chat {flags} --json"), &[]).stdin(Stdio::piped()).spawn().unwrap();
    let lines = b"/image vision/wide.png\n/image vision/tall.png\nHi\n";
    chat.stdin.take().unwrap().write_all(lines).unwrap();
    let reply: serde_json::Value =
        serde_json::from_slice(&chat.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(
        [&reply["prompt_tokens"], &reply["tokens"]],
        [&run["prompt_tokens"], &run["tokens"]]
    );
    assert_eq!(
        json_of("bench vision/gemma3 --image vision/wide.png -r 1", &[])["image_tokens"],
        36
    );
}

#[test]
fn a_model_that_cannot_see_says_why() {
    let alone = tempdir().unwrap();
    let model = alone.path().join("model.gguf");
    fs::copy(fixture("vision/gemma3/model.gguf"), &model).unwrap();
    for (arguments, cause) in [
        ("qwen3", "no vision tower"),
        ("vision/gemma3 --set vision=false", "turned off"),
        ("{}", "--mmproj"),
        ("{} --mmproj vision/qwen35/mmproj.gguf", "projector type `qwen3vl_merger`"),
    ] {
        let line = format!("run {arguments} --image vision/wide.png -n 1");
        let output = command(&line, &[&model]).output().unwrap();
        assert!(output.status.code() == Some(2) && stderr(&output).contains(cause), "{output:?}");
    }
    stdout_of("run {} --mmproj vision/gemma3/mmproj.gguf --image vision/wide.png -n 1", &[&model]);
}
