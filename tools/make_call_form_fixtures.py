#!/usr/bin/env python3
"""Write what transformers renders with each chat template of a folder that shows a tool call: the
prompts before and after the calls, and the replies that its model would write.

    make_call_form_fixtures.py [FOLDER OUTPUT]

By default it reads tests/fixtures/call_forms, and writes cases.json there.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "call_forms"
MARKER = re.compile(r"<[^<>\s=]+>|\[/?[A-Z][A-Z_]+\]")
# The tokens at which these models stop. What comes before one is the reply.
STOP_TOKENS = [
    "<|im_end|>",
    "<|call|>",
    "<|return|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end_of_text|>",
    "<sep>",
    "<|END_OF_TURN_TOKEN|>",
    "<seed:eos>",
    "<|ifm|im_end|>",
    "<|end_of_msg|>",
    "<end_of_sentence>",
    "[e~[",
    "<turn|>",
    "<SPECIAL_12>",
    "<｜end▁of▁sentence｜>",
    "<|tool_response>",
    "<|role_end|>",
    "</assistant>",
    "<|calls|>",
    "<｜hy_eos:opensource｜>",
    "<|content_model_end_sampling|>",
    "<|START_OF_TURN_TOKEN|>",
]
# These also stand within a turn, so they stop a reply only at its end.
LAST_STOP_TOKEN = re.compile(r"(<\|message_sep\|>\s*|<\|end\|>(\n<\|im_end\|>)?\s*)$")

PROPERTIES = {
    "port": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
    "hours": {"type": "array", "items": {"type": "string"}, "description": "When"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up",
            "parameters": {
                "type": "object",
                "properties": properties,
                "required": list(properties)[:1],
            },
        },
    }
    for name, properties in [("tide", PROPERTIES), ("time", {})]
]
CALLS = [("tide", {"port": 'Tromsø, "N" <b>', "days": 2, "hours": ["7"]}), ("time", {})]
QUESTION = [{"role": "user", "content": "When is high tide?"}]
REASONING = "Hm, so."
TEXT = "Wait."


def render(source: str, messages: list[Any], prompts: bool, **variables: Any) -> str:
    """Returns the prompt, or nothing if the template refuses the messages."""
    try:
        return render_jinja_template(
            [messages],
            tools=TOOLS,
            chat_template=source,
            add_generation_prompt=prompts,
            bos_token="<|endoftext|>",
            eos_token="<|im_end|>",
            **variables,
        )[0][0]
    except Exception:
        return ""


def assistant(text: str, reasoning: str, count: int) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning:
        message |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], reasoning)
    if count:
        message["tool_calls"] = [
            {
                "id": f"call0000{index}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for index, (name, arguments) in enumerate(CALLS[:count])
        ]
    return message


def reply(source: str, message: dict[str, Any], thinks: bool, is_exact: bool) -> Any:
    """Returns the case for one reply. If it is exact, the reply continues the very prompt."""
    prompt = render(source, QUESTION, True, enable_thinking=thinks).rstrip()
    whole = render(source, [*QUESTION, message], False, enable_thinking=thinks)
    if not whole or whole.startswith(prompt) != is_exact:
        return None
    start = len(os.path.commonprefix([prompt, whole]))
    start = next((x.start() for x in MARKER.finditer(whole) if x.start() < start < x.end()), start)
    text = LAST_STOP_TOKEN.sub("", whole[start:])
    for token in STOP_TOKENS:
        text = text.split(token)[0]
    text = text.strip()
    calls = [call for call in CALLS if call[0] in text]
    never_closes = prompt.endswith("<think>") and "</think>" not in text and not calls
    if never_closes or bool(calls) != ("tool_calls" in message):
        return None
    return {
        "thinks": thinks,
        "reply": text,
        "calls": calls,
        "reasoning": REASONING * (REASONING in text),
        "text": TEXT * (TEXT in text),
    }


def replies(source: str) -> list[Any]:
    """Returns a reply of each kind: all parts, calls alone, and an answer alone."""
    kinds = [
        [(TEXT, REASONING, 2), (TEXT, REASONING, 1), ("", REASONING, 1), (TEXT, "", 2)],
        [("", "", 2), ("", "", 1), ("", REASONING, 2)],
        [(TEXT, REASONING, 0), (TEXT, "", 0)],
    ]

    def first(kind: list[Any], is_exact: bool) -> Any:
        cases = (
            reply(source, assistant(*parts), is_exact and thinks, is_exact)
            for parts in kind
            for thinks in [True, False]
        )
        return next(filter(None, cases), None)

    found = [case for kind in kinds if (case := first(kind, True))]
    # Some templates show an earlier turn with another head than the prompt ends with.
    if not any(case["calls"] for case in found) and (case := first(kinds[1], False)):
        found.append(case)
    return found


def main() -> None:
    folder, output = [Path(x) for x in sys.argv[1:]] or [FIXTURES, FIXTURES / "cases.json"]
    result = {"role": "tool", "tool_call_id": "call00000", "name": "tide", "content": "At noon."}
    history = [*QUESTION, assistant("", REASONING, 1), result]
    templates = {}
    for path in sorted(folder.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        if "Troms" in render(source, history, True):
            prompts = [render(source, messages, True) for messages in [QUESTION, history]]
            cases = replies(source)
            markers = MARKER.findall("".join(case["reply"] for case in cases).replace("<b>", ""))
            templates[os.path.relpath(path, output.parent)] = {
                "prompts": prompts,
                "markers": sorted(set(markers)),
                "replies": cases,
            }
    fixture = {"tools": TOOLS, "chats": [QUESTION, history], "templates": templates}
    output.write_text(json.dumps(fixture, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
