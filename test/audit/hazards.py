"""Finds machine code that would go wrong on the chip, although the compiler and the simulator accept it."""

import re
from collections.abc import Iterator

from .assembly import Instruction, Kernel
from .pipes import ISSUE_CLOCKS, mfma_clocks

MOST_WAIT_STATES = 10  # that any rule here asks for


def _registers(operand: str) -> set[str]:
    if found := re.match(r"([av])\[(\d+):(\d+)\]", operand):
        return {f"{found[1]}{number}" for number in range(int(found[2]), int(found[3]) + 1)}
    return {operand}


def _operand(instruction: Instruction, index: int) -> str:
    return instruction.operands.split(", ")[index]


def _wait_states(first: Instruction, second: Instruction, target: str) -> int:
    """How many must lie between the two, in the cases that LLVM does not see to."""
    if second.opcode.startswith("global_load_lds"):  # in inline asm
        if first.opcode.startswith("v_cmpx"):
            return 5
        if _operand(first, 0) == "m0":
            return 5 if first.kind == "valu" else 1
    # A sum goes straight on only to the same instruction.
    unlike = first.kind == second.kind == "mfma" and first.opcode != second.opcode
    if unlike and _registers(_operand(first, 0)) & _registers(_operand(second, 3)):
        return mfma_clocks(first) // ISSUE_CLOCKS + (2 if target == "gfx950" else 1)
    return 0


def _following(kernel: Kernel, block: int, start: int, between: int = 0) -> Iterator[tuple[Instruction, int]]:
    """What may issue soon after a place, by any path, each with the wait states before it."""
    for instruction in kernel.blocks[block].instructions[start : start + MOST_WAIT_STATES]:
        if between >= MOST_WAIT_STATES:
            return
        yield instruction, between
        between += 1 + (int(instruction.operands) if instruction.opcode == "s_nop" else 0)
    if between < MOST_WAIT_STATES:
        for successor in kernel.blocks[block].successors:
            yield from _following(kernel, successor, 0, between)


def _objection(instruction: Instruction, target: str) -> str | None:
    if instruction.opcode.startswith("s_swappc"):
        return "a called function cannot reread the kernel's parameters"
    if instruction.opcode.startswith("v_mfma_scale"):
        return "the scales of 0 were meant to select the form that has none"
    if target == "gfx950" and instruction.opcode == "v_pk_fma_f32" and "op_sel:[0,1,0]" in instruction.operands:
        return "gfx950 is reported to lose this form's low product at times"
    return None


def find(kernel: Kernel, target: str) -> list[str]:
    found = []
    for index, block in enumerate(kernel.blocks):
        for place, first in enumerate(block.instructions):
            if objection := _objection(first, target):
                found.append(f"`{first}`: {objection}")
            for second, between in _following(kernel, index, place + 1):
                if between < (needed := _wait_states(first, second, target)):
                    found.append(f"`{second}` has {between} of {needed} wait states after `{first}`")
    return found
