"""Hands a checkpoint to `from_pretrained` one tensor at a time, and then makes its FP4 layers fp4kit's."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4kit import nn
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, portable
from fp4kit.checkpoints.errors import some_of
from fp4kit.core import checks
from fp4kit.core.activations import ACTIVATIONS
from fp4kit.core.formats import FORMATS
from fp4kit.models import stacks
from fp4kit.models.hf import architecture, experts, logs, origin
from fp4kit.models.hf.placement import Placement
from fp4kit.models.hf.quantizer import Plan, mark
from fp4kit.models.recipe import AS_STORED
from fp4kit.models.structure import owner_of
from fp4kit.nn.experts import PROJECTIONS
from fp4kit.nn.rotated import RotatedLinear
from fp4kit.tensor import FP4Tensor

# A layer's `activations` and `input_scale`.
Rounding = tuple[str | None, Tensor | None]


@dataclass(frozen=True)
class _Unread:
    """transformers indexes each value of a state dict when its turn comes, as it would a file's slice."""

    entry: Entry
    stays_packed: bool
    advance: Callable[[], None]

    def __getitem__(self, everything: object) -> Tensor:
        tensor = self.entry.read()
        self.advance()
        return tensor.dequantize() if isinstance(tensor, FP4Tensor) and not self.stays_packed else tensor


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """For a caller that draws its own."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@logs.held()
def load(
    checkpoint: Checkpoint,
    name: str,
    device_map: Any,
    activations: str | None,
    trust_remote_code: bool,
    advance: Callable[[int], None] = lambda total: None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> Any:
    skeleton = architecture.skeleton(checkpoint, trust_remote_code)
    checkpoint = experts.with_stacks(checkpoint, skeleton)
    placement = Placement(skeleton, checkpoint.entries)
    placement.check(checkpoint)
    packed = _packed(checkpoint, placement)
    treatments = {target: _act_quant(entry, activations) for target, entry in packed.items()}
    _check_stacks_agree(packed, treatments, placement)
    # A quantised head is no longer the embedding, whatever the config says.
    untied = {twin for target in packed for twin in placement.ties[target] if twin in placement.filled}
    sizes = {target: 0.5 + 1 / FORMATS[entry.storage].block_size for target, entry in packed.items()}
    count_one = functools.partial(advance, len(placement.places))

    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict={
            place.key: _Unread(checkpoint.entries[key], place.targets[0] in packed, count_one)
            for key, place in placement.places.items()
        },
        # Given here and not in the config, it makes transformers load in turn, and not in threads.
        quantization_config=Plan(sizes, untied) if packed else None,
        generation_config=architecture.generation_config(checkpoint),
        dtype=checkpoint.dtype,
        device_map=device_map,
        # A copy, since transformers writes to it.
        max_memory=max_memory and dict(max_memory),
        # They would be code from the hub.
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for key in (*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])):
        raise CheckpointError(
            "could not be put together from the checkpoint's tensors", checkpoint.folder, key
        )

    linears = {target: entry for target, entry in packed.items() if not placement.is_stack(target)}
    for target, entry in linears.items():
        _adopt(model.get_submodule(owner_of(target)), entry, *treatments[target])
    for owner in dict.fromkeys(owner_of(target) for target in packed if target not in linears):
        both = [treatments[f"{owner}.{projection}"] for projection in PROJECTIONS]
        _adopt_experts(model.get_submodule(owner), stacks.gating_of(placement.modules[owner]), both)
    if activations != AS_STORED:
        _keep_stored_activations(model, packed)
    _settle_ties(model, placement, linears)
    if packed:
        mark(model)
    vars(model.config).pop("quantization_config", None)
    model.name_or_path = model.config.name_or_path = name
    origin.remember(model, checkpoint.source)
    return model


def _packed(checkpoint: Checkpoint, placement: Placement) -> dict[str, Entry]:
    """The weights that stay FP4. Only experts or a plain Linear can hold one, and any other is expanded."""
    packed: dict[str, Entry] = {}
    expanded = []
    for name, place in placement.places.items():
        if not (entry := checkpoint.entries[name]).scheme:
            continue
        target = place.targets[0]
        holders = [twin for twin in placement.ties[target] if twin == target or twin not in placement.filled]
        layers = [placement.modules[owner_of(each)] for each in holders if placement.is_linear_weight(each)]
        if placement.is_stack(target):
            packed[target] = entry
        elif place.is_whole and [type(layer) for layer in layers] == [torch.nn.Linear] * len(holders):
            packed |= dict.fromkeys(holders, entry)
        elif entry.scheme.has_unfused_rotations:
            raise entry.error("has a Hadamard transform that only a plain Linear can run")
        else:
            expanded.append(name)
    if expanded:
        message = (
            f"fp4kit: expanded to {checkpoint.dtype}, as no plain Linear holds them: {some_of(expanded)}"
        )
        warnings.warn(message, stacklevel=5)
    return packed


def _act_quant(entry: Entry, asked: str | None) -> Rounding:
    assert entry.scheme is not None
    kind = entry.scheme.activations if asked == AS_STORED else asked
    if kind is None:
        return None, None
    if kind not in ACTIVATIONS:
        raise entry.error(f"is meant for {kind} activations, which fp4kit does not have; leave them 16-bit")
    try:
        checks.activations(kind, entry.shape[-1])
    except ValueError as error:
        raise entry.error(f"cannot take {kind} activations: {error}") from None
    if asked != AS_STORED or kind != "nvfp4":
        return kind, None
    if (scale := entry.read_input_scale()) is None:
        raise entry.error(
            "has a missing or zero input scale, so its activations cannot be as the checkpoint says"
        )
    return kind, scale


def _check_stacks_agree(
    packed: dict[str, Entry], treatments: dict[str, Rounding], placement: Placement
) -> None:
    for target in filter(placement.is_stack, packed):
        first, second = (treatments[f"{owner_of(target)}.{projection}"][0] for projection in PROJECTIONS)
        if first != second:
            kinds = f"{first or '16-bit'} activations in one product and {second or '16-bit'} in the other"
            raise packed[target].error(f"has {kinds}; leave them 16-bit")


def _beside(weight: Tensor, input_scale: Tensor | None) -> Tensor | None:
    """An offloaded weight is on no device, and a scale on the CPU serves any."""
    return input_scale if input_scale is None or weight.is_meta else input_scale.to(weight.device)


def _adopt_experts(module: Any, gating: Any, treatments: list[Rounding]) -> None:
    weights = [getattr(module, projection) for projection in PROJECTIONS]
    scales = [_beside(weight, scale) for weight, (_, scale) in zip(weights, treatments, strict=True)]
    nn.Experts._adopt(module, weights, gating, treatments[0][0], scales)


def _adopt(layer: Any, entry: Entry, activations: str | None, input_scale: Tensor | None) -> None:
    assert entry.scheme is not None
    kind = RotatedLinear if entry.scheme.has_unfused_rotations else nn.Linear
    kind._adopt(layer, layer.weight, activations, _beside(layer.weight, input_scale))
    if kind is RotatedLinear:
        layer.input_rotation = None if entry.scheme.fused_rotation else entry.scheme.input_rotation
        layer.output_rotation = entry.scheme.output_rotation


def _keep_stored_activations(model: Any, packed: dict[str, Entry]) -> None:
    """The layers do not run as the checkpoint says, but `save_model` must be able to say it again."""
    for target, entry in packed.items():
        if kind := portable.activations_of(entry):
            owner, _, leaf = target.rpartition(".")
            stored = vars(model.get_submodule(owner)).setdefault("_stored_activations", {})
            stored[leaf] = kind, entry.read_input_scale() if kind == "nvfp4" else None


def _settle_ties(model: Any, placement: Placement, packed: dict[str, Entry]) -> None:
    """Twins that were both stored are tied again if they are equal. If not, the config stops claiming it."""
    for target in packed:
        layer = model.get_submodule(owner_of(target))
        for twin in placement.ties[target]:
            if (other := model.get_parameter(twin)) is layer.weight:
                continue
            if isinstance(other, FP4Tensor) and _are_equal(other, layer.weight):
                layer.weight = other
            else:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _are_equal(first: FP4Tensor, second: FP4Tensor) -> bool:
    if first.is_meta or repr(first) != repr(second):
        return False
    parts = zip(*(each._portable().tensors.values() for each in (first, second)), strict=True)
    return all(torch.equal(*pair) for pair in parts)
