"""Captures each block's inputs, one block at a time, whatever the model's code does between blocks.

To find a block's arguments, the model's own `forward` runs as far as that block. Earlier blocks do no work:
each returns the output that was cached when it was calibrated.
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
from fp4kit.models.structure import home_of


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def copy_to(tree: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Copies the tensors in `tree`, since a model may write to its inputs. Only floats take the dtype."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return tree_map_only(Tensor, move, tree)


@contextlib.contextmanager
def replacing_forward(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replaces the module's `forward` within the block, and restores any that accelerate had set."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


class StopForward(BaseException):
    """Ends a forward pass early. It is not an `Exception`, so a model's own handlers do not catch it."""


class Call(NamedTuple):
    """A block's arguments. Between blocks they wait on the CPU."""

    block: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The block whose output is this one's first input, if there is one.
    follows: Module | None
    # The device and dtype of that input in the model.
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        first = tensors_in((args, kwargs))[0]
        dtype = first.dtype if first.is_floating_point() else next(block.parameters()).dtype
        return cls(block, args, kwargs, None, first.device, dtype)

    def fresh(
        self, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns a copy of the arguments for one run. Some models fill a KV cache even when told not to."""
        # `copy_to` does not look inside a UserDict.
        kwargs = self.kwargs | Result.of(None, self.kwargs).shared_state
        copied = tree_map_only(
            lambda leaf: hasattr(leaf, "get_seq_length"), copy.deepcopy, (self.args, kwargs)
        )
        return copy_to(copied, device, dtype)


class Result(NamedTuple):
    output: Any
    # The dict keyword arguments as the block left them. Gemma passes keys and values on in one.
    shared_state: dict[str, Any]

    @classmethod
    def of(cls, output: Any, kwargs: dict[str, Any]) -> Result:
        return cls(
            output, {key: dict(each) for key, each in kwargs.items() if isinstance(each, (dict, UserDict))}
        )


@dataclass
class BatchState:
    """One batch's progress through the original model, or through the quantised one."""

    batch: Batch
    # For each finished block, a function that returns its cached result.
    passed: dict[Module, Callable[[], Result]] = field(default_factory=dict)
    shapes: list[torch.Size] = field(default_factory=list)
    call: Call | None = None

    @property
    def block(self) -> Module | None:
        """The block at which the batch is waiting."""
        return self.call and self.call.block

    def finish(self, result: Result) -> None:
        """Caches the waiting block's result.

        To save memory, the previous block's cached output is freed once this block has used it. A model that
        reads that output again gets NaNs.
        """
        assert self.call is not None
        block, _, _, follows, device, dtype = self.call
        kept = copy_to(result, torch.device("cpu"))
        shapes = [tensor.shape for tensor in tensors_in(kept.output)]
        self.passed[block] = functools.partial(copy_to, kept, device, dtype)
        if follows is not None and type(follows) is type(block) and shapes == self.shapes:
            # The layers that NaNs reach are reported as uncalibrated.
            nan = torch.full((), torch.nan, dtype=dtype, device=device)
            blank = Result(tree_map_only(Tensor, lambda tensor: nan.expand(tensor.shape), kept.output), {})
            self.passed[follows] = lambda: blank
        self.shapes, self.call = shapes, None


class InputCapture:
    """Runs batches up to the next block that is waiting to be calibrated.

    A forward pass also stops at any module in `ends`, such as an output head.
    """

    def __init__(self, model: Module, blocks: Collection[Module], ends: Collection[Module]) -> None:
        self._model, self._ends, self.waiting = model, ends, dict.fromkeys(blocks)
        self._blocks = list(blocks)
        # For the current pass: the blocks still to replay, and the last replayed block's output.
        self._replays: dict[Module, Callable[[], Result]] = {}
        self._latest: dict[int, tuple[Module, Tensor]] = {}

    def advance(self, states: Iterable[BatchState]) -> None:
        """Runs each batch up to a waiting block. A batch that reaches none keeps `call` as None."""
        device = home_of(self._model)
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                stand_in = functools.partial(self._stand_in, block, block.forward)
                stack.enter_context(replacing_forward(block, stand_in))
            for end in self._ends:
                stack.enter_context(replacing_forward(end, _stop))
            for state in states:
                self._replays, self._latest = dict(state.passed), {}
                args, kwargs = copy_to(state.batch[:2], device)
                try:
                    self._model(*args, **kwargs)
                except StopForward as reached:
                    (state.call,) = reached.args
        self._replays, self._latest = {}, {}

    def _stand_in(self, block: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if block in self.waiting:
            follows, _ = self._latest.get(id(tensors_in((args, kwargs))[0]), (None, None))
            call = Call.of(block, args, kwargs)
            args, kwargs = copy_to((args, kwargs), torch.device("cpu"))
            raise StopForward(call._replace(args=args, kwargs=kwargs, follows=follows))
        # A block that runs twice, as in ALBERT, was calibrated on its first call.
        if (replay := self._replays.pop(block, None)) is None:
            return forward(*args, **kwargs)
        output, shared_state = replay()
        for key, state in shared_state.items():
            kwargs[key].update(state)
        self._latest = {id(tensor): (block, tensor) for tensor in tensors_in(output)}
        return output


def _stop(*args: Any, **kwargs: Any) -> None:
    raise StopForward(None)
