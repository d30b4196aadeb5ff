"""`fp4kit quantize`, `fp4kit convert` and `fp4kit inspect`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4kit.checkpoints import Scheme, dialects, open_checkpoint, staging
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.read import summarise
from fp4kit.checkpoints.write import Destination
from fp4kit.cli import options
from fp4kit.cli.common import counting, note
from fp4kit.cli.report import show_checkpoint
from fp4kit.core.activations import AUTO
from fp4kit.core.environment import find_device, require_transformers
from fp4kit.models import convert as conversion
from fp4kit.models import texts
from fp4kit.models.quantize import quantize_layers
from fp4kit.models.recipe import Recipe
from fp4kit.models.texts.windows import MAX_TOKENS

QUANTIZE_EXAMPLES = """\b
Examples:
  fp4kit quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
  fp4kit quantize ./model out --format mxfp4 --dialect modelopt
  fp4kit quantize ./model out --skip '*.down_proj' --skip model.layers.0
  fp4kit quantize ./model out --calibration chats.jsonl.gz --activations nvfp4
"""
TOKENS = 65536
# Fewer tokens are far below any layer's K, and probably mean that the file is the wrong one.
MIN_TOKENS = 512


def quantize(
    model: options.Model,
    out: options.Out,
    format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="nvfp4 or mxfp4. Default: nvfp4, but mxfp4 for gpt-oss."),
    ] = None,
    scale_rule: Annotated[str, typer.Option(metavar="NAME", help="How block scales are chosen.")] = "search",
    rotation: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Use a Hadamard rotation: 16, 32, 64 or 128.")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Mark the activations as quantised: mxfp4, nvfp4 or fp8."),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text to calibrate on: plain, JSON or JSON Lines, gzipped or not."),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=MIN_TOKENS, max=MAX_TOKENS, metavar="N", help=f"How many tokens to use. Default: {TOKENS}."
        ),
    ] = None,
    window: options.Window = None,
    field: options.Field = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep these modules dense. Repeatable.")
    ] = None,
    dialect: options.Dialect = None,
    shard_size: options.ShardSize = "2GB",
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Quantise a model into a new checkpoint, with one shard in memory at a time unless it is calibrated."""
    target, limit = find_device(device), options.shard_bytes(shard_size)

    def plan_for(model_type: object) -> tuple[Recipe, Destination]:
        kind = dialects.writable(dialect, model_type)
        recipe = Recipe(format or kind.default_format, scale_rule, rotation, activations)
        kind.describe(Contents({"each layer": Scheme(recipe.format, recipe.act_quant.format, rotation)}, ()))
        return recipe, Destination(out, kind, overwrite, limit)

    # Whatever can be refused is refused before a download.
    plan_for(None)
    if calibration is not None:
        texts.check_readable(calibration)
    elif activations == "nvfp4":
        raise ValueError("--activations nvfp4 needs input scales, which only --calibration can give")
    elif (tokens, window, field) != (None, None, None):
        raise ValueError("--tokens, --window and --field go with --calibration")
    staging.check_target(out, overwrite)
    require_transformers("fp4kit quantize")
    if activations == AUTO:
        note("Any checkpoint runs with --activations auto, so this one is written with 16-bit activations.")
    checkpoint = open_checkpoint(model, revision, dense_only=True)
    staging.check_target(out, overwrite, checkpoint.files)
    recipe, destination = plan_for(checkpoint.config.get("model_type"))

    from fp4kit.models.hf import chat, quantize_checkpoint
    from fp4kit.models.hf.load import load_checkpoint, without_progress_bars

    job = quantize_checkpoint.QuantizeJob(checkpoint, recipe, skip or (), trust_remote_code)
    for glob, meant in job.selection.unmatched_globs.items():
        if meant:
            raise ValueError(job.selection.describe_unmatched(glob))
    facts: dict[str, Any] = {"not_quantisable": job.selection.refused, "calibration_tokens": 0}
    if calibration is None:
        entries = job.rounded(target)
    else:
        if job.skeleton.main_input_name != "input_ids":
            raise ValueError(f"{type(job.skeleton).__name__} takes {job.skeleton.main_input_name}, not text")
        tokenizer = chat.load_tokenizer(checkpoint, job.skeleton.config, trust_remote_code)
        length = texts.window_for(job.skeleton, window)
        windows = texts.read_windows(calibration, tokenizer, tokens or TOKENS, length, field, MIN_TOKENS)
        chat.check_token_id(max(map(max, windows)), job.skeleton)
        facts["calibration_tokens"] = sum(map(len, windows))
        with without_progress_bars(), counting("Loading", len(checkpoint.entries)) as advance:
            loaded = load_checkpoint(checkpoint, model, torch.device("cpu"), None, trust_remote_code, advance)
        with counting("Calibrating", len(job.selection.layers)) as advance:
            quantize_layers(loaded, recipe, job.selection, texts.padded_batches(windows), target, advance)
        entries = job.taken_from(loaded)
    with counting("Writing" if calibration else "Quantising", len(checkpoint.entries)) as advance:
        job.write(entries, dataclasses.replace(destination, advance=advance))
    show_checkpoint(summarise(open_checkpoint(staging.reachable(out), headers_only=True)) | facts, as_json)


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
    limit = options.shard_bytes(shard_size)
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
