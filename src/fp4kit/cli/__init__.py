"""The `fp4kit` command."""

from __future__ import annotations

import functools
from typing import Annotated

import typer

from fp4kit._version import __version__
from fp4kit.cli import bench, chat, checkpoint, eval, generate, info, quantize, tune
from fp4kit.cli.common import Command, Group

app = typer.Typer(
    cls=Group,
    help="MXFP4 and NVFP4 quantisation and GEMM for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_add = functools.partial(app.command, cls=Command)
_add(short_help="Quantise a model into a new checkpoint.", epilog=quantize.EXAMPLES)(quantize.quantize)
_add(short_help="Answer a prompt.", epilog=generate.EXAMPLES)(generate.generate)
_add(short_help="Hold a conversation.", epilog=chat.EXAMPLES)(chat.chat)
_add(short_help="Measure what a quantised model has lost.", epilog=eval.EXAMPLES)(eval.eval)
_add(short_help="Show what a checkpoint holds.", epilog=checkpoint.INSPECT_EXAMPLES)(checkpoint.inspect)
_add(short_help="Rewrite a checkpoint in another dialect.", epilog=checkpoint.CONVERT_EXAMPLES)(
    checkpoint.convert
)
_add(short_help="Show the device, and which kernels it gets.")(info.info)
_add(short_help="Time the kernels against the dense GEMM.")(bench.bench)
_add(short_help="Find the fastest kernel configs on this GPU.")(tune.tune)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("fp4kit", __version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    app(prog_name="fp4kit")
