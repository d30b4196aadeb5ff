"""Finds the layers whose `.weight` another module computes with, as Mamba's and RWKV's do.

Such code needs a dense weight. There is no input to run a model on, and it may be on the meta device, so this
reads each `forward` and the methods that it calls. It reads bytecode, which unlike source is always there.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from fp4kit.models.layers import has_one_matrix

# What an FP4 weight answers as a dense one does.
_METADATA = {
    "dtype",
    "device",
    "shape",
    "size",
    "ndim",
    "dim",
    "numel",
    "is_cuda",
    "is_meta",
    "requires_grad",
}
# torch's own layers leave their fused path when they find a tensor subclass.
_CAREFUL = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD_FAST")
_EXITS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS")

# A variable and the attributes that are taken from it, such as ("self", "dt_proj", "weight"). The variable is
# "" if they are taken from the result of a call or an index.
Chain = tuple[str, ...]


def direct_users(modules: Mapping[str, Module]) -> dict[Module, str]:
    """Maps each layer whose weight another module computes with to the name of that module's class."""
    users: dict[Module, str] = {}
    for module in modules.values():
        # PEFT's wrappers read a weight only to merge into it.
        if not module._modules or isinstance(module, _CAREFUL) or hasattr(module, "adapter_layer_names"):
            continue
        kind: type = type(module)
        for code in _code_that_names_a_weight(kind):
            for path in _paths_to_weights(code, module):
                layers = (getattr(each, "base_layer", each) for each in _modules_at(path, module))
                users |= dict.fromkeys(filter(has_one_matrix, layers), kind.__name__)
    return users


@functools.cache
def _code_that_names_a_weight(kind: type) -> list[CodeType]:
    """Returns the code that `forward` can reach on the same object, and that has an attribute `weight`."""
    found: dict[CodeType, None] = {}
    waiting = _definitions(kind, "forward")
    while waiting:
        if (code := waiting.pop()) not in found:
            found[code] = None
            waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
            waiting += [each for name in code.co_names for each in _definitions(kind, name)]
    return [code for code in found if "weight" in code.co_names]


def _definitions(kind: type, name: str) -> list[CodeType]:
    """Returns a method's code, and that of each method that it overrides and may call."""
    found = []
    for base in kind.__mro__[: kind.__mro__.index(Module)]:
        member: Any = vars(base).get(name)
        member = inspect.unwrap(getattr(member, "fget", member))
        if inspect.isfunction(member):
            found.append(member.__code__)
            if "super" not in member.__code__.co_names:
                break
    return found


def _paths_to_weights(code: CodeType, module: Module) -> Iterator[Chain]:
    """Yields the chain up to each `.weight` whose values are used."""
    previous: Chain = ()
    for chain in _live_chains(code, module):
        if "weight" in chain[1:] and previous not in (("isinstance",), ("hasattr",), ("type",)):
            end = chain.index("weight", 1)
            if _METADATA.isdisjoint(chain[end + 1 : end + 2]):
                yield chain[:end]
        previous = chain


def _live_chains(code: CodeType, module: Module) -> Iterator[Chain]:
    """Yields the code's chains, except in branches that the module's own flags rule out for inference."""
    chain: Chain = ()
    targets, is_live = set[int](), True
    for step in dis.get_instructions(code):
        is_live |= step.offset in targets
        if not is_live or step.opname in ("EXTENDED_ARG", "TO_BOOL"):
            continue
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain = (*(chain or ("",)), step.argval)
            continue
        if chain:
            yield chain
        is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        is_test = step.opname.startswith("POP_JUMP") and step.opname.endswith(("_TRUE", "_FALSE"))
        if is_test and (flag := _flag(chain, module)) is not None:
            is_jump = flag == step.opname.endswith("_TRUE")
            is_live = not is_jump
        if is_jump:
            targets.add(step.argval)
        is_live &= step.opname not in _EXITS
        # Python 3.13 loads two variables in one instruction.
        variable = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
        chain = variable if step.opname.startswith(_VARIABLES) else ()


def _flag(chain: Chain, module: Module) -> bool | None:
    """Returns the value of a condition such as `self.training` or `self.config.slow_but_exact`, if known."""
    if chain[:1] != ("self",):
        return None
    return (
        False
        if chain[1:] == ("training",)
        else value
        if isinstance(value := _follow(chain, module), bool)
        else None
    )


def _follow(chain: Chain, start: object) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), chain[1:], start)


def _modules_at(path: Chain, module: Module) -> list[Module]:
    """Returns the modules that the path may lead to. Any variable but `self` may hold any submodule."""
    if path[0] == "self":
        starts = [module]
    elif len(path) > 1:
        starts = list(module.modules())
    else:
        lists = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
        starts = [
            each
            for child in module.children()
            for each in (child.children() if isinstance(child, lists) else [child])
        ]
    return [end for start in starts if isinstance(end := _follow(path, start), Module)]
