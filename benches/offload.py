#!/usr/bin/env python3
"""Time a model that does not fit the card, beside llama.cpp's best settings in the same VRAM.

    benches/offload.py qwen3.8-flash-next --vram 16 --kv int8 --peer LLAMA_BATCHED_BENCH

strata-graph runs once for each backend, with its defaults. llama.cpp runs with several settings,
and each column takes the best of those that stayed under the cap. Prints a table, and exits with
1 if strata-graph fails, fails parity or exceeds the cap. Needs Linux and nvidia-smi.

--drafts and --long add a second table, which compares strata-graph with itself.

With --ram, both engines run in a control group of that size, and each starts with none of the file
in memory. That needs root, and a model on a real disk.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compare import ROOT, model_file, words
from cost import MIB, expert_bytes_by_layer, vocabulary
from measure import Failure, drop_pages, ram_limit, run
from report import markdown_table

DECODE = "decode"
# llama.cpp allocates a little more once it runs a long prompt, and more again with an expert cache.
MARGIN, CACHE_MARGIN = 256 * MIB, 128 * MIB
# Decode needs little scratch, which leaves more for experts.
DECODE_UBATCH = 512
# The prompt that a long one is compared with.
BASE_PROMPT = 8192


@dataclass
class Result:
    label: str
    # Tokens per second, for decode and for each length of prompt.
    speeds: dict[str, float]
    peak: int


@dataclass
class Change:
    """Our tokens per second with a feature or a load, and without it."""

    label: str
    speed: float
    base: float
    peak: int


def numbers(text: str) -> list[int]:
    return [number for number in map(int, text.split(",")) if number > 0]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .gguf, or a name from tools/synth_gguf.py")
    add("--vram", type=int, required=True, metavar="GIB", help="the cap for both engines")
    add("--ram", type=int, metavar="GIB", help="a cap on RAM too, with the file's pages in it")
    add("--peer", required=True, metavar="PATH", help="a llama-batched-bench with --moe-cache-mib")
    add("--backend", action="append", help="a backend of ours; repeatable (default: cuda)")
    add("--kv", choices=["f16", "int8"], default="f16", help="default: f16")
    add(
        "-p",
        "--prompts",
        type=numbers,
        default="64,512,8192",
        help="0 skips them; default: 64,512,8192",
    )
    add("-n", "--new", type=int, default=64, help="new tokens (default: 64)")
    add("-d", "--depth", type=int, default=8, help="tokens before decode (default: 8)")
    add("-r", "--repeats", type=int, default=2, help="default: 2")
    add("--drafts", choices=["greedy", "sampled"], help="also time such a reply with drafts")
    add("--long", type=int, metavar="TOKENS", help=f"also time this prompt beside {BASE_PROMPT}")
    add("--threads", type=int, help="for each engine in all (default: its best use of the cores)")
    add("--ubatch", type=numbers, default="4096,8192", help="the peer's; default: 4096,8192")
    shares = "none,0,0.2,0.4,0.6"
    add(
        "--cpu-share",
        default=shares,
        help=f"llama.cpp's --moe-cache-cpu-share values, or none for no cache (default: {shares})",
    )
    add("--layers", type=int, help="fewer layers in a synthetic model")
    add("--skip-parity", action="store_true", help="for tuning")
    add("--timeout", type=float, default=600, help="seconds for each process (default: 600)")
    add("--binary", default=str(ROOT / "target/release/strata-graph"))
    add("--model-dir", type=Path, default=ROOT / "target/bench-models", help="synthetic models")
    return parser.parse_args()


def run_on_gpu(command: list[str], args: argparse.Namespace) -> tuple[list[dict[str, Any]], int]:
    """Each line of JSON that the command printed, and its peak VRAM."""
    text, peaks = run(command, args.timeout, on_gpu=True)
    if not peaks.gpu:
        raise Failure(f"{command[0]} used no GPU that nvidia-smi shows")
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")], peaks.gpu


def announced(result: Result) -> Result:
    speeds = ", ".join(f"{name}: {speed:.1f}" for name, speed in result.speeds.items())
    print(f"{result.label}: {speeds}; peak {result.peak // MIB} MiB", file=sys.stderr, flush=True)
    return result


@dataclass
class Setup:
    """strata-graph with one model, backend and context."""

    path: Path
    backend: str
    context: int
    args: argparse.Namespace

    def command(self, name: str) -> list[str]:
        args = self.args
        flags = {"--backend": self.backend, "--vram": f"{args.vram}GiB", "--kv": args.kv}
        # The thread that feeds the GPU is not among those of our --threads.
        flags |= {"--threads": max(args.threads - 1, 1)} if args.threads else {}
        return [args.binary, name, str(self.path), *words(flags | {"--context": self.context})]

    def time(self, name: str, work: list[str]) -> tuple[list[dict[str, Any]], int]:
        if self.args.ram:
            drop_pages(self.path)
        return run_on_gpu([*self.command(name), *work, "--json"], self.args)

    def check_parity(self) -> None:
        if not self.args.skip_parity:
            run(self.command("parity"), self.args.timeout)
            print(f"our {self.backend}: parity passed", file=sys.stderr, flush=True)


def bench_setup(path: Path, backend: str, args: argparse.Namespace) -> Setup:
    return Setup(path, backend, max([*args.prompts, args.new]) + args.depth, args)


def ours(path: Path, backend: str, args: argparse.Namespace) -> Result:
    setup = bench_setup(path, backend, args)
    work = {"-p": ",".join(map(str, args.prompts)) or 0, "-n": args.new, "-d": args.depth}
    lines, peak = setup.time("bench", words(work | {"-r": args.repeats}))
    speeds = {str(line["prompt_tokens"]): line["prefill_tok_s"] for line in lines if args.prompts}
    result = announced(Result(f"our {backend}", speeds | {DECODE: lines[-1]["decode_tok_s"]}, peak))
    for line in lines:
        for phase in ("prefill", "decode"):
            if experts := line[f"{phase}_experts"]:
                print(f"  {phase} experts: {experts}", file=sys.stderr, flush=True)
    setup.check_parity()
    return result


def with_drafts(path: Path, backend: str, args: argparse.Namespace) -> Change:
    """Both runs decode their own reply, where the first table feeds random tokens."""
    setup = bench_setup(path, backend, args)
    work = words({"-p": 0, "-n": args.new, "-d": args.depth, "-r": args.repeats, "--seed": 0})
    work += ["--greedy"] if args.drafts == "greedy" else []
    [plain], plain_peak = setup.time("bench", [*work, "--draft", "none"])
    [drafted], peak = setup.time("bench", [*work, "--draft", "auto"])
    accepted = f"{drafted['accepted_tokens']} of {drafted['drafted_tokens']} accepted"
    label = f"{backend}, decode with drafts ({accepted}), beside none"
    return Change(label, drafted["decode_tok_s"], plain["decode_tok_s"], max(peak, plain_peak))


def with_long_prompt(path: Path, backend: str, args: argparse.Namespace) -> list[Change]:
    """Each prompt is the first of its process, so the time includes the growth of the KV cache."""
    setup = Setup(path, backend, max(args.long, BASE_PROMPT) + args.new, args)
    # The shorter reply would otherwise be the one that pauses for the KV cache to grow.
    reserved = ["--set", f"runtime.reserved_tokens={BASE_PROMPT + args.new}"]

    def reply(length: int) -> tuple[dict[str, Any], int]:
        with tempfile.NamedTemporaryFile("w") as file:
            print(
                *random.Random(0).choices(range(vocabulary(path)), k=length), file=file, flush=True
            )
            work = {"--tokens-file": file.name, "-n": args.new, "--draft": "none", "--seed": 0}
            [line], peak = setup.time("run", [*words(work), *reserved, "--ignore-eos"])
        return line, peak

    (base, base_peak), (long, peak) = reply(BASE_PROMPT), reply(args.long)
    setup.check_parity()
    lengths = f"{args.long:,} tokens, beside {BASE_PROMPT:,}"
    phases = {"prefill_tok_s": "a prompt of", "decode_tok_s": "decode after"}
    return [
        Change(f"{backend}, {phase} {lengths}", long[key], base[key], max(peak, base_peak))
        for key, phase in phases.items()
    ]


def our_changes(path: Path, backend: str, args: argparse.Namespace) -> Iterator[Change]:
    if args.drafts:
        yield with_drafts(path, backend, args)
    if args.long:
        yield from with_long_prompt(path, backend, args)


def peer(
    path: Path, settings: dict[str, object], prompts: list[int], new: int, args: argparse.Namespace
) -> Result:
    """One setting of llama.cpp. With no new tokens and one short prompt, it only finds the peak."""
    is_probe = prompts == [1] and not new
    kv = "q8_0" if args.kv == "int8" else "f16"
    flags = {"-m": path, "-fa": 1, "-ngl": 999, "-ctk": kv, "-ctv": kv, "-b": settings["-ub"]}
    flags |= {"-c": max([*args.prompts, args.depth]) + max(args.new, 4), "--output-format": "jsonl"}
    flags |= {"-t": args.threads or len(os.sched_getaffinity(0))}
    # Experts that do not fit RAM have to stay in their mapped file.
    flags |= {} if is_probe or args.ram else {"--load-mode": "none"}
    # The first run of each length warms up. Every run decodes a little, so that a probe's peak is
    # seen, and since llama.cpp prints invalid JSON for a speed of no tokens.
    runs = ",".join(["1"] * (args.repeats + 1))
    flags |= {"-npp": ",".join(map(str, prompts)), "-ntg": max(new, 4), "-npl": runs}
    if args.ram and not is_probe:
        drop_pages(path)
    lines, peak = run_on_gpu([args.peer, *words(flags | settings)], args)

    def median(key: str, prompt: int) -> float:
        return statistics.median([line[key] for line in lines if line["pp"] == prompt][1:])

    label = "llama.cpp " + " ".join(words(settings))
    if is_probe:
        return Result(label, {}, peak)
    if new:
        return announced(Result(label, {DECODE: median("speed_tg", prompts[0])}, peak))
    return announced(Result(label, {str(x): median("speed_pp", x) for x in prompts}, peak))


def spare_vram(path: Path, args: argparse.Namespace) -> dict[int, int]:
    """For each ubatch, the VRAM that llama.cpp leaves with all the experts in RAM."""
    layers = len(expert_bytes_by_layer(path))
    ubatches = {DECODE_UBATCH, *(args.ubatch if args.prompts else [])}
    probes = {x: peer(path, {"-ub": x, "-ncmoe": layers}, [1], 0, args) for x in ubatches}
    return {x: (args.vram << 30) - probe.peak - MARGIN for x, probe in probes.items()}


def peer_results(path: Path, spare: dict[int, int], args: argparse.Namespace) -> Iterator[Result]:
    layers = expert_bytes_by_layer(path)

    def within_cap(ubatch: int, room: int, prompts: list[int], new: int) -> Result:
        """With as few layers' experts in RAM as the cap allows."""
        fitting = (n for n in range(len(layers)) if sum(layers[n:]) <= room)
        for in_ram in range(next(fitting, len(layers)), len(layers) + 1):
            result = peer(path, {"-ub": ubatch, "-ncmoe": in_ram}, prompts, new, args)
            if result.peak <= args.vram << 30:
                break
        return result

    for ubatch in args.ubatch if args.prompts else []:
        if spare[ubatch] >= 0:
            yield within_cap(ubatch, spare[ubatch], args.prompts, 0)
    room = spare[DECODE_UBATCH] - CACHE_MARGIN
    for share in args.cpu_share.split(","):
        if share == "none":
            yield within_cap(DECODE_UBATCH, spare[DECODE_UBATCH], [args.depth], args.new)
            continue
        while room >= MIB:
            cache = {"--moe-cache-mib": room // MIB, "--moe-cache-cpu-share": share}
            settings = {"-ub": DECODE_UBATCH, "-ncmoe": len(layers)} | cache
            result = peer(path, settings, [args.depth], args.new, args)
            if (excess := result.peak - (args.vram << 30)) <= 0:
                yield result
                break
            room -= excess + MIB


def change_table(changes: list[Change]) -> str:
    def row(x: Change) -> list[str]:
        speed = f"{x.speed:,.1f} ({x.speed / x.base:.2f}x)"
        return [x.label, speed, f"{x.base:,.1f}", f"{x.peak // MIB:,}"]

    return markdown_table(["tokens/s", "ours", "beside", "peak VRAM, MiB"], list(map(row, changes)))


def table(own: list[Result], others: list[Result], columns: list[str]) -> str:
    header = ["tokens/s", *(x.label for x in own), "llama.cpp", "its best setting"]
    rows = []
    for column in columns:
        timed = [x for x in others if column in x.speeds]
        if not timed:
            raise Failure(f"no setting of llama.cpp timed {column} within the cap")
        speed, label = max((x.speeds[column], x.label) for x in timed)
        cells = [f"{x.speeds[column]:,.1f} ({x.speeds[column] / speed:.2f}x)" for x in own]
        name = column if column == DECODE else f"prompt of {column}"
        rows.append([name, *cells, f"{speed:,.1f}", f"`{label.removeprefix('llama.cpp ')}`"])
    rows.append(["peak VRAM, MiB", *(f"{x.peak // MIB:,}" for x in own), "", ""])
    return markdown_table(header, rows)


def main() -> int:
    args = arguments()
    cap = args.vram << 30
    try:
        path = model_file(args.model, args)
        spare = spare_vram(path, args)
        with ram_limit(args.ram << 30) if args.ram else nullcontext():
            backends = args.backend or ["cuda"]
            own = [ours(path, backend, args) for backend in backends]
            others = [x for x in peer_results(path, spare, args) if x.peak <= cap]
            print(table(own, others, [DECODE, *map(str, args.prompts)]), flush=True)
            changes = [x for backend in backends for x in our_changes(path, backend, args)]
        if changes:
            print("\n" + change_table(changes))
    except (Failure, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return int(max([x.peak for x in own] + [x.peak for x in changes]) > cap)


if __name__ == "__main__":
    sys.exit(main())
