"""Prints results as Markdown tables."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from cute_vsum.bench.peers import TORCH
from cute_vsum.bench.race import OURS

Rows = list[dict[str, Any]]

WORST = 8


def format_suite(suite: str, rows: Rows) -> str:
    if suite == "accuracy":
        body = [[f"{row['condition']:.1e}", *map("{:.3g}".format, row["ulps"].values())] for row in rows]
        return table("accuracy: error in float32 ulps", ["condition", *rows[0]["ulps"]], body)
    if suite == "startup":
        body = [[row["cache"], f"{row['seconds']:.2f}"] for row in rows]
        return table("startup: import and first sum", ["cache", "seconds"], body)
    if suite == "shapes":
        return "\n".join(_shape_tables(rows))
    peaks = [
        f"{row['case']}, peak MiB: "
        + ", ".join(f"{name} {size / 2**20:.0f}" for name, size in row["peak_bytes"].items())
        for row in rows
        if "peak_bytes" in row
    ]
    return "\n".join([*_time_tables(suite, rows), *peaks])


def _shape_tables(rows: Rows) -> Iterator[str]:
    """The geometric means, and the worst cases."""
    narrow = [row for row in rows if not row["case"].startswith("float64")]
    wide = [row for row in rows if row["case"].startswith("float64")]
    for title, chosen, top, bottom in (
        ("float32 and bfloat16: our time over torch.sum's", narrow, OURS, TORCH),
        ("float32 and bfloat16: exact over the default", narrow, "exact", OURS),
        ("float64: our time over torch.sum's", wide, OURS, TORCH),
        ("float64: exact over the default", wide, "exact", OURS),
    ):
        times = [(row["microseconds"][top], row["microseconds"][bottom], row["case"]) for row in chosen]
        ranked = sorted(((above / below, above, below, case) for above, below, case in times), reverse=True)
        body = [
            [case, f"{above:.1f}", f"{below:.1f}", f"{ratio:.3f}"]
            for ratio, above, below, case in ranked[:WORST]
        ]
        mean = geometric_mean(ratio for ratio, *_ in ranked)
        body.append([f"geometric mean of {len(ranked)}", "", "", f"{mean:.3f}"])
        yield table(f"shapes, {title}", ["worst cases", top, bottom, "ratio"], body)


def _time_tables(suite: str, rows: Rows) -> Iterator[str]:
    for protocol in dict.fromkeys(row["protocol"] for row in rows):
        chosen = [row for row in rows if row["protocol"] == protocol]
        others = list(dict.fromkeys(name for row in chosen for name in row["microseconds"] if name != OURS))
        body = []
        ratios: dict[str, list[float]] = {name: [] for name in others}
        for row in chosen:
            times = row["microseconds"]
            cells = [row["case"], f"{times[OURS]:.1f}", f"{row['bytes'] / times[OURS] / 1e6:.2f}"]
            for name in others:
                if name in times:
                    ratios[name].append(times[name] / times[OURS])
                cells.append(f"{times[name]:.1f} ({ratios[name][-1]:.3f})" if name in times else "")
            body.append(cells)
        body.append(["geometric mean", "", "", *(f"({geometric_mean(ratios[name]):.3f})" for name in others)])
        yield table(f"{suite}, {protocol}: microseconds (times ours)", ["case", OURS, "TB/s", *others], body)


def table(title: str, header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    rows = ("| " + " | ".join(map(str.rjust, line, widths)) + " |" for line in lines)
    return "\n".join(["", title, *rows])
