"""Feeds a checkpoint to `from_pretrained` one tensor at a time, then makes its FP4 layers fp4kit's."""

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
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, carry_over
from fp4kit.checkpoints.errors import abbreviate
from fp4kit.core import checks
from fp4kit.core.activations import ACTIVATIONS
from fp4kit.core.formats import FORMATS
from fp4kit.models import stacks
from fp4kit.models.hf import architecture, logs
from fp4kit.models.hf.quantizer import Plan, mark
from fp4kit.models.hf.save import remember_source
from fp4kit.models.hf.weight_map import WeightMap, with_stacks
from fp4kit.models.recipe import AS_STORED
from fp4kit.models.structure import owner_of
from fp4kit.nn.experts import PROJECTIONS
from fp4kit.nn.rotated import RotatedLinear
from fp4kit.tensor import FP4Tensor

# A layer's `activations` and `input_scale`.
LayerActQuant = tuple[str | None, Tensor | None]


@dataclass(frozen=True)
class _LazyTensor:
    """A state dict value that is read when transformers indexes it, like a safetensors slice."""

    entry: Entry
    stays_packed: bool
    advance: Callable[[], None]

    def __getitem__(self, everything: object) -> Tensor:
        tensor = self.entry.read()
        self.advance()
        return tensor.dequantize() if isinstance(tensor, FP4Tensor) and not self.stays_packed else tensor


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides transformers' progress bars, for a caller that draws its own."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@logs.deferred()
def load_checkpoint(
    checkpoint: Checkpoint,
    name: str,
    device_map: Any,
    activations: str | None,
    trust_remote_code: bool,
    advance: Callable[[int], None] = lambda total: None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> Any:
    skeleton = architecture.skeleton(checkpoint, trust_remote_code)
    checkpoint = with_stacks(checkpoint, skeleton)
    weight_map = WeightMap(skeleton, checkpoint.entries)
    weight_map.check(checkpoint)
    packed = _packed_weights(checkpoint, weight_map)
    act_quants = {target: _act_quant(entry, activations) for target, entry in packed.items()}
    _check_stacks_agree(packed, act_quants, weight_map)
    # A quantised head is no longer the embedding, whatever the config says.
    untied = {twin for target in packed for twin in weight_map.ties[target] if twin in weight_map.filled}
    sizes = {target: 0.5 + 1 / FORMATS[entry.storage].block_size for target, entry in packed.items()}
    count_one = functools.partial(advance, len(weight_map.places))

    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict={
            place.key: _LazyTensor(checkpoint.entries[key], place.targets[0] in packed, count_one)
            for key, place in weight_map.places.items()
        },
        # Passing this here, and not in the config, makes transformers load in order and without threads.
        quantization_config=Plan(sizes, untied) if packed else None,
        generation_config=architecture.generation_config(checkpoint),
        dtype=checkpoint.dtype,
        device_map=device_map,
        # A copy, since transformers writes to it.
        max_memory=max_memory and dict(max_memory),
        # Hub kernels would run code from the hub.
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for key in (*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])):
        raise CheckpointError(
            "could not be put together from the checkpoint's tensors", checkpoint.folder, key
        )

    linears = {target: entry for target, entry in packed.items() if not weight_map.is_stack(target)}
    for target, entry in linears.items():
        _adopt(model.get_submodule(owner_of(target)), entry, *act_quants[target])
    for owner in dict.fromkeys(owner_of(target) for target in packed if target not in linears):
        both = [act_quants[f"{owner}.{projection}"] for projection in PROJECTIONS]
        _adopt_experts(model.get_submodule(owner), stacks.gating_of(weight_map.modules[owner]), both)
    if activations != AS_STORED:
        _keep_stored_activations(model, packed)
    _restore_ties(model, weight_map, linears)
    if packed:
        mark(model)
    vars(model.config).pop("quantization_config", None)
    model.name_or_path = model.config.name_or_path = name
    remember_source(model, checkpoint.source)
    return model


