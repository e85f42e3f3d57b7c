#!/usr/bin/env python3
"""Write the fixtures of the DeltaNet hybrids: Qwen3.5, Qwen3.5-MoE and Qwen3.8-Flash-Next.

As make_fixtures.py, with the logits of the MTP heads too. The converter must run under the
transformers that it pins: a newer one renames the attention layers, and the converter then leaves
out the size of the indexer's blocks.

    pip install --target PINNED transformers==4.57.6
    make_hybrid_fixtures.py --converter LLAMA_CPP/convert_hf_to_gguf.py --pinned PINNED
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fixture_text
import numpy as np
import torch
from make_fixtures import CONVERT, FIXTURES, POSITIONS, run, write_ids, write_prompts
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import MtpModel
from transformers.models.qwen4_exp import modeling_qwen4_exp

Tensors = dict[str, torch.Tensor]

DRAFT_STRIDE = 7
"""The heads' logits are kept for every seventh position."""
LEAST_MARGIN = 5e-3
"""Between the last block that an indexer takes and the next, so that f16 keys choose the same."""

SHAPE: dict[str, Any] = {
    "vocab_size": fixture_text.VOCABULARY,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
FP8 = "flash-next-fp8"
LINEAR, FULL = "linear_attention", "full_attention"

# What the released checkpoints call the parts of transformers' MTP layer.
DRAFT_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
    "hyper_connection_mixer": "hyper_connection_mixer",
}

# The converter of today merges some matrices that share an input. Older files have them apart.
UNMERGED = """
from conversion.qwen import _LinearAttentionVReorderBase as Hybrid
Hybrid._merge_shared_input = lambda _, name, data, layer: [(name, data)]
"""


@dataclass(frozen=True)
class Gguf:
    name: str
    options: tuple[str, ...] = ()
    merged: bool = True
    kind: str = "bf16"


@dataclass(frozen=True)
class Hybrid:
    model_type: str
    config: dict[str, Any]
    ggufs: list[Gguf]
    released: bool = True
    """Laid out as the released checkpoints: inside a model that also sees, with an MTP head."""


MODELS = {
    "qwen35": Hybrid(
        "qwen3_5",
        {"layer_types": [FULL, LINEAR], "intermediate_size": 48, "tie_word_embeddings": True},
        [Gguf("model", ("--no-mtp", "--fuse-qkv"))],
        released=False,
    ),
    "qwen35-moe": Hybrid(
        "qwen3_5_moe",
        EXPERTS | {"layer_types": [LINEAR, FULL] * 2, "full_attention_interval": 2},
        [Gguf("model", ("--fuse-gate-up-exps",))],
    ),
    "flash-next": Hybrid(
        "qwen4_exp",
        EXPERTS
        | {"layer_types": [LINEAR, LINEAR, FULL], "full_attention_interval": 3}
        | {"output_gate_type": "sigmoid", "hc_count": 4, "hc_lowrank": 8}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
        | {"indexer_budget": 16, "indexer_compress_ratio": 4}
        | {"ple_layer_ids": [2], "ple_embed_dim": 32, "ple_conv_kernel_size": 4}
        | {"ngram_size": 3, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
        | {"split_ngram_parts": 4},
        [
            Gguf("model"),
            Gguf("apart", ("--no-mtp", "--split-max-tensors", "50"), merged=False),
            Gguf("mtp", ("--mtp",)),
        ],
    ),
}


def randomize(module: torch.nn.Module) -> None:
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            # Some heads forget within a few tokens, and some remember the whole sequence.
            weight.copy_(torch.linspace(-5, 0.5, len(weight)))
        elif weight.ndim >= 2:
            weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5)
        else:
            weight.normal_(1 if name.endswith("linear_attn.norm.weight") else 0, 0.3)


def draft_settings(model: Any) -> None:
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = [next(x for x in model.config.layer_types if x != LINEAR)]


