#!/usr/bin/env python3
"""Start `strata-graph serve`, and measure it with many clients that each stream one completion.

    benches/serve.py --clients 32 -- target/release/strata-graph serve model.gguf --sequences 32

Prompts are random token ids, so no prefix is reused. Each figure is the median over the repeats.

The output rate is all new tokens over the whole time, with the prompts. The decode rate is that of
all the streams together, from when the last has begun until the first has ended, and is left out if
they never ran all at once. It compares with `decode_tok_s` of `strata-graph bench --sequences N`.
The percentiles are of the time to a stream's first token, and between its tokens. The latter
includes the steps that also read other clients' prompts.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import time
from itertools import pairwise
from urllib.parse import urlsplit

from measure import Failure

# Only an event with a token has this.
TOKEN_MARK = b'"finish_reason":null'


async def arrivals(url: str, args: argparse.Namespace) -> list[float]:
    """When each token of one greedy completion came.

    It reads the socket itself, since an HTTP library takes longer for a token than a GPU does.
    """
    prompt = random.choices(range(256), k=args.prompt_tokens)
    request = {"prompt": prompt, "max_tokens": args.new_tokens, "temperature": 0}
    body = json.dumps({**request, "stream": True, "ignore_eos": True})
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    # A reply in HTTP/1.0 has no chunks, and ends with the connection.
    head = f"POST /v1/completions HTTP/1.0\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
    times: list[float] = []
    lines = rest = b""
    while data := await reader.read(1 << 16):
        lines, _, rest = (rest + data).rpartition(b"\n")
        times += [time.perf_counter()] * lines.count(TOKEN_MARK)
    writer.close()
    if len(times) != args.new_tokens:
        last_words = (rest or lines).decode(errors="replace").strip()
        hint = "; is the server's --context too short?" if '"length"' in last_words else ""
        ending = hint or f" with: {last_words}"
        raise Failure(f"a stream ended after {len(times)} tokens{ending}")
    return times


def percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"{name}_p{p}": 1e3 * ordered[len(ordered) * p // 100] for p in (50, 90, 99) if ordered}


async def measure(url: str, args: argparse.Namespace) -> dict[str, float]:
    started = time.perf_counter()
    streams = await asyncio.gather(*(arrivals(url, args) for _ in range(args.clients)))
    begun, ended = max(times[0] for times in streams), min(times[-1] for times in streams)
    decoded = sum(begun < at <= ended for times in streams for at in times)
    total = max(times[-1] for times in streams) - started
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times)]
    return {
        **({"decode_tok_s": decoded / (ended - begun)} if decoded else {}),
        "output_tok_s": args.clients * args.new_tokens / total,
        "total_s": total,
        **percentiles("first_token_ms", [times[0] - started for times in streams]),
        **percentiles("between_tokens_ms", gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--clients", type=int, default=32, help="default: 32")
    add("--prompt-tokens", type=int, default=128, help="default: 128")
    add("--new-tokens", type=int, default=128, help="default: 128")
    add("--repeats", type=int, default=3, help="after one request to warm up (default: 3)")
    add("command", nargs="+", help="the server's command, without a port")
    args = parser.parse_args()
    command = [*args.command, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline() if server.stdout else b""
            if not line:
                raise Failure("the server did not start")
            url = json.loads(line)["url"]
            asyncio.run(arrivals(url, args))
            runs = [asyncio.run(measure(url, args)) for _ in range(args.repeats)]
        except (Failure, OSError) as error:
            raise SystemExit(f"error: {error}") from None
        finally:
            server.terminate()
    keys = [key for key in runs[0] if all(key in run for run in runs)]
    medians = {key: round(statistics.median(run[key] for run in runs), 2) for key in keys}
    print(json.dumps({"clients": args.clients, **medians}))


if __name__ == "__main__":
    main()
