"""Reads the compiler's assembly, and finds the hot path of a kernel's main loop."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from .build import AuditError

RARE_MARK = "; rare path"
STEP_MARK = "; end of a step"
FIRST_ROWS_MARK = "; first rows"
KINDS = ("mfma", "valu", "lds", "load", "scalar", "wait")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: str = ""

    def __str__(self) -> str:
        return f"{self.opcode} {self.operands}"

    @property
    def kind(self) -> str:
        if self.opcode.startswith(("v_mfma", "v_smfmac")):
            return "mfma"
        if self.opcode.startswith("v_"):
            return "valu"
        if self.opcode.startswith("ds_"):
            return "lds"
        if self.opcode.startswith(("global_", "buffer_", "flat_", "scratch_")):
            return "load"
        return "wait" if self.opcode in ("s_waitcnt", "s_barrier", "s_nop") else "scalar"

    def waits_for(self, counter: str) -> int | None:
        """How many operations of `counter` (vmcnt or lgkmcnt) may still be outstanding after this."""
        if self.opcode != "s_waitcnt":
            return None
        if "cnt(" not in self.operands:
            raise AuditError(f"cannot read `s_waitcnt {self.operands}`")
        found = re.search(rf"{counter}\((\d+)\)", self.operands)
        return int(found[1]) if found else None


STEP_BARRIER = Instruction("s_barrier", STEP_MARK)
FIRST_ROWS = Instruction("", FIRST_ROWS_MARK)


@dataclass
class Block:
    label: str
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)
    rare: int | None = None  # the reason that its mark gives


@dataclass(frozen=True)
class Kernel:
    name: str
    resources: dict[str, int]  # the code object's metadata, such as vgpr_count
    blocks: list[Block]


@dataclass(frozen=True)
class MainLoop:
    label: str
    hot: list[Instruction]  # one trip by the longest path with no rare block
    light: list[Instruction]  # the same for a wave that skips what MFMAs it can
    rare_extra: dict[int, int]  # by reason, the most instructions that one rare block adds to a trip
    longest: int  # instructions of the longest trip, rare blocks allowed
    rivals: int  # other innermost loops with MFMAs; each has fewer instructions per MFMA

    def from_start_of_step(self, times: int) -> "MainLoop":
        """`times` trips in a row. The compiler may have begun the loop anywhere in a step."""

        def turned(trip: list[Instruction]) -> list[Instruction]:
            if STEP_BARRIER not in trip:
                raise AuditError(f"loop {self.label} does not mark the end of its step")
            start = trip.index(STEP_BARRIER) + 1
            return (trip[start:] + trip[:start]) * times

        return replace(self, hot=turned(self.hot), light=turned(self.light), longest=self.longest * times)


def parse(text: str) -> list[Kernel]:
    kernels = []
    for entry in text.partition("amdhsa.kernels:")[2].split("\n  - .")[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", "    ." + entry, re.MULTILINE))
        body = text.partition(f"\n{fields['name']}:")[2].partition("\n.Lfunc_end")[0]
        if "s_endpgm" not in body:
            raise AuditError(f"cannot find the code of {fields['name']}")
        resources = {name: int(value) for name, value in fields.items() if value.isdigit()}
        kernels.append(Kernel(fields["name"], resources, parse_blocks(body)))
    if not kernels:
        raise AuditError("the assembly names no kernel")
    return kernels


def _mark_last_barrier(block: Block) -> None:
    places = [i for i, instruction in enumerate(block.instructions) if instruction.opcode == "s_barrier"]
    if not places:
        raise AuditError("the mark of a step's end has come apart from its barrier")
    block.instructions[places[-1]] = STEP_BARRIER


def parse_blocks(body: str) -> list[Block]:
    blocks = [Block("entry")]
    for line in map(str.strip, body.splitlines()):
        code = line.partition(";")[0].strip()
        if line.startswith(RARE_MARK):
            blocks[-1].rare = int(line.removeprefix(RARE_MARK), 0)
        elif line.startswith(STEP_MARK):
            _mark_last_barrier(blocks[-1])
        elif line.startswith(FIRST_ROWS_MARK):
            blocks[-1].instructions.append(FIRST_ROWS)
        elif code.startswith(".LBB"):
            blocks.append(Block(code.rstrip(":")))
        elif code and not code.startswith("."):
            blocks[-1].instructions.append(Instruction(*code.split(maxsplit=1)))
            if code.startswith(("s_branch", "s_cbranch", "s_endpgm", "s_setpc")):
                blocks.append(Block(""))

    index = {block.label: i for i, block in enumerate(blocks)}
    for i, block in enumerate(blocks):
        last = block.instructions[-1] if block.instructions else Instruction("")
        if last.opcode.startswith(("s_branch", "s_cbranch")):
            block.successors.append(index[last.operands])
        elif last.opcode.startswith("s_setpc"):  # a far branch, whose target the instructions before it add up
            block.successors += [index[x] for x in re.findall(r"\.LBB\w+", block.instructions[-2].operands)]
        if not last.opcode.startswith(("s_branch", "s_endpgm", "s_setpc")) and i + 1 < len(blocks):
            block.successors.append(i + 1)
    return blocks


def _depth_first(blocks: list[Block]) -> tuple[list[int], set[tuple[int, int]]]:
    """The reachable blocks in reverse postorder, and the edges that close loops."""
    order: list[int] = []
    back_edges = set()
    seen = {0}
    stack: dict[int, Iterator[int]] = {0: iter(blocks[0].successors)}
    while stack:
        block = next(reversed(stack))
        successor = next(stack[block], None)
        if successor is None:
            order.append(stack.popitem()[0])
        elif successor in stack:
            back_edges.add((block, successor))
        elif successor not in seen:
            seen.add(successor)
            stack[successor] = iter(blocks[successor].successors)
    return order[::-1], back_edges


def count(instructions: list[Instruction], kind: str) -> int:
    return sum(instruction.kind == kind for instruction in instructions)


def barriers(instructions: list[Instruction]) -> int:
    return sum(instruction.opcode == "s_barrier" for instruction in instructions)


Measure = Callable[[list[Instruction]], tuple[int, ...]]


def _length(path: list[Instruction]) -> tuple[int, ...]:
    return barriers(path), count(path, "mfma"), len(path)


def _length_with_fewest_mfmas(path: list[Instruction]) -> tuple[int, ...]:
    return barriers(path), -count(path, "mfma"), len(path)


class _Loops:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.order, self.back_edges = _depth_first(blocks)
        self.predecessors: dict[int, list[int]] = {block: [] for block in self.order}
        for block in self.order:
            for successor in blocks[block].successors:
                self.predecessors[successor].append(block)
        self.bodies = {header: self._body(header) for _, header in self.back_edges}

    def _latches(self, header: int) -> list[int]:
        return sorted(latch for latch, target in self.back_edges if target == header)

    def _body(self, header: int) -> set[int]:
        body, pending = {header}, self._latches(header)
        while pending:
            if (block := pending.pop()) not in body:
                body.add(block)
                pending += self.predecessors[block]
        return body

    def longest_trip(self, header: int, allowed_rare: set[int], measure: Measure = _length) -> list[Instruction]:
        """Empty if every trip meets a rare block that is not allowed. An inner loop counts as one trip."""
        paths: dict[int, list[Instruction]] = {}
        for block in self.order:
            if block not in self.bodies[header] or (self.blocks[block].rare is not None and block not in allowed_rare):
                continue
            earlier = [paths[p] for p in self.predecessors[block] if p in paths]
            if earlier or block == header:
                paths[block] = max(earlier, key=measure, default=[]) + self.blocks[block].instructions
        return max((paths[latch] for latch in self._latches(header) if latch in paths), key=measure, default=[])


def longest_way(blocks: list[Block], is_goal: Callable[[Instruction], bool]) -> list[Instruction]:
    """From the kernel's start to just before the first goal, entering no rare block and no loop but those round it."""
    loops = _Loops(blocks)
    goals = {block for block in loops.order if any(map(is_goal, blocks[block].instructions))}

    def way_to(goal: int) -> list[Instruction]:
        shunned = goals.union(*(body for body in loops.bodies.values() if goal not in body)) - {goal}
        ways: dict[int, list[Instruction]] = {}
        for block in loops.order:
            earlier = [ways[p] for p in loops.predecessors[block] if p in ways]
            if (earlier or block == 0) and block not in shunned and blocks[block].rare is None:
                ways[block] = max(earlier, key=len, default=[]) + blocks[block].instructions
        return list(takewhile(lambda instruction: not is_goal(instruction), ways.get(goal, [])))

    return max(map(way_to, goals), key=len, default=[])