def unstacked(stacked: Tensors) -> Tensors:
    """With three tensors for each expert."""
    tensors = {}
    for name, tensor in stacked.items():
        if stack := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            kinds = stack[2].split("_")
            for expert, matrices in enumerate(tensor):
                for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                    tensors[f"{stack[1]}.{expert}.{kind}_proj.weight"] = matrix.clone()
        else:
            tensors[name] = tensor
    return tensors


def draft_tensors(model: Any) -> Tensors:
    """A random head. As in Qwen3.5's release, its experts are not stacked."""
    draft_settings(model)
    layer = MtpModel(model, 1).layers[0]
    randomize(layer)
    tensors = {}
    for name, tensor in layer.state_dict().items():
        part, rest = name.split(".", 1)
        tensors[f"mtp.{DRAFT_NAMES[part]}.{rest}"] = tensor
    return unstacked(tensors)


def as_released(model: Any) -> Tensors:
    tensors = {"model.visual.merger.norm.weight": torch.ones(8)}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"^model\.", "model.language_model.", name)
        if name.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(tensor.chunk(model.config.split_ngram_parts)):
                tensors[name.removesuffix("weight") + f"shard_{index}.weight"] = shard
        else:
            tensors[name] = tensor
    return tensors | draft_tensors(model)


def save_model(hybrid: Hybrid, folder: Path) -> None:
    torch.manual_seed(sum(folder.name.encode()))
    fixture_text.like_qwen35(folder)
    eos = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|endoftext|>")
    layers = len(hybrid.config["layer_types"])
    text = SHAPE | hybrid.config | {"num_hidden_layers": layers, "eos_token_id": eos}
    text_type = f"{hybrid.model_type}_text"
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(text_type, **text))
    randomize(model)
    text["model_type"] = text_type
    if hybrid.released:
        tensors = as_released(model)
        architecture = type(model).__name__.replace("CausalLM", "ConditionalGeneration")
        config = {
            "architectures": [architecture],
            "model_type": hybrid.model_type,
            "tie_word_embeddings": False,
            "text_config": text | {"mtp_num_hidden_layers": 1},
            "vision_config": {"depth": 1},
        }
    else:
        tensors = dict(model.named_parameters())
        config = {"architectures": [type(model).__name__], **text}
    stored = {
        name: tensor.to(torch.bfloat16 if tensor.is_floating_point() else tensor.dtype).clone()
        for name, tensor in tensors.items()
    }
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


class Judge:
    """transformers, on the files as they were saved."""

    def __init__(self, folder: Path, has_head: bool) -> None:
        self.model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        self.head = None
        if has_head:
            draft_settings(self.model)
            self.head = MtpModel.from_pretrained(self.model).eval()

    def logits(self, ids: list[int]) -> list[torch.Tensor]:
        """The model's, then its head's, then the head's from its own hidden rows."""
        decoder, hidden = self.model.model, []
        # With hyper-connections, a head reads the streams before they are mixed.
        is_wide = hasattr(decoder, "hyper_connection_mixer")
        sources = [decoder.layers[-1] if is_wide else decoder.norm]
        if self.head:
            sources.append(self.head.layers[0].mtp_block if is_wide else self.head.layers[0])
        hooks = [x.register_forward_hook(lambda _, __, y: hidden.append(y)) for x in sources]
        tokens = torch.tensor([ids])
        results = [self.model(tokens).logits[0]]
        for depth in (1, 2) if self.head else ():
            assert self.head
            positions = torch.arange(depth, len(ids))[None]
            rows = hidden[-1][:, : len(ids) - depth]
            mixed = self.head.forward_layer(0, rows, positions, None, input_ids=tokens[:, depth:])
            results.append(self.model.lm_head(mixed)[0])
        for hook in hooks:
            hook.remove()
        return results

    def close_calls(self, ids: list[int]) -> list[int]:
        """The positions at which an indexer nearly ties."""
        select, found = modeling_qwen4_exp.select_topk_indices, []

        def watch(scores: torch.Tensor, budget: int) -> torch.Tensor:
            last, first_out = scores[0].topk(budget + 1).values[:, -2:].T
            is_close = first_out.isfinite() & (last - first_out <= LEAST_MARGIN * last)
            found.extend((is_close.nonzero()[:, 0] + len(ids) - len(last)).tolist())
            return select(scores, budget)

        with patch.object(modeling_qwen4_exp, "select_topk_indices", watch):
            self.logits(ids)
        return found


