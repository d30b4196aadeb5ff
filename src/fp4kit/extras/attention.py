"""Attention on torch's SDPA, arranged so that grouped-query attention never copies K and V."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.core import checks
from fp4kit.ops.library import compute_dtype


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Computes `softmax(scale * q @ k.mT) @ v`, in q's dtype.

    Args:
        q: [batch, heads, queries, dim].
        k: [batch, kv heads, keys, dim]. Each head serves a group of adjacent query heads.
        v: [batch, kv heads, keys, any dim].
        scale: by default 1 / sqrt(dim).
        is_causal: the last query sees every key, and each earlier one a key fewer, as decoding needs.
        dropout_p: it applies whether or not gradients are on.
    """
    _check_tensors(q, k, v)
    scale = None if scale is None else checks.fp32_number(scale, "scale")
    dropout_p = checks.fraction(dropout_p, "dropout_p")
    (_, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    if is_causal and queries > keys:
        raise ValueError(f"a causal mask needs a key for each query, got {queries} queries and {keys} keys")
    group = heads // kv_heads
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale, dropout_p=dropout_p)

    if not is_causal or queries <= 1:
        # With no mask, a group's heads are just more queries, and share each read of K and V.
        rows = q.unflatten(1, (kv_heads, group)).flatten(2, 3)
        return attend(rows, k, v).unflatten(2, (group, queries)).flatten(1, 2)

    if _flash_takes(q, k, v, dropout_p):
        if queries == keys:
            return attend(q, k, v, is_causal=True, enable_gqa=True)
        # This aligns its mask to the last key. `causal_lower_right` calls it too, but cannot be compiled.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, True, scale=scale)[0]

    # SDPA's own mask is aligned to the first key.
    if queries == keys:
        attend = functools.partial(attend, is_causal=True)
    else:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        attend = functools.partial(attend, attn_mask=mask)
    if group == 1:
        return attend(q, k, v)
    # The other SDPA backends would repeat K and V for a group, so its members take turns.
    return torch.stack([attend(q[:, member::group], k, v) for member in range(group)], 2).flatten(1, 2)


def _flash_takes(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> bool:
    """Returns whether FlashAttention can read the grouped heads in place, with no padding copy."""
    if not q.is_cuda or torch.version.hip or q.shape[-1] % 8:
        return False
    if torch.compiler.is_compiling():
        # Importing this module is what lets torch.compile trace the check below.
        from torch.nn.attention import bias  # noqa: F401
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout_p, False, True))


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.float_tensor(tensor, name)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [batch, heads, sequence, dim], got shape {list(tensor.shape)}")
        if tensor.device != q.device:
            raise ValueError(f"q is on {q.device}, but {name} is on {tensor.device}")
        if compute_dtype(tensor) != compute_dtype(q):
            raise TypeError(f"q is {q.dtype}, but {name} is {tensor.dtype}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v may differ only in dim, got {list(k.shape)} and {list(v.shape)}")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"q and k must have the same batch and dim, got {list(q.shape)} and {list(k.shape)}")
    if not 0 < k.shape[1] <= q.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"q's heads must be a multiple of k's, got {q.shape[1]} and {k.shape[1]}")
