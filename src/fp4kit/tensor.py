"""`FP4Tensor` and `FP8Tensor`, and `PackedTensor`, the tensor subclass under them.

`PackedTensor` wraps a `Packed` record so that modules, autograd and torch.compile can hold it like any other
tensor. Custom operators take only plain tensors and constants, so `operands` flattens a weight into those.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import FP8, Format, Fp8Format, format_named, fp8_format, stored_format
from fp4kit.core.layouts import LAYOUTS, PORTABLE
from fp4kit.core.packed import PARTS, ExactDtype, Packed

PICKLE_VERSION = 1

# The constants that go with the inner tensors: dtype, format, layout, shape, exact dtype and rotation.
Constants = tuple[torch.dtype, str, str, tuple[int, ...], int, int | None]


class PackedTensor(Tensor):
    """A tensor subclass that holds one copy of the packed data, in the layout of its device's backend."""

    # Filled in by fp4kit.ops.
    _function_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    _dispatch_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    # The name of the function that creates this kind of tensor, for error messages.
    _factory: ClassVar[str]

    # Aliases such as `.data` share this record, so a `copy_` into one shows in all.
    _packed: Packed

    def __new__(
        cls,
        packed: Packed | PackedTensor,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | None = None,
        *,
        requires_grad: bool = False,
    ) -> Any:
        if isinstance(packed, cls):
            # accelerate rebuilds a parameter that it has moved as `type(old)(new, requires_grad=...)`.
            return torch.nn.Parameter(packed, requires_grad)
        if not isinstance(packed, Packed):
            raise TypeError(f"call {cls._factory} or {cls.__name__}.from_packed to make one")
        self = Tensor._make_wrapper_subclass(
            cls, packed.shape if size is None else size, dtype=dtype, device=packed.device
        )
        self._packed = packed
        return self

    @property
    def codes(self) -> Tensor:
        """uint8: E2M1 [..., N, K/2] with the even element in the low nibble, or E4M3 [..., N, K]."""
        return self._portable().codes

    @property
    def scales(self) -> Tensor:
        """The block scales [..., N, K/block], as uint8 for FP4 and as fp32 for FP8."""
        return self._portable().scales

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's fp32 multiplier, which broadcasts to [..., N, 1]. None for other formats."""
        return self._packed.global_scale

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size in memory of the packed data."""
        return sum(part.nbytes for part in self._packed.tensors.values())

    def data_ptr(self) -> int:
        """Returns the address of the codes. accelerate treats weights with the same address as tied."""
        return self._packed.codes.data_ptr()

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the values as an ordinary tensor, of this tensor's dtype unless another is given."""
        dtype = self.dtype if dtype is None else dtype
        checks.float_dtype(dtype, "dtype")
        return torch.ops.fp4kit.dequantize(*operands(self), dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        rotation = self._packed.rotation
        kind = self._packed.format.name + (f", rotation={rotation}" if rotation else "")
        facts = f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"{type(self).__name__}({kind}, {facts})"

    # Copies and pickles

    def _portable(self) -> Packed:
        return dispatch.to_portable(self._packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = type(self)(dispatch.copy(self._packed, self.device), self.dtype)
        return with_grad_flags(copy, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def _pickled_state(self) -> dict[str, Any]:
        """Returns what a pickle stores. The parts are in the portable layout, so any device can open it."""
        portable, scale = self._portable(), self.global_scale
        return {
            **portable.tensors,
            # Between processes, either all the parts are shared or none is.
            "global_scale": scale if scale is None or portable is self._packed else scale.clone(),
            "dtype": self.dtype,
            "requires_grad": self.requires_grad,
            "is_parameter": isinstance(self, torch.nn.Parameter),
        }

    # torch's subclass protocols

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in cls._function_handlers:
            return cls._function_handlers[func](*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in cls._dispatch_handlers:
            return cls._dispatch_handlers[func](*args, **(kwargs or {}))
        raise unsupported_op(
            next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)), str(func)
        )

    def __tensor_flatten__(self) -> tuple[list[str], Constants]:
        return [f"_{name}" for name in self._packed.tensors], self._constants

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], constants: Constants, size: Sequence[int], stride: Sequence[int]
    ) -> Any:
        arguments: tuple[Any, ...] = (*(inner.get(f"_{name}") for name in PARTS), *constants[1:])
        return cls(from_operands(*arguments), constants[0], size)

    def _stable_hash_for_caching(self) -> str:
        parts = [(name, part.shape) for name, part in self._packed.tensors.items()]
        return repr((self._constants, self.shape, self.device, self.requires_grad, parts))

    # torch.compile finds the parts as attributes of the tensor itself.
    _codes = property(lambda self: self._packed.codes)
    _scales = property(lambda self: self._packed.scales)
    _global_scale = property(lambda self: self._packed.global_scale)
    _row_exponents = property(lambda self: self._packed.row_exponents)
    _corrections = property(lambda self: self._packed.corrections)
    _format = property(lambda self: self._packed.format.name)
    _layout = property(lambda self: self._packed.layout.name)
    _shape = property(lambda self: self._packed.shape)
    _exact_dtype = property(lambda self: int(self._packed.exact_dtype))
    _rotation = property(lambda self: self._packed.rotation)
    _constants = property(
        lambda self: (self.dtype, self._format, self._layout, self._shape, self._exact_dtype, self._rotation)
    )


