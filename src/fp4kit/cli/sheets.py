"""The benchmark suites' results as tables."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp4kit import dispatch
from fp4kit.bench.dense import DenseResult
from fp4kit.bench.experts import ExpertsResult
from fp4kit.bench.l2 import L2Result
from fp4kit.bench.measure import Options, Result, by_group
from fp4kit.bench.model import LARGE_BATCH, ModelResult
from fp4kit.cli.options import DTYPE_NAMES
from fp4kit.cli.terminal import printable
from fp4kit.core.environment import describe

# A table, and the lines that explain it.
Sheet = tuple[Table, str]


def show(sheet: Sheet, options: Options) -> None:
    (table, summary), console = sheet, Console(highlight=False)
    # Figures are never cut short: a narrow terminal wraps the lines instead.
    console.width = max(
        console.width, console.measure(table, options=console.options.update(max_width=1000)).maximum
    )
    backend = dispatch.get_backend(options.device).name
    console.print(printable(f"{describe(options.device)['device']}; {backend} backend\n"))
    console.print(table)
    console.print("\n" + summary, markup=False, soft_wrap=True)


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


def product_sheet(results: Sequence[Result], options: Options) -> Sheet:
    dense, is_named = DTYPE_NAMES[options.dtype], any(result.name for result in results)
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
    return grid, _product_summary(results, options)


def _product_summary(results: Sequence[Result], options: Options) -> str:
    dense = DTYPE_NAMES[options.dtype]
    lines = []
    for format, groups in by_group(results, lambda result: result.speedup).items():
        own = [result for result in results if result.format == format]
        share = sum(result.weight_bytes for result in own) / sum(result.dense_bytes for result in own)
        speedups = ", ".join(f"{speedup:.2f}x ({group})" for group, speedup in groups.items())
        lines.append(f"{format}: {share:.0%} of {dense}'s memory; mean speed-up {speedups}")
    lines.append("error: relative L2 distance from the exact product of the quantised operands")
    lines.append("4-bit loss: the same from the product of the unquantised ones")
    return "\n".join(lines)


def dense_sheet(results: Sequence[DenseResult]) -> Sheet:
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


def experts_sheet(results: Sequence[ExpertsResult], options: Options) -> Sheet:
    dense = DTYPE_NAMES[options.dtype]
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


def l2_sheet(results: Sequence[L2Result]) -> Sheet:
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


def model_sheet(results: Sequence[ModelResult], options: Options) -> Sheet:
    """The first result is the dense model's."""
    dense, name = results[0], DTYPE_NAMES[options.dtype]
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
