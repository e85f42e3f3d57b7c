"""Writes tests/fixtures/pre-tokenizers: one vocabulary, and its ids under each pre-tokenizer.

    make_tokenizer_fixtures.py LLAMA_CPP/build/bin/llama-tokenize

It needs the `gguf` and `tokenizers` packages. The vocabulary is trained on the text with no
pre-tokenizer, so its merges cross every kind of boundary, and each cut shows in the ids.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FOLDER = Path(__file__).parent.parent / "tests/fixtures/pre-tokenizers"
NAMES = [
    *("chatglm-bpe", "command-r", "dbrx", "deepseek-coder", "deepseek-llm", "deepseek-v3"),
    *("falcon", "glm4", "gpt-2", "gpt-4o", "granite-docling", "kimi-k2", "lfm2", "llama-bpe"),
    *("llama4", "minimax-m2", "mpt", "olmo", "qwen2", "smaug-bpe", "smollm", "tekken"),
]
TEXT = (
    "It's WE'LL don't (call) a_b.c x+=1234567; $5 `tick` a/b//\n/c!\n\n  two\tthree \r\n"
    "Привет, café 灯台は海のそばabc漢字12 한국어。カナ 🦙🦙 end  "
)


def write_vocabulary(path: Path, trained: Tokenizer, name: str) -> None:
    model = json.loads(trained.to_str())["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def train() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=1000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    windows = [TEXT[start : start + size] for size in (2, 3) for start in range(len(TEXT))]
    tokenizer.train_from_iterator(windows, trainer)
    return tokenizer


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    trained = train()
    write_vocabulary(FOLDER / "vocabulary.gguf", trained, "gpt-2")
    ids = {}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "vocabulary.gguf"
        for name in NAMES:
            write_vocabulary(path, trained, name)
            command = [sys.argv[1], "--model", str(path), "--stdin", "--ids", "--no-escape"]
            printed = subprocess.run(command, input=TEXT.encode(), capture_output=True, check=True)
            ids[name] = " ".join(map(str, json.loads(printed.stdout)))
    recorded = json.dumps({"text": TEXT, "ids": ids}, indent=1, ensure_ascii=False)
    (FOLDER / "ids.json").write_text(recorded + "\n")


if __name__ == "__main__":
    main()
