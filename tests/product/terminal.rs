//! `chat` on a pseudo-terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::Value;

use crate::support::*;

struct Session {
    child: Child,
    keyboard: File,
}

impl Session {
    /// Starts a chat whose stdout is a pipe, and waits for its greeting. With `is_controlling`,
    /// the terminal is also its /dev/tty.
    fn start(term: &str, is_controlling: bool, flags: &str) -> Self {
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
fn ctrl_c_stops_a_reply_and_then_the_chat() {
    for term in ["xterm", "dumb"] {
        let flags = "--ignore-eos --temperature 2 --seed 0 --context 131072";
        let mut session = Session::start(term, true, flags);
        session.keyboard.write_all(b"Hi\r").unwrap();
        session.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        session.keyboard.write_all(b"\x03").unwrap();
        let mut notes = BufReader::new(session.child.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("tok/s")));
        // The editor turns the echo off once it is at the prompt.
        let echoes =
            || tcgetattr(&session.keyboard).unwrap().local_flags.contains(LocalFlags::ECHO);
        while term == "xterm" && echoes() && session.child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        session.keyboard.write_all(b"\x03").unwrap();
        assert_eq!(session.finish().0, Some(130));
    }
}
