//! What a person types: `chat` on a pseudo-terminal, short flags and shell completions.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::{Value, json};

use crate::support::*;

struct Session {
    child: Child,
    keyboard: File,
}

impl Session {
    /// Starts a chat whose stdout is a pipe, and waits for its greeting. With `is_controlling`,
    /// the terminal is also its /dev/tty.
    fn start(term: &str, is_controlling: bool, flags: &str) -> Self {
        Self::with_history(term, is_controlling, flags, Path::new("off"))
    }

    fn with_history(term: &str, is_controlling: bool, flags: &str, history: &Path) -> Self {
        let size = Winsize { ws_row: 24, ws_col: 10_000, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let chat = command(&format!("chat qwen3 {flags}"), &[]);
        // The time limit turns a lost key into a failure, where it would be a hang.
        let mut child = Command::new("timeout")
            .args(["--foreground", "60", "setsid"])
            .args(is_controlling.then_some("--ctty"))
            .arg(chat.get_program())
            .args(chat.get_args())
            .current_dir(fixture(""))
            .env("TERM", term)
            .env("STRATA_HISTORY", history)
            .stdin(pty.slave)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let keyboard = File::from(pty.master);
        let mut screen = keyboard.try_clone().unwrap();
        std::thread::spawn(move || std::io::copy(&mut screen, &mut std::io::sink()));
        let mut notes = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("Ctrl-D")));
        Self { child, keyboard }
    }

    /// Waits until the editor is at the prompt, where it turns the echo off.
    fn wait_for_editor(&mut self) {
        let echoes = || tcgetattr(&self.keyboard).unwrap().local_flags.contains(LocalFlags::ECHO);
        while echoes() && self.child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    /// Waits for the exit code, and checks that the terminal is left as it was found.
    fn finish(self) -> (Option<i32>, Vec<u8>) {
        let output = self.child.wait_with_output().unwrap();
        let flags = tcgetattr(&self.keyboard).unwrap().local_flags;
        assert!(flags.contains(LocalFlags::ICANON | LocalFlags::ECHO), "{flags:?}");
        (output.status.code(), output.stdout)
    }
}

#[test]
fn long_lines_reach_the_model_even_when_typed_ahead() {
    let long = "the harbour ".repeat(360);
    let tokenizer = checkpoint(fixture("qwen3")).tokenizer().unwrap().clone();
    for (term, is_controlling) in [("xterm", true), ("xterm", false), ("dumb", true)] {
        let mut session = Session::start(term, is_controlling, "--max-new 0 --json");
        write!(session.keyboard, "{long}\tonë\x7fe\r{long}two\r\x04").unwrap();
        let (code, stdout) = session.finish();
        assert_eq!(code, Some(0));
        let turns = serde_json::Deserializer::from_slice(&stdout).into_iter::<Value>();
        let mut last = turns.map(Result::unwrap).nth(1).unwrap();
        let ids: Vec<u32> = serde_json::from_value(last["prompt_tokens"].take()).unwrap();
        let prompt = ids.iter().flat_map(|&id| tokenizer.token_bytes(id).to_vec()).collect();
        let prompt = String::from_utf8(prompt).unwrap();
        for message in [format!("{long}\tone<"), format!("{long}two<")] {
            assert!(prompt.contains(&message), "{term}: {prompt}");
        }
    }
}

#[test]
fn ctrl_c_stops_a_reply_and_ends_only_a_chat_without_an_editor() {
    for term in ["xterm", "dumb"] {
        let flags = "--ignore-eos --temperature 2 --seed 0 --context 131072";
        let mut session = Session::start(term, true, flags);
        session.keyboard.write_all(b"Hi\r").unwrap();
        session.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        session.keyboard.write_all(b"\x03").unwrap();
        let mut notes = BufReader::new(session.child.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("tok/s")));
        if term == "dumb" {
            session.keyboard.write_all(b"\x03").unwrap();
            assert_eq!(session.finish().0, Some(130));
            continue;
        }
        session.wait_for_editor();
        session.keyboard.write_all(b"\x03").unwrap();
        let mut notes = BufReader::new(session.child.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("/bye")));
        session.keyboard.write_all(b"/bye\r").unwrap();
        assert_eq!(session.finish().0, Some(0));
    }
}