# `operands` in torch's schema language, to be formatted with a name. The tensors come first.
OPERANDS_SCHEMA = (
    "Tensor {0}_codes, Tensor {0}_scales, Tensor? {0}_global_scale, Tensor? {0}_row_exponents, "
    "Tensor? {0}_corrections, str {0}_format, str {0}_layout, SymInt[] {0}_shape, "
    "int {0}_exact_dtype, int? {0}_rotation"
)
NUM_OPERAND_TENSORS, NUM_OPERANDS = len(PARTS), OPERANDS_SCHEMA.count(",") + 1


def operands(w: PackedTensor) -> tuple[Any, ...]:
    """Flattens `w` into the leading arguments of a custom operator, in the order of `OPERANDS_SCHEMA`."""
    return w._codes, w._scales, w._global_scale, w._row_exponents, w._corrections, *w._constants[1:]


def from_operands(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    row_exponents: Tensor | None,
    corrections: Tensor | None,
    format: str,
    layout: str,
    shape: Sequence[int],
    exact_dtype: int,
    rotation: int | None,
) -> Packed:
    """Rebuilds the `Packed` record from `operands(w)`."""
    described = stored_format(format), LAYOUTS[layout], tuple(shape)
    return Packed(
        *described, codes, scales, global_scale, row_exponents, ExactDtype(exact_dtype), rotation, corrections
    )


def unsupported_op(tensor: Any, operation: str) -> NotImplementedError:
    name = _name_in_model(tensor)
    return NotImplementedError(
        f"{type(tensor).__name__} does not support {operation}, which was applied to {name or tensor}. "
        "A packed tensor can be the weight of F.linear or F.embedding, and has detach, clone, to and copy_. "
        "For anything else, keep the layer dense by naming it in `skip` when you quantise, or make the model "
        "dense with fp4kit.dequantize_model(model). For a tensor of your own, call .dequantize() first"
    )


def _name_in_model(tensor: PackedTensor) -> str | None:
    """Returns the tensor's name in the outermost module on the call stack that holds it, for an error."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    callers = (frame.f_locals.get(name) for frame in reversed(frames) for name in ("self", "model", "module"))
    for module in {id(each): each for each in callers if isinstance(each, torch.nn.Module)}.values():
        # A wrapper may still be inside its constructor.
        for name, held in module.named_parameters() if "_parameters" in vars(module) else ():
            if isinstance(held, PackedTensor) and held._packed is tensor._packed:
                return name
    return None


def finish_unpickling(tensor: PackedTensor, state: dict[str, Any]) -> Any:
    """Restores memory sharing and the autograd flags on a tensor that `from_packed` made from a pickle."""
    packed, scale = tensor._packed, state["global_scale"]
    # `from_packed` copies the global scale, but codes in shared memory need a scale that is shared too.
    if scale is not None and packed.layout is PORTABLE and scale.device == packed.device:
        packed.global_scale = scale
    return with_grad_flags(tensor, state["requires_grad"], state["is_parameter"])


def with_grad_flags(tensor: PackedTensor, requires_grad: bool, is_parameter: bool) -> Any:
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class QuantizedTensor(PackedTensor):
    """What a layer can hold as its weight: an `FP4Tensor` or an `FP8Tensor`.

    It supports `F.linear`, `F.embedding`, `detach`, `clone`, `to` and `copy_`. For anything else,
    `dequantize` it.
    """

    _factory = "fp4kit.quantize"

    @property
    def format(self) -> str:
        """One of "mxfp4", "nvfp4" and "fp8"."""
        return FP8.name if (format := self._packed.format).is_fp8 else format.name

    @property
    def rotation(self) -> int | None:
        """The size of the block Hadamard rotation under which the values are stored, if there is one."""
        return self._packed.rotation

    def _like(self, codes: Tensor, scales: Tensor, global_scale: Tensor | None) -> QuantizedTensor:
        """Returns a tensor of this format, rotation and dtype, from other parts in the portable layout."""
        return from_parts(self._packed.format, codes, scales, global_scale, self.rotation, self.dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = {**self._pickled_state(), "format": self._format, "rotation": self.rotation}
        return _unpickle, (PICKLE_VERSION, state)


def from_parts(
    format: Format,
    codes: Tensor,
    scales: Tensor,
    global_scale: float | Tensor | None,
    rotation: int | None,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """Checks a tensor's parts, which are as its `codes`, `scales` and `global_scale` give them."""
    if not isinstance(format, Fp8Format):
        return FP4Tensor.from_packed(
            codes, scales, format.name, global_scale=global_scale, rotation=rotation, dtype=dtype
        )
    checks.float_dtype(dtype, "dtype")
    codes = checks.as_bytes(codes, "codes", torch.float8_e4m3fn)
    checks.quantisable_shape(tuple(codes.shape), format)
    wanted = [*codes.shape[:-1], format.row_widths(codes.shape[-1])[1]]
    if list(scales.shape) != wanted:
        raise ValueError(
            f"{format} codes of shape {list(codes.shape)} need scales of shape {wanted}, "
            f"got {list(scales.shape)}"
        )
    checks.finite_fp8(codes, "codes")
    scales = scales.detach().to(codes.device, torch.float32)
    if codes.dim() == 2 and format.block_rows != 1 and not codes.is_meta:
        # Rows that have been moved or cut may no longer share their scales.
        rows = torch.arange(len(codes), device=codes.device)
        if not torch.equal(scales, scales[rows - rows % (format.block_rows or len(rows))]):
            format = fp8_format(1, format.block_size)
    return FP8Tensor(dispatch.from_portable(codes, scales, format, None, None), dtype)


