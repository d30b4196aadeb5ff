"""Compares a kernel with its reference, on random stand-ins for a call's tensors.

The caller's own values may be zeros or junk, as in a warm-up. A stand-in has the same dtype, strides and
alignment, so it runs the same compiled variant.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels.variants import record
from fp4kit.reference import relative_error

# Relative L2 errors. Both sides are rounded to the output's dtype, and some kernels round an operand too.
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-3}
# One value may be off by this many tolerances of the largest.
OUTLIER = 4
# With fewer values, the trial is repeated until their rounding errors average out.
LEAST_VALUES = 128
# The reference takes this many rows, which is two of the tallest tile.
SAMPLED_ROWS = 512
ALIGNMENT = 16


def like(template: Tensor) -> Tensor:
    """Uninitialised, with the template's shape, strides and alignment."""
    offset = template.data_ptr() % ALIGNMENT // template.itemsize
    span = 1 + sum((size - 1) * step for size, step in zip(template.shape, template.stride(), strict=True))
    return template.new_empty(offset + max(span, 0)).as_strided(template.shape, template.stride(), offset)


class Noise:
    """Seeded, and apart from torch's global random state."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def __call__(self, template: Tensor | None, deviation: float = 1.0, mean: float = 0.0) -> Any:
        """Normal values, or None for None."""
        if template is None:
            return None
        _elements(values := like(template)).normal_(mean, deviation, generator=self.generator)
        return values

    def below(self, template: Tensor, end: int) -> Tensor:
        _elements(values := like(template)).random_(end, generator=self.generator)
        return values


class Trial(NamedTuple):
    # It takes the kernel's arguments.
    reference: Callable[..., Any]
    # From a `Noise` and the call's arguments, those to try.
    stand_ins: Callable[..., Sequence[Any]]
    # The positions of the arguments that the kernel writes to.
    outputs: tuple[int, ...] = ()
    # The positions of those of which the reference gets only the first rows.
    sampled: tuple[int, ...] = ()
    # From the arguments: if the results are choices that near ties can tip, the share that may differ.
    ties: Callable[..., float] = lambda *arguments: 0.0

    def run(
        self, kernel: Callable[..., Any], arguments: Sequence[Any], with_stand_ins: bool
    ) -> tuple[str | None, set[Hashable]]:
        """What the kernel got wrong, if anything, and the variants that it launched."""
        noise, rounds, count = Noise(next(tensors_in(arguments)).device), [], 0
        while count < LEAST_VALUES:
            tried = self.stand_ins(noise, *arguments) if with_stand_ins else arguments
            few = [_first_rows(each) if at in self.sampled else each for at, each in enumerate(tried)]
            expected = self._results(self.reference, few)
            record.launched.clear()
            results, launched = self._results(kernel, tried), set(record.launched)
            rounds.append(
                [(r.flatten()[: e.numel()], e.flatten()) for r, e in zip(results, expected, strict=True)]
            )
            count += max(1, expected[0].numel()) if with_stand_ins else LEAST_VALUES
        for pairs in zip(*rounds, strict=True):
            result, wanted = map(torch.cat, zip(*pairs, strict=True))
            if finding := _difference(result, wanted, self.ties(*arguments)):
                return finding, launched
        return None, launched

    def _results(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
        own = [_copy(each) if at in self.outputs else each for at, each in enumerate(arguments)]
        return list(tensors_in((function(*own), *(own[at] for at in self.outputs))))


def _difference(result: Tensor, expected: Tensor, ties: float) -> str | None:
    if not expected.numel():
        return None
    if ties or not expected.is_floating_point():
        share = float((result != expected).float().mean())
        return f"{share:.1%} of its results differed" if share > ties else None
    # A weight may hold NaNs, and a cache anything in its empty slots.
    tolerance, is_finite = TOLERANCES[expected.dtype], expected.isfinite()
    result, expected = (each.where(is_finite, 0).double() for each in (result, expected))
    worst = float((result - expected).abs().max() / expected.abs().max().clamp(min=1e-300))
    error = max(relative_error(result, expected), worst / OUTLIER)
    return None if error < tolerance else f"it was off by {error:.1e}"


def _elements(tensor: Tensor) -> Tensor:
    """All of its storage, since a view whose elements overlap cannot be written to."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _first_rows(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.dim():
        return value
    return (value.flatten(0, -2) if value.dim() > 1 else value)[:SAMPLED_ROWS]


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return like(value).copy_(value)
    if isinstance(value, Packed):
        return value.with_parts(_copy)
    return type(value)(*map(_copy, value)) if isinstance(value, tuple) else value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Packed):
        yield from value.tensors.values()
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from tensors_in(each)
