"""Reads NVIDIA machine code."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_LABEL = re.compile(r"(\.L\w+):")
_REGISTER = re.compile(r"R(\d+)")
# More commit groups in flight than this are kept as one, which keeps the search finite.
_MAX_GROUPS = 8


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    is_predicated: bool
    # The index that a branch goes to.
    target: int | None

    @property
    def name(self):
        return self.opcode.split(".")[0]


def parse(listing):
    found, labels = [], {}
    for line in listing.splitlines():
        if label := _LABEL.match(line.strip()):
            labels[label[1]] = len(found)
        elif instruction := _INSTRUCTION.search(line):
            found.append(instruction)
    program = []
    for predicate, opcode, operands in (match.groups() for match in found):
        label = re.search(r"`\((\S+)\)", operands) if opcode.startswith("BRA") else None
        parts = [part.strip() for part in operands.split(",")]
        program.append(Instruction(opcode, parts, bool(predicate), label and labels[label[1]]))
    return program


def mma_loop(program):
    """The shortest loop that multiplies. A retry that was moved out of line makes a longer one."""
    loops = [program[op.target : end] for end, op in enumerate(program) if op.target is not None]
    return min((loop for loop in loops if any(op.name.endswith("MMA") for op in loop)), key=len)


def mma_loops(program):
    """The shortest loop around each MMA, without repeats."""
    loops = [range(op.target, end) for end, op in enumerate(program) if op.target is not None]
    mmas = [index for index, op in enumerate(program) if op.name.endswith("MMA")]
    shortest = {min((loop for loop in loops if index in loop), key=len) for index in mmas}
    return [program[loop.start : loop.stop] for loop in shortest]


def _registers(operand, count):
    first = _REGISTER.fullmatch(operand.removesuffix(".reuse"))
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def _written(op):
    # Some instructions, such as LOP3 and SHFL, name a predicate result before the register.
    operands = [operand for operand in op.operands[:2] if not re.fullmatch(r"U?P\w", operand)]
    if not operands or op.name.endswith("SETP"):
        return frozenset()
    modifiers = op.opcode.split(".")[1:]
    if "128" in modifiers or (op.name == "LDSM" and "4" in modifiers):
        return _registers(operands[0], 4)
    is_pair = {"64", "WIDE"} & set(modifiers) or op.name == "CS2R" or (op.name == "LDSM" and "2" in modifiers)
    return _registers(operands[0], 2 if is_pair else 1)


def wgmma_races(program):
    """The instructions that, on some path, overwrite an operand which an unfinished wgmma reads.

    A state is the register operands in flight: one set for each commit group, the last still open.
    """
    races, seen, frontier = set(), set(), [(0, (frozenset(),))]
    while frontier:
        index, groups = state = frontier.pop()
        if state in seen or index == len(program):
            continue
        seen.add(state)
        op = program[index]
        if op.name.endswith("GMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(op.operands[1], 4))
            if "gsb0" in op.operands:
                groups = (*groups, frozenset())
            if len(groups) > _MAX_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif op.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups if op.is_predicated else groups[-1 - int(op.operands[1], 16) :]
        elif _written(op) & frozenset().union(*groups):
            races.add(index)

        if op.target is not None:
            frontier.append((op.target, groups))
        always_leaves = op.name in ("BRA", "EXIT") and not op.is_predicated and len(op.operands) == 1
        if not always_leaves:
            frontier.append((index + 1, groups))
    return [program[index] for index in sorted(races)]
