"""Feeds a checkpoint to transformers' `from_pretrained`, one tensor at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry
from fp4kit.checkpoints.weights import dense
from fp4kit.core import row_bytes
from fp4kit.models import small_updates
from fp4kit.models.hf import architecture, logs
from fp4kit.models.hf.experts import ToQuantise, with_stacks
from fp4kit.models.hf.origin import remember_source
from fp4kit.models.hf.quantizer import Plan
from fp4kit.models.hf.weight_map import WeightMap
from fp4kit.models.layers import to_nk_order
from fp4kit.models.layers.weight_uses import direct_users
from fp4kit.models.recipe import FP4Config
from fp4kit.models.selection import by_reason, select, why_not_packed
from fp4kit.models.spill import Spill
from fp4kit.models.structure import are_equal, owner_of

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class _LazyTensor:
    """A state dict value that is read when transformers indexes it, like a safetensors slice."""

    read: Callable[[], Tensor]
    advance: Callable[[], None]

    def __getitem__(self, everything: object) -> Tensor:
        tensor = self.read()
        self.advance()
        return tensor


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
    *,
    kind: Any = None,
    model_args: tuple[Any, ...] = (),
    quantization_config: FP4Config | None = None,
    spill: Spill | None = None,
    **options: Any,
) -> Any:
    """Loads the model as the class `kind`, or else as its own. `options` are `from_pretrained`'s."""
    skeleton, options = architecture.requested(checkpoint, trust_remote_code, kind, options)
    # Another class than the checkpoint's own may have a new head, or lack some of its parts.
    is_exact = kind is None or kind.__name__ in (checkpoint.config.get("architectures") or ())
    if options.pop("ignore_mismatched_sizes", False):
        checkpoint, is_exact = _without_misfits(checkpoint, skeleton), False
    key_mapping, config = options.get("key_mapping"), quantization_config
    if config is not None:
        activations = config._recipe.activations
    chosen = _to_quantise(skeleton, config, device_map, spill)
    checkpoint = with_stacks(checkpoint, skeleton, key_mapping, chosen)
    weight_map = WeightMap(skeleton, checkpoint.entries, key_mapping)
    weight_map.check(checkpoint, is_exact)
    stored, readers = _readers(checkpoint, weight_map, chosen.modules if chosen else ())
    wholes = {
        place.targets[0]: dataclasses.replace(checkpoint.entries[key], read=readers[key])
        for key, place in weight_map.places.items()
        if place.is_whole
    }
    if spill is not None:
        spill.sources = wholes
    # A quantised head is no longer the embedding, whatever the config says.
    untied = {twin for target in stored for twin in weight_map.ties[target] if twin in weight_map.filled}
    plan = Plan(stored, activations, config, spill, untied) if stored or config else None
    count_one = functools.partial(advance, len(weight_map.places))
    wants_report = options.pop("output_loading_info", False)
    if options.get("generation_config") is None:
        options["generation_config"] = architecture.generation_config(checkpoint)
    # Hub kernels would run code from the hub.
    options.setdefault("use_kernels", False)

    state = {weight_map.places[key].key: _LazyTensor(read, count_one) for key, read in readers.items()}
    if options.get("offload_folder") and (not isinstance(device_map, dict) or "disk" in device_map.values()):
        # transformers offloads only what it reads, so a tied weight must come under each of its names.
        for target, entry in wholes.items():
            twins = () if target in stored else set(weight_map.ties[target]) - weight_map.filled
            state |= dict.fromkeys(twins, _LazyTensor(entry.read, lambda: None))

    with _naming_files(wholes):
        model, report = type(skeleton).from_pretrained(
            None,
            *model_args,
            config=skeleton.config,
            state_dict=state,
            # Passing this here, and not in the config, makes transformers load in order and without threads.
            quantization_config=plan,
            dtype=checkpoint.dtype,
            device_map=device_map,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    lost = set(report["missing_keys"]) & weight_map.filled
    for key in (*lost, *(mismatch[0] for mismatch in report["mismatched_keys"])):
        raise CheckpointError(
            "could not be put together from the checkpoint's tensors", checkpoint.folder, key
        )
    _restore_ties(model, weight_map, list(filter(weight_map.is_linear_weight, stored)))
    model.name_or_path = model.config.name_or_path = name
    remember_source(model, checkpoint.source)
    return (model, report) if wants_report else model


def _to_quantise(
    skeleton: Any, config: FP4Config | None, device_map: Any, spill: Spill | None
) -> ToQuantise | None:
    if config is None:
        return None
    is_qat = small_updates.is_marked_qat(skeleton)
    recipe = config._recipe_for(False, is_qat) if config.calibration is None else None
    return ToQuantise(
        set(select(skeleton, config).layers), recipe, spill.device if spill else _first_gpu(device_map)
    )


def _first_gpu(device_map: Any) -> torch.device:
    """Returns a GPU that the map uses, or else the CPU."""
    for place in device_map.values() if isinstance(device_map, dict) else [device_map]:
        if torch.cuda.is_available() and str(place) not in ("None", "cpu", "disk"):
            return torch.device("cuda" if place in _AUTOMATIC else place)
    return torch.device("cpu")


def _without_misfits(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    """Drops the dense tensors of another shape than the model's, which transformers then initialises."""
    weight_map, entries = WeightMap(skeleton, checkpoint.entries), dict(checkpoint.entries)
    for key, place in weight_map.places.items():
        if (
            place.is_whole
            and not entries[key].scheme
            and entries[key].shape != weight_map.tensors[place.targets[0]].shape
        ):
            del entries[key]
    return dataclasses.replace(checkpoint, entries=entries)


@contextlib.contextmanager
def _naming_files(entries: dict[str, Entry]) -> Iterator[None]:
    """Makes an error about one of the model's weights name the file's tensor instead."""
    try:
        yield
    except CheckpointError as error:
        if error.file is None and error.tensor in entries:
            raise entries[error.tensor].error(error.cause) from None
        raise


def _readers(
    checkpoint: Checkpoint, weight_map: WeightMap, chosen: Container[str]
) -> tuple[dict[str, Entry], dict[str, Callable[[], Tensor]]]:
    """Returns the model's weights that stay packed, and a reader for each key.

    Other weights are dequantised, as are the FP8 ones of the `chosen` layers, which are to become FP4.
    """
    users, sources = direct_users(weight_map.modules), dict[str, list[Entry]]()
    for key, place in weight_map.places.items():
        sources.setdefault(place.targets[0], []).append(checkpoint.entries[key])
    stored, readers, expanded = dict[str, Entry](), dict[str, Callable[[], Tensor]](), dict[str, str]()
    for key, place in weight_map.places.items():
        entry, target = checkpoint.entries[key], place.targets[0]
        readers[key] = entry.read
        if not entry.scheme:
            continue
        if weight_map.is_stack(target) and len(entry.shape) == 3:
            stored[target] = entry
            continue
        holders = [
            twin
            for each in place.targets
            for twin in weight_map.ties[each]
            if twin == each or twin not in weight_map.filled
        ]
        layers = [weight_map.modules[owner_of(each)] for each in holders]
        if not all(map(weight_map.is_matrix, holders)):
            reason = "no Linear or embedding holds it"
        elif not (
            place.is_whole
            or (place.moves_rows and {each.scheme for each in sources[target]} == {entry.scheme})
        ):
            reason = "transformers rearranges it"
        else:
            reason = next(filter(None, (why_not_packed(layer, users) for layer in layers)), "")
        if entry.scheme.has_unfused_rotations and (reason or {*map(type, layers)} != {torch.nn.Linear}):
            raise entry.error("has a Hadamard transform that only a plain Linear can run")
        is_chosen = not entry.is_fp4 and any(owner_of(each) in chosen for each in holders)
        if reason or is_chosen:
            readers[key] = functools.partial(_dequantized, entry, layers[0] if place.is_whole else None)
            expanded |= {} if is_chosen else {key: reason}
        else:
            stored |= dict.fromkeys(holders, entry)
            readers[key] = entry.read if place.is_whole else functools.partial(_as_rows, entry)
    if expanded:
        warnings.warn(f"fp4kit: expanded to {checkpoint.dtype}: {by_reason(expanded)}", stacklevel=6)
    return stored, readers


def _dequantized(entry: Entry, layer: Any) -> Tensor:
    values = dense(entry.read())
    return values if layer is None else to_nk_order(layer, values).contiguous()


def _as_rows(entry: Entry) -> Tensor:
    """transformers moves the rows of plain tensors only. Bytes are exact in any dtype that it casts to."""
    weight: Any = entry.read()
    return row_bytes.join(weight._portable())


def _restore_ties(model: Any, weight_map: WeightMap, packed: list[str]) -> None:
    """Ties weights that were stored twice if they are equal. If not, it unties them in the config."""
    for target in packed:
        layer = model.get_submodule(owner_of(target))
        for twin in weight_map.ties[target]:
            if (other := model.get_parameter(twin)) is layer.weight:
                continue
            if are_equal(other, layer.weight):
                layer.weight = other
            else:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
