"""What routines need beyond `assembly`: typed pointers, masks, a grid of parallel tasks, and subroutines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from astjit.ir.dtypes import dtype_named
from astjit.targets.cpu.llvm import jit, target, threads
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Index, Operand, Register, Variable, is_null

LINE_BYTES = 64
_STACK_BYTES = 8 << 10  # of scratch memory that is not worth a call of `malloc`
_LEAST_PARALLEL_WORK = 1 << 20  # multiply-adds

Record = TypeVar("Record", bound=NamedTuple)


def ceil_div(size: Any, step: Any) -> Any:
    """The quotient rounded up, of ints or registers that are not negative."""
    total = size + (step - 1)
    return total.apply("udiv", step) if isinstance(total, Register) else total // step


def round_up(size: Any, step: Any) -> Any:
    return ceil_div(size, step) * step


def larger(first: Register, second: Operand) -> Register:
    """The second if either is NaN, which makes it one instruction on x86."""
    return (first > second).select(first, second)


def smaller(first: Register, second: Operand) -> Register:
    return (first < second).select(first, second)


def as_int64(number: Register) -> Register:
    return number.convert("sext", "int64")


def as_int32(number: Register) -> Register:
    return number.convert("trunc", "int32")


@dataclass(frozen=True)
class Pointer:
    """The address of elements of `dtype`. Adding to it counts elements, and indexing it loads one."""

    address: Register
    dtype: str

    def __add__(self, distance: Index) -> Pointer:
        return Pointer(self.address.code.advance(self.address, self.dtype, distance), self.dtype)

    def __getitem__(self, index: Index) -> Register:
        return (self + index).load()

    def read(self, record: type[Record]) -> Record:
        """Load a named tuple whose fields lie here in order."""
        return record._make(self[index] for index in range(len(record._fields)))

    def to(self, dtype: str) -> Pointer:
        return replace(self, dtype=dtype)

    def follow(self, index: Index, dtype: str) -> Pointer:
        """Load an entry of a table of pointers."""
        return Pointer(self[index], dtype)

    def unless(self, condition: Register, other: Pointer) -> Pointer:
        return replace(self, address=condition.select(other.address, self.address))

    def load(self, lanes: int = 1, mask: Register | None = None) -> Register:
        return self.address.code.load(self.address, self.dtype, lanes) if mask is None else self.load_where(mask)

    def load_where(self, mask: Register, otherwise: Register | float = 0.0) -> Register:
        """Load the lanes of the mask, and touch no memory in the others."""
        return self.address.code.load_where(mask, self.address, self.dtype, otherwise)

    def store(self, value: Index, mask: Register | None = None) -> None:
        self.address.code.store(self.address, value, mask)

    def prefetch(self) -> None:
        """Fetch this line into the second-level cache. Any address will do."""
        code = self.address.code
        code.call("void", "llvm.prefetch.p0", self.address, *(code.constant(flag, "int32") for flag in (0, 2, 1)))


class Code(Module):
    """A module of functions for the current target, whose floating-point elements have one dtype."""

    rotates_loops = True

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype = dtype
        self.cpu = target.current()
        self.itemsize = dtype_named(dtype).bytes
        self.lanes = self.cpu.vector_bytes // self.itemsize
        self.line = LINE_BYTES // self.itemsize  # the elements in a line of the cache
        self.word = 8 // self.itemsize  # and those that take the room of an int64
        self.panel = self.lanes * self.cpu.vector_registers // 8  # the columns of a register tile

    def compile(self) -> jit.MachineCode:
        threads.install()
        return jit.MachineCode(self.text, effort=1)  # more takes longer, for code that is no faster

    def invoke(self, function: str | Register, *arguments: Index | Pointer) -> Register:
        """Call a routine or a subroutine, and give its status."""
        return self.call("int32", function, *(x.address if isinstance(x, Pointer) else x for x in arguments))

    def subroutine(self, write: Callable[..., None], *arguments: Index | Pointer | None) -> None:
        """Call the shared function whose body is `write(code, *arguments)`. It is specialised on which are None."""
        kinds = tuple(item.dtype if isinstance(item, Pointer) else None if item is None else int for item in arguments)
        name, _ = load_subroutine(self.cpu, self.dtype, write, kinds)
        self.invoke(name, *(item for item in arguments if item is not None))

    def add_to(self, sums: Pointer, terms: Pointer, size: Register) -> None:
        self.subroutine(_add, sums, terms, size)

    def variable(self, initial: int, slots: int = 1) -> Pointer:
        """Integers on the stack, of which the first is set."""
        address = self.stack(8 * slots)
        self.store(address, initial)
        return Pointer(address, "int64")

    def table(self, words: Sequence[Index]) -> Pointer:
        """These integers or addresses, on the stack."""
        table = Pointer(self.stack(8 * len(words)), "int64")
        for slot, content in enumerate(words):
            (table + slot).store(content)
        return table

    def on_stack(self, count: int) -> Pointer:
        """So many elements, from the start of a line of the cache."""
        return Pointer(self.stack(count * self.itemsize, LINE_BYTES), self.dtype)

    def odd_lines(self, size: Index) -> Register:
        """A pitch for rows of this size: an odd number of the cache's lines keeps them out of each other's sets."""
        return self.constant(round_up(size, self.line)) | self.line

    def filled(self, number: float) -> Register:
        return self.constant(number, self.dtype, self.lanes)

    def sums(self, count: int) -> list[Variable]:
        """Vectors that begin as zeros, for a loop to carry."""
        return [Variable(self.filled(0.0)) for _ in range(count)]

    def within(self, start: Index, stop: Index, lanes: int = 0) -> Register:
        """The mask of `0 <= start + lane < stop`, for a `stop` that is not negative."""
        lanes = lanes or self.lanes
        return self.positions(start, lanes) < self.positions(stop, lanes, 0)

    def positions(self, start: Index, lanes: int, step: int = 1) -> Register:
        """`start + lane * step`, biased so that a signed comparison, the only cheap one, orders them as unsigned."""
        steps = self.vector([lane * step - (1 << 31) for lane in range(lanes)], "int32")
        return as_int32(self.constant(start)) + steps

    def inside(self, first: Register, count: Index, size: Register) -> tuple[Register, Register]:
        """Of so many positions from `first` on, where those within an axis of this size begin and end."""
        start = self.min(self.max(-first, 0), count)
        return start, self.max(self.min(size - first, count), start)

    def even_part(self, size: Index, most: Index, multiple: int = 1) -> Register:
        """The length of the parts when `size` is cut into as few as possible of at most about `most`. Never 0."""
        size = self.max(size, 1)
        return round_up(ceil_div(size, ceil_div(size, self.max(most, 1))), multiple)

    def return_if(self, condition: Register, status: int = 0) -> None:
        with self.when(condition):
            self.ret(status)

    @contextmanager
    def once(self) -> Iterator[None]:
        """Run the body only when a call of the function first gets here."""
        has_run = Pointer(self.stack(8), "int64")
        self.at_entry(f"store i64 0, {has_run.address}")
        with self.when(has_run.load().compare("eq", 0)):
            has_run.store(1)
            yield

    def parts(self, start: Index, stop: Register, step: Index) -> Iterator[tuple[Register, Register]]:
        """Loop over parts, and give the start and length of each; the last may be shorter."""
        for first in self.loop(start, stop, step):
            yield first, self.min(step, stop - first)

    def while_(self, condition: Callable[[], Register], *carried: Variable) -> Iterator[None]:
        """Loop for as long as the condition holds. It is written twice: before the loop, and after the body."""
        step = Variable(self.constant(0))
        for _ in self.loop(0, condition().select(1, 0), step, carried):
            yield
            step.value = condition().select(0, 1)

    def thread_count(self, work: Register) -> Register:
        """How many threads may share this work. That changes from call to call, so it must not change a result."""
        least = 0 if self.cpu.poisons else _LEAST_PARALLEL_WORK  # tests split small problems too
        return (work < least).select(1, self.call("int64", "astjit_thread_count"))

    def tasks(
        self, counts: Sequence[Any], workers: Register, *scratch: Index
    ) -> Iterator[tuple[list[Register], list[Pointer]]]:
        """Share a grid of tasks among threads. Gives a task's indices, and private buffers of these many elements."""
        failed = self.variable(0)
        with self.function("task", "int32", "ptr", "int64", "int64") as (frame, begin, end):
            with self._scratch(scratch, failed) as buffers:
                for rest in self.loop(begin, end):
                    indices = []
                    for count in reversed(counts[1:]):
                        rest, whole = rest // count, rest
                        indices.append(whole - rest * count)
                    yield [rest, *reversed(indices)], buffers
            captured = self.load_captured(frame)
        shared = self.variable(0, len(captured))
        for slot, register in enumerate(captured):
            (shared + slot).store(register)
        task, total = self.constant("@task", "ptr"), math.prod(counts)
        with self.when(workers <= 1):
            self.invoke(task, shared, 0, total)
        with self.when(workers > 1):
            self.call("void", "astjit_parallel_for", task, shared.address, total)
        self.return_if(failed.load() > 0, 1)

    def memory(self, *sizes: Index) -> AbstractContextManager[list[Pointer]]:
        """Buffers of these many elements, for a body that does not return. Without memory the routine fails."""
        return self._scratch(sizes, self.variable(0))

    @contextmanager
    def _scratch(self, sizes: Sequence[Index], failed: Pointer) -> Iterator[list[Pointer]]:
        """Allocate a task's private buffers. Each is aligned, and has a vector to spare."""
        lengths = [round_up(size + self.lanes, self.line) for size in sizes]
        size = sum(lengths) * self.itemsize
        taken, is_large = Variable(self.stack(_STACK_BYTES + LINE_BYTES)), self.constant(size) > _STACK_BYTES
        with self.when(is_large, taken):
            taken.value = self.call("ptr", "malloc", size + LINE_BYTES)
        memory = taken.value
        with self.when(is_null(memory)):
            failed.store(1)
        self.return_if(is_null(memory), 1)
        first = (Pointer(memory, "int8") + (-memory.convert("ptrtoint", "int64") & LINE_BYTES - 1)).to(self.dtype)
        self.fresh(first.address, size)
        yield list(accumulate(lengths[:-1], initial=first))
        with self.when(is_large):
            self.call("void", "free", memory)


