#!/usr/bin/env python3
"""Write tests/fixtures/families: a tiny seeded model of each family, as a folder and as a GGUF.

As make_fixtures.py, but smaller: the folders have no tokenizer, and logits are kept for one
position in seven. Each config.json has the keys of the family's releases.

    make_family_fixtures.py --converter LLAMA_CPP/convert_hf_to_gguf.py
"""

import argparse
import json
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fixture_text
import numpy as np
import torch
from make_fixtures import FIXTURES, POSITIONS, write_ids
from make_hybrid_fixtures import DRAFT_NAMES, DRAFT_STRIDE, Tensors, unstacked
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.modeling_layers import MtpLayer

SHAPE: dict[str, Any] = {
    "vocab_size": fixture_text.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "rope_theta": 1e3,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTING = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 8,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
NEMOTRON = {
    "head_dim": 16,
    "layer_norm_epsilon": 2e-3,
    "rms_norm_eps": None,
    "rope_theta": None,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 12,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
    "time_step_limit": [0.0, float("inf")],
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "mamba_n_heads": 4,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 32,
}
LFM2 = {"rms_norm_eps": None, "norm_eps": 1e-3, "conv_L_cache": 3}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}

# What GLM's releases call the parts of transformers' MTP layer.
GLM_DRAFT_NAMES = {"mtp_block.": "", "post_norm": "shared_head.norm"}


def like_glm(folder: Path) -> None:
    """The converter looks these tokens up."""
    added = fixture_text.special("<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]")
    tokenizer = fixture_text.byte_level(fixture_text.WORDS % r"\p{N}", added)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(
        folder
    )


def glm_head(tensors: Tensors) -> Tensors:
    """As a layer after the model's own, with a stand-in for its copy of the embedding."""
    renamed = {"model.layers.2.embed_tokens.weight": torch.zeros(2, 32)}
    for name, tensor in unstacked(tensors).items():
        for old, new in GLM_DRAFT_NAMES.items():
            name = name.replace(old, new)
        renamed[f"model.layers.2.{name}"] = tensor
    return renamed


def qwen_head(tensors: Tensors) -> Tensors:
    parts = ((*name.split(".", 1), tensor) for name, tensor in unstacked(tensors).items())
    return {f"mtp.{DRAFT_NAMES[part]}.{rest}": tensor for part, rest, tensor in parts}


def nemotron_head(tensors: Tensors) -> Tensors:
    """As two layers: attention with what comes before it, and experts with the last norm."""
    renamed = {}
    for name, tensor in unstacked(tensors).items():
        name = name.replace("post_norm", "mtp_block.1.final_layernorm")
        name = name.removeprefix("mtp_block.") if name.startswith("mtp_block") else f"0.{name}"
        renamed[f"mtp.layers.{name}"] = tensor
    return renamed


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict[str, Any]
    """Added to SHAPE. None leaves a key out."""
    tokenizer: Callable[[Path], None] = fixture_text.like_qwen
    head: Callable[[Tensors], Tensors] | None = None
    """Gives the tensors of an MTP head the names that they are released under."""


FAMILIES = {
    "glm4-moe": Family(
        "glm4_moe",
        ROUTING
        | {"head_dim": 16, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1}
        | {"attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 1},
        like_glm,
        glm_head,
    ),
    "qwen3-next": Family(
        "qwen3_next",
        {"head_dim": 16, "partial_rotary_factor": 0.25, "full_attention_interval": 2}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
        | {"num_experts": 5, "num_experts_per_tok": 2, "norm_topk_prob": True}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
        head=qwen_head,
    ),
    "mistral3": Family(
        "ministral3",
        {
            "head_dim": 16,
            "rope_theta": None,
            "rope_parameters": YARN
            | {"rope_theta": 1e3, "type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        },
    ),
    "phi3-long": Family(
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 64,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.25, 1.5],
                "long_factor": [1.5, 4.0, 9.0],
            },
        },
        fixture_text.like_phi3,
    ),
    "nemotron-h": Family(
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
        | {"tie_word_embeddings": False},
    ),
    "nemotron-h-moe": Family(
        "nemotron_h",
        NEMOTRON
        | ROUTING
        | {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "norm_eps": 2e-3}
        | {"moe_shared_expert_intermediate_size": 20, "moe_latent_size": 16}
        | {"num_nextn_predict_layers": 1},
        head=nemotron_head,
    ),
    "granite4": Family(
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 24},
    ),
    "granite4-h": Family(
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
        | {"num_local_experts": 5, "num_experts_per_tok": 2}
        | {"intermediate_size": 8, "shared_intermediate_size": 12},
    ),
    "minimax-m2": Family(
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "scoring_func": "sigmoid", "intermediate_size": 8}
        | {"num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "lfm2": Family(
        "lfm2",
        LFM2
        | {"layer_types": ["conv", "full_attention"], "block_ff_dim": 40, "intermediate_size": None}
        | {"block_auto_adjust_ff_dim": True, "block_multiple_of": 16}
        | {"block_ffn_dim_multiplier": 1.0},
    ),
    "lfm2-moe": Family(
        "lfm2_moe",
        LFM2
        | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1}
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "smollm3": Family("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}),
    "olmo3": Family(
        "olmo3",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 23}
        | {"rope_theta": 5e5, "rope_scaling": YARN},
    ),
    "gpt2": Family(
        "gpt2",
        dict.fromkeys(SHAPE.keys() - {"vocab_size", "bos_token_id", "eos_token_id"})
        | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256}
        | {"layer_norm_epsilon": 1e-3},
    ),
}


