"""`fp4kit inspect`, and the summary that the commands which write a checkpoint end with."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.table import Table

from fp4kit.bench.report import printable
from fp4kit.checkpoints import open_checkpoint
from fp4kit.checkpoints.summary import summarise
from fp4kit.cli import options

EXAMPLES = """\b
Examples:
  fp4kit inspect smollm2-nvfp4 --tensors
  fp4kit inspect model.gguf --json
  fp4kit inspect HuggingFaceTB/SmolLM2-135M-Instruct
"""


def inspect(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A folder, a safetensors or GGUF file, or a hub name.")
    ],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Show a checkpoint's dialect, formats and sizes. Only its headers are read."""
    show(summarise(open_checkpoint(path, revision, headers_only=True)), as_json, tensors)


def show(summary: dict[str, Any], as_json: bool, with_tensors: bool = False) -> None:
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
        console.print(table(("tensor", "stored as", "shape", "size"), rows), "")
    kinds = {**summary["storage"], "total": summary["total"]}
    headings = ("stored as", "tensors", "parameters", "size", "bits each")
    console.print(table(headings, [(name, *_figures(totals)) for name, totals in kinds.items()]))


def _figures(totals: dict[str, int]) -> tuple[str, ...]:
    bits = 8 * totals["bytes"] / max(totals["parameters"], 1)
    return (
        str(totals["tensors"]),
        f"{totals['parameters']:,}",
        filesize.decimal(totals["bytes"]),
        f"{bits:.2f}",
    )


def table(headings: tuple[str, ...], rows: list[Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table
