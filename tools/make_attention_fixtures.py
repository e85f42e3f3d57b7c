#!/usr/bin/env python3
"""Write the fixtures of Gemma, DeepSeek and Muse Glimmer in tests/fixtures/families.

They are laid out as those of make_family_fixtures.py.

    make_attention_fixtures.py --converter LLAMA_CPP/convert_hf_to_gguf.py
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fixture_text
import make_family_fixtures as families
import numpy as np
import torch
from make_fixtures import POSITIONS, write_ids
from make_hybrid_fixtures import DRAFT_STRIDE, Tensors
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GemmaTokenizer,
)

Config = dict[str, Any]

LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA = {"head_dim": 16, "sliding_window": 23, "final_logit_softcapping": 3.0}
GEMMA4 = GEMMA | {
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": fixture_text.VOCABULARY,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3},
        LOCAL: {"rope_type": "default", "rope_theta": 1e2},
    },
}
LATENT = families.ROUTING | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
}


def like_gemma(folder: Path, markers: tuple[str, ...] = ("<turn|>", "<|tool_response>")) -> None:
    vocabulary, merges = fixture_text.sentence_piece(folder, fixture_text.VOCABULARY - len(markers))
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = GemmaTokenizer(vocab=vocabulary, merges=merges, **names)
    tokenizer.add_special_tokens({"extra_special_tokens": list(markers)})
    tokenizer.save_pretrained(folder)


def as_gemma3(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    outer, tensors = families.with_vision(config, tensors)
    outer |= {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    return outer, tensors


def as_gemma4(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """With a part that hears, and with unused matrices in a layer that shares its KV cache."""
    outer, _ = families.with_vision(config, tensors)
    outer |= {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    for part in ("k_proj", "v_proj", "k_norm"):
        unused = tensors[f"model.layers.0.self_attn.{part}.weight"]
        tensors[f"model.layers.3.self_attn.{part}.weight"] = unused
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    return outer, tensors | {"model.embed_audio.embedding_projection.weight": torch.ones(4, 8)}


def as_saved_today(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """transformers now lists the sizes of each layer that differs."""
    return json.loads(AutoConfig.for_model(**config).to_json_string()), tensors


@dataclass(frozen=True)
class Family:
    model_type: str
    config: Config
    tokenizer: Callable[[Path], None] = like_gemma
    layout: Callable[[Config, Tensors], tuple[Config, Tensors]] = lambda *both: (both[0], both[1])
    has_head: bool = False


FAMILIES = {
    "gemma3": Family(
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 16, "rope_local_base_freq": 1e2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        lambda folder: like_gemma(folder, ()),
        as_gemma3,
    ),
    "gemma4-shared": Family(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 8},
        layout=as_gemma4,
    ),
    "gemma4-moe": Family(
        "gemma4_text",
        GEMMA4
        | {"layer_types": [LOCAL, GLOBAL], "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 8},
        layout=as_saved_today,
    ),
    "deepseek-v3": Family(
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "scoring_func": "sigmoid"}
        | {"rope_scaling": families.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        fixture_text.like_llama3,
    ),
    "glm4-moe-lite": Family(
        "glm4_moe_lite",
        LATENT
        | {"q_lora_rank": 16, "n_routed_experts": 5, "n_group": 1, "topk_group": 1}
        | {"num_nextn_predict_layers": 1, "tie_word_embeddings": False},
        families.like_glm,
        has_head=True,
    ),
}


def randomize(module: torch.nn.Module, model_type: str) -> None:
    families.randomize(module, centered=model_type == "gemma3_text")
    for name, tensor in module.state_dict().items():
        if name.endswith(("scale", "scalar")):
            tensor.copy_((1 + tensor).bfloat16())
        # Gemma 4 does not scale its scores, so these norms have to keep them in range.
        elif model_type == "gemma4_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.mul_(0.5)


def write_tokens(target: Path) -> list[int]:
    ids: list[int] = (
        np.random.default_rng(0).integers(fixture_text.VOCABULARY, size=POSITIONS).tolist()
    )
    write_ids(target / "tokens.txt", ids)
    write_ids(target / "positions.txt", list(range(0, POSITIONS, DRAFT_STRIDE)))
    return ids


def write_files(scratch: Path, target: Path, converter: Path) -> None:
    families.convert(converter, scratch)
    for file in ("config.json", "model.safetensors", "model.gguf"):
        shutil.copy(scratch / file, target)


def write_model(name: str, scratch: Path, target: Path, converter: Path) -> None:
    family = FAMILIES[name]
    torch.manual_seed(sum(name.encode()))
    config = families.SHAPE | family.config | {"model_type": family.model_type}
    if "rope_parameters" in config:
        del config["rope_theta"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    randomize(model, family.model_type)
    model.save_pretrained(scratch)
    tensors = load_file(scratch / "model.safetensors")
    config["architectures"] = [type(model).__name__]
    families.save(scratch, config, tensors)

    model = families.load(scratch)
    ids = write_tokens(target)
    results = {"logits": model(torch.tensor([ids])).logits[0]}
    if family.has_head:
        head = families.make_head(model)
        randomize(head, family.model_type)
        results |= zip(("draft-1", "draft-2"), families.draft_logits(model, head, ids), strict=True)
        tensors |= families.glm_head(head.state_dict())
    for stem, rows in results.items():
        np.save(target / f"{stem}.npy", rows[::DRAFT_STRIDE].numpy())

    family.tokenizer(scratch)
    families.save(scratch, *family.layout(config, tensors))
    write_files(scratch, target, converter)


def write_muse(scratch: Path, target: Path, converter: Path) -> None:
    """transformers has no class for its language model alone."""
    torch.manual_seed(0)
    text = families.SHAPE | GEMMA | {"num_hidden_layers": 3, "layer_types": [LOCAL, LOCAL, GLOBAL]}
    text |= {"qk_scale_factor": 1.5, "output_multiplier": 0.75, "tie_word_embeddings": False}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "patch_size": 2}
    sizes = {"out_hidden_size": 8, "projector_hidden_size": 8}
    config = {"model_type": "muse_glimmer", "text_config": text, "vision_config": vision} | sizes
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForImageTextToText.from_config(settings, attn_implementation="eager").eval()
    families.randomize(model, centered=True)
    model.model.language_model.norm.weight.copy_((1 + 0.3 * torch.randn(32)).bfloat16())
    ids = write_tokens(target)
    np.save(target / "logits.npy", model(torch.tensor([ids])).logits[0, ::DRAFT_STRIDE].numpy())
    tensors = {name: x for name, x in model.state_dict().items() if "vision" not in name}
    fixture_text.like_qwen(scratch)
    families.save(scratch, config | {"architectures": [type(model).__name__]}, tensors)
    write_files(scratch, target, converter)


def write(name: str, scratch: Path, target: Path, converter: Path) -> None:
    if name in FAMILIES:
        write_model(name, scratch, target, converter)
    else:
        write_muse(scratch, target, converter)


if __name__ == "__main__":
    families.main(__doc__, [*FAMILIES, "muse-glimmer"], write)
