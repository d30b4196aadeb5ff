"""Lists all that is public, one promise to a line: `python -m tests.public > tests/data/public.txt`."""

import dataclasses
import inspect

import torch
import typer

import fp4kit
from fp4kit.cli import app


def exports(module=fp4kit):
    """Every public name but the modules' own, in full."""
    for name in module.__all__:
        value = getattr(module, name)
        yield from exports(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]


def members(kind):
    """Those that fp4kit gives a class, and not those that it has from torch or from Python."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("fp4kit")]
    return sorted(
        {name for base in own for name in (*vars(base), *inspect.get_annotations(base)) if name[0] != "_"}
    )


def commands():
    group = typer.main.get_command(app)
    return {"fp4kit": group, **{f"fp4kit {name}": command for name, command in group.commands.items()}}


def _parameters(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        prefix = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}: "
        yield f"{name}({prefix}{each.replace(annotation=each.empty)})"


def _of_class(name, kind):
    # Users are handed these, and never construct one.
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, (torch.Tensor, tuple, Exception))):
        yield from _parameters(name, kind)
    for member in members(kind):
        yield f"{name}.{member}"
        if inspect.isroutine(method := getattr(kind, member, None)):
            yield from _parameters(f"{name}.{member}", method)


def promises():
    for name, value in exports():
        yield name
        if inspect.isclass(value):
            yield from _of_class(name, value)
        elif callable(value):
            yield from _parameters(name, value)
    for name, command in commands().items():
        for place, each in enumerate(command.params):
            spellings = each.opts if each.param_type_name == "option" else [f"{place}: {each.metavar}"]
            # The default of --jobs is the machine's.
            default = "" if each.required or each.name == "jobs" or not each.default else f" = {each.default}"
            yield from (f"{name} {spelling}{default}" for spelling in spellings)


if __name__ == "__main__":
    print(*promises(), sep="\n")
