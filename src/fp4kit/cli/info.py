"""`fp4kit info`."""

from __future__ import annotations

import torch
from rich.console import Console
from rich.table import Table

from fp4kit import dispatch
from fp4kit.cli.options import Device
from fp4kit.cli.terminal import printable
from fp4kit.core.environment import describe, find_device
from fp4kit.dispatch import simd, tuned, tuning_file


def info(device: Device = None) -> None:
    """Show the device, the versions, and which kernel family would run and why."""
    target = find_device(device)
    platform = dispatch.platform_of(target)
    facts = {name: value or "not installed" for name, value in describe(target).items()}
    if gpu := platform.gpu:
        facts["device"] += f" ({gpu.architecture}, {gpu.num_sms} multiprocessors)"
    facts["family"] = platform.family
    facts["why"] = platform.reason
    if target.type == "cpu" and not platform.is_forced:
        facts["why"] = "torch sees no GPU; " * (not torch.cuda.is_available()) + simd.available()[1]
    if gpu and not platform.is_tested:
        facts["checks"] = (
            "this GPU and Triton have not been tested, so each kernel checks itself on first use"
        )
    facts["layout"] = platform.layout.name
    if gpu and platform.family == "fragment":
        facts["tuned"] = (
            f"{len(tuned.entries(gpu))} products for this card and these versions, in {tuning_file.path()}"
        )

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for name, value in facts.items():
        table.add_row(name, printable(value))
    Console().print(table)
