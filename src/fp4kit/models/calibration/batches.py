"""Turns calibration data, in any common form, into arguments for the model."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fp4kit.checkpoints.errors import abbreviate, one_line
from fp4kit.models import texts
from fp4kit.models.structure import context_length, is_from_transformers, vocabulary_size

# These limits also stop an endless generator.
MAX_TOKENS = 1 << 24
MAX_BATCHES = 1 << 16
# The arguments that have a value for each token. A single sequence is taken as a batch of one.
_SEQUENCES = (
    *("its content", "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids"),
    *("decoder_input_ids", "decoder_attention_mask"),
)


class Batch(NamedTuple):
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    # A bool mask that is False for padding, or None if there is no padding.
    mask: Tensor | None


def _token_count(batch: Batch) -> int | None:
    first = next((each for each in tree_leaves(batch[:2]) if isinstance(each, Tensor)), None)
    if first is None:
        return None
    # An empty list of token ids becomes a floating-point tensor too.
    return first.shape[:-1].numel() if first.is_floating_point() and first.numel() else first.numel()


def first_tokens(batches: Sequence[Batch], tokens: int) -> Sequence[Batch]:
    """Returns the first batches that together have this many tokens, or all of them."""
    totals = itertools.accumulate(_token_count(batch) or 0 for batch in batches)
    return batches[: 1 + sum(total < tokens for total in totals)]


def _is_text(item: object, model: Any) -> bool:
    """Returns whether the item is text, a conversation or a record, and not the model's arguments."""
    if isinstance(item, Mapping):
        return not _argument_names(item, model)
    return isinstance(item, str) or (
        isinstance(item, list) and any(isinstance(each, Mapping) for each in item)
    )


def _tokenised(items: Iterator[Any], model: Any, tokenizer: Any) -> Iterator[Any]:
    """Returns the items, or batches of their tokens if the first is text."""
    start = list(itertools.islice(items, 1))
    items = itertools.chain(start, items)
    if not start or not (_is_text(first := start[0], model) or (first is None and tokenizer is not None)):
        return items
    if tokenizer is not None:
        return texts.padded_batches(texts.all_windows(items, tokenizer, texts.window_for(model, None)))
    if isinstance(first, Mapping) and texts.FIELDS.isdisjoint(first):
        return items
    raise TypeError("calibration holds text, so pass the model's tokenizer as tokenizer=")


def read(calibration: object, model: Any, tokenizer: Any = None) -> list[Batch]:
    """Iterates over the data once, and returns a copy of its batches on the CPU."""
    if isinstance(calibration, Mapping) and any(hasattr(each, "features") for each in calibration.values()):
        raise TypeError(
            f"calibration has the splits {abbreviate(list(map(repr, calibration)))}; pass one of them"
        )
    if isinstance(calibration, (Mapping, Tensor)):
        calibration = [calibration]
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration must be an iterable of texts or token batches, got {type(calibration).__name__}"
        )
    batches, tokens = [], 0
    for number, item in enumerate(_tokenised(iter(calibration), model, tokenizer)):
        try:
            batch = _batch(item, model)
        except (TypeError, ValueError) as error:
            raise type(error)(f"calibration batch {number} {error}") from None
        if (count := _token_count(batch)) is None:
            raise TypeError(f"calibration batch {number} has no tensor among the model's arguments")
        if (tokens := tokens + count) > MAX_TOKENS or number >= MAX_BATCHES:
            raise ValueError(f"calibration must have at most {MAX_TOKENS} tokens, in {MAX_BATCHES} batches")
        if count and (batch.mask is None or batch.mask.any()):
            batches.append(batch)
    if not batches:
        raise ValueError("calibration holds no tokens; a generator gives its batches only once")
    return batches


def _tensor(value: Any, name: str) -> Tensor:
    # A DataLoader over a TensorDataset wraps each batch in a list.
    if isinstance(value, (list, tuple)) and len(value) == 1 and isinstance(value[0], Tensor):
        (value,) = value
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    if isinstance(first, str):
        raise TypeError(f"has text as {name}; give either texts or tokens throughout")
    if isinstance(first, Tensor) and first is not value:
        raise TypeError(f"has {len(value)} tensors as {name}; stack them, or name them in a dict")
    try:
        tensor = torch.as_tensor(value).detach().to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"must have a tensor as {name}: {one_line(error)}") from None
    return torch.atleast_2d(tensor) if name in _SEQUENCES else tensor


def _argument(value: Any, name: str, annotation: object) -> Any:
    """Returns a model's argument. Only data becomes a tensor: flags, options and lists of sizes stay."""
    is_rows = isinstance(value, (list, tuple)) and not re.search("list|tuple", str(annotation), re.IGNORECASE)
    if is_rows or hasattr(value, "__array__") or name in _SEQUENCES:
        return _tensor(value, name)
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


def _is_open(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _argument_names(item: Mapping[str, Any], model: Any) -> list[str]:
    """A data set's rows also hold their text and labels, which the model has no use for here."""
    takes = inspect.signature(model.forward).parameters
    known = dict.fromkeys([*takes, *(("input_ids", "attention_mask") if _is_open(takes) else ())])
    return [name for name in known if item.get(name) is not None and name not in ("labels", "use_cache")]


def _batch(item: Any, model: Any) -> Batch:
    if not isinstance(item, Mapping):
        if not is_from_transformers(model):
            return Batch((_tensor(item, "its content"),), {}, None)
        item = {model.main_input_name: _tensor(item, "its content")}
    takes = inspect.signature(model.forward).parameters
    if not (names := _argument_names(item, model)):
        raise ValueError(
            f"has none of the model's arguments, only {abbreviate(list(map(repr, item)), 8) or 'nothing'}"
        )
    kwargs: dict[str, Any] = {
        name: _argument(item[name], name, getattr(takes.get(name), "annotation", "")) for name in names
    }
    mask = (
        None if item.get("attention_mask") is None else _tensor(item["attention_mask"], "attention_mask") != 0
    )
    if (tokens := kwargs.get("input_ids")) is not None:
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"has input_ids {list(tokens.shape)}, but attention_mask {list(mask.shape)}")
        if is_from_transformers(model) and tokens.numel():
            kwargs["input_ids"] = _checked(tokens, model)
            if model.config.is_encoder_decoder:
                kwargs.setdefault("decoder_input_ids", kwargs["input_ids"])
    if "use_cache" in takes or (_is_open(takes) and is_from_transformers(model) and model.can_generate()):
        kwargs["use_cache"] = False
    return Batch((), kwargs, None if mask is None or mask.all() else mask)


def _checked(tokens: Tensor, model: Any) -> Tensor:
    """Checks the token ids first, because an index out of range on a GPU would kill the process."""
    if tokens.is_floating_point() or tokens.dim() != 2:
        raise ValueError(
            f"must have integer input_ids [batch, length], got {tokens.dtype} {list(tokens.shape)}"
        )
    tokens, count = tokens.long(), vocabulary_size(model)
    for token in map(int, tokens.aminmax()):
        if not 0 <= token < count:
            raise ValueError(f"has token {token}, and the model knows 0 to {count - 1}")
    if (positions := context_length(model)) and positions < tokens.shape[1]:
        raise ValueError(f"is {tokens.shape[1]} tokens long, and the model takes at most {positions}")
    return tokens
