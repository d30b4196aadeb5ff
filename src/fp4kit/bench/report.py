"""Results as a table, as JSON and as a chart."""

from __future__ import annotations

import dataclasses
import datetime
import io
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from fp4kit.bench.dense import DenseResult
from fp4kit.bench.experts import ExpertsResult
from fp4kit.bench.l2 import L2Result
from fp4kit.bench.measure import Options, Result
from fp4kit.bench.model import LARGE_BATCH, ModelResult
from fp4kit.bench.trials import Outcome
from fp4kit.environment import describe

SHORT_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}


def by_group(results: Sequence[Result], figure: Callable[[Result], float]) -> dict[str, dict[str, float]]:
    """The geometric mean of a figure, for each format and group."""
    figures: dict[str, dict[str, list[float]]] = {}
    for result in results:
        figures.setdefault(result.format, {}).setdefault(result.group, []).append(figure(result))
    return {
        format: {group: statistics.geometric_mean(values) for group, values in groups.items()}
        for format, groups in figures.items()
    }


def printable(text: str) -> Text:
    """Text from outside, with no markup or escape sequence left active."""
    return Text(
        "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
    )


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _grid(headings: Sequence[str], words: Sequence[str] = (), names: Sequence[str] = ()) -> Table:
    """Columns of names, which may fold, then of words, then of figures."""
    grid = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True, padding=(0, 0, 0, 1)
    )
    for heading in names:
        grid.add_column(heading, overflow="fold")
    for heading in (*words, *headings):
        grid.add_column(heading, justify="left" if heading in words else "right", no_wrap=True)
    return grid


def _error(result: Result | DenseResult | ExpertsResult | ModelResult) -> Text:
    return Text(f"{result.error:.1e}", style="" if result.correct else "bold red")


def table(results: Sequence[Result], options: Options) -> Table:
    dense, is_named = SHORT_DTYPES[str(options.dtype)], any(result.name for result in results)
    headings = "M", "N", "K", "µs", f"{dense}\nµs", "speed-\nup", "GB/s", "weight\nMB", "error", "4-bit\nloss"
    grid = _grid(headings, ["format"], ["tensor"] * is_named)
    for result in results:
        grid.add_row(
            *([printable(result.name or "")] if is_named else []),
            result.format,
            *map(str, (result.m, result.n, result.k)),
            _figure(result.time_us),
            _figure(result.dense_us),
            f"{result.speedup:.2f}x",
            _figure(result.gb_per_s),
            _figure(result.weight_bytes / 1e6),
            _error(result),
            f"{result.quantisation_error:.3f}",
        )
    return grid


def summary(results: Sequence[Result], options: Options) -> str:
    dense = SHORT_DTYPES[str(options.dtype)]
    lines = []
    for format, groups in by_group(results, lambda result: result.speedup).items():
        own = [result for result in results if result.format == format]
        share = sum(result.weight_bytes for result in own) / sum(result.dense_bytes for result in own)
        speedups = ", ".join(f"{speedup:.2f}x ({group})" for group, speedup in groups.items())
        lines.append(f"{format}: {share:.0%} of {dense}'s memory; mean speed-up {speedups}")
    lines.append("error: relative L2 distance from the exact product of the quantised operands")
    lines.append("4-bit loss: the same from the product of the unquantised ones")
    return "\n".join(lines)


def dense_sheet(results: Sequence[DenseResult]) -> tuple[Table, str]:
    grid = _grid(("M", "N", "K", "µs", "torch\nµs", "speed-\nup", "TFLOP/s", "error"), ["kernel"])
    for each in results:
        times = (
            _figure(each.time_us),
            _figure(each.torch_us),
            f"{each.speedup:.2f}x",
            _figure(each.tflop_per_s),
        )
        grid.add_row(each.kernel, *map(str, (each.m, each.n, each.k)), *times, _error(each))
    mean = statistics.geometric_mean(each.speedup for each in results)
    return grid, f"mean speed-up over torch {mean:.2f}x\nerror: relative L2 distance from the exact product"


def experts_sheet(results: Sequence[ExpertsResult], options: Options) -> tuple[Table, str]:
    dense = SHORT_DTYPES[str(options.dtype)]
    grid = _grid(("tokens", "µs", f"{dense}\nµs", "speed-\nup", "layer\nµs", "error"), ["layer", "format"])
    for each in results:
        times = _figure(each.time_us), _figure(each.dense_us), f"{each.speedup:.2f}x", _figure(each.layer_us)
        grid.add_row(each.layer, each.format, str(each.tokens), *times, _error(each))
    lines = (
        "µs: both products, by fp4kit.grouped_linear and by torch's grouped_mm, with tokens routed evenly",
        "layer: fp4kit.nn.Experts, which also sorts, gathers, gates and combines",
        "error: relative L2 distance from the exact product of the quantised operands",
    )
    return grid, "\n".join(lines)