def choose_tokens(judge: Judge) -> list[int]:
    """Random ones, with ends of text among them, since those restart the n-grams."""
    rng, eos = np.random.default_rng(0), judge.model.config.eos_token_id
    ids = rng.integers(fixture_text.VOCABULARY, size=POSITIONS).tolist()
    for position in (9, 12, 13):
        ids[position] = eos
    while close := judge.close_calls(ids):
        ids[min(close)] = int(rng.integers(fixture_text.VOCABULARY))
    return ids


def convert(folder: Path, gguf: Gguf, converter: Path, pinned: Path) -> None:
    start = 'converter["main"]()'
    script = f"import sys; sys.path.insert(0, {str(pinned)!r})" + CONVERT
    script = script if gguf.merged else script.replace(start, UNMERGED + start)
    output = ["--outfile", folder / f"{gguf.name}.gguf", "--outtype", gguf.kind]
    run(sys.executable, "-c", script, "qwen35", converter, folder, *output, *gguf.options)


def write(name: str, converter: Path, pinned: Path) -> None:
    hybrid, folder = MODELS[name], FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save_model(hybrid, folder)
    judge = Judge(folder, has_head=hybrid.released)
    ids = choose_tokens(judge)
    logits, *drafts = judge.logits(ids)
    write_ids(folder / "tokens.txt", ids)
    np.save(folder / "logits.npy", logits.numpy())
    for depth, rows in enumerate(drafts, 1):
        np.save(folder / f"draft-{depth}.npy", rows[::DRAFT_STRIDE].numpy())
    write_prompts(AutoTokenizer.from_pretrained(folder), folder)
    for gguf in hybrid.ggufs:
        convert(folder, gguf, converter, pinned)


def in_fp8(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The projections and the n-gram table as 8-bit floats with scales, and what they stand for."""
    stored, values = dict(tensors), {name: x.clone() for name, x in tensors.items()}
    for name, tensor in tensors.items():
        if shard := re.fullmatch(r"(.*)\.shard_\d+\.weight", name):
            key, scale = f"{shard[1]}.weight_scale", torch.tensor(0.013)
        elif re.search(r"(attn|expert|experts\.\d+)\.\w*proj\w*\.weight", name):
            key, scale = f"{name}_scale_inv", tensor.float().abs().max() / 448
        else:
            continue
        stored[name], stored[key] = (tensor.float() / scale).to(torch.float8_e4m3fn), scale
        values[name] = stored[name].float() * scale
    return stored, values


def write_fp8(converter: Path, pinned: Path) -> None:
    """Only the GGUF, which keeps those floats and scales as they are."""
    folder = FIXTURES / FP8
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, FP8)
        save_model(MODELS["flash-next"], source)
        weights, config = source / "model.safetensors", source / "config.json"
        stored, values = in_fp8(unstacked(load_file(weights)))
        save_file(values, weights, {"format": "pt"})
        judge = Judge(source, has_head=False)
        ids = choose_tokens(judge)
        write_ids(folder / "tokens.txt", ids)
        np.save(folder / "logits.npy", judge.logits(ids)[0].numpy())
        weights.unlink()
        save_file(stored, weights, {"format": "pt"})
        quantization = {"quantization_config": {"quant_method": "fp8"}}
        config.write_text(json.dumps(json.loads(config.read_text()) | quantization))
        convert(source, Gguf("model", ("--no-mtp",), kind="auto"), converter, pinned)
        shutil.copy(source / "model.gguf", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    parser.add_argument("--pinned", type=Path, required=True, help="the converter's packages")
    parser.add_argument("--only", nargs="+", choices=[*MODELS, FP8], default=[*MODELS, FP8])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.only:
        if name == FP8:
            write_fp8(args.converter, args.pinned)
        else:
            write(name, args.converter, args.pinned)


if __name__ == "__main__":
    main()
