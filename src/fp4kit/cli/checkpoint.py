"""`fp4kit convert` and `fp4kit inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from fp4kit.checkpoints import (
    dialects,
    open_checkpoint,
    staging,
)
from fp4kit.checkpoints.read import summarise
from fp4kit.checkpoints.write import Destination, parse_size
from fp4kit.cli import options
from fp4kit.cli.common import counting
from fp4kit.cli.report import show_checkpoint
from fp4kit.models import convert as conversion

CONVERT_EXAMPLES = """\b
Examples:
  fp4kit convert smollm2-nvfp4 smollm2-modelopt --dialect modelopt
  fp4kit convert ./from-quark out --dialect compressed-tensors --json
"""


def convert(
    source: Annotated[str, typer.Argument(metavar="IN", help="An FP4 checkpoint's folder or hub name.")],
    out: options.Out,
    dialect: options.Dialect = None,
    shard_size: options.ShardSize = "2GB",
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Rewrite an FP4 checkpoint in another dialect, keeping every code and block scale."""
    dialects.writable(dialect)
    limit = parse_size(shard_size, "--shard-size")
    staging.check_target(out, overwrite)
    checkpoint = open_checkpoint(source, revision)
    staging.check_target(out, overwrite, checkpoint.files)
    kind = dialects.writable(dialect, checkpoint.config.get("model_type"))
    with counting("Converting", len(checkpoint.entries)) as advance:
        conversion.convert(checkpoint, Destination(out, kind, overwrite, limit, advance))
    show_checkpoint(summarise(open_checkpoint(staging.reachable(out), headers_only=True)), as_json)


INSPECT_EXAMPLES = """\b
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
    show_checkpoint(summarise(open_checkpoint(path, revision, headers_only=True)), as_json, tensors)
