#!/usr/bin/env python3
"""Time a whole process that loads a model and gives one token, beside llama.cpp's.

    benches/first_token.py MODEL.gguf --backend cuda --peer LLAMA_BENCH

Each engine runs once untimed, which warms the page cache and its own caches.
"""

import argparse
import statistics
import sys
import tempfile
import time

from compare import ROOT
from measure import Failure, run

PROMPT_TOKENS = 16


def seconds(command: list[str]) -> float:
    start = time.monotonic()
    run(command, timeout=600)
    return time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--peer", required=True, help="a llama-bench")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    parser.add_argument("--binary", default=str(ROOT / "target/release/strata-graph"))
    args = parser.parse_args()

    with tempfile.NamedTemporaryFile("w") as ids:
        print(*range(1, PROMPT_TOKENS + 1), file=ids, flush=True)
        ours = [args.binary, "run", args.model, "--backend", args.backend, "--greedy"]
        ours += ["--tokens-file", ids.name, "--max-new", "1"]
        peer = [args.peer, "-m", args.model, "-fa", "1", "-p", str(PROMPT_TOKENS), "-n", "0"]
        peer += ["-r", "1", "--no-warmup"]
        for name, command in {"strata-graph": ours, "llama.cpp": peer}.items():
            try:
                first, *later = (seconds(command) for _ in range(args.repeats + 1))
            except Failure as failure:
                print(f"error: {name}: {failure}", file=sys.stderr)
                return 1
            print(f"{name}: {statistics.median(later):.2f} s (the first run took {first:.2f} s)")
    return 0


if __name__ == "__main__":
    sys.exit(main())
