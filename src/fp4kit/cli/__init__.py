"""The `fp4kit` command."""

from __future__ import annotations

import typer

from fp4kit.cli import convert, eval, generate, inspect, quantize
from fp4kit.cli.bench import bench
from fp4kit.cli.command import Command
from fp4kit.cli.info import info
from fp4kit.cli.tune import tune

app = typer.Typer(
    help="MXFP4 and NVFP4 quantisation and matrix multiplication for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=Command, epilog=quantize.EXAMPLES)(quantize.quantize)
app.command(cls=Command, epilog=generate.EXAMPLES)(generate.generate)
app.command(cls=Command, epilog=eval.EXAMPLES)(eval.eval)
app.command(cls=Command, epilog=inspect.EXAMPLES)(inspect.inspect)
app.command(cls=Command, epilog=convert.EXAMPLES)(convert.convert)
app.command(cls=Command)(info)
app.command(cls=Command)(bench)
app.command(cls=Command)(tune)


def main() -> None:
    app(prog_name="fp4kit")
