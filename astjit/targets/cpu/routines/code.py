"""What routines need beyond `assembly`: typed pointers, loops over run-time blocks, and a grid of parallel tasks.

A `for` over one of the generators below runs its body once, to emit it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from astjit.targets.cpu.llvm import jit, target, threads
from astjit.targets.cpu.llvm.assembly import ITEM_BYTES, Function, Index, Register, module_text, suffix_of

LINE_BYTES = 64
_LEAST_PARALLEL_WORK = 1 << 20  # multiply-adds

Record = TypeVar("Record", bound=NamedTuple)


def ceil_div(size: Any, step: Any) -> Any:
    """Neither is negative."""
    total = size + (step - 1)
    return total.apply("udiv", step) if isinstance(total, Register) else total // step


def round_up(size: Any, step: Any) -> Any:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Pointer:
    """Adding to it counts elements of `dtype`."""

    address: Register
    dtype: str

    def __add__(self, distance: Index) -> Pointer:
        return Pointer(self.address.code.advance(self.address, self.dtype, distance), self.dtype)

    def __getitem__(self, index: Index) -> Register:
        return (self + index).load()

    def read(self, record: type[Record]) -> Record:
        """A named tuple whose fields lie here in order."""
        return record._make(self[index] for index in range(len(record._fields)))

    def to(self, dtype: str) -> Pointer:
        return replace(self, dtype=dtype)

    def follow(self, index: Index, dtype: str) -> Pointer:
        """An entry of a table of pointers."""
        return Pointer(self[index], dtype)

    def unless(self, condition: Register, other: Pointer) -> Pointer:
        return replace(self, address=condition.select(other.address, self.address))

    def load(self, lanes: int = 1) -> Register:
        return self.address.code.load(self.address, self.dtype, lanes)

    def load_where(self, mask: Register, otherwise: Register | float = 0.0) -> Register:
        """Touches no memory in the lanes that `mask` leaves out."""
        code, lanes = self.address.code, mask.lanes
        arguments = self.address, code.constant(1, "int32"), mask, code.constant(otherwise, self.dtype, lanes)
        return code.call(self.dtype, f"llvm.masked.load.{suffix_of(self.dtype, lanes)}.p0", *arguments, lanes=lanes)

    def store(self, value: Index, mask: Register | None = None) -> None:
        code = self.address.code
        if mask is None:
            code.store(self.address, code.constant(value))
        else:
            name = f"llvm.masked.store.{suffix_of(self.dtype, mask.lanes)}.p0"
            code.call("void", name, value, self.address, code.constant(1, "int32"), mask)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do."""
        code = self.address.code
        code.call("void", "llvm.prefetch.p0", self.address, *(code.constant(flag, "int32") for flag in (0, 2, 1)))