/// Types `keys` and `/bye`, with `@` for `folder`. Returns each turn's JSON, and stderr.
fn converse(flags: &str, keys: &str, folder: &Path) -> (Vec<Value>, String) {
    let expand = |text: &str| text.replace('@', folder.to_str().unwrap());
    let mut session = Session::start("xterm", true, &format!("--json {}", expand(flags)));
    session.wait_for_editor();
    write!(session.keyboard, "{}/bye\r", expand(keys)).unwrap();
    let output = session.child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    (turns.map(Result::unwrap).collect(), stderr(&output))
}

/// Returns the contents of one role's messages in a saved conversation.
fn said_by(role: &str, file: &Path) -> Vec<String> {
    let saved: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let messages = saved["messages"].as_array().unwrap().iter().filter(|x| x["role"] == role);
    messages.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn keys_edit_clear_recall_and_continue_a_message() {
    let folder = tempfile::tempdir().unwrap();
    let keys = [
        "wrong\x1b\rtoo\x03sa\x1b[De\r",
        "\x1b[As\r",
        "one\x1b\rtwo\r",
        "\"\"\"\rthree\r\r/bye\r\"\"\"\r",
        "/usr/bin is what?\r/help me\r/help\r/save @/chat.json\r",
    ];
    let (_, notes) = converse("-n 0", &keys.concat(), folder.path());
    let sent = ["sea", "seas", "one\ntwo", "three\n\n/bye", "/usr/bin is what?", "/help me"];
    assert_eq!(said_by("user", &folder.path().join("chat.json")), sent);
    assert!(notes.contains("/load FILE"), "{notes}");
    assert_eq!(notes.matches("goes to the model as text").count(), 1, "{notes}");
}

#[test]
fn a_later_chat_recalls_a_message_from_a_private_file() {
    let folder = tempfile::tempdir().unwrap();
    let history = folder.path().join("new/history");
    let saved = folder.path().join("chat.json");
    for keys in ["one\x1b\rtwo\r".to_owned(), format!("\x1b[A\r/save {}\r", saved.display())] {
        let mut session = Session::with_history("xterm", true, "--max-new 1", &history);
        session.wait_for_editor();
        write!(session.keyboard, "{keys}\x04").unwrap();
        assert_eq!(session.finish().0, Some(0));
    }
    assert_eq!(said_by("user", &saved), ["one\ntwo"]);
    assert_eq!(history.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn only_a_first_start_shows_that_kernels_are_checked() {
    let cache = tempfile::tempdir().unwrap();
    let screen = || {
        let pty = openpty(None, None).unwrap();
        let mut run = command("run qwen3 --prompt Hi --max-new 1", &[]);
        run.env("STRATA_CACHE_DIR", cache.path()).env("TERM", "xterm");
        let mut child = run.stderr(pty.slave).stdout(Stdio::null()).spawn().unwrap();
        drop(run);
        let mut shown = Vec::new();
        // The terminal reports an error once the program has closed it.
        let _ = File::from(pty.master).read_to_end(&mut shown);
        assert!(child.wait().unwrap().success());
        String::from_utf8(shown).unwrap()
    };
    let [first, second] = [screen(), screen()];
    assert!(first.contains("compiling kernels") && first.contains("checking kernels"), "{first}");
    assert!(second.contains("tok/s") && !second.contains("checking kernels"), "{second}");
}

#[test]
fn a_paste_of_100_kb_is_one_message() {
    let folder = tempfile::tempdir().unwrap();
    // The model gets only the length, which spares the test a long prefill.
    fs::write(folder.path().join("t.jinja"), "{{ messages[-1].content | length }}").unwrap();
    let text =
        String::from_iter((0..4000).map(|line| format!("/save {line:04}\tthe café shuts\n")));
    assert!(text.len() > 100_000);
    let keys = format!("\x1b[200~{}\x1b[201~\r/save @/chat.json\r", text.replace('\n', "\r"));
    let (turns, _) = converse("-n 1 --chat-template @/t.jinja", &keys, folder.path());
    assert_eq!(turns.len(), 1);
    assert!(said_by("user", &folder.path().join("chat.json")) == [text]);
}

#[test]
fn a_loaded_conversation_goes_on_as_the_saved_one_did() {
    let folder = tempfile::tempdir().unwrap();
    let keys = "/save @/a b.json\rFog\r/save \"@/a b.json\"\rSea\r";
    let (saved, _) = converse("-n 4 --greedy -sys Brief", keys, folder.path());
    let (loaded, _) = converse("-n 4 --greedy", "Rain\r/load @/a b.json\rSea\r", folder.path());
    assert_eq!(loaded[1]["prompt_tokens"], saved[1]["prompt_tokens"]);
    let file = fs::read(folder.path().join("a b.json")).unwrap();
    let messages = json!([
        {"role": "system", "content": "Brief"},
        {"role": "user", "content": "Fog"},
        {"role": "assistant", "content": saved[0]["text"]},
    ]);
    let expected = json!({"format": "strata-graph-chat", "version": 1, "messages": messages});
    assert_eq!(serde_json::from_slice::<Value>(&file).unwrap(), expected);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_failed_save_or_load_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("notes", "my notes"),
        ("request", r#"{"messages": []}"#),
        ("newer", r#"{"format": "strata-graph-chat", "version": 2, "messages": []}"#),
        ("damaged", r#"{"format": "strata-graph-chat", "version": 1, "messages": [1]}"#),
    ];
    let mut keys = "/retry\rFog\r/save\r/load @/absent\r/save @/absent/x\r/save @\r".to_owned();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
        keys += &format!("/save @/{name}\r/load @/{name}\r");
    }
    let (_, notes) = converse("-n 1", &(keys + "/save @/chat.json\r"), folder.path());
    assert_eq!(notes.matches("error: ").count(), 5 + 2 * files.len(), "{notes}");
    for (name, text) in files {
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), text);
    }
    assert_eq!(said_by("user", &folder.path().join("chat.json")), ["Fog"]);
}

#[test]
fn retry_replaces_the_reply_with_one_from_the_next_seed() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "-n 8 -s 7 --temp 2 --ignore-eos";
    let (turns, _) = converse(flags, "Fog\r/retry\r/save @/chat.json\r", folder.path());
    assert_eq!(turns[0]["prompt_tokens"], turns[1]["prompt_tokens"]);
    assert_ne!(turns[0]["text"], turns[1]["text"]);
    assert_eq!(turns[1]["seed"], 8);
    let replies = said_by("assistant", &folder.path().join("chat.json"));
    assert_eq!(json!(replies), json!([turns[1]["text"]]));
}

#[test]
fn a_full_context_keeps_the_conversation_and_offers_to_drop_turns() {
    let folder = tempfile::tempdir().unwrap();
    let messages = json!([
        {"role": "system", "content": "Brief"},
        {"role": "user", "content": "the harbour ".repeat(300)},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": "Fog"},
        {"role": "assistant", "content": "No"},
    ]);
    let saved = json!({"format": "strata-graph-chat", "version": 1, "messages": messages});
    fs::write(folder.path().join("long"), saved.to_string()).unwrap();
    let keys = "/load @/long\r/retry\rSea\r/save @/kept\r/drop\r/retry\r/save @/short\r";
    let (turns, notes) = converse("-n 1 -c 256", keys, folder.path());
    assert_eq!(turns.len(), 1);
    assert_eq!(notes.matches("/drop forgets").count(), 2, "{notes}");
    assert_eq!(said_by("assistant", &folder.path().join("kept")), ["Yes", "No"]);
    assert_eq!(said_by("system", &folder.path().join("short")), ["Brief"]);
    assert_eq!(said_by("user", &folder.path().join("short")), ["Fog", "Sea"]);
}

#[test]
fn a_first_message_that_is_too_long_asks_for_a_larger_context() {
    let folder = tempfile::tempdir().unwrap();
    let (turns, notes) = converse("-n 1 -c 4", "the harbour at noon\r", folder.path());
    assert!(turns.is_empty());
    assert!(notes.contains("a larger --context") && !notes.contains("/drop forgets"), "{notes}");
}

#[test]
fn only_reasoning_is_dimmed_and_no_color_turns_that_off() {
    let folder = tempfile::tempdir().unwrap();
    let template = folder.path().join("t.jinja");
    for (end, no_color, is_dimmed) in
        [("<think>", "", true), ("<think>", "1", false), ("", "", false)]
    {
        fs::write(&template, "{{ messages[-1].content }}".to_owned() + end).unwrap();
        let pty = openpty(None, None).unwrap();
        let mut child =
            command("chat qwen3 -n 8 -s 0 --ignore-eos --chat-template {}", &[&template])
                .env("TERM", "xterm")
                .env("NO_COLOR", no_color)
                .env_remove("CLICOLOR")
                .stdin(pty.slave.try_clone().unwrap())
                .stdout(pty.slave)
                .spawn()
                .unwrap();
        let mut terminal = File::from(pty.master);
        terminal.write_all(b"Fog\r/bye\r").unwrap();
        let mut screen = Vec::new();
        // The read ends with an error once the chat has closed the terminal.
        let _ = terminal.read_to_end(&mut screen);
        assert!(child.wait().unwrap().success());
        let screen = String::from_utf8_lossy(&screen);
        assert_eq!(screen.contains("\x1b[2m"), is_dimmed, "{screen:?}");
    }
}

#[test]
fn llama_cpps_spellings_mean_what_ours_do() {
    let reply = |line: &str| {
        let mut reply = json_of(line, &[]);
        ["prompt_tokens", "tokens", "seed"].map(|key| reply[key].take())
    };
    let ours = reply("run qwen3 --prompt Fog --system -m --max-new 4 --seed 3 --temperature 2");
    assert_eq!(reply("run qwen3 Fog --system -m -n 4 -s 3 --temp 2"), ours);
    assert_eq!(reply("run -p Fog -sys -m -n 4 -s 3 --temp 2 -c 256 -t 1 -m qwen3"), ours);
    assert_eq!(reply("run Fog --model=qwen3 -sys -m --n-predict 4 -s 3 --temp 2"), ours);
    let from_file = reply("run qwen3 --prompt-file ../product/harbour.txt --max-new 1 --seed 0");
    assert_eq!(reply("run qwen3 -f ../product/harbour.txt -n 1 -s 0"), from_file);
    let unlimited = json_of("run qwen3 Fog -n -1 -s -1 -t -1 -c 64 --ignore-eos", &[]);
    assert_eq!(unlimited["finish_reason"], "length");
    for (flags, cause) in [("-fa on", "`-fa`"), ("-ngl 99", "`-ngl`"), ("Fog -p Sea", "--prompt")] {
        let output = command(&format!("run qwen3 {flags}"), &[]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr(&output).contains(cause), "{}", stderr(&output));
    }
}

#[test]
fn bash_completes_a_flag() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(strata-graph chat --max-n) COMP_CWORD=2
        $(complete -p strata-graph | sed 's/.*-F \([^ ]*\).*/\1/') strata-graph --max-n chat
        echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    let output = bash.args(["-c", script, env!("CARGO_BIN_EXE_strata-graph")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--max-new\n", "{}", stderr(&output));
}
