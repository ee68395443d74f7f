"""From a group of stages to a kernel: one body, an order for its loops, and the loop that runs in vector lanes.

A kernel names no buffer and no scalar of its graph, so equal work gives equal kernels wherever it occurs.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import DType
from astjit.ir.graph import Value
from astjit.ir.sizes import Extent, Polynomial, Shape, atom, dense_strides, estimate, product
from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.kernels.fusion import Group
from astjit.targets.cpu.kernels.stages import INDEXED, Affine, Body, Buffer, Instruction, Stage, reindexed, weight_of
from astjit.targets.cpu.kernels.vectorization import lane_count, tile_loop, vector_loop

LARGE_WORK = 1 << 19  # elements times instructions: some tens of microseconds, which pays for waking threads
MOST_COPIES = 4
_CHEAP = 3  # a value of at most so many instructions is computed again in a later sweep rather than kept


class Phase(NamedTuple):
    """The instructions to run for their effect: once for the row, and then for each element of it."""

    once: tuple[int, ...]
    sweep: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """A fused loop nest, called as `void kernel(frame, i64 begin, i64 end)`.

    The frame's first word is set if the run must exit, and further words hold the arguments. A run-time size is the
    atom with its argument's number. `detail` of a load or store is an argument's number, or -1 - k for scratch row k.
    """

    loops: Shape
    rows: int  # how many of the loops pick the row; the others sweep it
    vector: int | None
    tile: int | None  # a loop whose steps are taken `lanes` at a time, so that a transposition happens in registers
    lanes: int
    body: tuple[Instruction, ...]
    phases: tuple[Phase, ...]
    arguments: tuple[str, ...]  # the dtype of each, or "ptr"
    scratch: tuple[DType, ...]
    splits: bool  # whether the first loop runs from `begin` to `end`, counted in `grain`s

    @cached_property
    def weight(self) -> int:
        return weight_of(self.body)

    @property
    def may_exit(self) -> bool:
        return bool(self.scratch) or any(instruction.may_exit for instruction in self.body)

    @property
    def grain(self) -> int:
        return self.lanes * 8 if 0 in (self.vector, self.tile) else 1


class Address(NamedTuple):
    buffer: Buffer
    offset: Extent


Argument = Address | Extent | tuple[Value | float, str]  # the last is a scalar, and the dtype to give it


@dataclass(frozen=True, eq=False)
class Launch:
    """A call of a kernel, on buffers and scalars of the graph."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    loops: Shape
    label: str
    location: Location | None

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if isinstance(argument, Address)]


def launch_of(group: Group, needed: set[Buffer], label: str, location: Location | None) -> Launch:
    """Make a kernel of a group. Of the buffers that it writes, only the `needed` ones are read by anything else."""
    body, phases, spilled = _Linker(group).link(needed)
    lanes = lane_count(body)
    vector = vector_loop(group, body, lanes)
    tile = tile_loop(group, body, vector, lanes)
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
    work = product(loops) * weight_of(body)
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
        splits=rows > 0 and body[-1].op not in INDEXED and not (isinstance(work, int) and work < LARGE_WORK),
    )
    return Launch(kernel, tuple(naming.arguments), loops, label, location)


def _dtype_of(argument: Argument) -> str:
    if isinstance(argument, Address):
        return "ptr"
    return "int64" if isinstance(argument, int | Polynomial) else argument[1]


@dataclass
class _Naming:
    """Replaces what belongs to the graph by numbered arguments."""

    scratch: list[Buffer]
    in_scratch: Affine
    arguments: dict[Argument, int] = field(default_factory=dict)
    _origins: dict[Buffer, Extent] = field(default_factory=dict)

    def size(self, extent: Extent) -> Extent:
        return extent if isinstance(extent, int) else atom(self._number(extent))

    def instruction(self, instruction: Instruction) -> Instruction:
        op, dtype, args, detail, at = instruction
        if op == "scalar":
            detail = self._number((detail, dtype))
        elif isinstance(detail, Buffer) and detail in self.scratch:
            detail, at = -1 - self.scratch.index(detail), self.in_scratch
        elif isinstance(detail, Buffer) and at:
            # Pointing at the first element used makes the steps of an unrolled loop over slices one kernel.
            origin = self._origins.setdefault(detail, at.offset)
            detail, at = self._number(Address(detail, origin)), Affine(at.offset - origin, at.strides)
        return Instruction(op, dtype, args, detail, at and Affine(self.size(at[0]), tuple(map(self.size, at[1]))))

    def _number(self, argument: Argument) -> int:
        return self.arguments.setdefault(argument, len(self.arguments))


class _Result(NamedTuple):
    number: int
    phase: int  # the first in which it can be read
    is_swept: bool


class _Linker:
    """Joins the stages of a group into one body, in which what one writes reaches the next in a register."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._body = Body()
        self._costs: list[int] = []
        self._results: dict[Buffer, _Result] = {}
        self._spilled: dict[Buffer, None] = {}
        self._effects: list[tuple[int, bool, Instruction]] = []

    def link(self, needed: set[Buffer]) -> tuple[list[Instruction], tuple[Phase, ...], list[Buffer]]:
        """The body, its phases, and the buffers that one sweep leaves for another. Just `needed` outlive it."""
        for stage in self._group.members:
            self._add_stage(stage)
        phases: dict[tuple[int, bool], dict[int, None]] = {}
        for phase, is_swept, effect in self._effects:
            if effect.op != "store" or effect.detail in needed or effect.detail in self._spilled:
                phases.setdefault((phase, is_swept), {})[self._body.add(effect)] = None
        count = 1 + max((phase for phase, _ in phases), default=-1)
        listed = (Phase(*(tuple(phases.get((phase, swept), ())) for swept in (False, True))) for phase in range(count))
        return self._body, tuple(listed), list(self._spilled)

    def _add_stage(self, stage: Stage) -> None:
        is_swept = any(self._group.reduced) and not self._group.members[stage]
        read = (self._results[load.detail] for load in stage.loads() if load.detail in self._results)
        phase = max((result.phase for result in read), default=0)
        numbers: list[int] = []
        for op, dtype, args, detail, at in stage.body:
            at = at and self._group.position(stage, at)
            instruction = Instruction(op, dtype, tuple(numbers[arg] for arg in args), detail, at)
            if instruction.may_exit or op in COMBINERS or op in ("store", *INDEXED):
                self._effects.append((phase, is_swept, instruction))
            if op in COMBINERS:
                phase, is_swept = phase + 1, False
            if op == "store":
                self._results[detail] = _Result(numbers[-1], phase, is_swept)
            elif op not in INDEXED:
                numbers.append(self._add(instruction, phase, is_swept))

    def _add(self, instruction: Instruction, phase: int, is_swept: bool) -> int:
        if instruction.op == "load" and (result := self._results.get(instruction.detail)):
            if result.phase == phase or not result.is_swept or self._costs[result.number] <= _CHEAP:
                return result.number
            self._spilled[instruction.detail] = None
        number = self._body.add(instruction)
        if number == len(self._costs):
            cost = instruction.cost + sum(self._costs[arg] for arg in set(instruction.args))
            self._costs.append(min(cost, _CHEAP + 1) if is_swept else 0)
        return number
