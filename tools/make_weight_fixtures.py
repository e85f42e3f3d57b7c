#!/usr/bin/env python3
"""Write tests/fixtures/quantized and tests/fixtures/lora.

Each format's own library packs the matrices of a tiny model and unpacks them again. The logits are
those of transformers in f32 on the unpacked matrices, or of PEFT for an adapter. Besides what
make_fixtures.py needs, it takes peft, compressed-tensors, nvidia-modelopt, autoawq and auto-gptq,
and PyPI's gguf, whose version transformers asks for.

    make_weight_fixtures.py LLAMA_CPP
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from compressed_tensors import compressors
from compressed_tensors import quantization as ct
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from make_fixtures import FIXTURES, randomize, run, write_ids, write_json
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

TOKENS = [(7 * i * i + 3 * i) % 31 for i in range(24)]
COMMON = {"vocab_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 2,
    "num_experts_per_tok": 2,
}
WIDE = EXPERTS | {
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
FUSED = {
    "model_type": "phi3",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "eos_token_id": None,
}
# Its DeltaNet has merged matrices, whose rows are regrouped as they load.
HYBRID = {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention"],
    "hidden_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}

# These models have no tokenizer.
CONVERT = """
import runpy, sys
from pathlib import Path
sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
converter = runpy.run_path(sys.argv[0])
from conversion.qwen import Qwen3MoeModel
Qwen3MoeModel.set_vocab = Qwen3MoeModel._set_vocab_none
converter["main"]()
"""

# A matrix's tensors by the ends of their names, and the values that they stand for.
Packed = tuple[dict[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Format:
    pack: Callable[[torch.Tensor], Packed]
    settings: dict[str, Any]
    shape: dict[str, Any] = field(default_factory=lambda: EXPERTS)


def import_alone(name: str) -> Any:
    """Import a module without its packages' __init__.py, which need an older transformers."""
    top, *middle, _ = name.split(".")
    spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
    assert spec and spec.origin
    for depth in range(len(middle) + 1):
        package = types.ModuleType(".".join([top, *middle[:depth]]))
        package.__path__ = [str(Path(spec.origin).parent.joinpath(*middle[:depth]))]
        package.__spec__ = spec
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def round_to_groups(weight: torch.Tensor, bits: int, size: int, symmetric: bool) -> tuple[Any, ...]:
    """A linear layer on the grid of its groups, with their scales and zero points."""
    groups = weight.reshape(len(weight), -1, size)
    largest = 2**bits - 1
    high = groups.abs().amax(-1) if symmetric else groups.amax(-1)
    low = -high if symmetric else groups.amin(-1)
    scales = ((high - low) / largest).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    quants = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, largest)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.copy_(((quants - zeros[..., None]) * scales[..., None]).reshape(weight.shape))
    return layer, scales, zeros


def awq(size: int) -> Format:
    def pack(weight: torch.Tensor) -> Packed:
        library = import_alone("awq.modules.linear.gemm")
        layer, scales, zeros = round_to_groups(weight, 4, size, symmetric=False)
        packed = library.WQLinear_GEMM.from_linear(layer, 4, size, False, scales.T, zeros.T)
        values = library.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, size
        )
        return packed.state_dict(), values.T

    settings = {"quant_method": "awq", "bits": 4, "group_size": size}
    return Format(pack, settings | {"version": "gemm", "zero_point": True})


def gptq(bits: int, size: int, symmetric: bool) -> Format:
    def pack(weight: torch.Tensor) -> Packed:
        library = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        rows, columns = weight.shape
        # AutoGPTQ gives every layer a bias.
        packed = library.QuantLinear(bits, size, columns, rows, True)
        packed.pack(*round_to_groups(weight, bits, columns if size < 0 else size, symmetric))
        values = packed(torch.eye(columns)).T
        return packed.state_dict() | {"scales": packed.scales.half()}, values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    return Format(pack, settings | {"checkpoint_format": "gptq", "desc_act": False})


