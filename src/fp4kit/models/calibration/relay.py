"""Carries the batches through a model one block at a time, whatever its code does between the blocks.

To find a block's arguments, the model's own `forward` runs as far as that block. The blocks before it do no
work: each hands back what it gave when its turn was.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import UserDict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from fp4kit.models.calibration.batches import Batch


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def moved(tree: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """A copy, since a model may write to what it is given. Only floating-point tensors take the dtype."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return tree_map_only(Tensor, move, tree)


@contextlib.contextmanager
def replacing_forward(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """accelerate may have put one of its own there."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


class Reached(BaseException):
    """Ends a pass early. A model's own handlers must not catch it."""


class Call(NamedTuple):
    """A block's arguments, on the CPU."""

    block: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The block whose output is this one's first input, if there is one.
    follows: Module | None
    # Of that input, as the model had it.
    device: torch.device
    dtype: torch.dtype

    def fresh(
        self, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy for one run. Some models keep a cache even when told not to, and it would grow."""
        # `moved` does not look inside a UserDict.
        kwargs = self.kwargs | Result.of(None, self.kwargs).notes
        copied = tree_map_only(
            lambda leaf: hasattr(leaf, "get_seq_length"), copy.deepcopy, (self.args, kwargs)
        )
        return moved(copied, device, dtype)


class Result(NamedTuple):
    output: Any
    # The keyword arguments that are dicts, as the block left them. Gemma passes keys and values on in one.
    notes: dict[str, Any]

    @classmethod
    def of(cls, output: Any, kwargs: dict[str, Any]) -> Result:
        return cls(
            output, {key: dict(each) for key, each in kwargs.items() if isinstance(each, (dict, UserDict))}
        )


@dataclass
class Runner:
    """One batch's way through the original model, or through the quantised one."""

    batch: Batch
    # For each block that has been passed, what it hands back.
    passed: dict[Module, Callable[[], Result]] = field(default_factory=dict)
    shapes: list[torch.Size] = field(default_factory=list)
    call: Call | None = None

    @property
    def block(self) -> Module | None:
        """Where it is waiting."""
        return self.call and self.call.block

    def finish(self, result: Result) -> None:
        """Keeps the waiting block's result, and forgets the one that it has taken the place of."""
        assert self.call is not None
        block, _, _, follows, device, dtype = self.call
        kept = moved(result, torch.device("cpu"))
        shapes = [tensor.shape for tensor in tensors_in(kept.output)]
        self.passed[block] = functools.partial(moved, kept, device, dtype)
        if follows is not None and type(follows) is type(block) and shapes == self.shapes:
            # If the model does use it again, the layers that it reaches will say so.
            nan = torch.full((), torch.nan, dtype=dtype, device=device)
            blank = Result(tree_map_only(Tensor, lambda tensor: nan.expand(tensor.shape), kept.output), {})
            self.passed[follows] = lambda: blank
        self.shapes, self.call = shapes, None


class Relay:
    def __init__(self, model: Module, blocks: Collection[Module], ends: Collection[Module]) -> None:
        """A pass stops at any of `ends`, such as an output head."""
        self._model, self._ends, self.waiting = model, ends, dict.fromkeys(blocks)
        self._blocks = list(blocks)
        # Of the pass that is under way: the blocks that it has yet to replay, and the last one's output.
        self._replays: dict[Module, Callable[[], Result]] = {}
        self._latest: dict[int, tuple[Module, Tensor]] = {}

    def advance(self, runners: Iterable[Runner]) -> None:
        """Runs each up to a block that is still waiting. With none on its way, its `call` stays None."""
        device = next(self._model.parameters()).device
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                stand_in = functools.partial(self._stand_in, block, block.forward)
                stack.enter_context(replacing_forward(block, stand_in))
            for end in self._ends:
                stack.enter_context(replacing_forward(end, _stop))
            for runner in runners:
                self._replays, self._latest = dict(runner.passed), {}
                args, kwargs = moved(runner.batch[:2], device)
                try:
                    self._model(*args, **kwargs)
                except Reached as reached:
                    (runner.call,) = reached.args
        self._replays, self._latest = {}, {}

    def _stand_in(self, block: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if block in self.waiting:
            first = tensors_in((args, kwargs))[0]
            follows, _ = self._latest.get(id(first), (None, None))
            args, kwargs = moved((args, kwargs), torch.device("cpu"))
            dtype = first.dtype if first.is_floating_point() else next(block.parameters()).dtype
            raise Reached(Call(block, args, kwargs, follows, first.device, dtype))
        # A block that runs twice, as in ALBERT, was calibrated on its first turn.
        if (replay := self._replays.pop(block, None)) is None:
            return forward(*args, **kwargs)
        output, notes = replay()
        for key, note in notes.items():
            kwargs[key].update(note)
        self._latest = {id(tensor): (block, tensor) for tensor in tensors_in(output)}
        return output


def _stop(*args: Any, **kwargs: Any) -> None:
    raise Reached(None)
