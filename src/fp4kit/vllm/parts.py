"""The parameters that vLLM's loaders fill with a weight's parts, and the `FP4Tensor` that they become.

vLLM does not check that a quantised layer's tensors were all in the checkpoint. So the parts start out with
values that no checkpoint holds, and any that are left are reported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import CheckpointError
from fp4kit.checkpoints.dialects.base import SCALES, PartNames
from fp4kit.core.formats import Format
from fp4kit.tensor import FP4Tensor
from fp4kit.vllm.engine import refusal

# Takes the parameter, the checkpoint's tensor, and which shard or expert that is.
Loader = Callable[..., Any]

# A byte of two negative zeros, and one that is NaN in either format of scale.
UNLOADED_CODES, UNLOADED_SCALE = 0x88, 0xFF
DUMMY_WEIGHT_SCALE = 2.0**-8


def plain_parameter(data: Tensor, loader: Loader | None = None, **attributes: Any) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(data, requires_grad=False)
    vars(parameter).update(attributes if loader is None else {**attributes, "weight_loader": loader})
    return parameter


class Parts:
    """One weight's parts, as parameters of vLLM's layer under the names that the checkpoint gives them.

    Args:
        label: the layer's name, for errors.
        prefix: what vLLM puts before the parts' names, as it does for experts.
    """

    def __init__(self, label: str, names: PartNames, format: Format, prefix: str = "") -> None:
        self.label, self.names, self.format, self.prefix = label, names, format, prefix
        self._registered: list[str] = []

    def register(self, layer: torch.nn.Module, part: str, parameter: torch.nn.Parameter) -> None:
        layer.register_parameter(self.prefix + part, parameter)
        self._registered.append(part)

    def create(
        self,
        layer: torch.nn.Module,
        shape: Sequence[int],
        wrap: Callable[[Tensor, Loader], torch.nn.Parameter],
        loader: Loader,
    ) -> None:
        """Registers the codes and block scales of a weight [..., N, K], and all that may lie beside them."""
        *rows, k = shape
        scale_dtype = self.format.scale_dtype if self.format.has_global_scale else torch.uint8
        codes = torch.full((*rows, k // 2), UNLOADED_CODES, dtype=torch.uint8)
        scales = torch.full((*rows, k // self.format.block_size), UNLOADED_SCALE, dtype=torch.uint8)
        for part, data, dtypes in (
            (self.names.codes, codes, (torch.uint8, torch.float4_e2m1fn_x2)),
            (SCALES, scales.view(scale_dtype), (scale_dtype, self.format.scale_dtype)),
        ):
            self.register(layer, part, wrap(data, self._loading_bytes(part, dtypes, loader)))

        # No activations that are served need a static scale.
        checks: dict[str, Callable[[Tensor], bool]] = {
            **dict.fromkeys((self.names.input_scale, "input_scale"), lambda _: True),
            **dict.fromkeys(("weight_zero_point", "input_zero_point"), lambda zeros: not zeros.float().any()),
            **dict.fromkeys(("pre_quant_scale", "input_rotation"), lambda _: False),
        }
        for part, is_harmless in checks.items():
            # gpt-oss's loader writes one value for each expert itself.
            unused = torch.zeros(rows[:-1] or [0], dtype=torch.float32)
            self.register(layer, part, plain_parameter(unused, self._dropping(part, is_harmless)))

    def _loading_bytes(self, part: str, dtypes: Sequence[torch.dtype], loader: Loader) -> Loader:
        """Checks the dtype, since vLLM would convert the values of any other."""

        def load(param: Tensor, loaded_weight: Tensor, *where: Any, **named: Any) -> Any:
            if loaded_weight.dtype not in dtypes:
                cause = f"must be {dtypes[0]}, as the config says {self.format}, got {loaded_weight.dtype}"
                raise self.error(part, cause)
            try:
                return loader(param, loaded_weight.view(param.dtype), *where, **named)
            except (AssertionError, RuntimeError) as error:
                cause = f"does not fit {self.format} in this layer, with shape {list(loaded_weight.shape)}"
                raise self.error(part, cause) from error

        vars(load)["supports_moe_loading"] = True
        return load

    def _dropping(self, part: str, is_harmless: Callable[[Tensor], bool]) -> Loader:
        def load(param: Tensor, loaded_weight: Tensor, *where: Any, **named: Any) -> bool:
            if not is_harmless(loaded_weight):
                raise self.error(part, "would change the layer's result, and fp4kit does not apply it")
            return True

        return load

    def take(self, layer: torch.nn.Module, is_dummy: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Removes the parts from the layer. Returns the codes, the scales' bytes and any global scales."""
        if not self._registered:
            raise refusal("replacing weights while serving", "start the server again")
        taken = {}
        while self._registered:
            name = self.prefix + (part := self._registered.pop())
            taken[part] = getattr(layer, name).data
            delattr(layer, name)
        codes, scales = taken[self.names.codes], taken[SCALES].view(torch.uint8)
        global_scales = taken.get(self.names.global_scale)
        if is_dummy:
            return self._dummy(codes, scales, global_scales)
        if global_scales is None:
            return codes, scales, None
        multipliers = global_scales.reciprocal() if self.names.holds_divisors else global_scales
        if (is_bad := ~((multipliers > 0) & multipliers.isfinite())).any():
            value = global_scales[is_bad][0]
            cause = (
                "is missing or NaN" if value.isnan() else f"must be positive and finite, got {value.item()}"
            )
            raise self.error(self.names.global_scale, cause)
        return codes, scales, multipliers

    def _dummy(
        self, codes: Tensor, scales: Tensor, global_scales: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        scale = torch.tensor(DUMMY_WEIGHT_SCALE, dtype=torch.float32, device="cpu")
        scales.fill_(scale.to(self.format.scale_dtype).view(torch.uint8).item())
        return codes.random_(), scales, None if global_scales is None else global_scales.fill_(1)

    def to_weight(
        self,
        codes: Tensor,
        scales: Tensor,
        multipliers: Tensor | None,
        heights: Sequence[int],
        rotation: int | None,
        dtype: torch.dtype,
    ) -> FP4Tensor:
        """Packs a weight that is fused from matrices of these heights, each with a multiplier of its own."""
        if _any_matrix_is(UNLOADED_CODES, codes.split(list(heights), -2)):
            raise self.error(self.names.codes, "is missing")
        if ((scales & self.format.nan_scale_byte) == self.format.nan_scale_byte).any():
            raise self.error(SCALES, "is missing, or holds a NaN")
        if multipliers is not None:
            multipliers = multipliers.view(*codes.shape[:-2], len(heights), 1)
            if (multipliers == multipliers[..., :1, :]).all():
                multipliers = multipliers[..., :1, :]
            else:
                multipliers = multipliers.repeat_interleave(torch.tensor(heights, device=codes.device), -2)
        return FP4Tensor.from_packed(
            codes, scales, self.format.name, global_scale=multipliers, rotation=rotation, dtype=dtype
        )

    def error(self, part: str, cause: str) -> CheckpointError:
        return CheckpointError(cause, tensor=f"{self.label}.{self.prefix}{part}")


def _any_matrix_is(byte: int, stacks: Iterable[Tensor]) -> bool:
    """Whether any matrix has only this byte. Reductions need no memory the size of the weight."""
    ranges = ((each.amin((-2, -1)), each.amax((-2, -1))) for each in stacks if each.numel())
    return any(((lowest == byte) & (highest == byte)).any() for lowest, highest in ranges)
