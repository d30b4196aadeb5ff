"""`fp4kit quantize`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import torch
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
from fp4kit.checkpoints.headers import stamp_of
from fp4kit.checkpoints.read import summarise
from fp4kit.checkpoints.write import Destination, parse_size
from fp4kit.cli import options
from fp4kit.cli.common import counting, note
from fp4kit.cli.report import show_checkpoint
from fp4kit.core.activations import AUTO, without_auto
from fp4kit.core.environment import find_device, require_transformers, versions
from fp4kit.models import texts
from fp4kit.models.api import loader_for, saver_for
from fp4kit.models.calibration.streaming import DiskWorkspace
from fp4kit.models.hf import diffusion
from fp4kit.models.quantize import Quantization
from fp4kit.models.recipe import FP4Config
from fp4kit.models.selection import Selection, by_reason
from fp4kit.models.spill import Spill
from fp4kit.models.texts.windows import MAX_TOKENS

EXAMPLES = """\b
Examples:
  fp4kit quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
  fp4kit quantize ./model out --format mxfp4 --dialect modelopt
  fp4kit quantize ./model out --skip '*.down_proj' --skip model.layers.0
  fp4kit quantize ./model out --calibration chats.jsonl.gz --activations nvfp4
  fp4kit quantize ./model out --calibration train.parquet --bits 5.5 --embeddings fp8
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
        str | None, typer.Option(metavar="DATA", help=f"Text to calibrate on: {options.DATA}")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=MIN_TOKENS, max=MAX_TOKENS, metavar="N", help=f"How many tokens to use. Default: {TOKENS}."
        ),
    ] = None,
    window: options.Window = None,
    field: options.Field = None,
    split: options.Split = None,
    subset: options.Subset = None,
    bits: Annotated[
        float | None,
        typer.Option(
            metavar="MEAN", help="The bits for each weight, such as 5.5. The layers that gain most get FP8."
        ),
    ] = None,
    embeddings: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Quantise the embedding and the head: fp8, nvfp4 or mxfp4."),
    ] = None,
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
    """Quantise a dense or FP8 model into a new checkpoint, without ever holding all of it."""
    target, limit = find_device(device), parse_size(shard_size, "--shard-size")

    def plan_for(model_type: object, batches: list[Any]) -> tuple[FP4Config, Destination]:
        kind = dialects.writable(dialect, model_type)
        is_gpt_oss = kind is dialects.GptOss or (kind is None and model_type == dialects.GptOss.model_type)
        chosen = format or ("mxfp4" if is_gpt_oss else "nvfp4")
        config = FP4Config(
            chosen,
            scale_rule=scale_rule,
            rotation=rotation,
            activations=activations,
            calibration=None if calibration is None else batches,
            bits=bits,
            embeddings=embeddings,
            skip=skip or (),
            towers=towers,
        )
        if kind is not None:
            kind.describe(Contents({"each layer": Scheme(chosen, without_auto(activations), rotation)}, ()))
        return config, Destination(out, kind, overwrite, limit)

    # Whatever can be refused is refused before a download.
    if calibration is None and activations == "nvfp4":
        raise ValueError("--activations nvfp4 needs input scales, which only --calibration can give")
    if calibration is None and {tokens, window, field, split, subset, bits} != {None}:
        raise ValueError("--bits, --tokens, --window, --field, --split and --subset go with --calibration")
    plan_for(None, [])
    staging.check_target(out, overwrite)
    require_transformers("fp4kit quantize")
    data = None if calibration is None else texts.Source(calibration, split, subset, texts.FOR_CALIBRATION)
    if activations == AUTO:
        note("Any checkpoint runs with --activations auto, so this one is written with 16-bit activations.")
    checkpoint = open_checkpoint(model, revision, without_fp4=True)
    staging.check_target(out, overwrite, checkpoint.files)
    batches: list[Any] = []
    config, destination = plan_for(checkpoint.config.get("model_type"), batches)

    from fp4kit.models.hf import architecture, prompts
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
    if data is not None:
        if (takes := getattr(skeleton, "main_input_name", "latents")) != "input_ids":
            raise ValueError(f"{type(skeleton).__name__} takes {takes}, not text")
        tokenizer = prompts.load_tokenizer(checkpoint, skeleton.config, trust_remote_code)
        length = texts.window_for(skeleton, window)
        windows = texts.read_windows(data, tokenizer, tokens or TOKENS, length, field, MIN_TOKENS)
        prompts.check_token_id(max(map(max, windows)), skeleton)
        batches += texts.padded_batches(windows)

    in_fp8: list[str] = []
    with staging.staged(out, overwrite) as folder, without_progress_bars():
        spill = Spill(folder.with_name(staging.SCRATCH), target)
        with counting("Reading" if windows else "Quantising", len(checkpoint.entries)) as advance:
            load = functools.partial(loader_for(checkpoint, "fp4kit quantize"), checkpoint, model, None, None)
            loaded = load(trust_remote_code, advance, quantization_config=config, spill=spill)
        if windows:
            results = folder.with_name(staging.RESUME) / _fingerprint(checkpoint, config, windows, target)
            in_fp8 = _calibrate(loaded, config, spill, results)
        # An output shard is held in memory, and so is no larger than the source's.
        limit = min(limit, max(file.stat().st_size for file in checkpoint.files))
        with counting("Writing", len(checkpoint.entries)) as advance:
            destination = dataclasses.replace(destination, shard_bytes=limit, advance=advance, staged=folder)
            saver_for(loaded)(loaded, destination, None, spill)
    facts = {
        "not_quantisable": selection.refused,
        "left_dense": selection.left_dense,
        "calibration_tokens": sum(map(len, windows)),
        "chosen_for_fp8": in_fp8,
    }
    show_checkpoint(summarise(open_checkpoint(staging.reachable(out), headers_only=True)) | facts, as_json)


def _fingerprint(
    checkpoint: Checkpoint, config: FP4Config, windows: list[list[int]], device: torch.device
) -> str:
    """Returns a hash of all that calibration's results depend on."""
    stamps = [(file.name, stamp_of(file)) for file in checkpoint.files]
    facts = checkpoint.config, stamps, config.to_dict(), windows, device.type, versions()
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _calibrate(model: Any, config: FP4Config, spill: Spill, results: Path) -> list[str]:
    """Quantises a model that has been loaded into the spill, and returns the layers that got FP8."""
    if results.exists():
        note("Resuming an earlier run.")
    workspace, job = DiskWorkspace(model, spill, results, counting), Quantization(model, config)
    try:
        job.run(job.selection.units, workspace)
    except BaseException:
        if results.exists():
            note(f"The same command resumes from here. Its results so far are in {results.parents[1]}.")
        raise
    return job.in_fp8


def _checked_selection(checkpoint: Checkpoint, skeleton: Any, config: FP4Config) -> Selection:
    selection = Quantization(skeleton, config).selection
    for glob, meant in selection.unmatched_globs.items():
        if meant:
            raise ValueError(selection.describe_unmatched(glob))
    if not selection.layers:
        reasons = by_reason(selection.left_dense) or "it has no Linear"
        raise CheckpointError(f"has no layer that can be quantised: {reasons}", checkpoint.folder)
    return selection
