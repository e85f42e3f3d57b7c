#!/usr/bin/env python3
"""Time ResNet-50, ViT-base and MiniLM beside onnxruntime on the CPU and eager PyTorch on the GPU.

The models have their real shapes and random weights, and are exported on the spot, so nothing is
downloaded. Everything is f32, with TF32 off. A time is the median for one run with its inputs
already on the device. Our outputs are compared with those of the engine beside us.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from transformers import (
    BertConfig,
    BertModel,
    ResNetConfig,
    ResNetForImageClassification,
    ViTConfig,
    ViTForImageClassification,
)

MODELS = ["resnet", "vit", "minilm"]
TOKENS = 128
# The largest relative error allowed in any row of an output.
TOLERANCE = 1e-3
Inputs = dict[str, Any]


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)[0]


def build(name: str) -> Any:
    torch.manual_seed(0)
    if name == "resnet":
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    elif name == "vit":
        model = ViTForImageClassification(ViTConfig(num_labels=1000))
    else:
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model = BertModel(BertConfig(**sizes), add_pooling_layer=False)
    # Biases start as zeros, which an exporter would leave out.
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_(std=0.02)
    return FirstOutput(model).eval()


def inputs_for(name: str, batch: int) -> Inputs:
    random = np.random.default_rng(batch)
    if name != "minilm":
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), dtype="f4")}
    mask = (np.arange(TOKENS) < random.integers(TOKENS // 2, TOKENS, (batch, 1))).astype("i8")
    return {"input_ids": random.integers(1, 30000, mask.shape) * mask, "attention_mask": mask}


def export(name: str, path: Path) -> None:
    torch.set_num_threads(1)
    inputs = inputs_for(name, 2)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            build(name),
            tuple(torch.from_numpy(x) for x in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={key: {0: "batch"} for key in inputs},
            opset_version=17,
            dynamo=False,
        )


def prepare(name: str, path: Path, binary: str, backends: list[str], batches: list[int]) -> None:
    """Exports a model, and has its GPU kernels compiled and checked, which later runs reuse."""
    if not path.exists():
        export(name, path)
    command = [binary, "bench", str(path), "--repeats", "1", "--backend"]
    lines = [[*command, gpu, "--size", f"batch={n}"] for gpu in backends for n in batches]
    for process in [subprocess.Popen(line, stdout=subprocess.DEVNULL) for line in lines]:
        process.wait()


def timed(run: Callable[[], Any], seconds: float) -> tuple[float, int, Any]:
    """Returns the median milliseconds after a run to warm up, the number of runs, and a result."""
    result = run()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times), len(times), result


def onnxruntime_runner(path: Path, threads: int) -> Callable[[Inputs], Callable[[], Any]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise its idle threads would spin while ours are timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: lambda: session.run(None, inputs)[0]


def pytorch_runner(model: Any) -> Callable[[Inputs], Callable[[], Any]]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    def for_inputs(inputs: Inputs) -> Callable[[], Any]:
        on_gpu = [torch.from_numpy(x).cuda() for x in inputs.values()]

        def run() -> Any:
            with torch.inference_mode():
                result = model(*on_gpu)
            torch.cuda.synchronize()
            return result

        return run

    return for_inputs


def ours(command: list[str], path: Path, inputs: Inputs, runs: int) -> tuple[float, Any]:
    output = path.with_name("output.npy")
    flags = [str(path), "--json", "--repeats", str(runs), "--output", f"output={output}"]
    for key, array in inputs.items():
        np.save(path.with_name(f"{key}.npy"), array)
        flags += ["--input", f"{key}={path.with_name(key)}.npy"]
    report = subprocess.run(command + flags, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(report)["run_ms"], np.load(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/strata-graph")
    default = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    parser.add_argument("--backends", nargs="+", default=default)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each case")
    parser.add_argument("--keep", type=Path, help="a folder in which exports are kept and reused")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / f"{name}.onnx" for name in args.models}
        with multiprocessing.get_context("fork").Pool(len(paths)) as pool:
            gpus = [backend for backend in args.backends if backend != "cpu"]
            jobs = [(name, path, args.binary, gpus, args.batches) for name, path in paths.items()]
            prepared = pool.starmap_async(prepare, jobs)
            models = {name: build(name).cuda() for name in paths if gpus}
            prepared.get()

        print("| model | batch | backend | ours, ms | beside | theirs, ms | speedup | error |")
        print("|---" * 8 + "|", flush=True)
        worst = 0.0
        for backend in args.backends:
            command = [args.binary, "bench", "--backend", backend]
            command += ["--threads", str(args.threads)] if backend == "cpu" else []
            for name, path in paths.items():
                if backend == "cpu":
                    peer, runner = "onnxruntime", onnxruntime_runner(path, args.threads)
                else:
                    peer, runner = "PyTorch", pytorch_runner(models[name])
                for batch in args.batches:
                    inputs = inputs_for(name, batch)
                    theirs, runs, expected = timed(runner(inputs), args.seconds)
                    own, found = ours(command, path, inputs, min(runs, 100))
                    expected = torch.as_tensor(expected).cpu().numpy()
                    norms = np.linalg.norm([found - expected, expected], axis=-1)
                    error = float(np.nan_to_num(norms[0] / norms[1], nan=np.inf).max())
                    worst = max(worst, error)
                    print(
                        f"| {name} | {batch} | {backend} | {own:.2f} | {peer} | {theirs:.2f} "
                        f"| {theirs / own:.2f} | {error:.0e} |",
                        flush=True,
                    )
    print(f"\nThe outputs {'agree' if worst < TOLERANCE else 'DIFFER'}: at worst by {worst:.0e}.")
    sys.exit(worst >= TOLERANCE)


if __name__ == "__main__":
    main()