def compressed(layout: str, shape: dict[str, Any] = EXPERTS, **arguments: Any) -> Format:
    weights = ct.QuantizationArgs(**arguments)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = compressors.BaseCompressor.get_value_from_registry(layout)

    def pack(weight: torch.Tensor) -> Packed:
        groups = weight.bfloat16().reshape(len(weight), -1, weights.group_size or weight.shape[1])
        low, high = groups.amin(-1), groups.amax(-1)
        is_nvfp4 = layout.startswith("nvfp4")
        factor = generate_gparam(weight.min(), weight.max()) if is_nvfp4 else None
        scales, zeros = calculate_qparams(low, high, weights, factor)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        packed = compressor.compress(
            state | ({"weight_global_scale": factor} if is_nvfp4 else {}), scheme
        )
        exact = packed["weight_scale"].float()
        if not is_nvfp4:
            return packed, compressor.decompress(packed | {"weight_scale": exact}, scheme)["weight"]
        # Its `decompress` would round to bf16.
        codes = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape, dtype=torch.float32)
        return packed, ct.dequantize(codes, exact, args=weights, global_scale=factor)

    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
    )
    return Format(pack, config.model_dump(mode="json") | {"transform_config": {}}, shape)


def modelopt_nvfp4(weight: torch.Tensor) -> Packed:
    packed, scales, factor = NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return tensors | {"input_scale": torch.tensor(0.1)}, values


def modelopt_fp8(weight: torch.Tensor) -> Packed:
    packed, scale = FP8QTensor.quantize(weight)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.reshape(())}
    return tensors | {"input_scale": torch.tensor(0.1)}, packed.dequantize(scale=scale)


def fp8_blocks(weight: torch.Tensor) -> Packed:
    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config())
    packed = Fp8Quantize(quantizer).convert({"x.weight": weight})
    tensors = {name.removeprefix("x."): tensor for name, tensor in packed.items()}
    return tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


