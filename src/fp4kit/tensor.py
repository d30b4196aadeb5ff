"""FP4Tensor: one copy of the data, in its device's layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fp4kit import checks, dispatch
from fp4kit.formats import FORMATS, format_named
from fp4kit.layouts import LAYOUTS
from fp4kit.packed import Packed, Reach

PICKLE_VERSION = 1

# The constants that go with the inner tensors: dtype, format, layout, shape, reach and rotation.
Constants = tuple[torch.dtype, str, str, tuple[int, ...], int, int | None]


class FP4Tensor(Tensor):
    """A tensor [..., N, K] held as MXFP4 or NVFP4. Make one with `quantize` or `from_packed`.

    It supports `F.linear`, `detach`, `clone`, `to` and `copy_`. For anything else, `dequantize` it.
    """

    # Filled in by fp4kit.ops.
    _function_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    _dispatch_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}

    # Aliases such as `.data` share this record, so a `copy_` into one shows in all.
    _packed: Packed

    def __new__(cls, packed: Packed, dtype: torch.dtype, size: Sequence[int] | None = None) -> FP4Tensor:
        if not isinstance(packed, Packed):
            raise TypeError("make an FP4Tensor with fp4kit.quantize or FP4Tensor.from_packed")
        self = Tensor._make_wrapper_subclass(
            cls, packed.shape if size is None else size, dtype=dtype, device=packed.device
        )
        self._packed = packed
        return self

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
        """Wraps bytes in the portable layout.

        Args:
            codes: [..., N, K/2], two codes a byte with the even element low; uint8 or float4_e2m1fn_x2.
            scales: [..., N, K/block]; uint8, or the format's float8 dtype.
            format: "mxfp4" or "nvfp4".
            global_scale: NVFP4's positive multiplier, which broadcasts to [..., N, 1]. None means 1.
            rotation: the size of the block Hadamard rotation that the bytes hold the values under.
            dtype: what the tensor reports, and dequantises to by default.
        """
        spec = format_named(format)
        checks.float_dtype(dtype, "dtype")
        codes = checks.as_bytes(codes, "codes", torch.float4_e2m1fn_x2)
        scales = checks.as_bytes(scales, "scales", spec.scale_dtype)
        shape = (*codes.shape[:-1], codes.shape[-1] * 2) if codes.dim() else ()
        checks.quantisable_shape(shape, spec)
        wanted = [*shape[:-1], shape[-1] // spec.block_size]
        if list(scales.shape) != wanted:
            raise ValueError(
                f"{format} codes of shape {list(codes.shape)} need scales of shape {wanted}, "
                f"got {list(scales.shape)}"
            )
        if scales.device != codes.device:
            raise ValueError(f"codes are on {codes.device}, but scales are on {scales.device}")
        if global_scale is None and spec.has_global_scale:
            global_scale = 1.0
        multiplier = checks.global_scale(global_scale, spec, shape, codes.device)
        rotation = checks.rotation(rotation, shape[-1])
        return cls(dispatch.from_portable(codes, scales, spec, multiplier, rotation), dtype)

    @property
    def format(self) -> str:
        """Either "mxfp4" or "nvfp4"."""
        return self._packed.format.name

    @property
    def rotation(self) -> int | None:
        """The size of the block Hadamard rotation under which the values are stored, if there is one."""
        return self._packed.rotation

    @property
    def codes(self) -> Tensor:
        """uint8 [..., N, K/2], the even element low."""
        return dispatch.to_portable(self._packed).codes

    @property
    def scales(self) -> Tensor:
        """uint8 [..., N, K/block]."""
        return dispatch.to_portable(self._packed).scales

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's fp32 multiplier, which broadcasts to [..., N, 1]. None for MXFP4."""
        return self._packed.global_scale

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really held."""
        return sum(part.nbytes for part in self._packed.tensors.values())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of this tensor's dtype unless another is given."""
        dtype = self.dtype if dtype is None else dtype
        checks.float_dtype(dtype, "dtype")
        return torch.ops.fp4kit.dequantize(*operands(self), dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        kind = self.format + (f", rotation={self.rotation}" if self.rotation else "")
        return f"FP4Tensor({kind}, shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # Copies and pickles

    def __deepcopy__(self, memo: dict[int, Any]) -> FP4Tensor:
        copy = FP4Tensor(dispatch.copy(self._packed, self.device), self.dtype)
        return _marked(copy, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        portable = dispatch.to_portable(self._packed)
        state = {
            "codes": portable.codes,
            "scales": portable.scales,
            "format": self.format,
            "global_scale": self.global_scale,
            "rotation": self.rotation,
            "dtype": self.dtype,
            "requires_grad": self.requires_grad,
            "is_parameter": isinstance(self, torch.nn.Parameter),
        }
        return _unpickle, (PICKLE_VERSION, state)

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
        raise unsupported(str(func))

    def __tensor_flatten__(self) -> tuple[list[str], Constants]:
        return [f"_{name}" for name in self._packed.tensors], self._constants

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], constants: Constants, size: Sequence[int], stride: Sequence[int]
    ) -> FP4Tensor:
        parts: tuple[Any, ...] = (
            inner["_codes"],
            inner["_scales"],
            inner.get("_global_scale"),
            inner.get("_row_exponents"),
        )
        return FP4Tensor(from_operands(*(parts + constants[1:])), constants[0], size)

    def _stable_hash_for_caching(self) -> str:
        parts = [(name, part.shape) for name, part in self._packed.tensors.items()]
        return repr((self._constants, self.shape, self.device, self.requires_grad, parts))

    # torch.compile finds the parts as attributes of the tensor itself.
    _codes = property(lambda self: self._packed.codes)
    _scales = property(lambda self: self._packed.scales)
    _global_scale = property(lambda self: self._packed.global_scale)
    _row_exponents = property(lambda self: self._packed.row_exponents)
    _layout = property(lambda self: self._packed.layout.name)
    _shape = property(lambda self: self._packed.shape)
    _reach = property(lambda self: int(self._packed.reach))
    _constants = property(
        lambda self: (self.dtype, self.format, self._layout, self._shape, self._reach, self.rotation)
    )


