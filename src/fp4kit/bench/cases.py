"""The shapes to measure: named sets, a user's own shapes, or a real model's matrices."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

Shape = tuple[int, int, int]

CONTEST_SHAPES = (
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
)
# The layers of Llama 3.1 8B, and the widest of 70B.
MODEL_WEIGHTS = ((4096, 4096), (28672, 4096), (4096, 14336), (8192, 28672))
MODEL_ROWS = (1, 16, 64, 256, 4096)
SETS = ("quick", "contest", "models", "all")

# x, the weight and the output are each held several times over, in fp32 among others.
MAX_ELEMENTS = 1 << 31
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Case:
    group: str
    m: int
    n: int
    k: int
    # A real weight's name and reader. Without them the weight is drawn at random.
    name: str | None = None
    read: Callable[[], Tensor] | None = None

    def __post_init__(self) -> None:
        shape = f"M, N, K = {self.m}, {self.n}, {self.k}"
        if min(self.m, self.n, self.k) < 1:
            raise ValueError(f"each size must be at least 1, got {shape}")
        if max(self.m * self.k, self.n * self.k, self.m * self.n) > MAX_ELEMENTS:
            raise ValueError(f"the benchmark takes matrices of at most 2^31 elements, got {shape}")


def _by_rows(shapes: Iterable[Shape]) -> list[Case]:
    return [Case(f"M = {m}", m, n, k) for m, n, k in shapes]


def cubes(device: torch.device) -> list[Shape]:
    """Returns the dense GEMM's default shapes."""
    return [(size,) * 3 for size in ((2048, 4096, 8192) if device.type == "cuda" else (128, 256))]


def for_suite(suite: str, device: torch.device) -> list[Case]:
    """Returns a suite's default cases."""
    if suite == "matmul":
        return _by_rows(cubes(device))
    if suite == "residual" and device.type == "cuda":
        return _by_rows((m, n, k) for m in (1, 16) for n, k in MODEL_WEIGHTS)
    return named("quick", device)


def _sizes(text: str) -> list[int]:
    parts = re.split("[,x]", text)
    return list(map(int, parts)) if all(re.fullmatch(r"\s*\d{1,18}\s*", part) for part in parts) else []


def is_weight(text: str) -> bool:
    return len(_sizes(text)) == 2


def named(text: str, device: torch.device, rows: Sequence[int] = ()) -> list[Case]:
    """Parses a set's name, a shape M,N,K or, given `rows`, a weight N,K, into cases."""
    if text == "quick":
        weights = MODEL_WEIGHTS[:2] if device.type == "cuda" else ((2048, 2048), (4096, 4096))
        return _by_rows((m, n, k) for m in (1, 16, 64) for n, k in weights)
    if text == "contest":
        return [Case("contest", *shape) for shape in CONTEST_SHAPES]
    if text == "models":
        return _by_rows((m, n, k) for m in MODEL_ROWS for n, k in MODEL_WEIGHTS)
    if text == "all":
        return named("contest", device) + named("models", device)
    match _sizes(text):
        case [m, n, k]:
            return _by_rows([(m, n, k)])
        case [n, k] if rows:
            return _by_rows((m, n, k) for m in rows)
    forms = "or three whole numbers M,N,K" + (", or two, N,K" if rows else "")
    raise ValueError(f"a shape is {', '.join(SETS)}, {forms}, got {text!r}")


def from_file(path: Path, rows: Sequence[int], block_size: int, limit: int | None) -> tuple[list[Case], int]:
    """Returns cases for up to `limit` of the file's matrices at each M, and how many matrices qualify.

    One matrix of each shape comes before any repeats. Only the header is read here.
    """
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            shapes = {
                name: tuple(part.get_shape())
                for name, part in slices.items()
                if part.get_dtype() in _FLOAT_TYPES
            }
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read as safetensors: {error}") from error

    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, shape in sorted(shapes.items()):
        if len(shape) == 2 and min(shape) > 0 and shape[1] % block_size == 0:
            by_shape.setdefault(shape, []).append(name)
    ranked = sorted((turn, name) for names in by_shape.values() for turn, name in enumerate(names))
    if not ranked:
        raise ValueError(
            f"none of the {len(slices)} tensors in {path} is a floating-point matrix "
            f"whose columns are a multiple of {block_size}"
        )
    cases = [
        Case(f"M = {m}", m, shapes[name][0], shapes[name][1], name, functools.partial(_read, path, name))
        for m in rows
        for _, name in ranked[:limit]
    ]
    return cases, len(ranked)


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