class Code(Function):
    """A module of functions for the current target, whose floating-point elements have one dtype."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype = dtype
        self.cpu = target.current()
        self.itemsize = ITEM_BYTES[dtype]
        self.lanes = self.cpu.vector_bytes // self.itemsize
        self._definitions: list[str] = []
        self._registers: dict[str, Register] = {}

    @property
    def module(self) -> str:
        return module_text(self._definitions, [self])

    def compile(self) -> jit.MachineCode:
        threads.install()
        return jit.MachineCode(self.module, effort=1)  # more takes longer, for code that is no faster

    # Values

    def emit(self, dtype: str, lanes: int, operation: str) -> Register:
        register = super().emit(dtype, lanes, operation)
        self._registers[register.name] = register
        return register

    def invoke(self, function: str | Register, *arguments: Index | Pointer) -> Register:
        """Call a function that `function` has defined, in whichever module."""
        return self.call(
            "int32", function, *(item.address if isinstance(item, Pointer) else item for item in arguments)
        )

    def variable(self, initial: int, slots: int = 1) -> Pointer:
        """Integers on the stack, of which the first is set."""
        address = self.stack(8 * slots)
        self._registers[address.name] = address
        self.store(address, self.constant(initial))
        return Pointer(address, "int64")

    def filled(self, number: float, lanes: int = 0) -> Register:
        return self.constant(number, self.dtype, lanes or self.lanes)

    def total(self, terms: Register) -> Register:
        """The sum of a vector's lanes, by halves."""
        while half := terms.lanes // 2:
            terms = terms.shuffle(range(half)) + terms.shuffle(range(half, 2 * half))
        return terms

    def min(self, left: Index, right: Index) -> Register:
        return self.constant(left).intrinsic("smin", right)

    def max(self, left: Index, right: Index) -> Register:
        return self.constant(left).intrinsic("smax", right)

    def within(self, start: Index, stop: Index, lanes: int = 0) -> Register:
        """The mask of `0 <= start + lane < stop`, for a `stop` that is not negative."""
        lanes = lanes or self.lanes
        return self.positions(start, lanes) < self.positions(stop, lanes, 0)

    def positions(self, start: Index, lanes: int, step: int = 1) -> Register:
        """`start + lane * step`, biased so that a signed comparison, the only cheap one, orders them as unsigned."""
        steps = self.vector([lane * step - (1 << 31) for lane in range(lanes)], "int32")
        return self.constant(start).convert("trunc", "int32") + steps

    def even_part(self, size: Index, most: Index, multiple: int = 1) -> Register:
        """The length of the parts when `size` is cut into as few as possible of at most about `most`. Never 0."""
        size = self.max(size, 1)
        return round_up(ceil_div(size, ceil_div(size, self.max(most, 1))), multiple)

    # Control

    @contextmanager
    def function(self, name: str, *dtypes: str, attributes: str = "") -> Iterator[list[Register]]:
        """Every function returns an int32, which is 0 for success."""
        outer = self.lines, self.block
        self.lines, self.block = ["entry:"], "entry"
        parameters = [Register(self, self.new_name("%r"), dtype) for dtype in dtypes]
        self._registers.update((parameter.name, parameter) for parameter in parameters)
        yield parameters
        self.write("ret i32 0")
        self._definitions.append(self.text(f"i32 @{name}({', '.join(map(str, parameters))}) {attributes}"))
        self.lines, self.block = outer

    @contextmanager
    def routine(self) -> Iterator[tuple[Pointer, Pointer, Pointer]]:
        """The entry point that `abi.Routine` describes. Its context is a table of pointers."""
        # It only plans the tasks, which is not worth the time to optimise.
        with self.function("routine", "ptr", "ptr", "ptr", attributes="optnone noinline") as (context, buffers, sizes):
            yield Pointer(context, "ptr"), Pointer(buffers, "ptr"), Pointer(sizes, "int64")

    def return_if(self, condition: Register, status: int = 0) -> None:
        with self.when(condition):
            self.write(f"ret i32 {status}")
            self.label(self.new_name("never"))

    @contextmanager
    def once(self) -> Iterator[None]:
        """Run the body only when a call of the function first gets here."""
        address = self.stack(8)
        self.lines[0] += f"\nstore i64 0, {address}"
        has_run = Pointer(address, "int64")
        with self.when(has_run.load().compare("eq", 0)):
            has_run.store(1)
            yield

    def repeat(self, start: Index, stop: Index, carried: list[Register]) -> Iterator[None]:
        """Loop while `carried[0]`, which begins as `start`, is below `stop`. The body updates `carried` in place."""
        initial = [self.constant(start), *carried]
        before, body, after = self.block, self.new_name("body"), self.new_name("after")
        self.branch(initial[0] < stop, body, after)
        self.label(body)
        head = len(self.lines) - 1
        phis = carried[:] = [replace(value, name=self.new_name("%v")) for value in initial]
        yield
        self.branch(carried[0] < stop, body, after)
        merges = [
            f"phi {first.type} [{first.name}, %{before}], [{last.name}, %{self.block}]"
            for first, last in zip(initial, carried)
        ]
        self.lines[head] += "".join(f"\n{phi.name} = {merge}" for phi, merge in zip(phis, merges))
        self.label(after)
        carried[:] = [self.emit(phi.dtype, phi.lanes, merge) for phi, merge in zip(phis[1:], merges[1:])]

    def range(
        self, start: Index, stop: Index, step: Index = 1, carried: list[Register] | None = None
    ) -> Iterator[Register]:
        """The body may replace the items of `carried`, which afterwards holds their final values."""
        carried = [] if carried is None else carried
        for _ in self.repeat(start, stop, carried):
            index = carried.pop(0)
            yield index
            carried.insert(0, index + step)

    def parts(self, start: Index, stop: Register, step: Index) -> Iterator[tuple[Register, Register]]:
        """The start and length of each part; the last may be shorter."""
        for first in self.range(start, stop, step):
            yield first, self.min(step, stop - first)

    # Threads

    def thread_count(self, work: Register) -> Register:
        return (work < _LEAST_PARALLEL_WORK).select(1, self.call("int64", "astjit_thread_count"))

    def tasks(
        self, counts: Sequence[Any], workers: Register, *scratch: Index
    ) -> Iterator[tuple[list[Register], list[Pointer]]]:
        """Share a grid of tasks among threads. Gives a task's indices, and private buffers of these many elements."""
        failed = self.variable(0)
        outside = dict(self._registers)
        with self.function("task", "ptr", "int64", "int64") as (frame, begin, end):
            with self._scratch(scratch, failed) as buffers:
                for rest in self.range(begin, end):
                    indices = []
                    for count in reversed(counts[1:]):
                        rest, whole = rest // count, rest
                        indices.append(whole - rest * count)
                    yield [rest, *reversed(indices)], buffers
            captured = self._capture(outside, Pointer(frame, "int64"))
        shared = self.variable(0, len(captured))
        for slot, register in enumerate(captured):
            (shared + slot).store(register)
        task, total = Register(self, "@task", "ptr"), math.prod(counts)
        with self.when(workers <= 1):
            self.invoke(task, shared, 0, total)
        with self.when(workers > 1):
            self.call("void", "astjit_parallel_for", task, shared.address, total)
        self.return_if(failed.load() > 0, 1)

    @contextmanager
    def _scratch(self, sizes: Sequence[Index], failed: Pointer) -> Iterator[list[Pointer]]:
        """Each buffer is aligned, and has a vector to spare."""
        lengths = [round_up(size + self.lanes, LINE_BYTES // self.itemsize) for size in sizes]
        size = sum(lengths) * self.itemsize
        memory = self.call("ptr", "malloc", size + LINE_BYTES)
        address = memory.convert("ptrtoint", "int64")
        with self.when(address.compare("eq", 0)):
            failed.store(1)
        self.return_if(address.compare("eq", 0))
        buffers = [(Pointer(memory, "byte") + (-address & LINE_BYTES - 1)).to(self.dtype)]
        self.fresh(buffers[0].address, size)
        for length in lengths[:-1]:
            buffers.append(buffers[-1] + length)
        yield buffers
        self.call("void", "free", memory)

    def _capture(self, outside: dict[str, Register], frame: Pointer) -> list[Register]:
        """Make the function being written load from `frame` the scalars that it uses of the one around it."""
        used = set(re.findall(r"%r\d+", "\n".join(self.lines)))
        captured = [register for name, register in outside.items() if name in used]
        self.lines, body = self.lines[:1], self.lines[1:]
        for slot, register in enumerate(captured):
            self.write(f"{register.name} = load {register.type}, {(frame + slot).address}")
        self.lines += body
        return captured
