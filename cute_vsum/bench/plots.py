"""Draws results: a panel for each protocol of the float32 suites, two for shapes, and one for accuracy."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cute_vsum.bench.floor import FLOOR
from cute_vsum.bench.peers import TORCH
from cute_vsum.bench.race import OURS
from cute_vsum.bench.report import Rows

OUR_COLOURS = {OURS: "#0b6e2f", "exact": "#0b6e2f", "high": "#4cae4f", "fast": "#b5c918"}
TYPE_COLOURS = {"float32": "#0b6e2f", "bfloat16": "#ed9b40", "float64": "#2e6fba"}
COLOURS = OUR_COLOURS | {TORCH: "#d1495b", "torch.compile": "#ed9b40", "CUB": "#2e6fba", FLOOR: "#888888"}


def draw(results: dict[str, Any], path: Path) -> None:
    suites = results["suites"]
    panels: list[Callable[[Axes], None]] = [
        partial(_draw_speed, protocol, [row for row in suites[suite] if row["protocol"] == protocol])
        for suite in ("main", "sweep")
        for protocol in dict.fromkeys(row["protocol"] for row in suites.get(suite, []))
    ]
    speed_panels = len(panels)
    if "shapes" in suites:
        panels += [
            partial(_draw_shapes, suites["shapes"], TORCH, "speed over torch.sum's", "log"),
            partial(_draw_shapes, suites["shapes"], "exact", "exact's time over the default's", "linear"),
        ]
    if "accuracy" in suites:
        panels.append(partial(_draw_accuracy, suites["accuracy"]))
    columns = min(len(panels), 3)
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(max(3.6 * columns, 3 + 3 * columns), 3.6 * lines), layout="constrained")
    figure.suptitle(results["environment"]["device"])
    for position, panel in enumerate(panels):
        panel(axes := figure.add_subplot(lines, columns, position + 1))
        axes.grid(alpha=0.25)
        if position == 0 or position >= speed_panels:
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def _draw_speed(protocol: str, rows: Rows, axes: Axes) -> None:
    for name in dict.fromkeys(name for row in rows for name in row["microseconds"] if name != "misaligned"):
        present = [row for row in rows if name in row["microseconds"]]
        speeds = [row["microseconds"][TORCH] / row["microseconds"][name] for row in present]
        axes.plot([row["bytes"] // 4 for row in present], speeds, **_style(name))
    axes.set(title=protocol, xscale="log", xlabel="float32 elements", ylabel="speed over torch.sum's")


def _draw_shapes(rows: Rows, rival: str, label: str, scale: str, axes: Axes) -> None:
    for dtype, colour in TYPE_COLOURS.items():
        chosen = [row for row in rows if row["case"].startswith(dtype)]
        ratios = [row["microseconds"][rival] / row["microseconds"][OURS] for row in chosen]
        axes.scatter([row["bytes"] for row in chosen], ratios, s=9, color=colour, label=dtype)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale=scale, xlabel="bytes of input", ylabel=label)
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")


def _draw_accuracy(rows: Rows, axes: Axes) -> None:
    for name in rows[0]["ulps"]:
        axes.plot([row["condition"] for row in rows], [row["ulps"][name] for row in rows], **_style(name))
    axes.set_yscale("symlog", linthresh=1)
    axes.set_yticks([0, *(10.0**power for power in range(3, 22, 3))])
    axes.set_ylim(bottom=-0.5)
    axes.set(title="accuracy", xscale="log", xlabel="condition number", ylabel="error in float32 ulps")


def _style(name: str) -> dict[str, Any]:
    ours = name in OUR_COLOURS
    return {
        "label": name, "color": COLOURS.get(name, "#7b4fa3"), "linestyle": ":" if name == FLOOR else "-",
        "linewidth": 2.2 if ours else 1.2, "marker": ".", "zorder": 3 if ours else 2,
    }  # fmt: skip
