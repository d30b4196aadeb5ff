"""`fp4kit inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from fp4kit.checkpoints import open_checkpoint
from fp4kit.checkpoints.summary import summarise
from fp4kit.cli import options
from fp4kit.cli.summary import show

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
