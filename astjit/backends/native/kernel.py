"""From a group of stages to a kernel: one program, an order for its loops, and the loop that runs in vector lanes.

A kernel names no buffer and no scalar of its graph, so equal work gives equal kernels wherever it occurs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from astjit.backends.native import target
from astjit.backends.native.arithmetic import COSTS
from astjit.backends.native.assembly import ITEM_BYTES
from astjit.backends.native.expansions import COMBINERS
from astjit.backends.native.extents import Affine, Extent, Polynomial, Shape, dense_strides, estimate, product
from astjit.backends.native.fusion import Group
from astjit.backends.native.lanes import MOST_SHUFFLED_STRIDE
from astjit.backends.native.stages import Buffer, Instruction, Program, Stage, reindexed
from astjit.graph.ir import ScalarType, Value

LARGE_WORK = 1 << 19  # elements times instructions: some tens of microseconds, which pays for waking threads
_CHEAP = 3  # a value of at most so many instructions is computed again in a later sweep rather than kept
_HORIZONTAL_COST = 48  # of combining lanes; it is mostly latency, which a short row cannot hide
MOST_COPIES = 4
_HEAVIEST_TILED = 48
_CACHE_WAY = 1024  # elements; lanes that store this far apart evict each other from the first-level cache


class Phase(NamedTuple):
    """The instructions to run for their effect: once for the row, and then for each element of it."""

    once: tuple[int, ...]
    sweep: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """Called as `void kernel(frame, i64 begin, i64 end)`. The frame's first word is set if the run must exit.

    Further words hold the arguments. `detail` of a load or store is an argument's number, or -1 - k for scratch row k.
    """

    loops: Shape
    rows: int  # how many of the loops pick the row; the others sweep it
    vector: int | None
    tile: int | None  # a loop whose steps are taken `lanes` at a time, so that a transposition happens in registers
    lanes: int
    body: tuple[Instruction, ...]
    phases: tuple[Phase, ...]
    arguments: tuple[str, ...]  # the dtype of each, or "ptr"
    scratch: tuple[str, ...]
    splits: bool  # whether the first loop runs from `begin` to `end`, counted in `grain`s

    @property
    def weight(self) -> int:
        return sum(COSTS.get(instruction.op, 1) for instruction in self.body)

    @property
    def may_exit(self) -> bool:
        return bool(self.scratch) or any(instruction.op in ("checked", "floordiv", "mod") for instruction in self.body)

    @property
    def grain(self) -> int:
        return self.lanes * 8 if 0 in (self.vector, self.tile) else 1


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Extent


Argument = Pointer | Polynomial | tuple[Value, str]  # the last is a scalar, and the dtype to give it


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    loops: Shape

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if isinstance(argument, Pointer)]


@cache
def size_argument(number: int) -> Polynomial:
    """How a kernel refers to the run-time size in its argument `number`."""
    return Polynomial(frozenset({((Value(ScalarType(int)),), 1)}))


def loops_of(body: list[Instruction] | tuple[Instruction, ...], kept: int, every: int) -> list[int]:
    """For each instruction, a bit for each loop that its value changes with. `kept` are the loops not reduced."""
    masks: list[int] = []
    for op, _, args, _, at in body:
        mask = sum(1 << loop for loop, stride in enumerate(at.strides) if stride != 0) if at else 0
        for arg in args:
            mask |= masks[arg]
        masks.append(kept if op in COMBINERS else every if op in ("cumsum", "scatter") else mask)
    return masks


def launch_of(group: Group, needed: set[Buffer]) -> Launch:
    body, phases, spilled = _Linker(group).link(needed)
    floats = [ITEM_BYTES[step.dtype] for step in body if step.dtype.startswith("float")]
    widths = floats or [ITEM_BYTES[step.dtype] for step in body if step.op in ("load", "store")]
    lanes = target.current().vector_bytes // max(4, min(widths, default=4))
    vector = _vector_loop(group, body, lanes)
    tile = _tile_loop(group, body, vector, lanes)
    order = sorted(range(len(group.loops)), key=lambda loop: (group.reduced[loop], loop == vector, loop == tile))
    loops, rows = tuple(group.loops[loop] for loop in order), group.reduced.count(False)
    body = reindexed(body, lambda at: Affine(at.offset, tuple(at.strides[loop] for loop in order)))

    # Lanes that lie across rows each need scratch of their own, which for a few long rows is more than the buffer.
    across = tuple(int(loop == vector) for loop in order[:rows])
    strip = lanes * MOST_COPIES if any(across) else 1
    scratch = [buffer for buffer in spilled if buffer not in needed and strip <= estimate(product(loops[:rows]))]
    naming = _Naming(scratch, Affine(0, across + dense_strides((*loops[rows:], strip))[:-1]))
    named_body = tuple(map(naming.instruction, body))
    named_loops = tuple(map(naming.size, loops))
    work = product(loops) * sum(COSTS.get(step.op, 1) for step in body)
    kernel = Kernel(
        loops=named_loops,
        rows=rows,
        vector=None if vector is None else order.index(vector),
        tile=None if tile is None else order.index(tile),
        lanes=1 if vector is None else lanes,
        body=named_body,
        phases=phases,
        arguments=tuple(map(_dtype_of, naming.arguments)),
        scratch=tuple(buffer.dtype for buffer in scratch),
        splits=rows > 0 and body[-1].op != "scatter" and not (isinstance(work, int) and work < LARGE_WORK),
    )
    return Launch(kernel, tuple(naming.arguments), loops)


def _dtype_of(argument: Argument) -> str:
    if isinstance(argument, Pointer):
        return "ptr"
    return "int64" if isinstance(argument, Polynomial) else argument[1]


class _Result(NamedTuple):
    number: int
    phase: int  # the first in which it can be read
    is_swept: bool


class _Linker:
    """Joins the members' programs, so that what one writes reaches the next in a register."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._program = Program()
        self._costs: list[int] = []
        self._results: dict[Buffer, _Result] = {}
        self._spilled: dict[Buffer, None] = {}
        self._effects: list[tuple[int, bool, Instruction]] = []

    def link(self, needed: set[Buffer]) -> tuple[list[Instruction], tuple[Phase, ...], list[Buffer]]:
        for stage in self._group.members:
            self._add_stage(stage)
        phases: dict[tuple[int, bool], dict[int, None]] = {}
        for phase, is_swept, effect in self._effects:
            if effect.op != "store" or effect.detail in needed or effect.detail in self._spilled:
                phases.setdefault((phase, is_swept), {})[self._program.add(effect)] = None
        count = 1 + max((phase for phase, _ in phases), default=-1)
        listed = (Phase(*(tuple(phases.get((phase, swept), ())) for swept in (False, True))) for phase in range(count))
        return self._program, tuple(listed), list(self._spilled)

    def _add_stage(self, stage: Stage) -> None:
        is_swept = any(self._group.reduced) and not self._group.members[stage]
        phase = max(
            (self._results[load.detail].phase for load in stage.loads() if load.detail in self._results), default=0
        )
        numbers: list[int] = []
        for op, dtype, args, detail, at in stage.body:
            at = at and self._group.position(stage, at)
            instruction = Instruction(op, dtype, tuple(numbers[arg] for arg in args), detail, at)
            divides = op in ("floordiv", "mod") and dtype.startswith("int")
            if divides or op in COMBINERS or op in ("checked", "store", "scatter"):
                self._effects.append((phase, is_swept, instruction))
            if op in COMBINERS:
                phase, is_swept = phase + 1, False
            if op == "store":
                self._results[detail] = _Result(numbers[-1], phase, is_swept)
            elif op != "scatter":
                numbers.append(self._add(instruction, phase, is_swept))

    def _add(self, instruction: Instruction, phase: int, is_swept: bool) -> int:
        if instruction.op == "load" and (result := self._results.get(instruction.detail)):
            if result.phase == phase or not result.is_swept or self._costs[result.number] <= _CHEAP:
                return result.number
            self._spilled[instruction.detail] = None
        number = self._program.add(instruction)
        if number == len(self._costs):
            cost = COSTS.get(instruction.op, 1) + sum(self._costs[arg] for arg in set(instruction.args))
            self._costs.append(min(cost, _CHEAP + 1) if is_swept else 0)
        return number


