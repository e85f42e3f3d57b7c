#!/usr/bin/env python3
"""Look for slow spots: time decode for every block type, and a step of 1 to 512 rows.

    benches/sweep.py --backend cuda --peer LLAMA_BENCH --models llama-8b qwen3-30b-a3b

Each block type is timed beside llama.cpp in a dense model and an expert model, in which every
matrix but the router has that type. The dense one is llama-8b with a quarter of its layers and
vocabulary. The other is qwen3-30b-a3b with half of them, and 16 experts.
The rows are timed on MODELS.

Writes OUT.json and OUT.svg. A type that fails parity is not timed, and makes it exit with 1.
Needs matplotlib.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from compare import ROOT, model_file
from matplotlib import rcParams
from matplotlib.figure import Figure
from measure import Failure, run

sys.path.append(str(ROOT / "tools"))
import synth_gguf

TYPES = [name for name, (_, weights, _) in synth_gguf.TYPES.items() if weights > 1]
SHAPES = {
    "dense": replace(synth_gguf.MODELS["llama-8b"], layers=8, vocab=32064),
    "experts": replace(synth_gguf.MODELS["qwen3-30b-a3b"], layers=24, vocab=75968, experts=16),
}
ROWS = [1 << power for power in range(10)]


def prepare(shape: str, block_type: str, folder: Path, args: argparse.Namespace) -> Path | None:
    """Writes a model, and returns it if it passes parity, which also compiles its kernels."""
    path = folder / f"{shape}-{block_type}.gguf"
    model = replace(SHAPES[shape], block_type=block_type)
    synth_gguf.write(shape, model, str(path), model.layers, seed=0, mtp=False, is_lifelike=False)
    flags = ["--backend", args.backend, "--lengths", "1", "--max-new", "2", "--context", "128"]
    try:
        run([args.binary, "parity", str(path), *flags], args.timeout)
    except Failure as failure:
        print(f"error: {path.stem} fails parity: {failure}", file=sys.stderr)
        return None
    return path


def bench(path: Path, flags: list[str], args: argparse.Namespace) -> list[dict[str, Any]]:
    command = [args.binary, "bench", str(path), "--backend", args.backend, "--json", *flags]
    return [json.loads(line) for line in run(command, args.timeout)[0].splitlines()]


def decode_speeds(paths: list[Path], args: argparse.Namespace) -> list[list[float]]:
    """Returns our tokens per second and llama.cpp's, for each model."""
    flags = ["-p", "0", "-n", "128", "-r", "3"]
    ours = [bench(path, flags, args)[0]["decode_tok_s"] for path in paths]
    peer = [args.peer, "-m", ",".join(map(str, paths)), "-fa", "1", "-o", "json", *flags]
    tests = json.loads(run(peer, args.timeout)[0])
    if args.backend != "cpu" and not tests[0]["gpu_info"]:
        raise Failure("llama-bench found no GPU")
    return [[own, statistics.median(x["samples_ts"])] for own, x in zip(ours, tests, strict=True)]


def sweep_types(args: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    speeds: dict[str, dict[str, list[float]]] = {}
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = {x: pool.submit(prepare, shape, x, Path(folder), args) for x in args.types}
            paths = {name: path for name, job in jobs.items() if (path := job.result())}
            timed = decode_speeds(list(paths.values()), args) if paths else []
            speeds[shape] = dict(zip(paths, timed, strict=True))
        print(shape, speeds[shape], file=sys.stderr)
    return speeds


def step_times(model: str, args: argparse.Namespace) -> list[float]:
    """Returns the milliseconds of one step for each number of rows."""
    results = bench(model_file(model, args), ["-n", "0", "-p", ",".join(map(str, ROWS))], args)
    return [1e3 * result["prompt_tokens"] / result["prefill_tok_s"] for result in results]


def draw(results: dict[str, Any], path: Path) -> None:
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(11, 4), layout="constrained")
    types, rows = figure.subplots(1, 2, width_ratios=[2, 1])
    for side, (shape, speeds) in enumerate(results["decode_tok_s"].items()):
        places = [TYPES.index(name) + 0.4 * side - 0.2 for name in speeds]
        types.bar(places, [ours / theirs for ours, theirs in speeds.values()], 0.4, label=shape)
    types.set_xticks(range(len(TYPES)), TYPES, rotation=90)
    types.set(ylabel="decode speed, as a multiple of llama.cpp's")
    for model, times in results["step_ms"].items():
        rows.loglog(ROWS, times, marker="o", label=Path(model).name.removesuffix(".gguf"))
    rows.set(xlabel="rows", ylabel="milliseconds for a step")
    rows.set_xticks(ROWS, map(str, ROWS))
    for axes in (types, rows):
        axes.grid(axis="y", which="both", alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Creator": None, "Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backend", required=True)
    add("--peer", required=True, help="a llama-bench")
    add("--types", nargs="+", choices=TYPES, default=TYPES)
    add(
        "--models",
        nargs="+",
        default=["llama-8b", "qwen3-30b-a3b"],
        help="each a .gguf, or a name from tools/synth_gguf.py",
    )
    add("--layers", type=int, help="fewer layers in those models")
    add("--timeout", type=float, default=600, help="seconds for each process (default: 600)")
    add("--binary", default=str(ROOT / "target/release/strata-graph"))
    add("--model-dir", type=Path, default=ROOT / "target/bench-models", help="synthetic models")
    add("--out", type=Path, default=ROOT / "target/sweep", help="default: target/sweep")
    args = parser.parse_args()
    try:
        steps = {model: step_times(model, args) for model in args.models}
        print(steps, file=sys.stderr)
        speeds = sweep_types(args)
    except Failure as failure:
        sys.exit(f"error: {failure}")
    results = {"rows": ROWS, "step_ms": steps, "decode_tok_s": speeds}
    args.out.with_suffix(".json").write_text(json.dumps(results, indent=1))
    draw(results, args.out.with_suffix(".svg"))
    sys.exit(any(len(timed) < len(args.types) for timed in speeds.values()))


if __name__ == "__main__":
    main()