def _add(code: Code, sums: Pointer, terms: Pointer, size: Register) -> None:
    whole = size & -code.lanes
    for start, stop, lanes in ((0, whole, code.lanes), (whole, size, 1)):
        for at in code.loop(start, stop, lanes):
            (sums + at).store((sums + at).load(lanes) + (terms + at).load(lanes))


def compiled(write: Callable[..., None]) -> Callable[..., jit.MachineCode]:
    """Turn `write(code, context, buffers, sizes, *options)`, which writes an `abi.Routine`, into its loader."""

    @cache
    def load(cpu: target.Target, dtype: str, *options: Any) -> jit.MachineCode:
        code = Code(dtype)
        # It only plans the tasks, which is not worth the time to optimise.
        with code.function("routine", "int32", "ptr", "ptr", "ptr", attributes="optnone noinline") as tables:
            write(code, *map(Pointer, tables, ("ptr", "ptr", "int64")), *options)
        return code.compile()

    return load


@cache
def load_subroutine(cpu: target.Target, dtype: str, write: Any, kinds: tuple[Any, ...]) -> tuple[str, jit.MachineCode]:
    """Compile a subroutine, once in a process, to its name and code. A kind is `int`, a pointer's dtype, or None."""
    code = Code(dtype)
    dtypes = ["int64" if kind is int else "ptr" for kind in kinds if kind]
    with code.function("subroutine", "int32", *dtypes) as parameters:
        given = iter(parameters)
        write(code, *(kind and (next(given) if kind is int else Pointer(next(given), kind)) for kind in kinds))
    machine_code = code.compile()
    return machine_code.share(), machine_code
