"""`fp4kit info`."""

from __future__ import annotations

import torch
from rich.console import Console
from rich.table import Table

from fp4kit import dispatch
from fp4kit.bench.report import printable
from fp4kit.cli.options import Device
from fp4kit.dispatch import tuned, tuning_file
from fp4kit.environment import describe, find_device


def info(device: Device = None) -> None:
    """Show the device, the versions, and which kernel family would run and why."""
    target = find_device(device)
    platform = dispatch.platform_of(target)
    facts = {name: value or "not installed" for name, value in describe(target).items()}
    if card := platform.card:
        facts["device"] += f" ({card.architecture}, {card.multiprocessors} multiprocessors)"
    no_gpu = target.type == "cpu" and not torch.cuda.is_available()
    facts["family"] = platform.family
    facts["why"] = (
        "torch sees no GPU, so tiles of the weight are expanded one at a time" if no_gpu else platform.reason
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