def formats() -> dict[str, Format]:
    int4: dict[str, Any] = {"num_bits": 4, "type": "int", "strategy": "group"}
    fp8: dict[str, Any] = {"num_bits": 8, "type": "float", "strategy": "channel"}
    nvfp4: dict[str, Any] = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 16,
    }
    return {
        "awq": awq(64),
        "gptq": gptq(4, 32, symmetric=False),
        "gptq-8": gptq(8, -1, symmetric=True),
        "int4": compressed("pack-quantized", **int4, group_size=32),
        "int4-zeros": compressed("pack-quantized", **int4, group_size=64, symmetric=False),
        "nvfp4": compressed("nvfp4-pack-quantized", **nvfp4, scale_dtype=torch.float8_e4m3fn),
        "nvfp4-modelopt": Format(
            modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        ),
        "fp8-modelopt": Format(modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
        "fp8-rows": compressed("float-quantized", **fp8),
        "fp8-rows-fused": compressed("float-quantized", FUSED, **fp8),
        "fp8-rows-hybrid": compressed("float-quantized", HYBRID, **fp8),
        "fp8-blocks": Format(fp8_blocks, FineGrainedFP8Config().to_dict(), WIDE),
    }


def load(folder: Path, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


def write_logits(model: Any, path: Path) -> None:
    write_ids(path.with_name("tokens.txt"), TOKENS)
    np.save(path, model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy())


def write_quantized(kind: Format, folder: Path) -> Any:
    """Write a quantized model, and return it with its matrices unpacked."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON, **kind.shape))
    randomize(model)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model.bfloat16().save_pretrained(scratch)
        unpacked = load_file(scratch / "model.safetensors")
        stored = dict(unpacked)
        for key in [key for key in stored if "_proj" in key]:
            # Rows differ in size, so that a scale from the wrong row or block shows.
            weight = stored.pop(key).float()
            weight *= torch.linspace(0.5, 1.5, len(weight))[:, None]
            tensors, unpacked[key] = kind.pack(weight)
            stored |= {key.removesuffix("weight") + end: x for end, x in tensors.items()}
        floats = {key: tensor.float().contiguous() for key, tensor in unpacked.items()}
        save_file(floats, scratch / "model.safetensors")
        config = json.loads((scratch / "config.json").read_text())
        model = load(scratch)
    folder.mkdir(parents=True)
    save_file({key: x.contiguous() for key, x in stored.items()}, folder / "model.safetensors")
    write_json(folder / "config.json", config | {"quantization_config": kind.settings})
    write_logits(model, folder / "logits.npy")
    return model


def write_nvfp4_blocks() -> None:
    """Random blocks and gguf-py's values for them, since llama-quantize writes no NVFP4."""
    blocks = np.random.default_rng(0).integers(0, 256, (4, 8 * 36), np.uint8)
    blocks[0, :2] = [0, 127]
    (FIXTURES / "blocks/nvfp4.bin").write_bytes(blocks.tobytes())
    np.save(FIXTURES / "blocks/nvfp4.npy", gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4))


def write_adapter(base: Any, name: str, **settings: Any) -> Path:
    """Write a random adapter, and the logits of its model with it."""
    folder = FIXTURES / "lora" / name
    torch.manual_seed(len(name))
    model = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for key, weight in model.named_parameters():
        if "lora_" in key:
            weight.normal_(0, 0.1)
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    write_logits(model, folder / "logits.npy")
    return folder


def write_adapters(llama_cpp: Path) -> None:
    llama = FIXTURES / "llama3"
    matrices = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    plain = write_adapter(load(llama), "llama3", target_modules=[*matrices, "embed_tokens"])
    stabilized = write_adapter(
        load(llama),
        "llama3-rslora",
        target_modules=["q_proj", "k_proj", "down_proj", "lm_head"],
        use_rslora=True,
        rank_pattern={"k_proj": 3},
        alpha_pattern={"layers.1.mlp.down_proj": 11},
    )
    phi3 = write_adapter(load(FIXTURES / "phi3"), "phi3", target_modules="all-linear")
    write_adapter(
        load(FIXTURES / "examples/gpt2-tiny"), "gpt2", target_modules=["c_attn", "c_proj", "c_fc"]
    )
    for folder in (plain, phi3):
        options = ["--base", FIXTURES / folder.name, "--outfile", folder / "adapter.gguf"]
        run(sys.executable, llama_cpp / "convert_lora_to_gguf.py", folder, *options)

    quantized = load(llama, gguf_file="model-q4_0.gguf")
    # transformers does not read Llama 3's RoPE factors from a GGUF.
    base = load(llama)
    base.load_state_dict(quantized.state_dict())
    write_logits(PeftModel.from_pretrained(base, plain), plain / "logits-q4_0.npy")

    both = PeftModel.from_pretrained(load(llama), plain)
    both.load_adapter(stabilized, "second")
    both.base_model.set_adapter(["default", "second"])
    for layer in both.modules():
        if "second" in getattr(layer, "r", {}):
            layer.set_scale("second", -0.5)
    write_logits(both, plain / "logits-both.npy")


def main() -> None:
    llama_cpp = Path(sys.argv[1])
    torch.set_grad_enabled(False)
    for name in ("quantized", "lora"):
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    for name, kind in formats().items():
        folder = FIXTURES / "quantized" / name
        model = write_quantized(kind, folder)
        if name == "nvfp4-modelopt":
            write_adapter(model, "nvfp4", target_modules=["q_proj", "v_proj", "o_proj"])
            options = [folder, "--outfile", folder / "model.gguf", "--outtype", "bf16"]
            run(sys.executable, "-c", CONVERT, llama_cpp / "convert_hf_to_gguf.py", *options)
    write_adapters(llama_cpp)
    write_nvfp4_blocks()


if __name__ == "__main__":
    main()
