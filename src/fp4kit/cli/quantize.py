"""`fp4kit quantize`."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from fp4kit.checkpoints import Scheme, dialects, open_checkpoint, staging
from fp4kit.checkpoints.dialects.layered import Contents
from fp4kit.checkpoints.summary import summarise
from fp4kit.checkpoints.writing import Destination
from fp4kit.cli import options
from fp4kit.cli.inspect import show
from fp4kit.cli.progress import counting
from fp4kit.environment import find_device
from fp4kit.models.files import require_transformers
from fp4kit.models.recipe import Recipe

EXAMPLES = """\b
Examples:
  fp4kit quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
  fp4kit quantize ./model out --format mxfp4 --dialect modelopt
  fp4kit quantize ./model out --skip '*.down_proj' --skip model.layers.0
"""


def quantize(
    model: options.Model,
    out: options.Out,
    format: Annotated[str, typer.Option(metavar="NAME", help="nvfp4 or mxfp4.")] = "nvfp4",
    scale_rule: Annotated[str, typer.Option(metavar="NAME", help="How block scales are chosen.")] = "search",
    rotation: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Use a Hadamard rotation: 16, 32, 64 or 128.")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Mark the activations as quantised too: mxfp4 or fp8.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these modules alone. Repeatable.")
    ] = None,
    dialect: options.Dialect = "compressed-tensors",
    shard_size: options.ShardSize = "2GB",
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Quantise a model into a new checkpoint, with one shard in memory at a time."""
    recipe, target = Recipe(format, scale_rule, rotation, activations), find_device(device)
    if activations == "nvfp4":
        raise ValueError(
            "--activations must be mxfp4 or fp8: nvfp4 needs input scales, which only data can give"
        )
    destination = Destination(out, dialects.writable(dialect), overwrite, options.shard_bytes(shard_size))
    # Whatever can be refused is refused before a download.
    destination.dialect.describe(Contents({"each layer": Scheme(format, activations, rotation)}, ()))
    staging.check_target(out, overwrite)
    require_transformers("fp4kit quantize")
    checkpoint = open_checkpoint(model, revision, dense_only=True)
    staging.check_target(out, overwrite, checkpoint.files)

    from fp4kit.models.hf import streaming

    with counting("Quantising", len(checkpoint.entries)) as advance:
        destination = dataclasses.replace(destination, advance=advance)
        selection = streaming.quantize(checkpoint, destination, recipe, skip or (), target, trust_remote_code)
    show(
        {**summarise(open_checkpoint(out, headers_only=True)), "not_quantisable": selection.refused}, as_json
    )
