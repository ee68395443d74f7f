"""A stage: one loop nest that computes one expression and writes it to one buffer, and how to tidy it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from astjit.ir.dtypes import DType
from astjit.ir.sizes import Extent, Shape, dense_strides, estimate, product
from astjit.targets.cpu.llvm.elementwise import COSTS

INDEXED = ("put", "scatter")
_WORTH_PACKING = 8  # both for how often an element is read, and for how many lie side by side afterwards


class Affine(NamedTuple):
    """A position `offset + sum(stride * i)`, where each `i` counts one loop of a nest."""

    offset: Extent
    strides: Shape

    def plus(self, other: "Affine", times: Extent = 1) -> "Affine":
        strides = tuple(a + b * times for a, b in zip(self.strides, other.strides))
        return Affine(self.offset + other.offset * times, strides)

    def spread(self, loops: Shape, finer: Shape) -> "Affine":
        """The same positions in the same order, when `loops` are cut into the factors `finer`."""
        if loops == finer:
            return self
        pending = list(finer)
        strides: list[Extent] = []
        for extent, stride in zip(reversed(loops), reversed(self.strides)):
            covered: Extent = 1
            while covered != extent:
                strides.append(stride * covered)
                covered *= pending.pop()
        return Affine(self.offset, tuple(reversed(strides)))


@dataclass(eq=False)
class Buffer:
    """Dense memory. A part of another buffer has a `base`, and no memory of its own."""

    dtype: DType
    count: Extent
    base: "Buffer | None" = None
    offset: Extent = 0

    @property
    def root(self) -> "Buffer":
        return self.base or self

    @property
    def bytes(self) -> Extent:
        return self.count * self.dtype.bytes


class Instruction(NamedTuple):
    """One operation of the expression for one element. `args` are the numbers of earlier instructions.

    Besides the elementwise primitives and the reductions, `op` is one of:

    - "literal": `detail` is the constant's text;  "scalar": `detail` is a scalar Value;  "index": the value of `at`
    - "checked": its first argument, after making sure that it is in `range(second argument)`
    - "load": `detail` is a Buffer, read at `at` plus the argument, if there is one
    - "store": put the first argument in `detail` at `at`;  "put" and "scatter": put or add it at `at` plus the second
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None
    at: Affine | None = None

    @property
    def cost(self) -> int:
        return COSTS.get(self.op, 1)

    @property
    def may_exit(self) -> bool:
        return self.op == "checked" or (self.op in ("floordiv", "mod") and self.dtype.is_int)


def weight_of(body: Iterable[Instruction]) -> int:
    return sum(instruction.cost for instruction in body)


class Body(list[Instruction]):
    """Instructions in order, none of them twice."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Instruction, int] = {}

    def add(self, instruction: Instruction) -> int:
        number = self._numbers.setdefault(instruction, len(self))
        if number == len(self):
            self.append(instruction)
        return number


@dataclass(eq=False)
class Stage:
    """A nest with no loop of extent 1, whose last instruction writes. In a reduction the one before accumulates."""

    loops: Shape
    reduced: tuple[bool, ...]
    body: list[Instruction]
    overwrites: bool = False  # whether its buffer holds an older value, which others may have to read first

    @property
    def output(self) -> Buffer:
        return self.body[-1].detail

    @property
    def is_ordered(self) -> bool:
        """Whether what it writes for one element depends on what it wrote for others."""
        return self.body[-1].op in INDEXED or (len(self.body) > 1 and self.body[-2].op == "cumsum")

    def loads(self) -> Iterator[Instruction]:
        return (instruction for instruction in self.body if instruction.op == "load")

    def coalesced(self) -> "Stage":
        """The same stage, with each run of loops that every position walks as one loop made one."""
        positions = [instruction.at for instruction in self.body if instruction.at]
        runs: list[list[int]] = []
        for loop, extent in enumerate(self.loops):
            continues = loop and self.reduced[loop - 1] == self.reduced[loop]
            if continues and all(at.strides[loop - 1] == at.strides[loop] * extent for at in positions):
                runs[-1].append(loop)
            else:
                runs.append([loop])
        if len(runs) == len(self.loops):
            return self
        return replace(
            self,
            loops=tuple(product(self.loops[loop] for loop in run) for run in runs),
            reduced=tuple(self.reduced[run[0]] for run in runs),
            body=reindexed(self.body, lambda at: Affine(at.offset, tuple(at.strides[run[-1]] for run in runs))),
        )


def reindexed(body: list[Instruction], function: Callable[[Affine], Affine]) -> list[Instruction]:
    return [each._replace(at=function(each.at)) if each.at else each for each in body]


def packed(stage: Stage) -> list[Stage]:
    """Dense copies of what a stage rereads with gaps, such as a broadcast column, and then the stage, reading them."""
    along = _likely_vector_loop(stage)
    if along is None:
        return [stage]
    order = sorted(range(len(stage.loops)), key=lambda loop: loop == along)
    copies = []
    for number, load in enumerate(stage.body):
        if load.op != "load" or not load.at or load.at.strides[along] in (0, 1) or not _is_reread(stage, load):
            continue
        used = [loop for loop in order if load.at.strides[loop] != 0]
        loops = tuple(stage.loops[loop] for loop in used)
        buffer, strides = Buffer(load.dtype, product(loops)), dense_strides(loops)
        read = load._replace(at=Affine(load.at.offset, tuple(load.at.strides[loop] for loop in used)))
        write = Instruction("store", load.dtype, (0,), buffer, Affine(0, strides))
        copies.append(Stage(loops, (False,) * len(loops), [read, write]).coalesced())
        new_strides = tuple(strides[used.index(loop)] if loop in used else 0 for loop in range(len(stage.loops)))
        stage.body[number] = load._replace(detail=buffer, at=Affine(0, new_strides))
    return [*copies, stage]


def _is_reread(stage: Stage, load: Instruction) -> bool:
    assert load.at is not None
    repeats = product(extent for extent, stride in zip(stage.loops, load.at.strides) if stride == 0)
    return not load.args and estimate(repeats) >= _WORTH_PACKING


def _likely_vector_loop(stage: Stage) -> int | None:
    """The last. But where any layout can be had cheaply, as for pairwise distances, a long, unreduced one."""
    loops = list(range(len(stage.loops)))
    if all(_is_reread(stage, load) for load in stage.loads()):
        loops.sort(key=lambda loop: (estimate(stage.loops[loop]) >= _WORTH_PACKING, not stage.reduced[loop]))
    return loops[-1] if loops and estimate(stage.loops[loops[-1]]) >= _WORTH_PACKING else None