def _vector_loop(group: Group, body: list[Instruction], lanes: int) -> int | None:
    """The loop whose vectorisation leaves the fewest instructions for each element, if any beats scalar code."""
    every = (1 << len(group.loops)) - 1
    swept = sum(1 << loop for loop, reduced in enumerate(group.reduced) if reduced)
    masks = loops_of(body, every & ~swept, every)
    row = estimate(product(extent for extent, reduced in zip(group.loops, group.reduced) if reduced))

    def is_once_a_row(step: Instruction, mask: int) -> bool:
        return not (mask & swept or step.op in COMBINERS)

    def cost(loop: int) -> float:
        bit, extent = 1 << loop, estimate(group.loops[loop])
        total = 1 / extent  # for entering the loop
        for step, mask in zip(body, masks):
            accumulates = step.op in COMBINERS or step.op == "cumsum"
            if accumulates and bit & swept:
                total += math.inf if step.op == "cumsum" else _HORIZONTAL_COST / row
            price: float = COSTS.get(step.op, 1)
            if isinstance(step.detail, Buffer) and step.at and mask & bit:
                distance = step.args if step.op == "load" else step.args[1:]
                is_indirect = any(masks[arg] & bit for arg in distance)
                price = _access_cost(step.op, None if is_indirect else step.at.strides[loop], lanes)
            runs = math.ceil(extent / lanes) if mask & bit or accumulates else 1  # what does not change is hoisted
            total += price * runs / extent / (row if is_once_a_row(step, mask) and not bit & swept else 1)
        return total

    scalar = sum(COSTS.get(step.op, 1) / (row if is_once_a_row(step, mask) else 1) for step, mask in zip(body, masks))
    best = min(reversed(range(len(group.loops))), key=cost, default=None)
    return best if best is not None and cost(best) <= scalar + 1 else None


