"""Results as a Markdown table, JSON and an SVG chart."""

import json
from dataclasses import asdict, dataclass, field
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

from cost import MIB
from measure import Peaks

OURS, PEER = "strata-graph", "llama.cpp"
PHASES = ("decode", "prefill")


def is_gpu(backend: str) -> bool:
    return not backend.startswith(("cpu", "reference"))


@dataclass
class Row:
    model: str
    engine: str
    backend: str
    mode: str = ""
    # Tokens per second, by phase.
    speed: dict[str, float] = field(default_factory=dict)
    ceiling: dict[str, float] = field(default_factory=dict)
    peaks: Peaks = field(default_factory=Peaks)
    memory_bound: int = 0
    parity: str = ""
    error: str = ""
    command: list[str] = field(default_factory=list)
    output: Any = None

    @property
    def label(self) -> str:
        return f"{self.engine} {self.backend} {self.mode}".strip()

    @property
    def on_gpu(self) -> bool:
        return is_gpu(self.backend)

    @property
    def over_bound(self) -> bool:
        return max(self.peaks.rss or 0, self.peaks.gpu or 0) > self.memory_bound


def baselines(row: Row, rows: list[Row]) -> list[Row]:
    """The peers on the same kind of device, and the same backend's eager mode."""

    def comparable(other: Row) -> bool:
        if other.engine == PEER:
            return other.on_gpu == row.on_gpu
        return other.backend == row.backend and other.mode == "eager" != row.mode

    return [r for r in rows if row.engine == OURS and r.model == row.model and comparable(r)]


def ratios(row: Row, rows: list[Row], phase: str) -> dict[str, float]:
    return {
        other.mode or f"{PEER} {other.backend}": row.speed[phase] / other.speed[phase]
        for other in baselines(row, rows)
        if phase in row.speed and phase in other.speed
    }


def number(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def speed_text(row: Row, phase: str) -> str:
    if phase not in row.speed:
        return "failed" if row.error else "-"
    share = f" ({row.speed[phase] / row.ceiling[phase]:.0%})" if phase in row.ceiling else ""
    return number(row.speed[phase]) + share


def mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / MIB:,.0f}"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def markdown(rows: list[Row], settings: dict[str, Any]) -> str:
    def cells(row: Row) -> list[str]:
        out = [row.model, row.label]
        for phase in PHASES:
            against = (f"{x:.2f}x {name}" for name, x in ratios(row, rows, phase).items())
            out += [speed_text(row, phase), ", ".join(against)]
        out += map(mebibytes, (row.peaks.rss, row.peaks.anonymous, row.peaks.gpu))
        bound = mebibytes(row.memory_bound) + (" **over**" if row.over_bound else "")
        return [*out, bound, "**FAILED**" if row.parity == "failed" else row.parity]

    head = ["model", "engine", "decode", "against", "prefill", "against"]
    head += ["RSS", "anonymous", "GPU", "bound", "parity"]
    lines = [
        markdown_table(head, list(map(cells, rows))),
        "",
        "Speeds are median tokens/s, with the share of the ceiling in brackets where one is given.",
        "Memory is the peak in MiB; the bound is weights + KV + 10% + 512 MiB.",
        "Settings: " + ", ".join(f"{k} {v}" for k, v in settings.items() if v is not None) + ".",
    ]
    lines += [f"\n- {r.model}, {r.label}: {' '.join(r.error.split())}" for r in rows if r.error]
    return "\n".join(lines) + "\n"


def chart(rows: list[Row]) -> str:
    """One group of bars per model and phase, each scaled to its fastest engine."""
    label_width, bar_width, column, line = 190, 230, 310, 20
    shapes, y = [], line

    def text(x: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>')

    for model, members in groupby(rows, lambda row: row.model):
        # A speed counts for nothing when the results are wrong.
        group = [row for row in members if row.speed and row.parity != "failed"]
        y += line // 2
        text(10, model, 'font-weight="bold"')
        y += line
        for i, phase in enumerate(PHASES):
            text(label_width + i * column, f"{phase}, tokens/s", 'fill="#666"')
        for row in group:
            y += line
            text(10, row.label)
            colour = "#d9622b" if row.engine == OURS else "#9aa5b1"
            for i, phase in enumerate(PHASES):
                if phase in row.speed:
                    x = label_width + i * column
                    width = bar_width * row.speed[phase] / max(r.speed.get(phase, 0) for r in group)
                    bar = f'x="{x}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"'
                    shapes.append(f"<rect {bar}/>")
                    text(x + width + 6, number(row.speed[phase]))
        y += line
    size = f'width="{label_width + 2 * column}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def write(stem: Path, rows: list[Row], settings: dict[str, Any]) -> None:
    records = [asdict(r) | {"ratios": {p: ratios(r, rows, p) for p in PHASES}} for r in rows]
    data = json.dumps({"settings": settings, "rows": records}, indent=1) + "\n"
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in {
        "md": markdown(rows, settings),
        "json": data,
        "svg": chart(rows),
    }.items():
        Path(f"{stem}.{suffix}").write_text(content, encoding="utf-8")