def _packed_weights(checkpoint: Checkpoint, weight_map: WeightMap) -> dict[str, Entry]:
    """Returns the weights that stay FP4: those of experts and plain Linears. Any other is dequantised."""
    packed: dict[str, Entry] = {}
    expanded = []
    for name, place in weight_map.places.items():
        if not (entry := checkpoint.entries[name]).scheme:
            continue
        target = place.targets[0]
        holders = [
            twin for twin in weight_map.ties[target] if twin == target or twin not in weight_map.filled
        ]
        layers = [weight_map.modules[owner_of(each)] for each in holders if weight_map.is_linear_weight(each)]
        if weight_map.is_stack(target):
            packed[target] = entry
        elif place.is_whole and [type(layer) for layer in layers] == [torch.nn.Linear] * len(holders):
            packed |= dict.fromkeys(holders, entry)
        elif entry.scheme.has_unfused_rotations:
            raise entry.error("has a Hadamard transform that only a plain Linear can run")
        else:
            expanded.append(name)
    if expanded:
        message = (
            f"fp4kit: expanded to {checkpoint.dtype}, as no plain Linear holds them: {abbreviate(expanded)}"
        )
        warnings.warn(message, stacklevel=5)
    return packed


def _act_quant(entry: Entry, asked: str | None) -> LayerActQuant:
    assert entry.scheme is not None
    kind = entry.scheme.activations if asked == AS_STORED else asked
    if kind is None:
        return None, None
    if asked == AS_STORED and kind not in ACTIVATIONS:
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
    packed: dict[str, Entry], act_quants: dict[str, LayerActQuant], weight_map: WeightMap
) -> None:
    for target in filter(weight_map.is_stack, packed):
        first, second = (act_quants[f"{owner_of(target)}.{projection}"][0] for projection in PROJECTIONS)
        if first != second:
            kinds = f"{first or '16-bit'} activations in one projection and {second or '16-bit'} in the other"
            raise packed[target].error(f"has {kinds}; leave them 16-bit")


def _on_weight_device(weight: Tensor, input_scale: Tensor | None) -> Tensor | None:
    """Moves the scale to the weight's device. For an offloaded weight, the scale stays on the CPU."""
    return input_scale if input_scale is None or weight.is_meta else input_scale.to(weight.device)


def _adopt_experts(module: Any, gating: Any, act_quants: list[LayerActQuant]) -> None:
    weights = [getattr(module, projection) for projection in PROJECTIONS]
    scales = [
        _on_weight_device(weight, scale) for weight, (_, scale) in zip(weights, act_quants, strict=True)
    ]
    nn.Experts._adopt(module, weights, gating, act_quants[0][0], scales)


def _adopt(layer: Any, entry: Entry, activations: str | None, input_scale: Tensor | None) -> None:
    assert entry.scheme is not None
    kind = RotatedLinear if entry.scheme.has_unfused_rotations else nn.Linear
    kind._adopt(layer, layer.weight, activations, _on_weight_device(layer.weight, input_scale))
    if kind is RotatedLinear:
        layer.input_rotation = None if entry.scheme.fused_rotation else entry.scheme.input_rotation
        layer.output_rotation = entry.scheme.output_rotation


def _keep_stored_activations(model: Any, packed: dict[str, Entry]) -> None:
    """Records the checkpoint's activation settings on the layers, so that `save_model` can write them."""
    for target, entry in packed.items():
        if kind := carry_over.activations_of(entry):
            owner, _, leaf = target.rpartition(".")
            stored = vars(model.get_submodule(owner)).setdefault("_stored_activations", {})
            stored[leaf] = kind, entry.read_input_scale() if kind == "nvfp4" else None


def _restore_ties(model: Any, weight_map: WeightMap, packed: dict[str, Entry]) -> None:
    """Ties weights that were stored twice if they are equal. If not, it unties them in the config."""
    for target in packed:
        layer = model.get_submodule(owner_of(target))
        for twin in weight_map.ties[target]:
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
