#!/usr/bin/env python3
"""Write the fixtures of the models that see, in tests/fixtures/vision.

Each tiny model is a folder, a GGUF and an mmproj GGUF. Beside it is what transformers gives for a
chat with two images: the prompt's ids, the tower's output and the logits of a greedy reply.

    make_vision_fixtures.py --converter LLAMA_CPP/convert_hf_to_gguf.py
"""

import argparse
import itertools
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
import make_attention_fixtures as gemma
import make_family_fixtures as families
import make_hybrid_fixtures as hybrid
import numpy as np
import torch
import transformers as hf
from make_fixtures import FIXTURES, write_ids
from PIL import ExifTags, Image, ImageOps
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp

Config = dict[str, Any]

ROOT = FIXTURES / "vision"
REPLY_TOKENS = 6
LEAST_MARGIN = 0.03
"""Between a choice and the next best, so that f16 arithmetic chooses the same."""
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
UNEVEN = {"image_mean": [0.45, 0.5, 0.4], "image_std": [0.3, 0.25, 0.35]}

TEMPLATE = """{%- for message in messages %}{{ message.role }}:
{%- if message.content is string %} {{ message.content }}{% else %}
{%- for part in message.content %}
{%- if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}
{%- endfor %}{% endif %}{{ eos_token }}
{% endfor %}assistant:"""
"""As some real ones do, it writes a list of parts otherwise than a string."""


def picture(width: int, height: int, seed: int) -> Image.Image:
    """Blocks of colour with sharp edges, on a gradient."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(200, size=(height // 7 + 1, width // 5 + 1, 3))
    pixels = blocks.repeat(7, 0).repeat(5, 1)[:height, :width]
    ramp = np.linspace(0, 55, width, dtype=int)[None, :, None]
    return Image.fromarray((pixels + ramp).astype(np.uint8))


def write_pictures() -> None:
    """The chat's two, and others as people save them, each with the clean PNG that it shows."""
    picture(90, 50, 1).save(ROOT / "wide.png")
    tall = picture(37, 61, 2)
    tall.save(ROOT / "tall.png")
    tall.save(ROOT / "tall.webp", lossless=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = tall.transpose(Image.Transpose.ROTATE_90)
    sideways.save(ROOT / "tall.sideways.png", exif=exif)
    sideways.save(ROOT / "tall.sideways.webp", exif=exif, lossless=True)
    sideways.save(ROOT / "photo.jpg", exif=exif, quality=95, subsampling=0)
    ImageOps.exif_transpose(Image.open(ROOT / "photo.jpg")).save(ROOT / "photo.png", exif=b"")

    grey = tall.convert("L")
    grey.convert("RGB").save(ROOT / "grey.png")
    grey.save(ROOT / "grey.8-bit.png")
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save(ROOT / "grey.16-bit.png")
    faded = tall.copy()
    faded.putalpha(picture(37, 61, 3).convert("L").point(lambda x: min(max(3 * x - 250, 0), 255)))
    faded.save(ROOT / "faded.alpha.png")
    white = Image.new("RGBA", faded.size, "white")
    Image.alpha_composite(white, faded).convert("RGB").save(ROOT / "faded.png")


def byte_level(tokens: list[str], template: str) -> Any:
    special = fixture_text.special("<|endoftext|>", *tokens)
    tokenizer = fixture_text.byte_level(fixture_text.WORDS % r"\p{N}", special)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def smolvlm_processor(_: Path) -> Any:
    cuts = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokens = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *cuts]
    template = TEMPLATE.replace("IMAGE", "<image>")
    sizes = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
    images = hf.Idefics3ImageProcessor(**sizes, **UNEVEN)
    return hf.Idefics3Processor(images, byte_level(tokens, template), 9, chat_template=template)


def qwen_processor(_: Path) -> Any:
    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    template = TEMPLATE.replace("IMAGE", "".join(tokens[:3]))
    # The released models' range of tokens, at this size of a token.
    size = {"shortest_edge": 64 * 8 * 8, "longest_edge": 16384 * 8 * 8}
    images = hf.Qwen2VLImageProcessor(patch_size=4, size=size, **UNEVEN)
    tokenizer = byte_level(tokens, template)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), template)


def gemma_tokenizer(folder: Path, roles: dict[str, str], template: str) -> Any:
    gemma.like_gemma(folder, tuple(roles.values()))
    return hf.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=roles, chat_template=template
    )


def gemma3_processor(folder: Path) -> Any:
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    template = "{{ bos_token }}" + TEMPLATE.replace("IMAGE", "<start_of_image>")
    tokenizer = gemma_tokenizer(folder, roles | {"image_token": "<image_soft_token>"}, template)
    images = hf.Gemma3ImageProcessor(size={"height": 24, "width": 24}, **HALVES)
    images.image_seq_length = 36
    return hf.Gemma3Processor(images, tokenizer, template, 36)


