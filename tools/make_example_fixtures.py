#!/usr/bin/env python3
"""Write tests/fixtures/examples: what other programs compute for the graphs in examples/.

GPT-2's logits come from transformers and MiniLM's embeddings from sentence-transformers, both in
f32. Each also has a tiny seeded twin, which needs no download and suits a software GPU.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer, models
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertModel,
    BertTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
)

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "examples"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SHORT = "The keeper of the lighthouse counted the ships."


def log_book(days: int) -> str:
    """A text that does not repeat itself, of about 20 tokens a day."""
    random = np.random.default_rng(days)
    ships = ["ferry", "trawler", "tanker", "yacht", "tug", "barge", "schooner"]
    weather = ["fog", "rain", "a gale", "bright sun", "sleet", "a flat calm"]
    return " ".join(
        f"On day {day} a {random.choice(ships)} passed the point in {random.choice(weather)}, "
        f"with {random.integers(2, 90)} people aboard."
        for day in range(1, days + 1)
    )


def randomized(model: Any) -> Any:
    """Norms and biases too, or a missing term would go unseen."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_scale else 0.0, 0.25)
    return model.eval()


def write_logits(folder: Path, model: Any, cases: list[dict[str, Any]]) -> None:
    """Whole rows of logits are large, so the other positions keep one log-probability each."""
    rows = []
    for case in cases:
        ids = torch.tensor(case["ids"])
        logits = model(ids[None]).logits[0]
        rows.append(logits[case["rows"]])
        following = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        case["log_probabilities"] = [round(value, 5) for value in following.tolist()]
    np.save(folder / "logits.npy", torch.cat(rows).numpy())
    (folder / "cases.json").write_text(json.dumps(cases) + "\n")


def write_gpt2(folder: Path) -> None:
    tokenizer, cases = AutoTokenizer.from_pretrained(GPT2), []
    for text in [SHORT, log_book(52)]:
        ids = tokenizer(text).input_ids
        rows = [len(ids) - 1] if text == SHORT else [len(ids) // 2, len(ids) - 1]
        cases.append({"text": text, "ids": ids, "rows": rows})
    write_logits(folder, GPT2LMHeadModel.from_pretrained(GPT2).eval(), cases)


def write_tiny_gpt2(folder: Path) -> None:
    shape = {"vocab_size": 96, "n_positions": 128, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = randomized(GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)))
    model.transformer.save_pretrained(folder)
    random = np.random.default_rng(0)
    cases = [{"ids": random.integers(96, size=n).tolist(), "rows": [*range(n)]} for n in [3, 128]]
    write_logits(folder, model, cases)


def write_embeddings(folder: Path, model: Any, texts: list[str]) -> None:
    np.save(folder / "embeddings.npy", np.stack([model.encode(text) for text in texts]))
    (folder / "texts.json").write_text(json.dumps(texts, indent=0) + "\n")


def write_minilm(folder: Path) -> None:
    """The last text is past the 256 tokens at which the model's texts are cut."""
    texts = ["", SHORT, " Où est le café?\n東京 [SEP] 🙂 ", log_book(12), log_book(40)]
    write_embeddings(folder, SentenceTransformer(MINILM, device="cpu"), texts)


def write_tiny_minilm(folder: Path) -> None:
    texts = [SHORT, log_book(20)]
    words = {word.strip(".,") for word in " ".join(texts).lower().split()}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", *sorted(words)]
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(
        **shape, vocab_size=len(vocabulary), num_hidden_layers=2, max_position_embeddings=300
    )
    with tempfile.TemporaryDirectory() as scratch:
        randomized(BertModel(config)).save_pretrained(scratch)
        BertTokenizer({word: id for id, word in enumerate(vocabulary)}).save_pretrained(scratch)
        encoder = models.Transformer(scratch, max_seq_length=256)
        modules = [encoder, models.Pooling(32, "mean"), models.Normalize()]
        write_embeddings(folder, SentenceTransformer(modules=modules, device="cpu"), texts)
        for name in ["model.safetensors", "tokenizer.json"]:
            shutil.copy(Path(scratch) / name, folder)


def main() -> None:
    torch.set_grad_enabled(False)
    writers = {
        "gpt2-tiny": write_tiny_gpt2,
        "minilm-tiny": write_tiny_minilm,
        "gpt2": write_gpt2,
        "minilm": write_minilm,
    }
    for name, write in writers.items():
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        write(FIXTURES / name)


if __name__ == "__main__":
    main()
