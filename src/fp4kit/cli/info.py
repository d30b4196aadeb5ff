"""`fp4kit info`."""

from __future__ import annotations

import torch
from rich.console import Console
from rich.table import Table

from fp4kit import dispatch
from fp4kit.cli.options import Device
from fp4kit.cli.terminal import printable
from fp4kit.dispatch import simd, tuned, tuning_file
from fp4kit.environment import describe, find_device


def info(device: Device = None) -> None:
    """Show the device, the versions, and which kernel family would run and why."""
    target = find_device(device)
    platform = dispatch.platform_of(target)
    facts = {name: value or "not installed" for name, value in describe(target).items()}
    if card := platform.card:
        facts["device"] += f" ({card.architecture}, {card.multiprocessors} multiprocessors)"
    facts["family"] = platform.family
    facts["why"] = platform.reason
    if target.type == "cpu" and not platform.is_forced:
        facts["why"] = "torch sees no GPU; " * (not torch.cuda.is_available()) + simd.available()[1]
    if card and not platform.is_tested:
        facts["checks"] = (
            "this GPU and Triton have not been tested, so each kernel checks itself on first use"
        )
    facts["layout"] = platform.layout.name
    if card and platform.family == "fragment":
        facts["tuned"] = (
            f"{len(tuned.entries(card))} products for this card and these versions, in {tuning_file.path()}"
        )

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for name, value in facts.items():
        table.add_row(name, printable(value))
    Console().print(table)
