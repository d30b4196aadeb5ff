"""FireEcho's weight classes. Each holds one fp4kit tensor, and computes FireEcho's fields on demand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fp4kit.compat import layouts
from fp4kit.compat.fireecho import clip_mask as masks
from fp4kit.core import checks, formats
from fp4kit.core.formats import MXFP4, NVFP4, Format
from fp4kit.extras import ResidualTensor, quantize_residual
from fp4kit.ops import quantize
from fp4kit.ops.quantize import with_clipped_bits
from fp4kit.tensor import FP4Tensor

Kind = TypeVar("Kind", bound="Weights")


def _sizes(shape: Sequence[int], format: Format) -> tuple[int, int]:
    if (
        not isinstance(shape, (tuple, list))
        or len(shape) != 2
        or not all(isinstance(size, int) for size in shape)
    ):
        raise ValueError(f"shape must be (K, N), got {shape!r}")
    checks.whole_blocks(shape[0], format)
    return shape[0], shape[1]


def _shaped(tensor: Tensor, name: str, *shape: int) -> Tensor:
    checks.dense_tensor(tensor, name)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return tensor


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.T.clone(memory_format=torch.contiguous_format)


def _rows(weights: Tensor) -> Tensor:
    """Transposes FireEcho's [K, N] to fp4kit's [N, K]."""
    checks.float_tensor(weights, "weights")
    if weights.dim() != 2:
        raise ValueError(f"weights must be a matrix [K, N], got shape {list(weights.shape)}")
    return (weights.float() if weights.dtype == torch.float64 else weights).detach().T


def _rule(format: Format, use_quest: bool) -> str:
    return "search" if use_quest else format.activation_rule


def _clipped(rows: Tensor, format: Format, rule: str) -> Tensor:
    return masks.compress(formats.unpack_bits(with_clipped_bits(rows, format.name, rule, None, None)[1]))


class Weights:
    # [N, K], for `fp4kit.linear` or `extras.residual_linear`.
    tensor: FP4Tensor | ResidualTensor
    _clipped: Tensor | None = None

    @classmethod
    def _of(cls: type[Kind], tensor: FP4Tensor | ResidualTensor, clipped: Tensor | None) -> Kind:
        self = cls.__new__(cls)
        self.tensor, self._clipped = tensor, clipped
        return self

    def _keep(self, clip_mask: Tensor | None) -> None:
        if clip_mask is not None:
            self._clipped = masks.compress(_shaped(clip_mask, "clip_mask", *self.shape).T.bool())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, device='{self.tensor.device}')"

    @property
    def shape(self) -> tuple[int, int]:
        n, k = self.tensor.shape
        return k, n

    @property
    def clip_mask(self) -> Tensor | None:
        """A bool [K, N] mask of the values whose gradient `fake_quantize` drops."""
        return None if self._clipped is None else _transposed(masks.expand(self._clipped, self.tensor.shape))

    @property
    def compression_ratio(self) -> float:
        """The size in fp16 divided by the size in memory."""
        held = self.tensor.nbytes + (0 if self._clipped is None else self._clipped.nbytes)
        return 2 * self.tensor.numel() / max(held, 1)

    def to_float(self) -> Tensor:
        """Returns the values as fp32 [K, N], with any residual added."""
        return self.tensor.dequantize(torch.float32).T.contiguous()

    def to(self: Kind, device: torch.device | str) -> Kind:
        moved: FP4Tensor | ResidualTensor = self.tensor.to(device)  # type: ignore[assignment]
        return self._of(moved, None if self._clipped is None else self._clipped.to(moved.device))


class MXFP4Weights(Weights):
    def __init__(
        self, packed: Tensor, scales: Tensor, shape: Sequence[int], clip_mask: Tensor | None = None
    ) -> None:
        k, n = _sizes(shape, MXFP4)
        codes, scales = _shaped(packed, "packed", k // 2, n), _shaped(scales, "scales", k // 32, n)
        self.tensor = FP4Tensor.from_packed(codes.T, scales.T, "mxfp4")
        self._keep(clip_mask)

    @classmethod
    def from_float(cls, weights: Tensor, use_quest: bool = True) -> MXFP4Weights:
        """Quantises [K, N]. `use_quest` picks the "search" scale rule, and otherwise it is "even"."""
        rows, rule = _rows(weights), _rule(MXFP4, use_quest)
        return cls._of(quantize(rows, "mxfp4", scale_rule=rule), _clipped(rows, MXFP4, rule))

    @property
    def packed(self) -> Tensor:
        """uint8 [K/2, N], the even k low."""
        return _transposed(self.tensor.codes)

    @property
    def scales(self) -> Tensor:
        """uint8 E8M0 [K/32, N]."""
        return _transposed(self.tensor.scales)

    def to_native(self) -> NativeMXFP4:
        """Wraps the same weight, which is already in its device's best layout."""
        return NativeMXFP4._of(self.tensor, None)


