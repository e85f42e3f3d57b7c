#!/usr/bin/env python3
"""Write tests/fixtures/encoders: tiny random encoders, and what sentence-transformers gives them.

Each folder is saved by sentence-transformers itself, and has a GGUF twin from llama.cpp's
converter. Everything is in f32.
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from make_example_fixtures import SHORT, log_book, randomized
from make_fixtures import CONVERT
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from sentencepiece import sentencepiece_model_pb2

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "encoders"
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
MAX_TOKENS = 48
# The last text is past MAX_TOKENS.
TEXTS = [
    SHORT,
    "",
    " Où est le CAFÉ?\n東京  [SEP] 🙂 ﬁve ",
    "Fog",
    log_book(1),
    log_book(6),
]
QUERIES = ["Who counted the ships?", log_book(5)]
POOLINGS = ["mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens"]


def word_piece() -> Any:
    words = sorted({word.strip(".,") for word in (SHORT + " " + log_book(6)).lower().split()})
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = [*".,?東", *letters, *(f"##{letter}" for letter in letters), "light", "##house"]
    words = [word for word in words if word != "lighthouse"]
    names = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *words])
    return transformers.BertTokenizer({name: id for id, name in enumerate(names)})


def unigram() -> Any:
    """It has a single rule of normalization, since the usual table takes 200 KB."""
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FB01\t66 69\n")
        rules.flush()
        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([SHORT, *QUERIES, *map(log_book, range(1, 9))]),
            model_writer=trained,
            vocab_size=100,
            hard_vocab_limit=False,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    pieces = [(piece.piece, piece.score) for piece in model.pieces[3:]]
    specials = [(name, 0.0) for name in ["<s>", "<pad>", "</s>", "<unk>"]]
    return transformers.XLMRobertaTokenizer(
        [*specials, *pieces, ("<mask>", 0.0)],
        _spm_precompiled_charsmap=model.normalizer_spec.precompiled_charsmap,
    )


def save_random(scratch: str, architecture: str, tokenizer: Any, **settings: Any) -> None:
    model = getattr(transformers, architecture)
    config = model.config_class(**SHAPE, **settings, vocab_size=len(tokenizer), num_hidden_layers=2)
    randomized(model(config)).save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)


def rounded(values: Any) -> Any:
    return values.astype("float64").round(6).tolist()


def write_embedder(folder: Path, scratch: str) -> dict[str, Any]:
    save_random(scratch, "BertModel", word_piece(), max_position_embeddings=64)
    encoder = models.Transformer(scratch, max_seq_length=MAX_TOKENS)

    def pipeline(pooling: str, *more: Any) -> Any:
        modules = [encoder, models.Pooling(SHAPE["hidden_size"], pooling), *more]
        return SentenceTransformer(modules=modules, device="cpu")

    pipeline("mean", models.Normalize()).save(str(folder), create_model_card=False)
    return {
        "embeddings": rounded(SentenceTransformer(str(folder), device="cpu").encode(TEXTS)),
        "unnormalized": {name: rounded(pipeline(name).encode(TEXTS[0])) for name in POOLINGS},
    }


def write_reranker(folder: Path, scratch: str, activation: Any) -> dict[str, Any]:
    model = CrossEncoder(scratch, max_length=MAX_TOKENS, activation_fn=activation, device="cpu")
    model.save(str(folder), create_model_card=False)
    model = CrossEncoder(str(folder), device="cpu")
    scores = [rounded(model.predict([(query, text) for text in TEXTS])) for query in QUERIES]
    return {"queries": QUERIES, "scores": scores}


def write_bert_reranker(folder: Path, scratch: str) -> dict[str, Any]:
    settings = {"max_position_embeddings": 64, "num_labels": 1}
    save_random(scratch, "BertForSequenceClassification", word_piece(), **settings)
    return write_reranker(folder, scratch, torch.nn.Identity())


def write_xlm_roberta_reranker(folder: Path, scratch: str) -> dict[str, Any]:
    settings = {"max_position_embeddings": MAX_TOKENS + 2, "num_labels": 1, "type_vocab_size": 1}
    save_random(scratch, "XLMRobertaForSequenceClassification", unigram(), **settings)
    return write_reranker(folder, scratch, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--converter", required=True, help="llama.cpp's convert_hf_to_gguf.py")
    converter = parser.parse_args().converter
    torch.set_grad_enabled(False)
    writers = {
        "bert": write_embedder,
        "bert-reranker": write_bert_reranker,
        "xlm-roberta-reranker": write_xlm_roberta_reranker,
    }
    for name, write in writers.items():
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            expected = {"texts": TEXTS} | write(folder, scratch)
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        arguments = [converter, folder, "--outfile", folder / "model.gguf", "--outtype", "f32"]
        subprocess.run([sys.executable, "-c", CONVERT, "default", *arguments], check=True)


if __name__ == "__main__":
    main()
