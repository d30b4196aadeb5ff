"""compressed-tensors' `transform_config`: rotations around layers, some of which must be run."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.checkpoints.dialects.base import Contents, Pool
from fp4kit.checkpoints.dialects.targets import Targets
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Entry
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Stored

IN_THE_WEIGHTS = ("weight_input", "weight_output")
# Each with the axis of the weight that it meets.
AROUND_LAYERS = {"input": -1, "output": -2}
# One orthogonal matrix on both queries and keys cancels in their product, unless the cache is quantised.
IN_ATTENTION = ("q_attn", "k_cache")
# Its matrix is stored, at 8 bytes an element.
MAX_SIZE = 1 << 14
_EMBEDDING = re.compile(r"(.*\.)?(embed_(tokens|in|positions)\w*|\w*embeddings?|wte|wpe|shared)")


def sylvester(size: int) -> Tensor:
    """The Hadamard matrix of ones and minus ones."""
    return reference.rotate(torch.eye(size), size).sign()


def _is_sylvester(matrix: Tensor) -> bool:
    size = len(matrix)
    return size & (size - 1) == 0 and torch.equal(matrix.float(), sylvester(size))


@dataclasses.dataclass(eq=False)
class Rule:
    """One application of a transform, to be run around the layers that it targets."""

    section: Section
    # The submodule of those layers that holds its matrix.
    holder: str
    location: str
    # None means the whole width of the layer.
    size: int | None
    targets: Targets
    ignore: Targets
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    def applies(self, layer: str, is_linear: bool = True) -> bool:
        return self.targets.include(layer, is_linear) and not self.ignore.include(layer, is_linear)


class Transforms:
    def __init__(self, statement: Section) -> None:
        self.statement = statement
        self.rules: list[Rule] = []
        self.attention_holders: list[str] = []
        for name, group in statement.child("transform_config").children("config_groups").items():
            steps = list(group.children("apply").values())
            for step in steps:
                step.one_of("location", (*IN_THE_WEIGHTS, *AROUND_LAYERS, *IN_ATTENTION))
            if online := [step for step in steps if step.values["location"] not in IN_THE_WEIGHTS]:
                self._add(name, group, online)

    def _add(self, name: str, group: Section, steps: list[Section]) -> None:
        group.one_of("type", ["hadamard"])
        for key in ("randomize", "requires_grad"):
            group.one_of(key, [False], False)
        size = group.get("head_dim", int)
        if size is not None and (not 0 < size <= MAX_SIZE or size & (size - 1)):
            raise group.refusal("head_dim", f"must be a power of two up to {MAX_SIZE}")
        in_attention: dict[str, list[object]] = {location: [] for location in IN_ATTENTION}
        for step in steps:
            location = step.values["location"]
            if location in IN_ATTENTION:
                in_attention[location].append((step.strings("targets"), step.strings("ignore")))
                self.attention_holders.append(f"{name}_{location}")
            else:
                layers = Targets(step, "targets"), Targets(step, "ignore")
                self.rules.append(Rule(step, f"{name}_{location}", location, size, *layers))
        if in_attention["q_attn"] != in_attention["k_cache"]:
            raise group.refusal("apply", "must transform q_attn and k_cache together or not at all")

    def size(self, location: str, layer: str, shape: tuple[int, ...], is_linear: bool = True) -> int | None:
        """Of the rotation that runs at this side of the layer, if one does."""
        rules = [rule for rule in self.rules if rule.location == location and rule.applies(layer, is_linear)]
        if not rules:
            return None
        if len(rules) > 1:
            raise self._refusal(layer, f"has {len(rules)} transforms on its {location}, and fp4kit runs one")
        width = shape[AROUND_LAYERS[location]]
        size = rules[0].sizes[layer] = rules[0].size or width
        if not 0 < size <= MAX_SIZE or width % size or size & (size - 1):
            raise self._refusal(
                layer, f"has an {location} of {width}, which no Hadamard blocks of {size} fit"
            )
        return size

    def settle(self, pool: Pool, weights: list[Entry]) -> list[Entry]:
        """Folds the rotations of other layers into their weights, and accounts for the stored matrices."""
        matrices = self._take_matrices(pool)
        if not self.rules:
            return weights
        unquantised = Targets(self.statement, "ignore")
        dense = [entry for stored in pool.tensors.values() if (entry := Entry.of(stored)).is_layer_weight]
        for entry in dense:
            # Nothing in a file gives a layer's class, but its writer lists the Linears that it left alone.
            is_linear = not _EMBEDDING.fullmatch(entry.layer)
            if (folded := self._folded(entry, pool, is_linear)) is entry:
                continue
            if not is_linear or not unquantised.name(entry.layer):
                raise entry.error(
                    "may be meant to have a transform run on it, but is not known to be a Linear"
                )
            pool.tensors[entry.name] = dataclasses.replace(pool.tensors[entry.name], read=folded.read)
        weights = [entry if entry.scheme else self._folded(entry, pool, True) for entry in weights]

        has_head = any(entry.layer.endswith("lm_head") for entry in (*weights, *dense))
        for rule in self.rules:
            if not rule.sizes:
                raise rule.section.refusal("targets", "must match a Linear layer of the checkpoint")
            if pool.config.values.get("tie_word_embeddings") and not has_head and rule.applies("lm_head"):
                raise self._refusal(
                    "lm_head", "is tied to the embedding, so it cannot have a transform of its own"
                )
        for layer, holder, stored in matrices:
            sizes = [rule.sizes.get(layer) for rule in self.rules if rule.holder == holder]
            if sizes and stored.shape[0] not in sizes:
                raise stored.error(
                    f"has shape {list(stored.shape)}, which transform_config does not give this layer"
                )
        return weights

    def _take_matrices(self, pool: Pool) -> list[tuple[str, str, Stored]]:
        holders = {*self.attention_holders, *(rule.holder for rule in self.rules)}
        matrices = []
        for name in [name for name in pool.tensors if name.endswith(".weight")]:
            layer, _, holder = name.removesuffix(".weight").rpartition(".")
            if holder in holders:
                stored = pool.tensors.pop(name)
                if len(stored.shape) != 2 or not 0 < stored.shape[0] == stored.shape[1] <= MAX_SIZE:
                    raise stored.error(f"must be a square matrix, got shape {list(stored.shape)}")
                pool.conditions.append((stored, _is_sylvester, "is not Sylvester's Hadamard matrix"))
                matrices.append((layer, holder, stored))
        return matrices

    def _folded(self, entry: Entry, pool: Pool, is_linear: bool) -> Entry:
        """H is symmetric, so `(x H) Wᵀ H` is `x (H W H)ᵀ`."""
        before, after = (self.size(side, entry.layer, entry.shape, is_linear) for side in AROUND_LAYERS)
        if not before and not after:
            return entry
        if bias := pool.tensors.get(f"{entry.layer}.bias"):
            pool.tensors[bias.name] = dataclasses.replace(
                bias, read=functools.partial(_rotated, bias.read, pool.dtype, after)
            )
        return dataclasses.replace(
            entry, read=functools.partial(_rotated, entry.read, pool.dtype, before, after)
        )

    def _refusal(self, layer: str, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.statement.file, layer)


def _rotated(
    read: Callable[[], Tensor], dtype: torch.dtype, last: int | None, first: int | None = None
) -> Tensor:
    rotated = reference.rotate(reference.rotate(read(), last).movedim(0, -1), first)
    return rotated.movedim(-1, 0).to(dtype).contiguous()


def describe(contents: Contents) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and each matrix, which is stored once under the first of its layers."""
    users: dict[tuple[str, int], list[str]] = {}
    for layer, scheme in contents.schemes.items():
        for location, size in zip(
            AROUND_LAYERS, (scheme.input_rotation, scheme.output_rotation), strict=True
        ):
            if size:
                users.setdefault((location, size), []).append(layer)
    groups, matrices = {}, {}
    for (location, size), layers in users.items():
        # QuIP's names for the two sides.
        name = {"input": "v", "output": "u"}[location]
        name += str(size) if name in groups else ""
        is_all = len(layers) == len(contents.schemes)
        where = {
            "targets": ["Linear"] if is_all else contents.spelt(layers),
            "ignore": contents.spelt(contents.left_alone) if is_all else [],
        }
        steps = (location, f"weight_{location}")[:: 1 if location == "input" else -1]
        groups[name] = {
            "type": "hadamard",
            "apply": [{**where, "location": step, "inverse": step == steps[1]} for step in steps],
            "head_dim": size,
            "precision": "torch.float32",
            "randomize": False,
            "requires_grad": False,
        }
        matrices[f"{layers[0]}.{name}_{location}.weight"] = sylvester(size)
    return {"config_groups": groups} if groups else {}, matrices
