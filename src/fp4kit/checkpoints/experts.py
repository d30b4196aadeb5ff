"""Converts a layer's experts between separate tensors and one stacked tensor for each projection.

    <layer>.<expert>.gate_proj.weight  [I, H]
    <layer>.<expert>.up_proj.weight    [I, H]     <layer>.gate_up_proj  [E, 2·I, H]
    <layer>.<expert>.down_proj.weight  [H, I]     <layer>.down_proj     [E, H, I]

Biases are stacked likewise, as `<layer>.gate_up_proj_bias` and `<layer>.down_proj_bias`. Experts with no gate
have the stack `<layer>.up_proj`. Quark's gpt-oss has one `<layer>.<expert>.gate_up_proj` for gate and up.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.weights import Entry, dense
from fp4kit.reference.experts import split_gate_up
from fp4kit.tensor import QuantizedTensor

# Names for the gate, up and down projections. The second set is Mixtral's, which llm-compressor renames to
# the first.
PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
GATE, UP, DOWN, GATE_UP = range(4)
# Which of those projections each stack holds.
STACKS = {"gate_up_proj": (GATE, UP), "up_proj": (UP,), "down_proj": (DOWN,)}
_ROLES = {name: role for names in PROJECTION_NAMES for role, name in enumerate(names)} | {
    "gate_up_proj": GATE_UP
}
_MEMBER = re.compile(rf"(.+)\.(0|[1-9][0-9]{{0,8}})\.({'|'.join(_ROLES)})\.(weight|bias)")
_ENDINGS = {"weight": "", "bias": "_bias"}


class Style(NamedTuple):
    """How a model names and stacks its experts, which a checkpoint does not record."""

    names: tuple[str, ...] = PROJECTION_NAMES[0]
    # Whether a stack's gate and up rows alternate.
    is_interleaved: bool = False


class SeparateExperts:
    """One layer's separate expert tensors, keyed by (expert, projection, "weight" or "bias")."""

    def __init__(self, layer: str) -> None:
        self.layer = layer
        self.members: dict[tuple[int, int, str], Entry] = {}

    @classmethod
    def among(cls, entries: Iterable[Entry]) -> list[SeparateExperts]:
        found: dict[str, SeparateExperts] = {}
        for entry in entries:
            if match := _MEMBER.fullmatch(entry.name):
                layer, index, name, part = match.groups()
                members = found.setdefault(layer, cls(layer)).members
                if (first := members.setdefault((int(index), _ROLES[name], part), entry)) is not entry:
                    raise entry.error(f"and {first.name} are two names for one tensor")
        return list(found.values())

    @property
    def count(self) -> int:
        return 1 + max(index for index, _, _ in self.members)

    @property
    def is_packed(self) -> bool:
        return any(entry.scheme for entry in self.members.values())

    @property
    def names(self) -> tuple[str, ...]:
        name = next(iter(self.members.values())).name.split(".")[-2]
        return *next((each for each in PROJECTION_NAMES if name in each), PROJECTION_NAMES[0]), "gate_up_proj"

    def _layout(self, has_gate: bool = True) -> dict[str, tuple[int, ...]]:
        """Returns the two stacks, each with the projections that make it up."""
        if any(role == GATE_UP for _, role, _ in self.members) and has_gate:
            return {"gate_up_proj": (GATE_UP,), "down_proj": (DOWN,)}
        return {name: STACKS[name] for name in ("gate_up_proj" if has_gate else "up_proj", "down_proj")}

    def check(self, count: int, hidden_size: int, intermediate_size: int, has_gate: bool) -> None:
        """Raises unless there are exactly `count` experts, each complete and of the right shape."""
        layout = self._layout(has_gate)
        for (index, role, part), entry in self.members.items():
            inner = intermediate_size * (2 if role == GATE_UP else 1)
            n, k = (hidden_size, inner) if role == DOWN else (inner, hidden_size)
            if not any(role in roles for roles in layout.values()):
                raise entry.error(f"has no place in experts that are made of {' and '.join(layout)}")
            if index >= count:
                raise entry.error(f"has no place, as config.json calls for {count} experts")
            if entry.shape != (shape := (n, k) if part == "weight" else (n,)):
                raise entry.error(f"has shape {list(entry.shape)}, but config.json calls for {list(shape)}")
        for roles in layout.values():
            for part in self._parts:
                self._of(roles, part, count)

    @property
    def _parts(self) -> list[str]:
        return ["weight", *{part for _, _, part in self.members} - {"weight"}]

    def _of(self, roles: tuple[int, ...], part: str, count: int) -> list[list[Entry]]:
        """Returns, for each expert, the entries of these projections."""

        def member(index: int, role: int) -> Entry:
            if (entry := self.members.get((index, role, part))) is None:
                found_part = next(iter(self.members.values()))
                name = f"{self.layer}.{index}.{self.names[role]}.{part}"
                raise CheckpointError(f"is missing, though {found_part.name} is there", found_part.file, name)
            return entry

        return [[member(index, role) for role in roles] for index in range(count)]

    def matrices(self, has_gate: bool) -> list[list[Entry]]:
        """Returns the groups of weights that become one matrix, and so should share a global scale."""
        layout = self._layout(has_gate)
        return [each for roles in layout.values() for each in self._of(roles, "weight", self.count)]

    def stacked(self, is_interleaved: bool, has_gate: bool = True) -> list[Entry]:
        """Returns the stacked entries. A stack is packed if its members share a scheme, else dense."""
        return [
            _stack(f"{self.layer}.{stack}{_ENDINGS[part]}", self._of(roles, part, self.count), is_interleaved)
            for stack, roles in self._layout(has_gate).items()
            for part in self._parts
        ]