def l2_sheet(results: Sequence[L2Result]) -> tuple[Table, str]:
    headings = "table\nMB", "pinned\nMB", "plain\nµs", "pinned\nµs", "gain", "streaming\nµs", "gain"
    grid = _grid(headings, ["access"])
    for each in results:
        cells = [_figure(each.table_bytes / 1e6), _figure(each.pinned_bytes / 1e6), _figure(each.plain_us)]
        for time in (each.pinned_us, each.streaming_us):
            cells += [_figure(time), f"{each.plain_us / time:.2f}x"]
        grid.add_row(each.access, *cells)
    lines = [
        f"a step reads the table, then {_figure(results[0].weight_bytes / 1e6)} MB of NVFP4 in a product",
        "streaming: nothing is pinned, and that weight is marked to be evicted first",
        *dict.fromkeys(f"not all pinned: {each.reason}" for each in results if each.reason),
    ]
    return grid, "\n".join(lines)


def model_sheet(results: Sequence[ModelResult], options: Options) -> tuple[Table, str]:
    """The first result is the dense model's."""
    dense, name = results[0], SHORT_DTYPES[str(options.dtype)]
    rates = [f"tokens/s\n{how}" for how in ("batch 1", f"batch {LARGE_BATCH}", "eager")]
    grid = _grid(("MB", *rates, "first token\nms", "error"), ["weights"])

    def figures(result: ModelResult) -> tuple[float, ...]:
        rates = result.tokens_per_second, result.batch_tokens_per_second, result.eager_tokens_per_second
        return result.weight_bytes / 1e6, *rates, result.first_token_ms

    for each in results:
        grid.add_row(each.format or name, *map(_figure, figures(each)), _error(each))
        if each is not dense:
            ratios = (f"{own / other:.2f}x" for own, other in zip(figures(each), figures(dense), strict=True))
            grid.add_row(f"  over {name}", *ratios, "")
    lengths = dense.lengths
    lines = (
        f"{printable(dense.model)}, with random weights",
        f"tokens/s: {lengths['answer']} tokens after a prompt of {lengths['prompt']}, by fp4kit.generate",
        f"eager: {lengths['eager_answer']} tokens at batch 1, by transformers' own loop",
        f"first token: after a prompt of {lengths['long_prompt']}",
        "error: relative L2 distance of the steps' logits from one pass over the whole text",
    )
    return grid, "\n".join(lines)


def as_json(
    results: Sequence[Result | DenseResult | ExpertsResult | L2Result | ModelResult], options: Options
) -> str:
    document: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        **describe(options.device),
        "dtype": SHORT_DTYPES[str(options.dtype)],
        "activations": options.activations,
        "rotation": options.rotation,
        "separated": options.separated,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return strict_json(document)


def strict_json(document: object) -> str:
    """JSON has no NaN, which a wrong result's error may be."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1) + "\n"


def trials_as_json(outcomes: Sequence[Outcome], device: torch.device, separated: bool) -> str:
    results = [
        {
            **outcome.problem._asdict(),
            "format": outcome.problem.format.name,
            "dtype": SHORT_DTYPES[str(outcome.problem.dtype)],
            "default": str(outcome.default),
            "best": outcome.best and str(outcome.best),
            "default_us": outcome.final.get(outcome.default),
            "best_us": min(outcome.final.values(), default=None),
            "screened_us": {str(settings): round(time, 2) for settings, time in outcome.screened.items()},
            "rejected": {str(settings): fault for settings, fault in outcome.faults.items()},
        }
        for outcome in outcomes
    ]
    document = {"date": datetime.date.today().isoformat(), **describe(device), "separated": separated}
    return json.dumps({**document, "results": results}, indent=1) + "\n"


def chart(results: Sequence[Result], options: Options, file_type: str) -> bytes:
    """Each group's speed-up over the dense product, with a panel for each format."""
    from matplotlib.figure import Figure

    series = {"fp4kit": by_group(results, lambda result: result.speedup)}
    for peer in results[0].peer_us:
        series[peer] = by_group(results, lambda result, peer=peer: result.dense_us / result.peer_us[peer])  # type: ignore[misc]
    formats = list(series["fp4kit"])
    dense = SHORT_DTYPES[str(options.dtype)]

    figure = Figure(figsize=(6.2 * len(formats), 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(formats), sharey=True, squeeze=False)[0]
    width = 0.84 / len(series)
    for panel, format in zip(panels, formats, strict=True):
        for index, (name, speedups) in enumerate(series.items()):
            places = [
                place + (index - (len(series) - 1) / 2) * width for place in range(len(speedups[format]))
            ]
            colour = "#1f6feb" if index == 0 else str(0.9 - 0.15 * index)
            bars = panel.bar(places, list(speedups[format].values()), width, label=name, color=colour)
            panel.bar_label(bars, fmt="%.2f", fontsize=7)
        groups = list(series["fp4kit"][format])
        panel.set_xticks(range(len(groups)), groups)
        panel.axhline(1, color="black", linewidth=0.6, linestyle=":")
        panel.set_title(format.upper())
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"times as fast as {dense}")
    panels[-1].legend(frameon=False)
    figure.suptitle(str(describe(options.device)["device"]), fontsize=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=file_type)
    return image.getvalue()