def spills_in_main_loops(blocks: list[Block]) -> list[Instruction]:
    """In any block of an innermost loop with an MFMA. Scalar registers spill into lanes, which nothing else names."""
    loops = _Loops(blocks).bodies.values()
    bodies = [body for body in loops if any(count(blocks[block].instructions, "mfma") for block in body)]
    inside = set().union(*(body for body in bodies if not any(other < body for other in bodies)))
    if not inside:
        raise AuditError("the kernel has no loop with an MFMA in it")
    spills = ("scratch_", "v_writelane", "v_readlane")
    return [each for block in sorted(inside) for each in blocks[block].instructions if each.opcode.startswith(spills)]


def main_loops(blocks: list[Block], wave_groups: int = 1) -> list[MainLoop]:
    """One for each wave group, the one with the softmax first.

    Of the innermost loops whose hot path has MFMAs, they are those with the most instructions per MFMA.
    """
    loops = _Loops(blocks)
    trips = {header: loops.longest_trip(header, set()) for header in loops.bodies}
    trips = {header: trip for header, trip in trips.items() if count(trip, "mfma") > 0}
    innermost = [header for header in trips if loops.bodies[header] & trips.keys() == {header}]
    if len(innermost) < wave_groups:
        raise AuditError("a wave group of the kernel has no loop with an MFMA in it")
    innermost.sort(key=lambda h: -len(trips[h]) / count(trips[h], "mfma"))

    def describe(header: int) -> MainLoop:
        hot = trips[header]
        rare = {block: why for block in loops.bodies[header] if (why := blocks[block].rare) is not None}
        extra: dict[int, int] = {}
        for block, why in rare.items():
            extra[why] = max(extra.get(why, 0), len(loops.longest_trip(header, {block})) - len(hot))
        light = loops.longest_trip(header, set(), _length_with_fewest_mfmas)
        longest = len(loops.longest_trip(header, set(rare)))
        return MainLoop(blocks[header].label, hot, light, extra, longest, len(innermost) - wave_groups)

    chosen = map(describe, innermost[:wave_groups])
    return sorted(chosen, key=lambda loop: not any(i.opcode.startswith("v_exp") for i in loop.hot))