def randomize(module: torch.nn.Module, centered: bool) -> None:
    """In bf16, as it is saved. The selection biases are not parameters, so this takes all state."""
    for name, tensor in module.state_dict().items():
        is_norm = name.endswith("weight") and (not centered or "linear_attn.norm" in name)
        if name.endswith("A_log"):
            # Some heads forget within a few tokens, and some remember the whole sequence.
            tensor.copy_(torch.linspace(-5, 0.5, len(tensor)))
        elif tensor.ndim >= 2:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(1 if is_norm else 0, 0.3)
        tensor.copy_(tensor.bfloat16())


class Blocks(torch.nn.ModuleList):
    """Nemotron's draft head has a layer of attention and one of experts in place of a block."""

    def forward(self, hidden: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
        for block in self:
            hidden = block(hidden, attention_mask=attention_mask)
        return hidden


def make_head(model: Any) -> Any:
    """A head of the same kind of block as the model's last."""
    config, layers = model.config, model.model.layers
    block: Any = type(layers[-1])
    norm = getattr(model.model, "norm", None) or model.model.norm_f
    if config.model_type == "nemotron_h":
        config.rms_norm_eps = config.layer_norm_epsilon
        pair = Blocks([block(config, len(layers) - 2), block(config, len(layers) - 1)])
        block = lambda *_: pair  # noqa: E731
    return MtpLayer(config, block, type(norm), len(layers) - 1).eval()


def draft_logits(model: Any, head: Any, ids: list[int]) -> list[torch.Tensor]:
    """The head's, and then the head's from its own hidden rows."""
    hidden, results = model.model(torch.tensor([ids])).last_hidden_state, []
    for depth in (1, 2):
        count = len(ids) - depth
        tokens = model.get_input_embeddings()(torch.tensor([ids[depth:]]))
        positions = torch.arange(depth, len(ids))[None]
        rotary = getattr(model.model, "rotary_emb", lambda *_: None)
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        hidden = head(tokens, hidden[:, :count], rotary(tokens, positions), mask, positions, None)
        results.append(model.lm_head(hidden)[0])
    return results


def load(source: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def save(folder: Path, config: dict[str, Any], tensors: Tensors) -> None:
    stored = {name: tensor.bfloat16().contiguous().clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def with_vision(config: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """As Mistral 3 is released: inside a model that also sees."""
    outer = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    text = {key: value for key, value in config.items() if key != "architectures"}
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return outer | {"text_config": text}, tensors | {"vision_tower.ln_pre.weight": torch.ones(8)}


def convert(converter: Path, folder: Path) -> None:
    """The converter reads config.json as it is, since transformers would rename some values."""
    main = runpy.run_path(str(converter))["main"]
    arguments = ["", str(folder), "--outfile", str(folder / "model.gguf"), "--outtype", "bf16"]
    config = (folder / "config.json").read_text()
    with (
        patch("sys.argv", arguments),
        patch("conversion.TextModel.get_vocab_base_pre", lambda *_: "qwen2"),
        patch(
            "conversion.ModelBase.load_hparams", staticmethod(lambda *_, **__: json.loads(config))
        ),
    ):
        main()


def write_model(name: str, scratch: Path, target: Path, converter: Path) -> None:
    family = FAMILIES[name]
    torch.manual_seed(sum(name.encode()))
    given = SHAPE | family.config
    config = {key: x for key, x in given.items() if x is not None or key == "pad_token_id"}
    settings = json.loads(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.model_type, **settings))
    centered = family.model_type == "qwen3_next"
    randomize(model, centered)
    model.save_pretrained(scratch)
    tensors = load_file(scratch / "model.safetensors")
    config |= {"architectures": [type(model).__name__], "model_type": family.model_type}
    save(scratch, config, tensors)

    model = load(scratch)
    ids = np.random.default_rng(0).integers(fixture_text.VOCABULARY, size=POSITIONS).tolist()
    write_ids(target / "tokens.txt", ids)
    write_ids(target / "positions.txt", list(range(0, POSITIONS, DRAFT_STRIDE)))
    results = {"logits": model(torch.tensor([ids])).logits[0]}
    if name == "phi3-long":
        results["short"] = model(torch.tensor([ids[:64]])).logits[0]
    if family.head:
        head = make_head(model)
        randomize(head, centered)
        results |= zip(("draft-1", "draft-2"), draft_logits(model, head, ids), strict=True)
        tensors |= family.head(head.state_dict())
    for stem, rows in results.items():
        np.save(target / f"{stem}.npy", rows[::DRAFT_STRIDE].numpy())

    save(scratch, *(with_vision(config, tensors) if name == "mistral3" else (config, tensors)))
    family.tokenizer(scratch)
    convert(converter, scratch)
    for file in ("config.json", "model.safetensors", "model.gguf"):
        shutil.copy(scratch / file, target)


def main(doc: str, names: list[str], write: Callable[[str, Path, Path, Path], None]) -> None:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="what to write")
    args = parser.parse_args()
    sys.path.insert(0, str(args.converter.parent))
    torch.set_grad_enabled(False)
    for name in args.only:
        target = FIXTURES / "families" / name
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch), target, args.converter)


if __name__ == "__main__":
    main(__doc__, list(FAMILIES), write_model)
