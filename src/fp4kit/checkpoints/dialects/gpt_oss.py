"""gpt-oss: each projection of all of a layer's experts as one stack of MXFP4 blocks."""

from __future__ import annotations

import re

from fp4kit.checkpoints import assembly
from fp4kit.checkpoints.dialects.base import Dialect, Pool
from fp4kit.checkpoints.entries import Entry, Scheme
from fp4kit.formats import MXFP4

# transformers joins the two with an underscore, and OpenAI's own files with a dot.
_PART = re.compile(r"(?P<stem>.+[._])(blocks|scales)")


class GptOss(Dialect):
    name = "gpt-oss"
    telltales = ("_proj_blocks", "_proj_scales", "_weight.blocks", "_weight.scales")

    def take_weights(self, pool: Pool) -> list[Entry]:
        witnesses = {
            match["stem"]: each for name, each in pool.tensors.items() if (match := _PART.fullmatch(name))
        }
        weights = []
        for stem, witness in witnesses.items():
            blocks, scales = (pool.require(stem + part, witness) for part in ("blocks", "scales"))
            if len(blocks.shape) < 3 or blocks.shape[-1] != MXFP4.block_size // 2:
                raise blocks.error(f"must have shape [E, N, K/32, 16], got {list(blocks.shape)}")
            shape = (*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])
            codes = blocks.seen_as(shape, lambda tensor: tensor.flatten(-2))
            weights.append(assembly.fp4_entry(stem[:-1], Scheme(MXFP4.name), pool.dtype, codes, scales))
        return weights
