"""`fp4kit quantize`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp4kit.checkpoints import Scheme, dialects, open_checkpoint, staging
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.summary import summarise
from fp4kit.checkpoints.writing import Destination
from fp4kit.cli import options
from fp4kit.cli.progress import counting
from fp4kit.cli.summary import show
from fp4kit.core.environment import find_device, require_transformers
from fp4kit.models import texts
from fp4kit.models.quantize import quantize_layers
from fp4kit.models.recipe import Recipe
from fp4kit.models.texts.windows import MAX_TOKENS

EXAMPLES = """\b
Examples:
  fp4kit quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
  fp4kit quantize ./model out --format mxfp4 --dialect modelopt
  fp4kit quantize ./model out --skip '*.down_proj' --skip model.layers.0
  fp4kit quantize ./model out --calibration chats.jsonl.gz --activations nvfp4
"""
TOKENS = 65536
# Fewer are far short of any layer's K, and more likely come of the wrong file.
LEAST_TOKENS = 512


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
            min=LEAST_TOKENS, max=MAX_TOKENS, metavar="N", help=f"How much of it. Default: {TOKENS}."
        ),
    ] = None,
    window: options.Window = None,
    field: options.Field = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these modules alone. Repeatable.")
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
        kind.describe(Contents({"each layer": Scheme(recipe.format, activations, rotation)}, ()))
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
    checkpoint = open_checkpoint(model, revision, dense_only=True)
    staging.check_target(out, overwrite, checkpoint.files)
    recipe, destination = plan_for(checkpoint.config.get("model_type"))

    from fp4kit.models.hf import loading, prompts, streaming

    job = streaming.Job(checkpoint, recipe, skip or (), trust_remote_code)
    for glob, meant in job.selection.idle_globs.items():
        if meant:
            raise ValueError(job.selection.describe_idle(glob))
    facts: dict[str, Any] = {"not_quantisable": job.selection.refused, "calibration_tokens": 0}
    if calibration is None:
        entries = job.rounded(target)
    else:
        if job.skeleton.main_input_name != "input_ids":
            raise ValueError(f"{type(job.skeleton).__name__} takes {job.skeleton.main_input_name}, not text")
        tokenizer = prompts.load_tokenizer(checkpoint, job.skeleton.config, trust_remote_code)
        length = texts.window_for(job.skeleton, window)
        windows = texts.read_windows(calibration, tokenizer, tokens or TOKENS, length, field, LEAST_TOKENS)
        prompts.check_known(max(map(max, windows)), job.skeleton)
        facts["calibration_tokens"] = sum(map(len, windows))
        with loading.without_progress_bars(), counting("Loading", len(checkpoint.entries)) as advance:
            loaded = loading.load(checkpoint, model, torch.device("cpu"), None, trust_remote_code, advance)
        with counting("Calibrating", len(job.selection.layers)) as advance:
            quantize_layers(loaded, recipe, job.selection, texts.padded_batches(windows), target, advance)
        entries = job.taken_from(loaded)
    with counting("Writing" if calibration else "Quantising", len(checkpoint.entries)) as advance:
        job.write(entries, dataclasses.replace(destination, advance=advance))
    show(summarise(open_checkpoint(staging.reachable(out), headers_only=True)) | facts, as_json)
