#!/usr/bin/env python3
"""Time how long graphs of 1,000 to 10,000 nodes take from text to a compiled plan."""

import argparse
import resource
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

HEAD = 'version = 1\n[inputs]\nx = "f32[1, 2]"\nslot = "u32[1]"\n'


def lines(count: int) -> str:
    ops = ["relu({})", "softmax({})", "{} + x", "matmul({}, w)"]
    nodes = "".join(f'n{i + 1} = "{ops[i % 4].format(f"n{i}")}"\n' for i in range(count))
    first = 'w = "tensor([[1, 0], [0, 1]])"\nn0 = "x"\n'
    return f'{HEAD}[nodes]\n{first}{nodes}[outputs]\ny = "n{count}"\n'


def repeat(count: int) -> str:
    block = '[blocks]\n"f(h, i)" = "softmax(h + x)"\n'
    return f'{HEAD}[outputs]\ny = "repeat({count // 2}, f, x)"\n{block}'


def scatters(count: int) -> str:
    block = '[blocks]\n"f(s, i)" = "scatter(s, x, slot)"\n'
    return f'{HEAD}[outputs]\ny = "gather(repeat({count}, f, state([1, 2])), slot)"\n{block}'


def ports(count: int) -> str:
    inputs = "".join(f'x{i} = "f32[1, 2]"\n' for i in range(count // 2))
    outputs = "".join(f'y{i} = "relu(x{i})"\n' for i in range(count // 2))
    return f"{HEAD}{inputs}[outputs]\n{outputs}"


def seconds(command: list[str]) -> float:
    """Processor time, which other work on the machine disturbs less than the clock's."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/strata-graph")
    parser.add_argument("--backend", default="cpu")
    args = parser.parse_args()
    shapes: list[Callable[[int], str]] = [lines, repeat, scatters, ports]
    counts = [1000, 2000, 5000, 10000]
    print("| ms for nodes: |", " | ".join(f"{count:,}" for count in counts), "|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.toml"
        command = [args.binary, "inspect", str(file), "--backend", args.backend]
        for shape in shapes:
            cells = []
            for count in counts:
                file.write_text(shape(count))
                cells.append(f"{1e3 * min(seconds(command) for _ in range(5)):.0f}")
            print(f"| {shape.__name__} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