def gemma4_processor(folder: Path) -> Any:
    roles = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    roles |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    template = "{{ bos_token }}" + TEMPLATE.replace("IMAGE", "<|image|>")
    return hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70),
        tokenizer=gemma_tokenizer(folder, roles | {"video_token": "<|video|>"}, template),
        video_processor=hf.Gemma4VideoProcessor(),
        chat_template=template,
    )


@dataclass(frozen=True)
class Tiny:
    processor: Callable[[Path], Any]
    image_token: str
    config: Config
    text: Config
    vision: Config


TOWER = {"hidden_size": 16, "intermediate_size": 12}
SIGLIP: Config = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}
SIGLIP |= {"image_size": 24, "layer_norm_eps": 1e-6}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2}
QWEN_TOWER |= {"num_position_embeddings": 25, "out_hidden_size": 32}
QWEN = hybrid.SHAPE | {"num_hidden_layers": 2, "layer_types": [hybrid.LINEAR, hybrid.FULL]}
QWEN |= {"full_attention_interval": 2, "linear_num_value_heads": 2, "tie_word_embeddings": True}
GEMMA4_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
GEMMA4_TOWER |= {"head_dim": 8, "patch_size": 2, "position_embedding_size": 210}
GEMMA4 = {key: value for key, value in families.SHAPE.items() if key != "rope_theta"} | gemma.GEMMA4
GEMMA4 |= {"layer_types": [gemma.LOCAL, gemma.GLOBAL], "pad_token_id": 0, "global_head_dim": 16}

MODELS = {
    "smolvlm": Tiny(
        smolvlm_processor,
        "<image>",
        {"model_type": "idefics3", "scale_factor": 4, "tie_word_embeddings": True},
        families.SHAPE | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        SIGLIP | {"model_type": "idefics3", "num_attention_heads": 1},
    ),
    "qwen35": Tiny(
        qwen_processor,
        "<|image_pad|>",
        {"model_type": "qwen3_5", "tie_word_embeddings": True},
        QWEN | {"intermediate_size": 24},
        QWEN_TOWER,
    ),
    "flash-next": Tiny(
        qwen_processor,
        "<|image_pad|>",
        {"model_type": "qwen4_exp", "tie_word_embeddings": True},
        hybrid.MODELS["flash-next"].config
        | QWEN
        | {"ple_layer_ids": [1], "ngram_vocab_size_base": 30, "split_ngram_parts": 1}
        | {"hc_count": 2, "num_experts": 2, "shared_expert_intermediate_size": 8},
        QWEN_TOWER,
    ),
    "gemma3": Tiny(
        gemma3_processor,
        "<image_soft_token>",
        {"model_type": "gemma3", "mm_tokens_per_image": 36},
        families.SHAPE
        | gemma.GEMMA
        | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "intermediate_size": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "final_logit_softcapping": None},
        SIGLIP | {"vision_use_head": False},
    ),
    "gemma4": Tiny(
        gemma4_processor,
        "<|image|>",
        {"model_type": "gemma4"},
        GEMMA4 | {"num_hidden_layers": 3, "layer_types": [gemma.LOCAL, gemma.GLOBAL, gemma.GLOBAL]},
        GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4-causal": Tiny(
        gemma4_processor,
        "<|image|>",
        {"model_type": "gemma4"},
        GEMMA4 | {"hidden_size_per_layer_input": 4, "use_bidirectional_attention": None},
        GEMMA4_TOWER | {"use_clipped_linears": True, "num_hidden_layers": 1},
    ),
}


def randomize(model: Any, name: str) -> None:
    """In bf16, as it is saved. Norms that are stored as a difference from 1 get small weights."""
    for key, tensor in model.state_dict().items():
        is_tower = "vis" in key
        is_centered = name in ("qwen35", "flash-next", "gemma3") and not is_tower
        is_centered &= "linear_attn.norm" not in key
        if not tensor.is_floating_point():
            continue
        if key.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(-1 if key.endswith("_min") else 1)
        elif key.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 0.5, len(tensor)))
        elif tensor.ndim >= 2:
            fan_in = tensor.shape[-1] if "position_embedding_table" in key else tensor[0].numel()
            tensor.normal_(0, fan_in**-0.5)
        else:
            is_factor = key.endswith(("weight", "scale", "scalar")) and not is_centered
            tensor.normal_(1 if is_factor else 0, 0.3)
            # Gemma 4 does not scale its scores, so these norms have to keep them in range.
            if name.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")):
                tensor.mul_(0.6)
        tensor.copy_(tensor.bfloat16())


def chat() -> list[Config]:
    def text(words: str) -> Config:
        return {"type": "text", "text": words}

    wide, tall = (
        {"type": "image", "image": Image.open(ROOT / f"{name}.png")} for name in ("wide", "tall")
    )
    return [{"role": "user", "content": [wide, text("Is this"), tall, text("the same? ")]}]


