"""Shows what a checkpoint holds. The commands that write one end with this too."""

from __future__ import annotations

import json
from typing import Any

from rich import filesize
from rich.console import Console
from rich.table import Table

from fp4kit.cli.terminal import plain_table, printable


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
        console.print(plain_table(("tensor", "stored as", "shape", "size"), rows), "")
    kinds = {**summary["storage"], "total": summary["total"]}
    headings = ("stored as", "tensors", "parameters", "size", "bits each")
    console.print(plain_table(headings, [(name, *_figures(totals)) for name, totals in kinds.items()]))


def _figures(totals: dict[str, int]) -> tuple[str, ...]:
    bits = 8 * totals["bytes"] / max(totals["parameters"], 1)
    return (
        str(totals["tensors"]),
        f"{totals['parameters']:,}",
        filesize.decimal(totals["bytes"]),
        f"{bits:.2f}",
    )