def operands(w: FP4Tensor) -> tuple[Any, ...]:
    """The tensor as the leading arguments of a registered operator."""
    return w._codes, w._scales, w._global_scale, w._row_exponents, *w._constants[1:]


def from_operands(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    row_exponents: Tensor | None,
    format: str,
    layout: str,
    shape: Sequence[int],
    reach: int,
    rotation: int | None,
) -> Packed:
    return Packed(
        FORMATS[format],
        LAYOUTS[layout],
        tuple(shape),
        codes,
        scales,
        global_scale,
        row_exponents,
        Reach(reach),
        rotation,
    )


def unsupported(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"FP4Tensor does not support {operation}. It can be the weight of F.linear, and has detach, "
        "clone, to and copy_; for anything else, call .dequantize() first"
    )


def _marked(tensor: FP4Tensor, requires_grad: bool, is_parameter: bool) -> Any:
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _unpickle(version: int, state: dict[str, Any]) -> FP4Tensor:
    """Pickles name this function by its module and name, so neither can change."""
    if version != PICKLE_VERSION:
        raise ValueError(f"this fp4kit reads version {PICKLE_VERSION} of FP4Tensor's pickle, got {version!r}")
    tensor = FP4Tensor.from_packed(
        state["codes"],
        state["scales"],
        state["format"],
        global_scale=state["global_scale"],
        rotation=state.get("rotation"),
        dtype=state["dtype"],
    )
    return _marked(tensor, state["requires_grad"], state["is_parameter"])


torch.serialization.add_safe_globals([_unpickle])
