"""Formats results as tables and as JSON."""

from __future__ import annotations

import dataclasses
import datetime
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp4kit import dispatch
from fp4kit.bench.dense import DenseResult
from fp4kit.bench.experts import ExpertsResult
from fp4kit.bench.l2 import L2Result
from fp4kit.bench.measure import Options, Result, by_group
from fp4kit.bench.model import LARGE_BATCH, ModelResult
from fp4kit.bench.trials import Outcome
from fp4kit.cli.common import plain_table, printable
from fp4kit.cli.options import DTYPE_NAMES
from fp4kit.core.environment import describe
from fp4kit.core.formats import WEIGHT_FORMATS
from fp4kit.models.selection import by_reason

# --- Benchmarks as tables


# A table, and the lines that explain it.
CaptionedTable = tuple[Table, str]


def show_table(captioned: CaptionedTable, options: Options) -> None:
    (table, summary), console = captioned, Console(highlight=False)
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
    """Returns an empty table with columns of names, which may wrap, then of words, then of numbers."""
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


def gemm_table(results: Sequence[Result], options: Options) -> CaptionedTable:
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
    return grid, _gemm_summary(results, options)


def _gemm_summary(results: Sequence[Result], options: Options) -> str:
    dense = DTYPE_NAMES[options.dtype]
    lines = []
    for format, groups in by_group(results, lambda result: result.speedup).items():
        own = [result for result in results if result.format == format]
        share = sum(result.weight_bytes for result in own) / sum(result.dense_bytes for result in own)
        speedups = ", ".join(f"{speedup:.2f}x ({group})" for group, speedup in groups.items())
        lines.append(f"{format}: {share:.0%} of {dense}'s memory; mean speed-up {speedups}")
    lines.append("error: relative L2 distance from the fp64 GEMM of the quantised operands")
    lines.append("4-bit loss: the same, from the GEMM of the unquantised operands")
    return "\n".join(lines)


def dense_table(results: Sequence[DenseResult]) -> CaptionedTable:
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
    return grid, f"mean speed-up over torch {mean:.2f}x\nerror: relative L2 distance from the fp64 GEMM"


def experts_table(results: Sequence[ExpertsResult], options: Options) -> CaptionedTable:
    dense = DTYPE_NAMES[options.dtype]
    grid = _grid(("tokens", "µs", f"{dense}\nµs", "speed-\nup", "layer\nµs", "error"), ["layer", "format"])
    for each in results:
        times = _figure(each.time_us), _figure(each.dense_us), f"{each.speedup:.2f}x", _figure(each.layer_us)
        grid.add_row(each.layer, each.format, str(each.tokens), *times, _error(each))
    lines = (
        "µs: both GEMMs, by fp4kit.grouped_linear and by torch's grouped_mm, with tokens routed evenly",
        "layer: fp4kit.nn.Experts, which also sorts, gathers, gates and combines",
        "error: relative L2 distance from the fp64 GEMM of the quantised operands",
    )
    return grid, "\n".join(lines)


def l2_table(results: Sequence[L2Result]) -> CaptionedTable:
    headings = "table\nMB", "pinned\nMB", "plain\nµs", "pinned\nµs", "gain", "streaming\nµs", "gain"
    grid = _grid(headings, ["access"])
    for each in results:
        cells = [_figure(each.table_bytes / 1e6), _figure(each.pinned_bytes / 1e6), _figure(each.plain_us)]
        for time in (each.pinned_us, each.streaming_us):
            cells += [_figure(time), f"{each.plain_us / time:.2f}x"]
        grid.add_row(each.access, *cells)
    lines = [
        f"a step reads the table, then {_figure(results[0].weight_bytes / 1e6)} MB of NVFP4 in a GEMM",
        "streaming: nothing is pinned, and that weight is marked to be evicted first",
        *dict.fromkeys(f"not all pinned: {each.reason}" for each in results if each.reason),
    ]
    return grid, "\n".join(lines)


def model_table(results: Sequence[ModelResult], options: Options) -> CaptionedTable:
    """Tabulates the models. The first result is the dense model's."""
    dense, name = results[0], DTYPE_NAMES[options.dtype]
    rates = [f"tokens/s\n{how}" for how in ("batch 1", f"batch {LARGE_BATCH}", "eager")]
    grid = _grid(("MB", *rates, "reply\nms", "first token\nms", "error"), ["weights"])

    def figures(result: ModelResult) -> tuple[float, ...]:
        rates = result.tokens_per_second, result.batch_tokens_per_second, result.eager_tokens_per_second
        return result.weight_bytes / 1e6, *rates, result.reply_ms, result.first_token_ms

    for each in results:
        grid.add_row(each.format or name, *map(_figure, figures(each)), _error(each))
        if each is not dense:
            ratios = (f"{own / other:.2f}x" for own, other in zip(figures(each), figures(dense), strict=True))
            grid.add_row(f"  over {name}", *ratios, "")
    lengths = dense.lengths
    lines = (
        f"{printable(dense.model)}, with random weights",
        f"tokens/s: {lengths['answer']} tokens after a prompt of {lengths['prompt']}, by generate",
        f"eager: {lengths['eager_answer']} tokens at batch 1, by transformers' own loop",
        f"reply: a whole call for {lengths['short_answer']} tokens",
        f"first token: after a prompt of {lengths['long_prompt']}",
        "error: relative L2 distance of the steps' logits from one pass over the whole text",
    )
    return grid, "\n".join(lines)


