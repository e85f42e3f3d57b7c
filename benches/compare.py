#!/usr/bin/env python3
"""Time strata-graph and llama.cpp in turn on the same files, and check parity and memory.

    benches/compare.py llama-8b qwen3-0.6b --backend wgpu --peer vulkan=PATH --peer cuda=PATH
    benches/compare.py smollm2-360m --backend cpu --peer cpu=PATH -p 256 -n 32 --threads 2

Writes OUT.md, OUT.json and OUT.svg after every result. Exits with 1 if a configuration fails,
or if strata-graph fails parity or exceeds its memory bound. Needs Linux, and numpy to make models.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import report
from cost import Cost, read_cost
from measure import Failure, run
from report import OURS, PEER, PHASES, Row

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = (
    "prompt",
    "new",
    "depth",
    "repeats",
    "sequences",
    "threads",
    "layers",
    "bandwidth",
    "tflops",
)


def peer(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, found {text!r}")
    return name, path


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a .gguf, or a name from tools/synth_gguf.py")
    add("--backend", action="append", default=[], help="a backend of ours to time; repeatable")
    add("--mode", choices=["auto", "graph", "eager"], default="graph", help="default: graph")
    add("--eager", action="store_true", help="also time eager mode, and compare with it")
    add(
        "--peer",
        action="append",
        default=[],
        type=peer,
        metavar="NAME=PATH",
        help="a llama-bench; repeatable. A name that starts with cpu runs without the GPU",
    )
    add("-p", "--prompt", type=int, default=4096, help="prompt tokens (default: 4096)")
    add("-n", "--new", type=int, default=128, help="new tokens (default: 128)")
    add("-d", "--depth", type=int, default=0, help="tokens already in the context (default: 0)")
    add(
        "--sequences",
        type=int,
        default=1,
        help="decode this many at once, with -p 0 and -d. The peer is then the "
        "llama-batched-bench beside each llama-bench",
    )
    add("-r", "--repeats", type=int, default=3, help="default: 3")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all")
    add("--layers", type=int, help="fewer layers in the synthetic models")
    add("--bandwidth", type=float, metavar="TB/S", help="the device's ceiling for decode")
    add("--tflops", type=float, help="the device's ceiling for prefill")
    add("--skip-parity", action="store_true", help="for tuning: rows are marked unchecked")
    add("--timeout", type=float, default=600, help="seconds for each process (default: 600)")
    add("--binary", default=str(ROOT / "target/release/strata-graph"))
    add("--model-dir", type=Path, default=ROOT / "target/bench-models", help="synthetic models")
    add("--out", type=Path, default=ROOT / "target/compare", help="default: target/compare")
    args = parser.parse_args()
    if not args.backend and not args.peer:
        parser.error("nothing to time: give --backend or --peer")
    if args.sequences > 1 and (args.prompt or not args.depth):
        parser.error("--sequences times decode alone: give -p 0, and the prompts' length as -d")
    return args


def model_file(model: str, args: argparse.Namespace) -> Path:
    if model.lower().endswith(".gguf"):
        return Path(model)
    path = args.model_dir / (f"{model}-{args.layers}l.gguf" if args.layers else f"{model}.gguf")
    if not path.exists():
        args.model_dir.mkdir(parents=True, exist_ok=True)
        # The file has its full size from the start, so an interrupted one would look complete.
        partial = path.with_suffix(".partial")
        name = model.removesuffix("-lifelike").removesuffix("-mtp")
        synth = [sys.executable, str(ROOT / "tools/synth_gguf.py"), name, str(partial)]
        synth += ["-" + model.removeprefix(name)] if name != model else []
        run(synth + (["--layers", str(args.layers)] if args.layers else []), args.timeout)
        partial.rename(path)
    return path


def words(flags: dict[str, Any]) -> list[str]:
    return [str(word) for pair in flags.items() for word in pair]


def workload(args: argparse.Namespace) -> list[str]:
    """The flags that both engines spell alike."""
    sizes = {"-p": args.prompt, "-n": args.new, "-d": args.depth, "-r": args.repeats}
    return words(sizes | {"--threads": args.threads})


def our_speed(row: Row) -> dict[str, float]:
    ran = row.output["backend"], row.output["mode"]
    if row.backend not in ("auto", ran[0]) or row.mode not in ("auto", ran[1]):
        raise Failure(f"ran as {' '.join(ran)}")
    row.backend, row.mode = ran
    return {phase: speed for phase in PHASES if (speed := row.output[f"{phase}_tok_s"])}


def peer_speed(row: Row) -> dict[str, float]:
    # A llama-bench that finds no GPU carries on with the CPU, which would flatter our ratios.
    if row.on_gpu and not all(test["gpu_info"] for test in row.output):
        raise Failure("llama-bench found no GPU")
    return {
        "decode" if test["n_gen"] else "prefill": statistics.median(test["samples_ts"])
        for test in row.output
    }


def batched_speed(row: Row) -> dict[str, float]:
    if row.on_gpu and not row.peaks.gpu:
        raise Failure("llama-batched-bench used no GPU that nvidia-smi shows")
    _warm_up, *runs = row.output
    return {"decode": statistics.median(test["speed_tg"] for test in runs)}


def timed(row: Row, args: argparse.Namespace) -> Row:
    try:
        text, row.peaks = run(row.command, args.timeout, row.on_gpu)
        if row.engine == PEER and args.sequences > 1:
            row.output = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
            row.speed = batched_speed(row)
        else:
            row.output = json.loads(text)
            row.speed = our_speed(row) if row.engine == OURS else peer_speed(row)
    except Failure as failure:
        row.error = str(failure)
    except (ValueError, KeyError, TypeError) as error:
        row.error = f"unexpected output: {error!r}"
    return row


def parity_flags(args: argparse.Namespace) -> list[str]:
    """By itself, parity checks one sequence of two chunks."""
    lengths = ",".join([str(args.depth + args.prompt)] * args.sequences)
    return ["--threads", str(args.threads)] + (["--lengths", lengths] if args.depth else [])


def our_rows(path: Path, backend: str, args: argparse.Namespace) -> Iterator[Row]:
    target = [str(path), "--backend", backend]
    verdict, complaint = "unchecked", ""
    for mode in dict.fromkeys([args.mode, "eager"] if args.eager else [args.mode]):
        command = [args.binary, "bench", *target, "--mode", mode, *workload(args), "--json"]
        command += ["--sequences", str(args.sequences)]
        row = timed(Row(path.stem, OURS, backend, mode, command=command), args)
        # One run of parity covers both modes.
        if row.speed and verdict == "unchecked" and not args.skip_parity:
            try:
                run([args.binary, "parity", *target, *parity_flags(args)], args.timeout)
                verdict = "passed"
            except Failure as failure:
                verdict, complaint = "failed", f"parity: {failure}"
        if row.speed:
            row.parity, row.error = verdict, complaint
        yield row


def peer_command(program: str, path: Path, args: argparse.Namespace) -> list[str]:
    common = ["-m", str(path), "-fa", "1", "-ub", "2048"]
    if args.sequences == 1:
        return [program, *common, *workload(args), "-o", "json"]
    flags = {
        "-c": args.sequences * (args.depth + args.new),
        "-npp": args.depth,
        "-ntg": args.new,
        "-npl": ",".join([str(args.sequences)] * (args.repeats + 1)),
        "--threads": args.threads,
        "--output-format": "jsonl",
    }
    return [str(Path(program).with_name("llama-batched-bench")), *common, *words(flags)]


def model_rows(path: Path, args: argparse.Namespace) -> Iterator[Row]:
    for backend in args.backend:
        yield from our_rows(path, backend, args)
    for name, program in args.peer:
        row = Row(path.stem, PEER, name)
        row.command = peer_command(program, path, args)
        row.command += [] if row.on_gpu else ["-ngl", "0", "-dev", "none"]
        yield timed(row, args)


def ceiling(row: Row, cost: Cost, args: argparse.Namespace) -> dict[str, float]:
    names = args.backend + [name for name, _ in args.peer]
    # The figures describe one device: the GPU, when the run uses one.
    if not row.on_gpu and any(map(report.is_gpu, names)):
        return {}
    # Sequences choose different experts, so a batch reads more than this and has no fixed ceiling.
    bandwidth = args.bandwidth if args.sequences == 1 else None
    rates = {
        "decode": (bandwidth, cost.decode_bytes),
        "prefill": (args.tflops, cost.prefill_flops),
    }
    return {phase: 1e12 * rate / work for phase, (rate, work) in rates.items() if rate}


def announce(row: Row, seconds: float) -> None:
    parts = [f"{phase} {report.speed_text(row, phase)}" for phase in PHASES]
    parts += [f"parity {row.parity}"] if row.parity else []
    print(f"[{seconds:4.0f} s] {row.model}, {row.label}: {', '.join(parts)}", file=sys.stderr)
    if row.error:
        print("    " + row.error.replace("\n", "\n    "), file=sys.stderr)


def main() -> int:
    args, start = arguments(), time.monotonic()
    settings: dict[str, Any] = {name: getattr(args, name) for name in SETTINGS}
    rows: list[Row] = []
    failed = False
    for model in args.models:
        try:
            path = model_file(model, args)
            cost = read_cost(path)
        except (Failure, OSError, ValueError) as error:
            print(f"error: skipping {model}: {error}", file=sys.stderr)
            failed = True
            continue
        for row in model_rows(path, args):
            tokens = args.sequences * (args.depth + args.prompt + args.new)
            row.memory_bound = cost.memory_bound(tokens)
            row.ceiling = ceiling(row, cost, args)
            failed |= bool(row.error) or (row.engine == OURS and row.over_bound)
            rows.append(row)
            announce(row, time.monotonic() - start)
            report.write(args.out, rows, settings)
    if rows:
        print(report.markdown(rows, settings), end="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
