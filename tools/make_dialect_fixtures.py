#!/usr/bin/env python3
"""Write tests/fixtures/dialects: a tokenizer with the markup of every form of tool call, and what
the `openai-harmony` library makes of some replies after each of their tokens.

The library downloads its vocabulary, unless TIKTOKEN_ENCODINGS_BASE names a folder that holds
o200k_base.tiktoken.
"""

import json
from pathlib import Path
from typing import Any

import openai_harmony as harmony

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
MARKS = ["start", "end", "message", "channel", "constrain", "return", "call", "python_tag"]
# Files differ on whether a tag is special, so there is one of each kind.
SPECIAL = [f"<|{mark}|>" for mark in MARKS] + ["</tool_call>"]
ADDED = [*SPECIAL, "<tool_call>"]

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>They ask about Tromsø 🌊.\nUse the tool.{NEXT}"
ARGUMENTS = '<|message|>{"port": "Tromsø \\"N\\"", "days": 2}<|call|>'
REPLIES = [
    "<|channel|>final<|message|>High tide is at noon.<|return|>",
    f"{THOUGHT}<|channel|>final<|message|> Write to=functions.tide, or 潮 🦭\n<|return|>",
    f'{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{"high": 12}}<|return|>',
    f"{THOUGHT}<|channel|>commentary to=functions.tide <|constrain|>json{ARGUMENTS}",
    f"{THOUGHT}<|channel|>commentary to=functions.tide<|constrain|>json{ARGUMENTS}",
    f"{THOUGHT} to=functions.tide<|channel|>commentary json{ARGUMENTS}",
    f" to=functions.tide<|channel|>commentary <|constrain|>json{ARGUMENTS}",
    f"{THOUGHT}<|channel|>analysis to=functions.tide code{ARGUMENTS}",
    f"{THOUGHT}<|channel|>commentary<|message|>I will look.{NEXT}"
    f"<|channel|>commentary to=functions.tide json{ARGUMENTS}",
]


def write_tokenizer() -> None:
    """The qwen3 fixture's, with its rarest tokens given up so that it still fits those weights."""
    tokenizer = json.loads((FIXTURES / "qwen3" / "tokenizer.json").read_text(encoding="utf-8"))
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    first = len(model["vocab"]) - len(ADDED)
    model["vocab"] = {name: index for name, index in model["vocab"].items() if index < first}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    added[:0] = [
        {**added[0], "id": index, "content": name, "special": name in SPECIAL}
        for index, name in enumerate(ADDED, first)
    ]
    write("tokenizer.json", tokenizer)


def steps(encoding: harmony.HarmonyEncoding, reply: str) -> list[dict[str, Any]]:
    """Each token, as a mark's name or as bytes, with the pieces of the reply that it adds."""
    parser = harmony.StreamableParser(encoding, harmony.Role.ASSISTANT)
    recorded = []
    for token in encoding.encode(reply, allowed_special="all"):
        parser.process(token)
        name = encoding.decode([token])
        # In a final message, the library takes `<|constrain|>json` for a recipient.
        recipient = (parser.current_recipient or "").partition("functions.")[2]
        delta = parser.last_content_delta
        kind = "reasoning" if parser.current_channel == "analysis" else "text"
        pieces = [["arguments" if recipient else kind, delta]] if delta else []
        if name == "<|message|>" and recipient:
            pieces = [["call", recipient]]
        spelt = name if name in SPECIAL else list(encoding._inner.decode_bytes([token]))
        recorded.append({"token": spelt, "pieces": pieces})
    return recorded


def write(name: str, value: object) -> None:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    (FIXTURES / "dialects" / name).write_text(text + "\n", encoding="utf-8")


def main() -> None:
    write_tokenizer()
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    write("harmony.json", [steps(encoding, reply) for reply in REPLIES])


if __name__ == "__main__":
    main()
