"""`fp4kit convert`."""

from __future__ import annotations

from typing import Annotated

import typer

from fp4kit.checkpoints import dialects, open_checkpoint, staging
from fp4kit.checkpoints.summary import summarise
from fp4kit.checkpoints.writing import Destination
from fp4kit.cli import options
from fp4kit.cli.progress import counting
from fp4kit.cli.summary import show
from fp4kit.models import convert as conversion

EXAMPLES = """\b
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
    limit = options.shard_bytes(shard_size)
    staging.check_target(out, overwrite)
    checkpoint = open_checkpoint(source, revision)
    staging.check_target(out, overwrite, checkpoint.files)
    kind = dialects.writable(dialect, checkpoint.config.get("model_type"))
    with counting("Converting", len(checkpoint.entries)) as advance:
        conversion.convert(checkpoint, Destination(out, kind, overwrite, limit, advance))
    show(summarise(open_checkpoint(staging.reachable(out), headers_only=True)), as_json)
