#!/usr/bin/env python3
"""Write tests/fixtures: tiny seeded models, and what other programs compute from them.

Logits and token ids come from transformers in f32, GGUF files from llama.cpp's converter and
tools, and the values of quantized blocks from gguf-py. Needs torch, transformers, accelerate,
sentencepiece and llama.cpp's own gguf-py (on PYTHONPATH), and downloads SmolLM2-135M-Instruct.

    make_fixtures.py --converter LLAMA_CPP/convert_hf_to_gguf.py --tools LLAMA_CPP/build/bin

With --only NAME it writes that fixture alone, and asks for --tools only if that fixture needs them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fixture_text
import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
POSITIONS = 150
BLOCK_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "Q2_0", "F8_E4M3"),
]
CODEBOOK_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

SHAPE = {
    "vocab_size": fixture_text.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-3,  # Large enough that a wrong value shows in the logits.
}

# The converter recognizes pre-tokenizers by a hash of their output, which it cannot have for ours.
CONVERT = """
import runpy, sys
from pathlib import Path
pre_tokenizer, sys.argv = sys.argv[1], sys.argv[2:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
converter = runpy.run_path(sys.argv[0])
from conversion import TextModel
TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
converter["main"]()
"""


@dataclass(frozen=True)
class Tiny:
    model_type: str
    tokenizer: Callable[[Path], None]
    dtype: torch.dtype
    config: dict[str, Any] = field(default_factory=dict)
    older_keys: bool = False
    mxfp4: bool = False
    shard_size: str = "1GB"
    pre_tokenizer: str | None = None
    """The pre-tokenizer's name in GGUF, for a model that gets a GGUF twin."""
    gguf_prompts: bool = True
    """Whether the twin's token ids are recorded too, which takes llama-tokenize."""


def rope(kind: str, theta: float, **settings: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def experts(count: int, chosen: int, **settings: object) -> dict[str, Any]:
    return {"num_local_experts": count, "num_experts_per_tok": chosen, **settings}


MODELS = {
    "llama": Tiny(
        "llama",
        fixture_text.like_llama2,
        torch.float16,
        {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}
        | rope("linear", 2e4, factor=2.0),
        older_keys=True,
        pre_tokenizer="default",
    ),
    "llama3": Tiny(
        "llama",
        fixture_text.like_llama3,
        torch.bfloat16,
        {"tie_word_embeddings": True}
        | rope(
            "llama3",
            5e3,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=128,
        ),
        pre_tokenizer="llama-bpe",
    ),
    "mistral": Tiny(
        "mistral",
        fixture_text.like_llama2,
        torch.bfloat16,
        {"sliding_window": 23, "num_key_value_heads": 1} | rope("default", 1e6),
        older_keys=True,
        shard_size="120KB",
    ),
    "qwen2": Tiny(
        "qwen2",
        fixture_text.like_qwen,
        torch.bfloat16,
        {"vocab_size": fixture_text.VOCABULARY + 32, "tie_word_embeddings": True}
        | rope("yarn", 1e6, factor=32.0, original_max_position_embeddings=4096, truncate=False),
        pre_tokenizer="qwen2",
    ),
    "qwen3": Tiny(
        "qwen3",
        fixture_text.like_qwen,
        torch.float32,
        {"head_dim": 32, "tie_word_embeddings": True} | rope("default", 1e6),
        pre_tokenizer="qwen2",
    ),
    "qwen3-yarn": Tiny(
        "qwen3",
        fixture_text.like_qwen,
        torch.bfloat16,
        {"head_dim": 32, "tie_word_embeddings": True}
        | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
        | rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=32768),
        older_keys=True,
    ),
    "mixtral": Tiny(
        "mixtral",
        fixture_text.like_llama2,
        torch.float16,
        experts(4, 2, intermediate_size=24),
        pre_tokenizer="default",
    ),
    "qwen3-moe": Tiny(
        "qwen3_moe",
        fixture_text.like_qwen,
        torch.bfloat16,
        experts(11, 3, moe_intermediate_size=12, norm_topk_prob=True, tie_word_embeddings=True),
        pre_tokenizer="qwen2",
    ),
    "qwen3-moe-unnormalized": Tiny(
        "qwen3_moe",
        fixture_text.like_qwen,
        torch.bfloat16,
        experts(5, 2, moe_intermediate_size=12, tie_word_embeddings=True)
        | {"num_hidden_layers": 1, "use_sliding_window": True, "sliding_window": 30},
    ),
    "granite-moe": Tiny(
        "granitemoe",
        fixture_text.like_llama3,
        torch.bfloat16,
        experts(6, 3, intermediate_size=16, tie_word_embeddings=True)
        | {"embedding_multiplier": 12.0, "attention_multiplier": 0.4}
        | {"residual_multiplier": 0.22, "logits_scaling": 1.5},
        older_keys=True,
        pre_tokenizer="llama-bpe",
    ),
    "gpt-oss": Tiny(
        "gpt_oss",
        fixture_text.like_qwen,
        torch.bfloat16,
        experts(5, 4, intermediate_size=96, head_dim=32, sliding_window=19),
        older_keys=True,
        mxfp4=True,
        pre_tokenizer="qwen2",
    ),
    "gpt-oss-floats": Tiny(
        "gpt_oss",
        fixture_text.like_qwen,
        torch.bfloat16,
        experts(5, 2, intermediate_size=16, head_dim=16, sliding_window=19, swiglu_limit=1.0),
    ),
    "phi3": Tiny(
        "phi3",
        fixture_text.like_phi3,
        torch.bfloat16,
        {"sliding_window": 23, "pad_token_id": None}
        | rope("default", 2.5e5, partial_rotary_factor=0.75),
        pre_tokenizer="default",
        gguf_prompts=False,
    ),
}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", encoding="utf-8")


def write_ids(path: Path, ids: list[int]) -> None:
    path.write_text(" ".join(map(str, ids)) + "\n")


def run(*command: object, stdin: str = "") -> bytes:
    arguments = list(map(str, command))
    done = subprocess.run(arguments, input=stdin.encode(), capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout


def randomize(model: torch.nn.Module) -> None:
    """Norms and biases too: at their initial 1 and 0, a missing term would go unseen."""
    for name, weight in model.named_parameters():
        if weight.ndim >= 2:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(1 if "norm" in name else 0, 0.3)


def use_older_keys(path: Path) -> None:
    """Rewrite config.json as transformers 4 saved it."""
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    config.pop("layer_types", None)
    config["rope_theta"] = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    path.write_text(json.dumps(config, indent=2) + "\n")


def use_mxfp4(folder: Path) -> None:
    """Replace the experts by random blocks, packed as in the released gpt-oss."""
    tensors = load_file(folder / "model.safetensors")
    # Gates and ups are large enough for the limit of 7 to matter.
    for end, exponent in (("gate_up_proj", 123), ("down_proj", 118)):
        for name in [name for name in tensors if name.endswith(end)]:
            count, depth, rows = tensors.pop(name).shape
            shape = (count, rows, depth // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = exponent + torch.randint(3, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_model(tiny: Tiny, folder: Path) -> None:
    torch.manual_seed(sum(folder.name.encode()))
    tiny.tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(tiny.model_type, **(SHAPE | ids | tiny.config))
    model = AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.shard_size)
    if tiny.older_keys:
        use_older_keys(folder / "config.json")
    if tiny.mxfp4:
        use_mxfp4(folder)


def logits(source: Path | str, ids: list[int]) -> np.ndarray:
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    return model.float()(torch.tensor([ids])).logits[0].numpy()


def chat_prompt(tokenizer: Any, chat: dict[str, Any], **options: Any) -> Any:
    return tokenizer.apply_chat_template(
        chat["messages"],
        tools=chat.get("tools"),
        add_generation_prompt=True,
        return_dict=False,
        **options,
    )


def write_prompts(tokenizer: Any, folder: Path) -> None:
    texts = [{"text": text, "ids": tokenizer.encode(text)} for text in fixture_text.TEXTS]
    chats = [
        chat
        | {
            "text": chat_prompt(tokenizer, chat, tokenize=False),
            "ids": chat_prompt(tokenizer, chat),
        }
        for chat in fixture_text.CHATS
    ]
    write_json(folder / "prompts.json", {"texts": texts, "chats": chats})


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    tools: Path

    def convert(self, tiny: Tiny, folder: Path, path: Path, kind: str = "") -> None:
        kind = (
            kind or {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[tiny.dtype]
        )
        arguments = [self.converter, folder, "--outfile", path, "--outtype", kind]
        run(sys.executable, "-c", CONVERT, tiny.pre_tokenizer, *arguments)

    def quantize(self, source: Path, target: Path, kind: str, *options: object) -> None:
        run(self.tools / "llama-quantize", "--pure", *options, source, target, kind)

    def importance(self, model: Path) -> Path:
        """The matrix that the codebook types are fitted with."""
        text, matrix = model.with_name("text.txt"), model.with_name("imatrix.gguf")
        text.write_text(fixture_text.CORPUS * 4)
        run(self.tools / "llama-imatrix", "-m", model, "-f", text, "-c", 64, "-o", matrix)
        return matrix

    def tokenize(self, model: Path, text: str) -> list[int]:
        options = ["-m", model, "--ids", "--stdin", "--no-escape"]
        return json.loads(run(self.tools / "llama-tokenize", *options, stdin=text))

    def split(self, path: Path) -> None:
        run(self.tools / "llama-gguf-split", "--split-max-tensors", 16, path, path.with_suffix(""))
        path.unlink()


def write_tiny(name: str, llama_cpp: LlamaCpp) -> None:
    tiny, folder = MODELS[name], FIXTURES / name
    save_model(tiny, folder)
    ids = np.random.default_rng(0).integers(fixture_text.VOCABULARY, size=POSITIONS).tolist()
    write_ids(folder / "tokens.txt", ids)
    np.save(folder / "logits.npy", logits(folder, ids))
    write_prompts(AutoTokenizer.from_pretrained(folder), folder)
    twin = folder / "model.gguf"
    if tiny.pre_tokenizer:
        llama_cpp.convert(tiny, folder, twin)
    if tiny.pre_tokenizer and tiny.gguf_prompts:
        texts = [
            {"text": text, "ids": llama_cpp.tokenize(twin, text)} for text in fixture_text.TEXTS
        ]
        write_json(folder / "prompts-gguf.json", {"texts": texts})
    if name == "llama3":
        for kind in ("Q8_0", "Q4_0"):
            llama_cpp.quantize(twin, folder / f"model-{kind.lower()}.gguf", kind)
    if name == "qwen3":
        llama_cpp.split(twin)
    (folder / "tokenizer.model").unlink(missing_ok=True)


def write_f8(folder: Path, llama_cpp: LlamaCpp) -> None:
    """qwen3-moe with its projections in 8-bit floats, each with a scale, as a GGUF only."""
    tiny = MODELS["qwen3-moe"]
    ids = np.random.default_rng(0).integers(fixture_text.VOCABULARY, size=POSITIONS).tolist()
    write_ids(folder / "tokens.txt", ids)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "qwen3-moe")
        save_model(tiny, model)
        file = model / "model.safetensors"
        narrow, wide = load_file(file), load_file(file)
        for name in [name for name in wide if name.endswith("_proj.weight")]:
            scale = wide[name].float().abs().max().reshape(1) / 448
            narrow[name] = (wide[name].float() / scale).to(torch.float8_e4m3fn)
            narrow[f"{name}_scale"] = scale
            narrow[name.replace(".weight", ".input_scale")] = torch.tensor([0.3])
            wide[name] = narrow[name].float() * scale
        save_file({name: tensor.float() for name, tensor in wide.items()}, file)
        np.save(folder / "logits.npy", logits(model, ids))
        save_file({name: tensor.clone() for name, tensor in narrow.items()}, file)
        llama_cpp.convert(tiny, model, folder / "model.gguf", "auto")


def write_blocks(folder: Path, llama_cpp: LlamaCpp) -> None:
    """Four rows of 512 weights in each block type, and their values."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    tiny = Tiny("llama", fixture_text.like_llama2, torch.float32, shape)
    with tempfile.TemporaryDirectory() as scratch:
        model, floats, quantized = (Path(scratch, name) for name in ("wide", "a.gguf", "b.gguf"))
        save_model(tiny, model)
        llama_cpp.convert(tiny, model, floats)
        importance = llama_cpp.importance(floats)
        for kind in BLOCK_TYPES + CODEBOOK_TYPES:
            # Not every type has a mix of its name, so the tensor is given its type directly.
            options = ["--tensor-type", f"ffn_down={kind}"]
            options += ["--imatrix", str(importance)] if kind in CODEBOOK_TYPES else []
            llama_cpp.quantize(floats, quantized, "Q8_0", *options)
            tensor = next(t for t in gguf.GGUFReader(quantized).tensors if "ffn_down" in t.name)
            assert tensor.tensor_type.name == kind
            rows = np.array(tensor.data[:4])
            (folder / f"{kind.lower()}.bin").write_bytes(rows.tobytes())
            np.save(folder / f"{kind.lower()}.npy", gguf.dequantize(rows, tensor.tensor_type))


def write_templates(folder: Path) -> None:
    fixture_text.like_qwen(folder / "scratch")
    tokenizer, chat = AutoTokenizer.from_pretrained(folder / "scratch"), fixture_text.CHATS[-1]
    shutil.rmtree(folder / "scratch")
    cases = [
        {
            "source": source,
            "text": chat_prompt(tokenizer, chat, chat_template=source, tokenize=False),
        }
        for source in fixture_text.SNIPPETS
    ]
    write_json(folder / "rendered.json", chat | {"cases": cases})


def write_smollm2(folder: Path) -> None:
    """A chat prompt, and the logits after six of its tokens: all would take 7 MB."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    write_prompts(tokenizer, folder)
    ids = chat_prompt(
        tokenizer, {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    )
    positions = np.linspace(0, len(ids) - 1, 6).round().astype(int).tolist()
    write_ids(folder / "tokens.txt", ids)
    write_ids(folder / "positions.txt", positions)
    np.save(folder / "logits.npy", logits(SMOLLM2, ids)[positions])


def needs_tools(name: str) -> bool:
    tiny = MODELS.get(name)
    return bool(tiny.pre_tokenizer and tiny.gguf_prompts) if tiny else name == "blocks"


def main() -> None:
    names = [*MODELS, "qwen3-moe-f8", "blocks", "templates", "smollm2"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    parser.add_argument("--tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="what to write")
    args = parser.parse_args()
    if not args.tools and (needy := [name for name in args.only if needs_tools(name)]):
        parser.error(f"--tools is required for {', '.join(needy)}")
    llama_cpp = LlamaCpp(args.converter, args.tools or Path())
    torch.set_grad_enabled(False)
    for name in args.only:
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if name == "blocks":
            write_blocks(folder, llama_cpp)
        elif name == "qwen3-moe-f8":
            write_f8(folder, llama_cpp)
        elif name == "templates":
            write_templates(folder)
        elif name == "smollm2":
            write_smollm2(folder)
        else:
            write_tiny(name, llama_cpp)


if __name__ == "__main__":
    main()
