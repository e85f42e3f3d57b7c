"""Type at the program in a terminal, as `console.py MODEL COMMAND...`. .ci/release runs this.

The product tests do the same on Linux. Under Wine they cannot, since the terminal is outside it.
"""

import json
import sys
import urllib.request
from pathlib import Path

import pexpect

INTERRUPTED = 130
ENDLESS = "--ignore-eos --temperature 2 --seed 0 --context 131072"
# A model with random weights soon writes a broken character, and nothing else does.
REPLY = "\ufffd"
MODEL, PROGRAM, *PREFIX = sys.argv[1:]


def start(command: str, flags: str) -> pexpect.spawn:
    arguments = [*PREFIX, command, MODEL, "--backend", "cpu", *flags.split()]
    return pexpect.spawn(PROGRAM, arguments, timeout=120, encoding="utf-8", codec_errors="replace")


def expect_exit(child: pexpect.spawn, code: int) -> None:
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == code, (child.exitstatus, child.signalstatus, child.before)


def ctrl_c_ends_a_reply() -> None:
    child = start("run", f"--prompt Hi {ENDLESS}")
    child.expect(REPLY)
    child.sendintr()
    child.expect("tok/s")
    expect_exit(child, INTERRUPTED)


def chat_edits_and_outlives_ctrl_c() -> None:
    child = start("chat", ENDLESS)
    child.expect("Ctrl-D")
    child.expect(">")
    # Ctrl-U clears the line here, because Wine passes no Ctrl-C to a line editor.
    child.send("mistake\x15Zoë 王x\x7f\r")
    child.expect(REPLY)
    child.sendintr()
    child.expect("tok/s")
    child.expect(">")
    child.send("/save été 1.json\r")
    child.expect("messages")
    child.send("/bye\r")
    expect_exit(child, 0)
    saved = json.loads(Path("été 1.json").read_bytes())
    assert saved["messages"][0] == {"role": "user", "content": "Zoë 王"}, saved["messages"][0]


def ctrl_c_stops_a_server() -> None:
    child = start("serve", "--port 0 --context 256")
    child.expect(r"(http://127\.0\.0\.1:\d+)\D")
    request = urllib.request.Request(
        f"{child.match[1]}/v1/completions",
        json.dumps({"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        assert json.load(response)["usage"]["completion_tokens"] == 4
    child.sendintr()
    expect_exit(child, 0)


for check in [ctrl_c_ends_a_reply, chat_edits_and_outlives_ctrl_c, ctrl_c_stops_a_server]:
    check()
    print(f"{check.__name__} ... ok")
