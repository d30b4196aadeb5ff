"""`fp4kit quantize`, `fp4kit convert` and `fp4kit inspect`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4kit.checkpoints import (
    Checkpoint,
    CheckpointError,
    Scheme,
    aux_files,
    dialects,
    open_checkpoint,
    staging,
)
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.read import summarise
from fp4kit.checkpoints.write import Destination, parse_size
from fp4kit.cli import options
from fp4kit.cli.common import counting, note
from fp4kit.cli.report import show_checkpoint
from fp4kit.core.activations import AUTO, without_auto
from fp4kit.core.environment import find_device, require_transformers
from fp4kit.models import convert as conversion
from fp4kit.models import texts
from fp4kit.models.api import loader_for, saver_for
from fp4kit.models.hf import diffusion
from fp4kit.models.quantize import Quantization
from fp4kit.models.recipe import FP4Config
from fp4kit.models.selection import Selection, by_reason
from fp4kit.models.spill import Spill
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
    towers: Annotated[bool, typer.Option("--towers", help="Quantise vision and audio towers too.")] = False,
    dialect: options.Dialect = None,
    shard_size: options.ShardSize = "2GB",
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Quantise a dense or FP8 model into a new checkpoint, a shard at a time unless it is calibrated."""
    target, limit = find_device(device), parse_size(shard_size, "--shard-size")

    def plan_for(model_type: object) -> tuple[FP4Config, Destination]:
        kind = dialects.writable(dialect, model_type)
        is_gpt_oss = kind is dialects.GptOss or (kind is None and model_type == dialects.GptOss.model_type)
        chosen = format or ("mxfp4" if is_gpt_oss else "nvfp4")
        config = FP4Config(
            chosen,
            scale_rule=scale_rule,
            rotation=rotation,
            activations=activations,
            skip=skip or (),
            towers=towers,
        )
        if kind is not None:
            kind.describe(Contents({"each layer": Scheme(chosen, without_auto(activations), rotation)}, ()))
        return config, Destination(out, kind, overwrite, limit)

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
    checkpoint = open_checkpoint(model, revision, without_fp4=True)
    staging.check_target(out, overwrite, checkpoint.files)
    config, destination = plan_for(checkpoint.config.get("model_type"))

    from fp4kit.models.hf import architecture, chat
    from fp4kit.models.hf.load import without_progress_bars

    is_diffusers = diffusion.CLASS_KEY in checkpoint.config
    skeleton = (
        diffusion.skeleton(checkpoint)
        if is_diffusers
        else architecture.skeleton(checkpoint, trust_remote_code)
    )
    selection = _checked_selection(checkpoint, skeleton, config)
    aux_files.readable(checkpoint.folder, checkpoint.source.find_aux_files(checkpoint.files))
    windows = []
    if calibration is not None:
        if (takes := getattr(skeleton, "main_input_name", "latents")) != "input_ids":
            raise ValueError(f"{type(skeleton).__name__} takes {takes}, not text")
        tokenizer = chat.load_tokenizer(checkpoint, skeleton.config, trust_remote_code)
        length = texts.window_for(skeleton, window)
        windows = texts.read_windows(calibration, tokenizer, tokens or TOKENS, length, field, MIN_TOKENS)
        chat.check_token_id(max(map(max, windows)), skeleton)

    with staging.staged(out, overwrite) as folder, without_progress_bars():
        # Calibration needs the whole dense model. Without it, each weight goes to disk once it is quantised.
        spill = Spill(folder.with_name(staging.SCRATCH), target)
        with counting("Loading" if windows else "Quantising", len(checkpoint.entries)) as advance:
            load = functools.partial(loader_for(checkpoint, "fp4kit quantize"), checkpoint, model, None, None)
            loaded = load(
                trust_remote_code, advance, quantization_config=None if windows else config, spill=spill
            )
        if windows:
            with counting("Calibrating", len(selection.layers)) as advance:
                job = Quantization(loaded, config)
                job.run(selection.units, texts.padded_batches(windows), target, advance, report=True)
        # An output shard is held in memory, and so is no larger than the source's.
        limit = min(limit, max(file.stat().st_size for file in checkpoint.files))
        with counting("Writing", len(checkpoint.entries)) as advance:
            destination = dataclasses.replace(destination, shard_bytes=limit, advance=advance, staged=folder)
            saver_for(loaded)(loaded, destination, None, spill)
    facts = {
        "not_quantisable": selection.refused,
        "left_dense": selection.left_dense,
        "calibration_tokens": sum(map(len, windows)),
    }
    show_checkpoint(summarise(open_checkpoint(staging.reachable(out), headers_only=True)) | facts, as_json)


def _checked_selection(checkpoint: Checkpoint, skeleton: Any, config: FP4Config) -> Selection:
    selection = Quantization(skeleton, config).selection
    for glob, meant in selection.unmatched_globs.items():
        if meant:
            raise ValueError(selection.describe_unmatched(glob))
    if not selection.layers:
        reasons = by_reason(selection.left_dense) or "it has no Linear"
        raise CheckpointError(f"has no layer that can be quantised: {reasons}", checkpoint.folder)
    return selection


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
