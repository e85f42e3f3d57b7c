#!/usr/bin/env python3
"""Run the node tests of the `onnx` package, and print the table of ops for docs/onnx.md.

A test passes if every output is within the test's own tolerance, and is refused if the command
exits with an error about its input. Anything else is wrong, and fails this script.

Shapes, axes and the like are inputs in these tests, where a real model has constants. So a test
that is refused runs again with its integer inputs as constants, and then with all but its first.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

BAD_INPUT = 2
# The tests' own absolute tolerance of 1e-7 is less than one rounding of an f32 near 1.
ABSOLUTE = 1e-6


def as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def is_float(array: Any) -> bool:
    return "float" in array.dtype.name


def attempt(case: Any, constants: set[int], command: list[str], folder: Path) -> tuple[str, str]:
    """Runs a test with some inputs as constants, and returns its outcome and any message."""
    inputs, expected = ([as_array(x) for x in values] for values in case.data_sets[0])
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    # A test has the oldest opset with its op's present form, which for a few is before our first.
    for opset in model.opset_import:
        opset.version = max(opset.version, 7) if opset.domain == "" else opset.version
    flags = []
    for place, (info, array) in enumerate(zip(model.graph.input, inputs, strict=False)):
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OUSc":
            continue
        if place in constants:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
        else:
            np.save(folder / f"in{place}.npy", array.astype("f4" if is_float(array) else "i8"))
            flags += ["--input", f"{info.name}={folder}/in{place}.npy"]
    for place, info in enumerate(model.graph.output):
        flags += ["--output", f"{info.name}={folder}/out{place}.npy"]
    onnx.save(model, folder / "model.onnx")
    line = [*command, str(folder / "model.onnx"), *flags]
    result = subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode != 0:
        # The command withholds an output with a NaN, even where the test wants one.
        wants_nan = "holds NaN" in result.stderr and any(np.isnan(x).any() for x in expected)
        return "refused" if result.returncode == BAD_INPUT or wants_nan else "wrong", result.stderr
    for place, wanted in enumerate(expected):
        found = np.load(folder / f"out{place}.npy")
        # A 16-bit result has been rounded to that type at each step, and ours has not.
        narrow = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
        relative, absolute = (max(case.rtol, narrow), ABSOLUTE) if is_float(wanted) else (0, 0)
        wanted = wanted.astype("f8")
        if found.shape != wanted.shape or not np.allclose(found, wanted, relative, absolute):
            return "wrong", f"output {place} is {found!r}, not {wanted!r}"
    return "passed", ""


def run(case: Any, command: list[str], folder: Path) -> tuple[str, str]:
    inputs = [as_array(x) for x in case.data_sets[0][0]]
    arrays = {i for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    integers = {i for i in arrays if not is_float(inputs[i])}
    choices = [set(), integers - {0}, integers, arrays - {0}, arrays]
    for index, constants in enumerate(choices):
        if constants not in choices[:index]:
            outcome, message = attempt(case, constants, command, folder)
            if outcome != "refused" or "the op is not supported" in message:
                break
    return outcome, message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/strata-graph")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--filter", default="", help="a pattern for the tests' names")
    parser.add_argument("--verbose", action="store_true", help="say why each test was refused")
    args = parser.parse_args()
    command = [args.binary, "run", "--backend", args.backend]
    with warnings.catch_warnings(action="ignore"):
        cases = [x for x in collect_testcases() if re.search(args.filter, x.name)]

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    unsupported: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            ops = {node.op_type for node in case.model.graph.node}
            op = min(ops) if len(case.model.graph.node) == 1 else "several ops"
            is_skipped = ops & unsupported
            outcome, message = ("refused", "") if is_skipped else run(case, command, Path(folder))
            missing = re.findall(r"(\w+): the op is not supported", message)
            unsupported.update(missing)
            counts[op][outcome] += 1
            if outcome == "wrong" or (args.verbose and message and not missing):
                print(f"{outcome}: {case.name}: {message.strip()[:600]}", file=sys.stderr)

    claimed = [op for op in sorted(counts) if op not in unsupported]
    cells = [f"{op} | {counts[op]['passed']} | {counts[op]['refused'] or ''}" for op in claimed]
    rows = -(-len(cells) // 3)
    print("| op | pass | refused " * 3 + "|\n" + "|---" * 9 + "|")
    for row in range(rows):
        print("| " + " | ".join((cells[row::rows] + [" | | "])[:3]) + " |")
    print("\nNot supported: " + ", ".join(sorted(unsupported)) + ".")
    total = sum((counts[op] for op in claimed), Counter[str]())
    print(f"\nonnx {onnx.__version__}, {len(cases)} tests; of the supported ops: {dict(total)}")
    sys.exit(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    main()