def _stack(name: str, experts: list[list[Entry]], is_interleaved: bool) -> Entry:
    first, members = experts[0][0], [entry for entries in experts for entry in entries]
    for entry in members:
        if entry.shape != first.shape:
            raise entry.error(f"has shape {list(entry.shape)}, but {first.name} has {list(first.shape)}")
        if entry.scheme and entry.scheme.has_unfused_rotations:
            raise entry.error("has a Hadamard transform that only a plain Linear can run")
    shape = len(experts), len(experts[0]) * first.shape[0], *first.shape[1:]
    nbytes, schemes = sum(entry.nbytes for entry in members), {entry.scheme for entry in members}

    def joined(part: Callable[[Any], Tensor], tensors: list[list[Tensor]]) -> Tensor:
        matrices = (torch.stack(list(map(part, each)), int(is_interleaved)) for each in tensors)
        return torch.stack([matrix.flatten(0, 1) for matrix in matrices])

    def read_dense() -> Tensor:
        return joined(dense, [[entry.read() for entry in entries] for entries in experts])

    kinds = {each and (each.format, each.input_rotation) for each in schemes}
    if (scheme := first.scheme) is None or len(kinds) > 1:
        return Entry(
            name, first.file, shape, "bf16" if first.is_quantised else first.storage, nbytes, read_dense
        )

    def read() -> Tensor:
        tensors, global_scale = [[entry.read() for entry in entries] for entries in experts], None
        if scheme.format == "nvfp4":
            global_scale = joined(lambda each: each.global_scale.expand(len(each), 1), tensors)
            if (global_scale == global_scale[:, :1]).all():
                global_scale = global_scale[:, :1]
        like: Any = tensors[0][0]
        return like._like(
            joined(lambda each: each.codes, tensors), joined(lambda each: each.scales, tensors), global_scale
        )

    stated = scheme if len(schemes) == 1 else dataclasses.replace(scheme, activations="ambiguously stated")
    return Entry(
        name,
        first.file,
        shape,
        first.storage,
        nbytes,
        read,
        stated,
        functools.partial(_input_scales, experts),
    )


def _input_scales(experts: list[list[Entry]]) -> Tensor | None:
    """Returns each expert's input scale, or one if all are equal. An uncalibrated expert gets the largest."""
    found = [max(float(entry.read_input_scale() or 0) for entry in entries) for entries in experts]
    if not (largest := max(found)):
        return None
    scales = torch.tensor([scale or largest for scale in found], dtype=torch.float32, device="cpu")
    return scales if len(scales.unique()) > 1 else scales[0]


def is_expert(layer: str) -> bool:
    """Returns whether `layer` names a projection of one expert."""
    return _MEMBER.fullmatch(f"{layer}.weight") is not None and "experts." in layer


def is_stack(entry: Entry) -> bool:
    return len(entry.shape) == 3 and entry.name.rpartition(".")[2] in STACKS


def separated(entries: Sequence[Entry], style: Style) -> list[Entry]:
    """Returns the entries with each packed stack, and its biases, split into a tensor for each expert."""
    stacks = {entry.name for entry in entries if entry.scheme and is_stack(entry)}
    # A stack's members come one after another, so it is read once.
    read = functools.lru_cache(1)(lambda reader: reader())
    return [
        each
        for entry in entries
        for each in (_members(entry, style, read) if entry.name.removesuffix("_bias") in stacks else [entry])
    ]


def _members(stack: Entry, style: Style, read: Callable[[Callable[[], Tensor]], Tensor]) -> Iterator[Entry]:
    layer, _, leaf = stack.name.rpartition(".")
    roles, part = STACKS[leaf.removesuffix("_bias")], "weight" if stack.scheme else "bias"
    count, rows, *rest = stack.shape
    if rows % len(roles):
        raise stack.error(f"must have as many gate rows as up rows, got shape {list(stack.shape)}")

    def read_member(index: int, half: int) -> Tensor:
        def cut(whole: Tensor) -> Tensor:
            matrix = (
                whole[index]
                if len(roles) == 1
                else split_gate_up(whole[index], style.is_interleaved, 0)[half]
            )
            return matrix.clone(memory_format=torch.contiguous_format)

        if not isinstance(tensor := read(stack.read), QuantizedTensor):
            return cut(tensor)
        scale = None if tensor.global_scale is None else cut(tensor.global_scale.expand(count, rows, 1))
        return tensor._like(cut(tensor.codes), cut(tensor.scales), scale)

    def read_input_scale(index: int) -> Tensor | None:
        return None if (scales := stack.read_input_scale()) is None else scales.expand(count)[index]

    for index in range(count):
        for half, role in enumerate(roles):
            yield dataclasses.replace(
                stack,
                name=f"{layer}.{index}.{style.names[role]}.{part}",
                shape=(rows // len(roles), *rest),
                nbytes=stack.nbytes // (count * len(roles)),
                read=functools.partial(read_member, index, half),
                read_input_scale=functools.partial(read_input_scale, index),
            )


def restacked(entries: Iterable[Entry], layers: Iterable[tuple[SeparateExperts, list[Entry]]]) -> list[Entry]:
    """Returns the entries with each layer's separate tensors replaced, in order, by its stacks."""
    replacements: dict[str, list[Entry]] = {}
    for experts, stacks in layers:
        first, *others = (entry.name for entry in experts.members.values())
        replacements |= {first: stacks} | {name: [] for name in others}
    return [each for entry in entries for each in replacements.get(entry.name, [entry])]