def reply(model: Any, inputs: Any) -> tuple[torch.Tensor, bool]:
    """Its logits, and whether every choice that they depend on was clear."""
    select, margins = modeling_qwen4_exp.select_topk_indices, []

    def watch(scores: torch.Tensor, budget: int) -> torch.Tensor:
        # Only the last layer has an indexer, so earlier positions' choices have no effect.
        last, first_out = scores[0, -1].topk(budget + 1).values[-2:]
        margins.append(float((last - first_out) / last))
        return select(scores, budget)

    with patch.object(modeling_qwen4_exp, "select_topk_indices", watch):
        output = model.generate(
            **inputs,
            max_new_tokens=REPLY_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    logits = torch.cat(output.logits)
    best, second = logits.topk(2).values.T
    is_clear = all(margin > LEAST_MARGIN for margin in [*margins, *(best - second).tolist()])
    return logits, is_clear and len(logits) == REPLY_TOKENS


def tower_output(model: Any, inputs: Any) -> torch.Tensor:
    names = ["pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids"]
    given = {name: inputs[name] for name in names if name in inputs}
    output = model.model.get_image_features(**given, return_dict=True).pooler_output
    return torch.cat(list(output))


def convert(converter: Path, folder: Path, name: str, *options: str) -> None:
    """As families.convert, with options."""
    output = ["--outfile", str(folder / f"{name}.gguf"), "--outtype", "bf16"]
    config = (folder / "config.json").read_text()
    with (
        patch("sys.argv", ["", str(folder), *output, *options]),
        patch("conversion.TextModel.get_vocab_base_pre", lambda *_: "qwen2"),
        patch(
            "conversion.ModelBase.load_hparams", staticmethod(lambda *_, **__: json.loads(config))
        ),
    ):
        runpy.run_path(str(converter))["main"]()


def write(name: str, scratch: Path, target: Path, converter: Path) -> None:
    tiny = MODELS[name]
    processor = tiny.processor(scratch)
    tokenizer = processor.tokenizer
    token_key = "image_token_index" if name == "gemma3" else "image_token_id"
    config = tiny.config | {token_key: tokenizer.convert_tokens_to_ids(tiny.image_token)}
    text = tiny.text | {"eos_token_id": tokenizer.eos_token_id}
    config |= {"text_config": text, "vision_config": tiny.vision}
    settings = hf.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = hf.AutoModelForImageTextToText.from_config(settings, attn_implementation="eager").eval()
    inputs = processor.apply_chat_template(
        chat(), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    for seed in itertools.count():
        torch.manual_seed(seed)
        randomize(model, name)
        logits, is_clear = reply(model, inputs)
        if is_clear:
            break
    write_ids(target / "tokens.txt", inputs["input_ids"][0].tolist())
    np.save(target / "logits.npy", logits.numpy())
    np.save(target / "embeddings.npy", tower_output(model, inputs)[::3].numpy())

    model.bfloat16().save_pretrained(scratch)
    if name == "gemma3":
        # The converter knows the tower only under the names of the release.
        tensors = load_file(scratch / "model.safetensors")
        released = {
            key.replace("vision_tower.", "vision_tower.vision_model."): tensor
            for key, tensor in tensors.items()
        }
        save_file(released, scratch / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(scratch, save_jinja_files=False)
    if name == "gemma3":
        # It also finds the added tokens only where the release has them.
        listed = json.loads((scratch / "tokenizer.json").read_text())["added_tokens"]
        added = {token.pop("id"): token for token in listed}
        path = scratch / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    processor.image_processor.save_pretrained(scratch)
    config["architectures"] = [type(model).__name__]
    (scratch / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    convert(converter, scratch, "model", *(["--no-mtp"] if "linear_key_head_dim" in text else []))
    convert(converter, scratch, "mmproj", "--mmproj")
    kept = ["config.json", "preprocessor_config.json", "tokenizer_config.json"]
    for file in [*kept, "model.safetensors", "model.gguf", "mmproj.gguf"]:
        shutil.copy(scratch / file, target)
    compact = json.dumps(
        json.loads((scratch / "tokenizer.json").read_text()),
        ensure_ascii=False,
        separators=(",", ":"),
    )
    (target / "tokenizer.json").write_text(compact + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    args = parser.parse_args()
    sys.path.insert(0, str(args.converter.parent))
    torch.set_grad_enabled(False)
    ROOT.mkdir(exist_ok=True)
    write_pictures()
    for name in args.only:
        shutil.rmtree(ROOT / name, ignore_errors=True)
        (ROOT / name).mkdir()
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch), ROOT / name, args.converter)


if __name__ == "__main__":
    main()
