"""Draws results: a panel for each protocol of the float32 suites, and one for accuracy."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cute_vsum.bench.floor import FLOOR
from cute_vsum.bench.peers import TORCH
from cute_vsum.bench.race import OURS
from cute_vsum.bench.report import Rows

OUR_COLOURS = {OURS: "#0b6e2f", "exact": "#0b6e2f", "high": "#4cae4f", "fast": "#b5c918"}
COLOURS = OUR_COLOURS | {TORCH: "#d1495b", "torch.compile": "#ed9b40", "CUB": "#2e6fba", FLOOR: "#888888"}


def draw(results: dict[str, Any], path: Path) -> None:
    suites = results["suites"]
    panels = [
        (protocol, [row for row in suites[suite] if row["protocol"] == protocol])
        for suite in ("main", "sweep")
        for protocol in dict.fromkeys(row["protocol"] for row in suites.get(suite, []))
    ]
    count = len(panels) + ("accuracy" in suites)
    columns = min(count, 3)
    lines = -(-count // columns)
    figure = Figure(figsize=(max(3.6 * columns, 6), 3.6 * lines), layout="constrained")
    figure.suptitle(results["environment"]["device"])
    for position in range(count):
        axes = figure.add_subplot(lines, columns, position + 1)
        if position < len(panels):
            _draw_speed(axes, *panels[position])
        else:
            _draw_accuracy(axes, suites["accuracy"])
        axes.grid(alpha=0.25)
        if position in (0, len(panels)):
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def _draw_speed(axes: Axes, protocol: str, rows: Rows) -> None:
    for name in dict.fromkeys(name for row in rows for name in row["microseconds"] if name != "misaligned"):
        present = [row for row in rows if name in row["microseconds"]]
        speeds = [row["microseconds"][TORCH] / row["microseconds"][name] for row in present]
        axes.plot([row["bytes"] // 4 for row in present], speeds, **_style(name))
    axes.set(title=protocol, xscale="log", xlabel="float32 elements", ylabel="speed over torch.sum's")


def _draw_accuracy(axes: Axes, rows: Rows) -> None:
    for name in rows[0]["ulps"]:
        axes.plot([row["condition"] for row in rows], [row["ulps"][name] for row in rows], **_style(name))
    axes.set_yscale("symlog", linthresh=1)
    axes.set_yticks([0, *(10.0**power for power in range(3, 22, 3))])
    axes.set(
        title="accuracy",
        xscale="log",
        xlabel="condition number",
        ylabel="error in float32 ulps",
        ylim=(-0.5, None),
    )


def _style(name: str) -> dict[str, Any]:
    ours = name in OUR_COLOURS
    return {
        "label": name, "color": COLOURS.get(name, "#7b4fa3"), "linestyle": ":" if name == FLOOR else "-",
        "linewidth": 2.2 if ours else 1.2, "marker": ".", "zorder": 3 if ours else 2,
    }  # fmt: skip
