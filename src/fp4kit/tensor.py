"""FP4Tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import format_named
from fp4kit.wrapper import PackedTensor, unpickled

PICKLE_VERSION = 1


class FP4Tensor(PackedTensor):
    """A tensor [..., N, K] held as MXFP4 or NVFP4. Make one with `quantize` or `from_packed`.

    It supports `F.linear`, `detach`, `clone`, `to` and `copy_`. For anything else, `dequantize` it.
    """

    _maker = "fp4kit.quantize"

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
        codes, scales, multiplier = checks.portable_parts(codes, scales, spec, global_scale)
        rotation = checks.rotation(rotation, 2 * codes.shape[-1])
        return cls(dispatch.from_portable(codes, scales, spec, multiplier, rotation), dtype)

    @property
    def format(self) -> str:
        """Either "mxfp4" or "nvfp4"."""
        return self._packed.format.name

    @property
    def rotation(self) -> int | None:
        """The size of the block Hadamard rotation under which the values are stored, if there is one."""
        return self._packed.rotation

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = {**self._pickled_state(), "format": self.format, "rotation": self.rotation}
        return _unpickle, (PICKLE_VERSION, state)


def _unpickle(version: int, state: dict[str, Any]) -> FP4Tensor:
    """Pickles name this function by its module and name, so neither can change."""
    checks.pickle_version(version, PICKLE_VERSION, "FP4Tensor")
    tensor = FP4Tensor.from_packed(
        state["codes"],
        state["scales"],
        state["format"],
        global_scale=state["global_scale"],
        rotation=state["rotation"],
        dtype=state["dtype"],
    )
    return unpickled(tensor, state)


torch.serialization.add_safe_globals([_unpickle])