class FP8Tensor(QuantizedTensor):
    """A tensor [..., N, K] held as E4M3, with scales for the whole, for each row or for each block."""

    @classmethod
    def from_packed(
        cls,
        codes: Tensor,
        scales: Tensor,
        *,
        block_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> FP8Tensor:
        """Wraps E4M3 values and their multipliers.

        Args:
            codes: [..., N, K], as uint8 or float8_e4m3fn, with no NaN.
            scales: floats [..., N, blocks].
            block_size: the elements of a row that share a scale. By default, all do.
            dtype: the dtype that the tensor reports, and dequantises to by default.
        """
        if block_size is not None and not (type(block_size) is int and 0 < block_size <= checks.MAX_EXTENT):
            raise ValueError(f"block_size must be an int from 1 to 2^30, or None, got {block_size!r}")
        checks.float_tensor(scales, "scales")
        return cast(FP8Tensor, from_parts(fp8_format(1, block_size or 0), codes, scales, None, None, dtype))

    @property
    def block_size(self) -> int | None:
        """The elements of a row that share a scale, or None if all do."""
        return self._packed.format.block_size or None


class FP4Tensor(QuantizedTensor):
    """A tensor [..., N, K] held as MXFP4 or NVFP4. Make one with `quantize` or `from_packed`."""

    @classmethod
    def from_packed(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: str,
        *,
        global_scale: float | Tensor | None = None,
        rotation: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> FP4Tensor:
        """Wraps bytes that are in the portable layout.

        Args:
            codes: [..., N, K/2], two codes a byte with the even element low; uint8 or float4_e2m1fn_x2.
            scales: [..., N, K/block]; uint8, or the format's float8 dtype.
            format: "mxfp4" or "nvfp4".
            global_scale: NVFP4's positive multiplier, which broadcasts to [..., N, 1]. None means 1.
            rotation: the size of the block Hadamard rotation that was applied before quantising.
            dtype: the dtype that the tensor reports, and dequantises to by default.
        """
        spec = format_named(format)
        checks.float_dtype(dtype, "dtype")
        codes, scales, multiplier = checks.portable_parts(codes, scales, spec, global_scale)
        rotation = checks.rotation(rotation, 2 * codes.shape[-1])
        return cls(dispatch.from_portable(codes, scales, spec, multiplier, rotation), dtype)


def _unpickle(version: int, state: dict[str, Any]) -> QuantizedTensor:
    """Rebuilds a pickled tensor. Pickles name this function and its module, so neither can change."""
    checks.pickle_version(version, PICKLE_VERSION, "FP4Tensor")
    parts = (state[name] for name in ("codes", "scales", "global_scale", "rotation", "dtype"))
    return finish_unpickling(from_parts(stored_format(state["format"]), *parts), state)


torch.serialization.add_safe_globals([_unpickle])
