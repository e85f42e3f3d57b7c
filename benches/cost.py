"""What a model costs in bytes and arithmetic, from its GGUF header."""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

MIB = 1 << 20
STRING, ARRAY = 8, 9
# The struct code of each GGUF value type, by its id.
SCALARS = "BbHhIif?--Qqd"


@dataclass(frozen=True)
class Cost:
    weight_bytes: int
    kv_bytes_per_token: int
    # Weights read for one new token: only the chosen experts, and no table that is merely indexed.
    decode_bytes: float
    # The layers' matmuls for one prompt token, without attention and the output head.
    prefill_flops: float

    def memory_bound(self, tokens: int) -> int:
        """Weights + f16 KV + 10% + 512 MiB."""
        return round(1.1 * (self.weight_bytes + tokens * self.kv_bytes_per_token)) + 512 * MIB


def read_cost(path: Path) -> Cost:
    try:
        with path.open("rb") as file:
            keys, table = read_header(file)
            data_bytes = path.stat().st_size - file.tell()
        if keys.get("split.count", 1) > 1:
            raise ValueError("is one part of a split file; merge the parts first")
        return tally(keys, table, data_bytes)
    except struct.error:
        raise ValueError(f"{path}: the header is cut off") from None
    except KeyError as key:
        raise ValueError(f"{path}: the header lacks {key}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def vocabulary(path: Path) -> int:
    with path.open("rb") as file:
        _, table = read_header(file)
    return next(dims[1] for _, name, dims in table if name == "token_embd.weight")


def expert_bytes_by_layer(path: Path) -> list[int]:
    """The layer of an MTP head is left out, since llama.cpp's benchmarks do not load it."""
    with path.open("rb") as file:
        _, table = read_header(file)
        ends = [offset for offset, _, _ in table[1:]] + [path.stat().st_size - file.tell()]
    of_head = {name.split(".")[1] for _, name, _ in table if ".nextn." in name}
    layers: Counter[int] = Counter()
    for (offset, name, _), end in zip(table, ends, strict=True):
        if "_exps." in name and name.split(".")[1] not in of_head:
            layers[int(name.split(".")[1])] += end - offset
    if not layers:
        raise ValueError(f"{path} has no experts")
    return [layers[layer] for layer in range(max(layers) + 1)]


def tally(keys: dict[str, Any], table: list[tuple[int, str, list[int]]], data_bytes: int) -> Cost:
    def key(name: str, default: int) -> int:
        return keys.get(f"{keys['general.architecture']}.{name}", default)

    tied = all(name != "output.weight" for _, name, _ in table)
    chosen = key("expert_used_count", 1) / max(key("expert_count", 1), 1)
    ends = [offset for offset, _, _ in table[1:]] + [data_bytes]
    read = flops = 0.0
    kv = 0
    for (offset, name, dims), end in zip(table, ends, strict=True):
        share = chosen if "_exps." in name else 1.0
        if tied or name != "token_embd.weight":
            read += share * (end - offset)
        if name.startswith("blk.") and name.endswith(".weight") and len(dims) > 1:
            flops += share * 2 * math.prod(dims)
        if name.endswith((".attn_k.weight", ".attn_v.weight")):
            kv += 2 * dims[1]
    return Cost(data_bytes, kv, read, flops)


def read_header(file: BinaryIO) -> tuple[dict[str, Any], list[tuple[int, str, list[int]]]]:
    """The metadata, and each tensor's offset, name and dimensions in file order."""

    def scalar(code: str) -> Any:
        return struct.unpack("<" + code, file.read(struct.calcsize("<" + code)))[0]

    def value(kind: int) -> Any:
        if kind == STRING:
            return file.read(scalar("Q")).decode(errors="replace")
        if kind == ARRAY:
            element = scalar("I")
            return [value(element) for _ in range(scalar("Q"))]
        return scalar(SCALARS[kind])

    if file.read(4) != b"GGUF":
        raise ValueError("is not a GGUF file")
    _version, tensor_count, key_count = scalar("I"), scalar("Q"), scalar("Q")
    keys = {value(STRING): value(scalar("I")) for _ in range(key_count)}
    table = []
    for _ in range(tensor_count):
        name = value(STRING)
        dims = [scalar("Q") for _ in range(scalar("I"))]
        _kind, offset = scalar("I"), scalar("Q")
        table.append((offset, name, dims))
    return keys, sorted(table)
