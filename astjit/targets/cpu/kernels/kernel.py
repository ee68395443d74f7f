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
from astjit.targets.cpu.kernels.fusion import Group
from astjit.targets.cpu.kernels.joining import Phase, link
from astjit.targets.cpu.kernels.stages import INDEXED, Affine, Buffer, Instruction, reindexed, weight_of
from astjit.targets.cpu.kernels.vectorization import lane_count, tile_loop, vector_loop

LARGE_WORK = 1 << 19  # elements times instructions: some tens of microseconds, which pays for waking threads
MOST_COPIES = 4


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


Argument = Address | Polynomial | tuple[Value, str]  # the last is a scalar, and the dtype to give it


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
    body, phases, spilled = link(group, needed)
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
    return "int64" if isinstance(argument, Polynomial) else argument[1]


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