def _scale_tiles(k: int, n: int) -> tuple[int, ...]:
    return -(-n // 128), -(-k // 128), 32, 4, 4


class NativeMXFP4(Weights):
    def __init__(self, packed_t: Tensor, scales_5d: Tensor, shape: Sequence[int]) -> None:
        k, n = _sizes(shape, MXFP4)
        tiles = _shaped(scales_5d, "scales_5d", *_scale_tiles(k, n)).flatten()
        codes, scales = _shaped(packed_t, "packed_t", n, k // 2), layouts.unblock_scales(tiles, n, k // 32)
        self.tensor = FP4Tensor.from_packed(codes, scales, "mxfp4")

    @property
    def packed_t(self) -> Tensor:
        """uint8 [N, K/2]."""
        return self.tensor.codes

    @property
    def scales_5d(self) -> Tensor:
        """uint8 [ceil(N/128), ceil(K/128), 32, 4, 4], in the hardware's 128x4 order."""
        return layouts.block_scales(self.tensor.scales).view(_scale_tiles(*self.shape))


def _block_factors(tensor: FP4Tensor | ResidualTensor) -> Tensor:
    return NVFP4.decode_scales(tensor.scales) * tensor.global_scale  # type: ignore[operator]


def _with_residual(base: FP4Tensor, residual: Tensor, residual_scales: Tensor) -> ResidualTensor:
    """Rescales the residual to the blocks' own scales. One that already has them keeps its bytes."""
    (n, k), factors = base.shape, _block_factors(base)
    bytes_ = checks.as_bytes(_shaped(residual, "residual", k, n), "residual", torch.float8_e4m3fn)
    ratios = _shaped(residual_scales, "residual_scales", k // 16, n).T.to(factors) / factors
    misses = formats.decode_fp8(bytes_.T.to(base.device))
    misses = torch.where(misses == 0, misses, misses * ratios.repeat_interleave(16, 1))
    # Under a NaN scale, the values are NaN anyway.
    is_lost = ~(misses.abs() <= formats.E4M3_MAX) & ~factors.isnan().repeat_interleave(16, 1)
    if is_lost.any():
        raise ValueError(
            f"a residual must be finite, and at most {formats.E4M3_MAX:g} times its block's scale, "
            f"got {float(misses[is_lost][0]):g} times"
        )
    corrections = formats.encode_fp8(misses)
    return ResidualTensor.from_packed(base.codes, base.scales, corrections, global_scale=base.global_scale)


class NVFP4Weights(Weights):
    def __init__(
        self,
        packed: Tensor,
        block_scales: Tensor,
        tensor_scale: float | Tensor,
        shape: Sequence[int],
        clip_mask: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scales: Tensor | None = None,
    ) -> None:
        k, n = _sizes(shape, NVFP4)
        codes = _shaped(packed, "packed", k // 2, n)
        scales = _shaped(block_scales, "block_scales", k // 16, n)
        scale = checks.fp32_number(
            tensor_scale.item() if isinstance(tensor_scale, Tensor) else tensor_scale, "tensor_scale"
        )
        base = FP4Tensor.from_packed(codes.T, scales.T, "nvfp4", global_scale=scale)
        if residual is not None and residual_scales is not None:
            self.tensor = _with_residual(base, residual, residual_scales)
        elif residual is None and residual_scales is None:
            self.tensor = base
        else:
            missing = "residual" if residual is None else "residual_scales"
            raise ValueError(f"residual and residual_scales go together, got {missing}=None")
        self._keep(clip_mask)

    @classmethod
    def from_float(
        cls, weights: Tensor, use_quest: bool = True, compute_residual: bool = False
    ) -> NVFP4Weights:
        """Quantises [K, N]. `use_quest` picks the "search" scale rule, and otherwise it is "absmax"."""
        rows, rule = _rows(weights), _rule(NVFP4, use_quest)
        make = quantize_residual if compute_residual else quantize
        return cls._of(make(rows, scale_rule=rule), _clipped(rows, NVFP4, rule))

    @property
    def packed(self) -> Tensor:
        """uint8 [K/2, N], the even k low."""
        return _transposed(self.tensor.codes)

    @property
    def block_scales(self) -> Tensor:
        """uint8 E4M3 [K/16, N]."""
        return _transposed(self.tensor.scales)

    @property
    def tensor_scale(self) -> float:
        return float(self.tensor.global_scale)  # type: ignore[arg-type]

    @property
    def residual(self) -> Tensor | None:
        """uint8 E4M3 [K, N]."""
        return _transposed(self.tensor.corrections) if isinstance(self.tensor, ResidualTensor) else None

    @property
    def residual_scales(self) -> Tensor | None:
        """fp32 [K/16, N]. They are the block scales times the tensor scale, and so take no memory."""
        return _transposed(_block_factors(self.tensor)) if isinstance(self.tensor, ResidualTensor) else None


def quantize_to_mxfp4(weights: Tensor, use_quest: bool = True) -> MXFP4Weights:
    return MXFP4Weights.from_float(weights, use_quest)


def quantize_to_nvfp4(weights: Tensor, use_quest: bool = True) -> NVFP4Weights:
    return NVFP4Weights.from_float(weights, use_quest)
