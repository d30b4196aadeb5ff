"""`fp4kit eval`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import filesize
from rich.console import Console

from fp4kit.checkpoints import Checkpoint, open_checkpoint
from fp4kit.checkpoints.read import summarise
from fp4kit.cli import charts, options
from fp4kit.cli.common import counting, note, plain_table
from fp4kit.cli.report import strict_json
from fp4kit.core import files
from fp4kit.core.environment import describe, find_device, require_transformers
from fp4kit.models import texts
from fp4kit.models.evaluation import Report, evaluate
from fp4kit.models.recipe import check_activations
from fp4kit.models.structure import vocabulary_size
from fp4kit.nn.state import FP4Module

EXAMPLES = """\b
Examples:
  fp4kit eval smollm2-nvfp4 --reference HuggingFaceTB/SmolLM2-135M-Instruct --text wiki.txt
  fp4kit eval out --reference ./model --text chats.jsonl.gz --tokens 65536 --plot layers.png
  fp4kit eval out --reference ./model --text wiki.txt --activations checkpoint --json
"""
# The share of the GPU's free memory that the reference may take. The rest is for the logits.
REFERENCE_SHARE = 0.7


def eval(
    model: options.Model,
    reference: Annotated[str, typer.Option(metavar="ORIGINAL", help="The model that it was made from.")],
    text: Annotated[str, typer.Option(metavar="DATA", help=f"The text: {options.DATA}")],
    tokens: options.Tokens = 4096,
    window: options.Window = None,
    field: options.Field = None,
    split: options.Split = None,
    subset: options.Subset = None,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="How many layers the table lists.")] = 10,
    activations: options.Activations = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="bf16, fp16 or fp32. Default: the checkpoint's; fp32 on a CPU."),
    ] = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="[FILE]", help="Chart every layer (.png, .svg or .pdf). Default: fp4kit-eval.png."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a chart that exists.")] = False,
) -> None:
    """Compare a quantised model with its original: perplexity, KL, agreement, size and the worst layers."""
    target = find_device(device)
    chosen = options.dtype_named(dtype) if dtype else torch.float32 if target.type == "cpu" else None
    check_activations(activations)
    options.check_outputs(None, plot, overwrite)
    require_transformers("fp4kit eval")
    data = texts.Source(text, split, subset, texts.FOR_EVALUATION)
    quantised = open_checkpoint(model, revision, dtype=chosen)
    original = open_checkpoint(reference, dtype=quantised.dtype)

    from fp4kit.models.hf import architecture, prompts
    from fp4kit.models.hf.load import load_checkpoint, without_progress_bars

    skeleton, other = (architecture.skeleton(each, trust_remote_code) for each in (quantised, original))
    _check_comparable(skeleton, other)
    holder = original if prompts.has_tokenizer(original) else quantised
    tokenizer = prompts.load_tokenizer(holder, other.config, trust_remote_code)
    windows = texts.read_windows(data, tokenizer, tokens, texts.window_for(skeleton, window), field)
    prompts.check_token_id(max(map(max, windows)), skeleton)
    if all(len(each) < 2 for each in windows):
        raise ValueError(f"{text} has no text of more than one token, so there is nothing to predict")

    count = len(quantised.entries) + len(original.entries)
    with without_progress_bars(), counting("Loading", count) as advance:
        loaded = load_checkpoint(quantised, model, target, activations, trust_remote_code, advance)
        device_map, max_memory = _device_map_for(original, other, target)
        compared = load_checkpoint(
            original, reference, device_map, None, trust_remote_code, advance, max_memory=max_memory
        )
    batches = list(texts.padded_batches(windows))
    with counting("Comparing", len(batches)) as advance:
        report = evaluate(loaded, compared, batches, advance, by_layer=bool(worst or as_json or plot))

    dtype_name = str(quantised.dtype).removeprefix("torch.")
    measured = sorted(
        {each.activations or dtype_name for each in loaded.modules() if isinstance(each, FP4Module)}
    )
    stated = summarise(quantised)["activations"]
    if as_json:
        setting: dict[str, Any] = {"dtype": dtype_name, "activations": activations}
        setting |= {"measured_activations": measured or [dtype_name], "checkpoint_activations": stated}
        given = {
            "model": model,
            "reference": reference,
            "text": text,
            "windows": len(windows),
            **setting,
        }
        print(strict_json({**given, **describe(target), **dataclasses.asdict(report)}), end="")
    else:
        _show(report, worst, ", ".join(measured) or dtype_name, dtype_name)
    if stated and activations is None:
        meant = f"the checkpoint asks for {', '.join(stated)}, which --activations checkpoint measures"
        note(f"This is with {dtype_name} activations; {meant}")
    if plot is not None:
        files.write(plot, charts.layer_errors(report, model, options.chart_type(plot)), overwrite)
        note(f"Chart written to {plot}")


def _check_comparable(model: Any, reference: Any) -> None:
    for each in (model, reference):
        if not each.can_generate() or each.config.is_encoder_decoder or each.main_input_name != "input_ids":
            raise ValueError(
                f"eval takes models that predict the next token of a text, got {type(each).__name__}"
            )
    own, other = map(vocabulary_size, (model, reference))
    if own != other:
        raise ValueError(f"the model knows {own} tokens and the reference {other}, so it is not its original")


def _device_map_for(
    checkpoint: Checkpoint, skeleton: Any, device: torch.device
) -> tuple[Any, dict[Any, int] | None]:
    """Returns a device map and memory limits. Layers that do not fit on the GPU are offloaded to the host."""
    if device.type != "cuda":
        return device, None
    size = skeleton.num_parameters() * checkpoint.dtype.itemsize
    budget = int(REFERENCE_SHARE * torch.cuda.mem_get_info(device)[0])
    return (device, None) if size <= budget else ("auto", {device.index: budget, "cpu": 2 * size})


def _show(report: Report, worst: int, activations: str, dtype: str) -> None:
    rows = [
        ("activations", activations, dtype, ""),
        (
            "perplexity",
            f"{report.perplexity:.3f}",
            f"{report.reference_perplexity:.3f}",
            f"{report.perplexity / report.reference_perplexity - 1:+.1%}",
        ),
        (
            "size in memory",
            filesize.decimal(report.bytes),
            filesize.decimal(report.reference_bytes),
            f"{report.bytes / report.reference_bytes - 1:+.1%}",
        ),
        ("KL from the reference", f"{report.kl:.4f}", "", ""),
        ("same likeliest token", f"{report.top1_agreement:.1%}", "", ""),
    ]
    console = Console(highlight=False)
    console.print(plain_table((f"over {report.tokens} tokens", "model", "reference", "change"), rows))
    if layers := [(each.name, each.format, f"{each.error:.1%}") for each in report.layers[:worst]]:
        heading = f"the {len(layers)} of {len(report.layers)} layers that lost most"
        console.print("", plain_table((heading, "format", "output error"), layers))
