"""What `fp4kit eval` found, as tables and as a chart."""

from __future__ import annotations

import io
import re

from rich import filesize
from rich.console import Console

from fp4kit.bench.report import printable
from fp4kit.cli.inspect import table
from fp4kit.models.evaluation import Report

_BLOCK_NUMBER = re.compile(r"(?<![^.])(\d+)\.")


def show(report: Report, worst: int) -> None:
    rows = [
        (
            "perplexity",
            f"{report.perplexity:.3f}",
            f"{report.reference_perplexity:.3f}",
            f"{report.perplexity / report.reference_perplexity - 1:+.1%}",
        ),
        (
            "size in memory",
            filesize.decimal(report.bytes),
            filesize.decimal(report.reference_bytes),
            f"{report.bytes / report.reference_bytes - 1:+.1%}",
        ),
        ("KL from the reference", f"{report.kl:.4f}", "", ""),
        ("same likeliest token", f"{report.top1_agreement:.1%}", "", ""),
    ]
    console = Console(highlight=False)
    console.print(table((f"over {report.tokens} tokens", "model", "reference", "change"), rows))
    if layers := [(each.name, each.format, f"{each.error:.1%}") for each in report.layers[:worst]]:
        heading = f"the {len(layers)} of {len(report.layers)} layers that lost most"
        console.print("", table((heading, "format", "output error"), layers))


def chart(report: Report, name: str, file_type: str) -> bytes:
    """Each layer's error by its block, with a line for each kind of layer."""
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
    image = io.BytesIO()
    figure.savefig(image, format=file_type)
    return image.getvalue()
