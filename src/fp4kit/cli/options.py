"""The arguments that several commands take, and the checks on them."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp4kit.core import environment, files
from fp4kit.models.texts.windows import MAX_TOKENS, WINDOW

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:INDEX. Default: the GPU, if any.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")]
Out = Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="A hub model's branch, tag or commit.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the model's own Python files run.")
]
Dialect = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="compressed-tensors (the default), modelopt, or gpt-oss (that model's default)."
    ),
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The largest size of one output file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is already in OUT.")]
Activations = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Quantise activations too: auto, checkpoint, mxfp4, nvfp4 or fp8."),
]
Tokens = Annotated[int, typer.Option(min=2, max=MAX_TOKENS, metavar="N", help="How much of the text to use.")]
Window = Annotated[
    int | None, typer.Option(min=2, metavar="N", help=f"The most tokens in one sequence. Default: {WINDOW}.")
]
Field = Annotated[
    str | None, typer.Option(metavar="NAME", help="The records' field. By default it is found by its name.")
]
DATA = "a file, a folder, or a dataset on the Hugging Face Hub."
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="The dataset's split, such as train or test.")
]
Subset = Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's subset, if it has several.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def dtype_named(name: str, known: Collection[str] = tuple(DTYPES)) -> torch.dtype:
    if name not in known:
        raise ValueError(f"--dtype must be one of {', '.join(known)}, got {name!r}")
    return DTYPES[name]


CHART_TYPES = ("png", "svg", "pdf")


def chart_type(plot: Path) -> str:
    return plot.suffix[1:].lower()


def check_outputs(json_file: Path | None, plot: Path | None, overwrite: bool) -> None:
    """Checks that the output files can be written, before any work is done."""
    paths = [path for path in (json_file, plot) if path is not None]
    for path in paths:
        files.check_writable(path, overwrite)
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--json and --plot both name {plot}")
    if plot is not None and chart_type(plot) not in CHART_TYPES:
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, got {plot}")
    if plot is not None:
        environment.require("matplotlib", "plot", "--plot")
