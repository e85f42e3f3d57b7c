#!/usr/bin/env python3
"""Time the encoding of an image, beside llama.cpp's.

    benches/encode_image.py MODEL.gguf MMPROJ.gguf IMAGE --backend cuda --peer LLAMA_MTMD_CLI

Both figures leave out loading and preprocessing. llama-mtmd-cli encodes an image once in a process,
after a warm-up of its own, so it is started once for each run. Its figure is the sum of the times
that it logs.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys

from compare import ROOT
from measure import Failure, run

TIMEOUT_SECONDS = 1800
PEER_TIME = re.compile(r"(?:batch encoding done|slice encoded) in (\d+) ms")


def peer_milliseconds(command: list[str]) -> int:
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
    )
    times = PEER_TIME.findall(result.stdout + result.stderr)
    if result.returncode != 0 or not times:
        raise Failure(f"llama.cpp logged no time for the image: {result.stderr[-500:]}")
    return sum(map(int, times))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("image")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--peer", required=True, help="a llama-mtmd-cli")
    parser.add_argument("-t", "--threads", help="the CPU threads of both engines")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    parser.add_argument("--binary", default=str(ROOT / "target/release/strata-graph"))
    args = parser.parse_args()

    shared = ["-m", args.model, "--mmproj", args.mmproj, "--image", args.image]
    shared += ["-t", args.threads] if args.threads else []
    ours = [args.binary, "bench", *shared, "--backend", args.backend, "--json"]
    peer = [args.peer, *shared, "-p", "Describe this image.", "-n", "1"]
    peer += ["-ngl", "0", "--no-mmproj-offload"] if args.backend == "cpu" else []
    try:
        result = json.loads(run([*ours, "-r", str(args.repeats)], TIMEOUT_SECONDS)[0])
        theirs = statistics.median(peer_milliseconds(peer) for _ in range(args.repeats))
    except (Failure, OSError, subprocess.TimeoutExpired) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    print(f"{result['device']}: {result['image_tokens']} tokens in {result['tiles']} tiles")
    print(f"strata-graph: {result['tower_ms']:.0f} ms")
    print(f"llama.cpp: {theirs:.0f} ms")
    print(f"speed-up: {theirs / result['tower_ms']:.2f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