def _access_cost(op: str, stride: Extent | None, lanes: int) -> float:
    if stride == 1:
        return 1
    if op == "scatter":
        return math.inf  # two lanes might add to one place
    if op == "load" and isinstance(stride, int) and 0 < abs(stride) <= MOST_SHUFFLED_STRIDE:
        return 2 * abs(stride)
    # Lanes that are far apart each need a cache line of their own.
    distance = 1 if stride is None else abs(estimate(stride))
    each = 1 if op == "load" else 6 if isinstance(stride, int) and stride % _CACHE_WAY == 0 else 1.5
    return lanes * each * (1 + math.log2(1 + distance) / 8)


def _tile_loop(group: Group, body: list[Instruction], vector: int | None, lanes: int) -> int | None:
    if vector is None or any(group.reduced) or sum(COSTS.get(step.op, 1) for step in body) > _HEAVIEST_TILED:
        return None
    for step in body:
        if step.op == "load" and not step.args and step.at and step.at.strides[vector] not in (0, 1):
            for loop, stride in enumerate(step.at.strides):
                if stride == 1 and min(estimate(group.loops[loop]), estimate(group.loops[vector])) >= lanes:
                    return None if body[-1].op == "scatter" else loop
    return None


@dataclass
class _Naming:
    """Replaces what belongs to the graph by numbered arguments."""

    scratch: list[Buffer]
    in_scratch: Affine
    arguments: dict[Argument, int] = field(default_factory=dict)
    _origins: dict[Buffer, Extent] = field(default_factory=dict)

    def size(self, extent: Extent) -> Extent:
        return extent if isinstance(extent, int) else size_argument(self._number(extent))

    def instruction(self, instruction: Instruction) -> Instruction:
        op, dtype, args, detail, at = instruction
        if op == "scalar":
            detail = self._number((detail, dtype))
        elif isinstance(detail, Buffer) and detail in self.scratch:
            detail, at = -1 - self.scratch.index(detail), self.in_scratch
        elif isinstance(detail, Buffer) and at:
            # Pointing at the first element used makes the steps of an unrolled loop over slices one kernel.
            origin = self._origins.setdefault(detail, at.offset)
            detail, at = self._number(Pointer(detail, origin)), Affine(at.offset - origin, at.strides)
        return Instruction(op, dtype, args, detail, at and Affine(self.size(at[0]), tuple(map(self.size, at[1]))))

    def _number(self, argument: Argument) -> int:
        return self.arguments.setdefault(argument, len(self.arguments))
