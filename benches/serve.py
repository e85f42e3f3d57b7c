#!/usr/bin/env python3
"""Measure `strata-graph serve` with many clients at once, each streaming one completion.

    benches/serve.py --clients 32 -- target/release/strata-graph serve model.gguf --sequences 32

Prompts are random token ids, so no prefix is reused. The decode rate is that of all the streams
together, from when the last has begun until the first has ended. It compares with `decode_tok_s`
of `strata-graph bench --sequences N`. The output rate is all new tokens over the whole time, with
the prompts. The percentiles are of the time to a stream's first token, and between its tokens.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

# Made once, since making one may read the system's certificates, which would be timed.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def arrivals(url: str, new_tokens: int, prompt: list[int]) -> list[float]:
    """When each token of one greedy completion came."""
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    data = json.dumps({**body, "stream": True, "ignore_eos": True}).encode()
    with OPENER.open(f"{url}/v1/completions", data) as stream:
        times = [time.perf_counter() for line in stream if b'"finish_reason":null' in line]
    if len(times) != new_tokens:
        raise SystemExit(f"a stream ended after {len(times)} of {new_tokens} tokens")
    return times


def percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"{name}_p{p}": 1e3 * ordered[len(ordered) * p // 100] for p in (50, 90, 99)}


def measure(url: str, args: argparse.Namespace) -> dict[str, float]:
    prompts = [random.choices(range(256), k=args.prompt_tokens) for _ in range(args.clients)]
    started = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as pool:
        streams = list(pool.map(partial(arrivals, url, args.new_tokens), prompts))
    begun, ended = max(times[0] for times in streams), min(times[-1] for times in streams)
    if ended <= begun:
        raise SystemExit("the streams never ran all at once; raise --sequences or --new-tokens")
    decoded = sum(begun < at <= ended for times in streams for at in times)
    total = max(times[-1] for times in streams) - started
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times)]
    return {
        "decode_tok_s": decoded / (ended - begun),
        "output_tok_s": args.clients * args.new_tokens / total,
        "total_s": total,
        **percentiles("first_token_ms", [times[0] - started for times in streams]),
        **percentiles("between_tokens_ms", gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="after one request to warm up")
    parser.add_argument("command", nargs="+", help="the server's, without a port")
    args = parser.parse_args()
    command = [*args.command, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline() if server.stdout else b""
            if not line:
                raise SystemExit("the server did not start")
            url = json.loads(line)["url"]
            arrivals(url, args.new_tokens, random.choices(range(256), k=args.prompt_tokens))
            runs = [measure(url, args) for _ in range(args.repeats)]
        finally:
            server.terminate()
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    print(json.dumps({"clients": args.clients, **medians}))


if __name__ == "__main__":
    main()