# --- Benchmarks as JSON


def bench_json(
    results: Sequence[Result | DenseResult | ExpertsResult | L2Result | ModelResult], options: Options
) -> str:
    document: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        **describe(options.device),
        "dtype": DTYPE_NAMES[options.dtype],
        "activations": options.activations,
        "rotation": options.rotation,
        "separated": options.separated,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return strict_json(document)


def strict_json(document: object) -> str:
    """Serialises with null for NaN. JSON has no NaN, and a wrong result's error may be one."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1) + "\n"


def tune_json(outcomes: Sequence[Outcome], device: torch.device, separated: bool) -> str:
    results = [
        {
            "format": outcome.problem.format.name,
            "dtype": DTYPE_NAMES[outcome.problem.dtype],
            "activations": outcome.problem.act_quant.format,
            "m": outcome.problem.m,
            "n": outcome.problem.n,
            "k": outcome.problem.k,
            "default": str(outcome.default),
            "best": outcome.best and str(outcome.best),
            "default_us": outcome.final.get(outcome.default),
            "best_us": min(outcome.final.values(), default=None),
            "screened_us": {str(config): round(time, 2) for config, time in outcome.screened.items()},
            "rejected": {str(config): failure for config, failure in outcome.failures.items()},
        }
        for outcome in outcomes
    ]
    document = {"date": datetime.date.today().isoformat(), **describe(device), "separated": separated}
    return json.dumps({**document, "results": results}, indent=1) + "\n"


# --- Checkpoints


def show_checkpoint(summary: dict[str, Any], as_json: bool, with_tensors: bool = False) -> None:
    """Prints a checkpoint's summary. The commands that write a checkpoint end with this too."""
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    facts = {
        "path": summary["path"],
        "model": summary["model_type"],
        "dialect": summary["dialect"] or "not quantised",
        "activations": summary["formats"] and (", ".join(summary["activations"]) or "not quantised"),
        "rotation": ", ".join(f"Hadamard blocks of {size}" for size in summary["rotations"]),
        "KV cache": summary["has_kv_cache_scales"] and "has scales",
        "files": str(len(summary["files"])),
        "chosen for FP8": _by_projection(summary.get("chosen_for_fp8", ())),
        "left dense": by_reason(summary.get("left_dense", {}), "\n"),
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            grid.add_row(name, printable(value))
    console = Console()
    console.print(grid, "")
    if with_tensors:
        rows = [
            (each["name"], each["storage"], str(each["shape"]), filesize.decimal(each["bytes"]))
            for each in summary["tensors"]
        ]
        console.print(plain_table(("tensor", "stored as", "shape", "size"), rows), "")
    packed = [each for name, each in summary["storage"].items() if name in WEIGHT_FORMATS]
    together = (
        {"all quantised": {key: sum(each[key] for each in packed) for key in packed[0]}}
        if len(packed) > 1
        else {}
    )
    kinds = {**summary["storage"], **together, "total": summary["total"]}
    headings = ("stored as", "tensors", "parameters", "size", "bits each")
    console.print(plain_table(headings, [(name, *_size_cells(totals)) for name, totals in kinds.items()]))


def _by_projection(layers: Iterable[str]) -> str:
    """Lists layers with those that differ only in their block on one line, as "layers.{0, 3}.down_proj"."""
    blocks: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        before, number, after = (*re.split(r"(?<=\.)(\d+)(?=\.)", layer, maxsplit=1), "", "")[:3]
        blocks.setdefault((before, after), []).append(number)
    return "\n".join(
        before + (numbers[0] if len(numbers) == 1 else f"{{{', '.join(numbers)}}}") + after
        for (before, after), numbers in blocks.items()
    )


def _size_cells(totals: dict[str, int]) -> tuple[str, ...]:
    bits = 8 * totals["bytes"] / max(totals["parameters"], 1)
    return (
        str(totals["tensors"]),
        f"{totals['parameters']:,}",
        filesize.decimal(totals["bytes"]),
        f"{bits:.2f}",
    )
