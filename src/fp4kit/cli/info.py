"""`fp4kit info`."""

from __future__ import annotations

import torch
from rich.console import Console
from rich.table import Table

from fp4kit import dispatch
from fp4kit.cli.common import printable
from fp4kit.cli.options import Device
from fp4kit.core.environment import describe, find_device
from fp4kit.dispatch import cpu, tuning


def info(device: Device = None) -> None:
    """Show the device, the versions, and which backend would run and why."""
    target = find_device(device)
    backend = dispatch.get_backend(target)
    facts = {name: value or "not installed" for name, value in describe(target).items()}
    if gpu := backend.gpu:
        facts["device"] += f" ({gpu.architecture}, {gpu.num_sms} SMs)"
    facts["backend"] = backend.name
    facts["why"] = backend.reason
    if target.type == "cpu" and not backend.is_forced:
        facts["why"] = "torch sees no GPU; " * (not torch.cuda.is_available()) + cpu.available_isas()[1]
    if gpu and not backend.is_tested:
        facts["self-tests"] = (
            "this GPU and Triton have not been tested, so each kernel is tested on first use"
        )
    facts["layout"] = backend.layout.name
    if gpu and backend.name == "fragment":
        facts["tuned"] = (
            f"{len(tuning.entries(gpu))} GEMMs for this GPU and these versions, in {tuning.path()}"
        )

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for name, value in facts.items():
        table.add_row(name, printable(value))
    Console().print(table)
