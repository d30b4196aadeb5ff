"""What the two kernels' estimates of their time share."""

from __future__ import annotations

from fp4kit.kernels.fragment.settings import Problem

# An H200's. On a card with less, the estimates only make too much of the arithmetic.
BYTES_PER_MICROSECOND = 4.2e6


def reading_time(problem: Problem) -> float:
    format = problem.format
    return (
        problem.n * problem.k * (0.5 + 1 / format.block_size + format.has_corrections) / BYTES_PER_MICROSECOND
    )


def overlapped(first: float, second: float) -> float:
    """The time of two things that go on at once: the longer, and a fifth more where they are level."""
    return float((first**4 + second**4) ** 0.25)
