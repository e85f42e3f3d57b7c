#!/usr/bin/env python3
"""Check that a long answer holds: eager against graph, and both against transformers in f32.

    benches/long_run.py MODEL_FOLDER --backend wgpu --tokens 8000

Exits with 1 unless the two modes agree to the bit, and the mean KL divergence over the last
positions is under 1e-3 and has not grown. Needs torch and transformers, and room for two files
of logits in the temporary folder.
"""

import argparse
import filecmp
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent
PROMPT = "Write a long story about a lighthouse keeper."
SPAN = 500
BOUND = 1e-3
GROWTH = 3
NEGLIGIBLE = 1e-5


def generate(args: argparse.Namespace, logits: Path) -> dict[str, Any]:
    command = [args.binary, "run", args.model, "--backend", args.backend, "--mode", logits.stem]
    command += ["--prompt", PROMPT, "--max-new", args.tokens, "--ignore-eos", "--json"]
    command += ["--temperature", 0.8, "--seed", 1, "--logits-out", logits]
    command += ["--threads", args.threads] if args.threads else []
    return json.loads(subprocess.check_output(list(map(str, command)), stdin=subprocess.DEVNULL))


def divergences(model: Path, run: dict[str, Any], logits: Path) -> list[float]:
    """The mean KL over the first and the last `SPAN` generated tokens."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    judge: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = torch.tensor([run["prompt_tokens"] + run["tokens"][:-1]], device=device)
    with torch.no_grad():
        expected = judge.to(device)(ids).logits[0, -len(run["tokens"]) :]
    found = np.load(logits, mmap_mode="r")
    means = []
    for span in (slice(None, SPAN), slice(-SPAN, None)):
        p = expected[span].double().log_softmax(-1)
        q = torch.tensor(found[span], device=device).double().log_softmax(-1)
        means.append(float((p.exp() * (p - q)).sum(-1).mean()))
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/strata-graph")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--threads", type=int, help="for each of the two runs, which overlap")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        eager, graph = Path(folder, "eager.npy"), Path(folder, "graph.npy")
        _, run = pool.map(lambda logits: generate(args, logits), (eager, graph))
        same = filecmp.cmp(eager, graph, shallow=False)
        first, last = divergences(args.model, run, graph)
    holds = same and last < BOUND and (last <= GROWTH * first or last < NEGLIGIBLE)
    result = {"backend": run["backend"], "tokens": len(run["tokens"]), "same_bits": same}
    print(json.dumps(result | {"first_kl": first, "last_kl": last, "holds": holds}))
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
