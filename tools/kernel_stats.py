#!/usr/bin/env python3
"""Build real models' kernels with the vendors' compilers, and list the hot ones that spill.

It fails if one does. It needs no GPU, but the compilers that .ci/run installs and names in
ROCM_PATH, CUDA_PATH and STRATA_TEST_INTEL.
With --write it also puts a table for each card at the end of a Markdown file.

    kernel_stats.py target/debug/strata-graph [--cards a770 b70] [--every] [--write FILE]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import synth_gguf
from vendor_compilers import CARDS, Card, Usage, measure

MODELS = ("llama-8b", "gpt-oss-20b", "qwen3.8-flash-next")
# Every kind of layer, and both weight types of a mix, are among the first four.
LAYERS = 4
CONTEXT = 131_072
STEPS = {"decode": 1, "16 tokens": 16, "prefill": 2048}
KV_TYPES = ("f16", "int8")
# They belong to a hot kernel's launch, but only rearrange its input or its output.
HELPERS = ("prepare", "round", "group", "gemm_join", "attention_join")
TABLES_HEADING = "## The tables"


@dataclass(frozen=True)
class Shader:
    model: str
    step: str
    kv: str
    template: str
    kernel: str
    flops: float
    source: str
    flags: str
    threads: int
    launch_bytes: int

    def __str__(self) -> str:
        return f"{self.template} of '{self.kernel}' ({self.model}, {self.step}, {self.kv} KV)"

    @property
    def is_hot(self) -> bool:
        return self.flops > 0 and self.template not in HELPERS

    @property
    def kind(self) -> Hashable:
        """What it shares with the shaders for which it may stand in."""
        if self.template.startswith(("matvec", "gemm")):
            words = self.kernel.split()
            has_experts = words[0] == "expert"
            has_several_types = len(words) - has_experts > 2
            return (self.model, self.template, has_experts, has_several_types)
        return self.source


def shaders_of(binary: str, card: Card, folder: Path) -> Iterator[Shader]:
    for model in MODELS:
        for step, tokens in STEPS.items():
            for kv in KV_TYPES:
                command = [binary, "inspect", str(folder / f"{model}.gguf"), "--backend", "cpu"]
                command += ["--context", str(CONTEXT), "--kv", kv, "--tokens", str(tokens)]
                command += ["--kernel", "all", "--language", card.language, "--target", card.target]
                for line in subprocess.check_output(command, text=True).splitlines():
                    fields = json.loads(line)
                    del fields["launch"]
                    yield Shader(model, step, kv, template=fields.pop("name"), **fields)


def chosen(shaders: list[Shader], every: bool) -> list[Shader]:
    """The heaviest hot shader of each kind, or with `every` all distinct ones, in their order."""
    kept: dict[Hashable, Shader] = {}
    for shader in sorted(shaders, key=lambda shader: -shader.flops):
        if every or shader.is_hot:
            kept.setdefault(shader.source if every else shader.kind, shader)
    return sorted(kept.values(), key=shaders.index)


def table(name: str, usages: dict[Shader, Usage]) -> str:
    """The heaviest launch of each hot template, for each model and step."""
    heaviest: dict[tuple[str, ...], Shader] = {}
    for shader in usages:
        key = (shader.model, shader.step, shader.template)
        if shader.is_hot and shader.flops > heaviest.setdefault(key, shader).flops:
            heaviest[key] = shader
    lines = [f"### {name}", ""]
    lines.append(
        "| model | step | kernel | threads | registers | local memory | occupancy | useful |"
    )
    lines.append("|---|---|---|--:|--:|--:|--:|---|")
    for shader in heaviest.values():
        usage = usages[shader]
        local_bytes = usage.local_bytes + shader.launch_bytes
        occupancy = CARDS[name].occupancy(shader.threads, usage.registers, local_bytes)
        spill = f", and {usage.spilled_bytes} bytes spilled" if usage.spilled_bytes else ""
        share = usage.useful / usage.instructions
        cells = [
            shader.model,
            shader.step,
            f"`{shader.template}`: {shader.kernel}",
            str(shader.threads),
        ]
        cells += [f"{usage.registers}{spill}", f"{local_bytes / 1024:.1f} KiB", f"{occupancy:.0%}"]
        cells.append(f"{share:.0%}: {usage.useful} {usage.useful_kind} in {usage.instructions}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", help="strata-graph")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--every", action="store_true", help="also cold kernels, and similar ones")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the compilers' results")
    parser.add_argument("--write", type=Path, help=f"replace what follows '{TABLES_HEADING}' here")
    args = parser.parse_args()
    tables = []
    spills = []
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor() as pool:
        folder = Path(temporary)
        for model in MODELS:
            path = str(folder / f"{model}.gguf")
            shape = synth_gguf.MODELS[model]
            synth_gguf.write(model, shape, path, LAYERS, 0, False, False, hollow=True)
        cache = args.cache or folder
        jobs = {}
        for name in args.cards:
            shaders = chosen(list(shaders_of(args.binary, CARDS[name], folder)), args.every)
            jobs[name] = {x: pool.submit(measure, name, x.source, x.flags, cache) for x in shaders}
        for name, futures in jobs.items():
            usages = {shader: future.result() for shader, future in futures.items()}
            print(f"{name}: {len(usages)} kernels compile", flush=True)
            tables.append(table(name, usages))
            for shader, usage in usages.items():
                if shader.is_hot and usage.spilled_bytes:
                    spills.append(f"{name}: {shader} spills {usage.spilled_bytes} bytes")
    if args.write:
        introduction = args.write.read_text().split(TABLES_HEADING)[0]
        args.write.write_text("\n".join([f"{introduction}{TABLES_HEADING}\n", *tables]))
    if spills:
        sys.exit("\n".join(["error: these hot kernels spill registers:", *spills]))


if __name__ == "__main__":
    main()
