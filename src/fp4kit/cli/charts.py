"""Draws results as charts. matplotlib is imported only when a chart is drawn."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any

from rich import filesize

from fp4kit.bench.measure import WITH_AUTO, Options, Result, by_group
from fp4kit.cli.common import printable
from fp4kit.cli.options import DTYPE_NAMES
from fp4kit.core.environment import describe
from fp4kit.models.evaluation import Report

OWN_COLOURS = {"fp4kit": "#1f6feb", WITH_AUTO: "#2da44e"}
_BLOCK_NUMBER = re.compile(r"(?<![^.])(\d+)\.")


def speedups(results: Sequence[Result], options: Options, file_type: str) -> bytes:
    """Draws each group's speed-up over the dense GEMM, with a panel for each format."""
    from matplotlib.figure import Figure

    series = {"fp4kit": by_group(results, lambda result: result.speedup)}
    for peer in results[0].peer_us:
        series[peer] = by_group(results, lambda result, peer=peer: result.dense_us / result.peer_us[peer])  # type: ignore[misc]
    formats = list(series["fp4kit"])
    dense = DTYPE_NAMES[options.dtype]

    figure = Figure(figsize=(max(6.2, 1.9 * len(series)) * len(formats), 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(formats), sharey=True, squeeze=False)[0]
    width = 0.84 / len(series)
    for panel, format in zip(panels, formats, strict=True):
        for index, (name, means) in enumerate(series.items()):
            places = [place + (index - (len(series) - 1) / 2) * width for place in range(len(means[format]))]
            colour = OWN_COLOURS.get(name, str(0.9 - 0.15 * index))
            bars = panel.bar(places, list(means[format].values()), width, label=name, color=colour)
            panel.bar_label(bars, fmt="%.2f", fontsize=7)
        groups = list(series["fp4kit"][format])
        panel.set_xticks(range(len(groups)), groups)
        panel.axhline(1, color="black", linewidth=0.6, linestyle=":")
        panel.set_title(format.upper())
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"times as fast as {dense}")
    panels[-1].legend(frameon=False)
    figure.suptitle(str(describe(options.device)["device"]), fontsize=10, parse_math=False)
    return _as_file(figure, file_type)


def layer_errors(report: Report, name: str, file_type: str) -> bytes:
    """Draws each layer's error against its block, with a line for each kind of layer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    kinds: dict[str, list[tuple[int, float]]] = {}
    for layer in report.layers:
        number = _BLOCK_NUMBER.search(layer.name)
        kind = _BLOCK_NUMBER.sub("*.", layer.name[number.end() :]) if number else layer.name
        kinds.setdefault(kind, []).append((int(number[1]) if number else 0, layer.error))

    figure = Figure(figsize=(9, 4.2), dpi=130, layout="constrained")
    panel = figure.subplots()
    for kind, points in sorted(kinds.items()):
        panel.plot(*zip(*sorted(points), strict=True), marker="o", markersize=3, linewidth=1, label=kind)
    panel.set(xlabel="block", ylabel="output error", ylim=(0, None))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.spines[["top", "right"]].set_visible(False)
    if kinds:
        figure.legend(loc="outside right center", frameon=False)
    figures = (
        f"KL {report.kl:.4f}, perplexity {report.perplexity:.2f} against {report.reference_perplexity:.2f}, "
        f"{report.top1_agreement:.1%} the same likeliest token, {filesize.decimal(report.bytes)}"
    )
    panel.set_title(f"{printable(name)}\n{figures}", fontsize=10, parse_math=False)
    return _as_file(figure, file_type)


def _as_file(figure: Any, file_type: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=file_type)
    return image.getvalue()
