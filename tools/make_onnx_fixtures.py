#!/usr/bin/env python3
"""Write tests/fixtures/onnx: tiny seeded models from PyTorch, with what onnxruntime gives.

Each folder has model.onnx, and an in_NAME.npy or out_NAME.npy for each input and output. The inputs
have other sizes than those that the model was exported with.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers as hf
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "onnx"
RANDOM = np.random.default_rng(0)
Inputs = dict[str, Any]


class Positional(torch.nn.Module):
    """A transformers model with positional inputs and a tuple of outputs."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.m, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        results = self.m(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


class OtherOps(torch.nn.Module):
    """The ops that the models lack, at named sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.up = torch.nn.ConvTranspose2d(3, 8, 3, stride=2, padding=1, output_padding=1)
        self.depthwise = torch.nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        self.norms = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.BatchNorm2d(8))

    def forward(self, pixel_values: Any) -> Inputs:
        f = torch.nn.functional
        x = f.pad(pixel_values, (2, 1, 0, 3), mode="reflect")
        x = f.hardswish(self.norms(self.depthwise(f.leaky_relu(self.up(x)))))
        x = f.avg_pool2d(x, 3, stride=4, padding=1, ceil_mode=True, count_include_pad=False)
        first, second = x.split([4, 4], dim=1)
        smooth = f.interpolate(first, scale_factor=2.0, mode="bilinear")
        nearest = f.interpolate(second.flip(3)[:, :, 1::2], size=smooth.shape[2:])
        rows = (f.silu(x).flatten(2).cumsum(2) / x.shape[2]).transpose(1, 2)
        return {
            "image": smooth + nearest + f.pixel_shuffle(f.gelu(first, approximate="tanh"), 2),
            "scores": (rows @ rows.transpose(1, 2)).tril().softmax(1) + 1,
            "best": rows.topk(3).values.log_softmax(2) + rows.argmax(2, keepdim=True),
        }


def path_for(name: str) -> Path:
    (FIXTURES / name).mkdir(parents=True, exist_ok=True)
    return FIXTURES / name / "model.onnx"


def export(
    name: str,
    model: Any,
    inputs: list[Inputs],
    outputs: list[str],
    axes: dict[int, str],
    **how: Any,
) -> None:
    """Exports a model at the first inputs, and records its outputs for the second."""
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_scale = tensor.dim() == 1 and key.endswith(("weight", "running_var"))
                spread = tensor[0].numel() ** -0.5 if tensor.dim() > 1 else 0.2
                tensor.copy_(torch.randn_like(tensor) * spread + is_scale)
    names = list(inputs[0])
    if how.get("dynamo"):
        how["dynamic_shapes"] = (tuple(axes for _ in names),)
    else:
        how |= {"dynamo": False, "dynamic_axes": dict.fromkeys(names, axes)}
    torch.onnx.export(
        Positional(model, names, outputs).eval(),
        tuple(torch.from_numpy(x) for x in inputs[0].values()),
        path_for(name),
        input_names=names,
        output_names=outputs,
        **how,
    )
    # These hold stack traces, with the paths of the machine.
    proto = onnx.load(path_for(name), load_external_data=False)
    for part in [proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.input]:
        part.ClearField("metadata_props")
    proto.graph.ClearField("value_info")
    onnx.save(proto, path_for(name))
    record(name, inputs[1])


def record(name: str, inputs: Inputs) -> None:
    options = ort.SessionOptions()
    # Its rewrites of quantized ops round otherwise than the file says.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path_for(name), options)
    for key, array in inputs.items():
        np.save(FIXTURES / name / f"in_{key}.npy", array)
    for info, array in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.save(FIXTURES / name / f"out_{info.name}.npy", array)


def floats(name: str, *shapes: tuple[int, ...]) -> list[Inputs]:
    return [{name: RANDOM.standard_normal(shape, dtype="f4")} for shape in shapes]


def padded_text(lengths: list[int]) -> Inputs:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype("i8")
    return {"input_ids": RANDOM.integers(1, 50, mask.shape) * mask, "attention_mask": mask}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs: list[Inputs]) -> None:
        self.rest = iter(inputs)

    def get_next(self) -> Inputs | None:
        return next(self.rest, None)


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    torch.manual_seed(0)
    batch, hidden = {0: "batch"}, ["last_hidden_state"]
    layer = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    layer["num_hidden_layers"] = 1
    text = [padded_text([5, 3]), padded_text([11, 4, 7])]
    sequence = batch | {1: "sequence"}
    bert = hf.BertConfig(vocab_size=50, max_position_embeddings=16, num_labels=5, **layer)
    export("bert-ner", hf.BertForTokenClassification(bert), text, ["logits"], sequence, dynamo=True)
    # Opset 13 spells out the norms, as MiniLM's published file does.
    bert._attn_implementation = "eager"
    export("minilm", hf.BertModel(bert), text, hidden, sequence, opset_version=13)

    widths = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    resnet = hf.ResNetConfig(num_labels=20, **widths)
    images = floats("pixel_values", (2, 3, 24, 24), (3, 3, 21, 30))
    image = batch | {2: "height", 3: "width"}
    export("resnet", hf.ResNetForImageClassification(resnet), images, ["logits"], image)
    vit = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **layer))
    squares = floats("pixel_values", (2, 3, 16, 16), (3, 3, 16, 16))
    export("vit", vit, squares, ["logits"], batch, opset_version=17)

    sizes = {"d_model": 16}
    for side in ["encoder", "decoder"]:
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    backbone = hf.ResNetConfig(out_features=["stage2"], **widths)
    detr = hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, num_queries=5, **sizes)
    )
    export("detr", detr, images, ["logits", "pred_boxes"], image, opset_version=17)
    whisper = hf.WhisperConfig(num_mel_bins=10, max_source_positions=12, **sizes)
    encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(whisper)
    export("whisper", encoder, floats("input_features", (1, 10, 24), (2, 10, 24)), hidden, batch)

    small = floats("pixel_values", (2, 3, 8, 8), (3, 3, 5, 10))
    export("other-ops", OtherOps(), small, ["image", "scores", "best"], image, opset_version=17)

    minilm = path_for("minilm")
    onnx.save(
        convert_float_to_float16(onnx.load(minilm), keep_io_types=True), path_for("minilm-f16")
    )
    quantization.quantize_dynamic(minilm, path_for("minilm-int8"), per_channel=True)
    four_bits = MatMulNBitsQuantizer(onnx.load(minilm), block_size=16, is_symmetric=False)
    four_bits.process()
    onnx.save(four_bits.model.model, path_for("minilm-int4"))
    for name in ["minilm-f16", "minilm-int8", "minilm-int4"]:
        record(name, text[1])
    static = path_for("resnet-int8")
    quantization.quantize_static(path_for("resnet"), static, Calibration(images), per_channel=True)
    record("resnet-int8", images[1])


if __name__ == "__main__":
    main()
