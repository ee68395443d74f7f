"""Just enough of a language to write routines in: Python operators and loops that append LLVM IR text.

A `for` over one of the generators below runs its body once, to emit it.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from astjit.backends.native import jit, target, threads

FLOATS = {"float32": "float", "float64": "double"}
_SUFFIXES = {"float": "f32", "double": "f64"}
_INTEGER_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "div": "sdiv"}
_CONDITIONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


class Term:
    """An SSA value. Division truncates, and adding to a pointer counts elements of its `pointee` type."""

    def __init__(self, code: Code, type_: str, text: str, pointee: str | None = None) -> None:
        self.code = code
        self.type = type_
        self.text = text
        self.pointee = pointee or code.element

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is emitted")

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0]) if self.type.startswith("<") else 0

    @property
    def element(self) -> str:
        return self.type.rstrip(">").split()[-1]

    def operate(self, operator: str, other: Any) -> Term:
        name = f"f{operator}" if self.element in _SUFFIXES else _INTEGER_OPERATORS.get(operator, operator)
        return self.code.emit(self.type, f"{name} {self}, {self.code.term(other, self.type).text}")

    def compare(self, condition: str, other: Any) -> Term:
        if self.element in _SUFFIXES:
            name = f"fcmp {_CONDITIONS[condition]}"
        else:
            name = f"icmp s{condition}" if condition in ("lt", "le", "gt", "ge") else f"icmp {condition}"
        return self.code.emit(vector("i1", self.lanes), f"{name} {self}, {self.code.term(other, self.type).text}")

    def __add__(self, other: Any) -> Term:
        if self.type != "ptr":
            return self.operate("add", other)
        return self.code.emit("ptr", f"getelementptr {self.pointee}, {self}, {self.code.term(other)}", self.pointee)

    def __sub__(self, other: Any) -> Term:
        return self.operate("sub", other)

    def __rsub__(self, other: Any) -> Term:
        return self.code.term(other, self.type) - self

    def __mul__(self, other: Any) -> Term:
        return self.operate("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Term:
        return self.operate("div", other)

    def __rfloordiv__(self, other: Any) -> Term:
        return self.code.term(other, self.type) // self

    def __divmod__(self, other: Any) -> tuple[Term, Term]:
        quotient = self // other
        return quotient, self - quotient * other

    def __and__(self, other: Any) -> Term:
        return self.operate("and", other)

    def __or__(self, other: Any) -> Term:
        return self.operate("or", other)

    def __invert__(self) -> Term:
        return self.operate("xor", -1)

    def __lt__(self, other: Any) -> Term:
        return self.compare("lt", other)

    def __le__(self, other: Any) -> Term:
        return self.compare("le", other)

    def __gt__(self, other: Any) -> Term:
        return self.compare("gt", other)

    def __ge__(self, other: Any) -> Term:
        return self.compare("ge", other)

    def convert(self, instruction: str, element: str) -> Term:
        type_ = vector(element, self.lanes)
        return self.code.emit(type_, f"{instruction} {self} to {type_}")

    def splat(self, lanes: int) -> Term:
        type_ = vector(self.type, lanes)
        first = self.code.emit(type_, f"insertelement {type_} poison, {self}, i64 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Term, order: Sequence[int]) -> Term:
        indices = f"<{len(order)} x i32> <{', '.join(f'i32 {index}' for index in order)}>"
        return self.code.emit(vector(self.element, len(order)), f"shufflevector {self}, {other}, {indices}")

    def to(self, pointee: str) -> Term:
        return Term(self.code, "ptr", self.text, pointee)

    def __getitem__(self, index: Any) -> Term:
        return (self + index).load()

    def load(self, lanes: int = 0) -> Term:
        type_ = vector(self.pointee, lanes)
        return self.code.emit(type_, f"load {type_}, {self}, align 4")

    def load_where(self, mask: Term, otherwise: Any = 0.0) -> Term:
        """Touches no memory in the lanes that `mask` leaves out."""
        fill = self.code.term(otherwise, vector(self.pointee, mask.lanes))
        name = f"llvm.masked.load.{_suffix(fill)}.p0"
        return self.code.call(fill.type, name, self, self.code.term(4, "i32"), mask, fill)

    def store(self, value: Any) -> None:
        self.code.write(f"store {self.code.term(value)}, {self}, align 4")

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do."""
        self.code.call("void", "llvm.prefetch.p0", self, *(self.code.term(flag, "i32") for flag in (0, 2, 1)))


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


def round_up(size: Any, step: Any) -> Any:
    return ceil_div(size, step) * step


def _suffix(term: Term) -> str:
    return (f"v{term.lanes}" if term.lanes else "") + _SUFFIXES.get(term.element, term.element)


class Code:
    """A module whose floating-point elements have one dtype, for the current target."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.element = FLOATS[dtype]
        self.cpu = target.current()
        self.itemsize = np.dtype(dtype).itemsize
        self.lanes = self.cpu.vector_bytes // self.itemsize
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._types: dict[str, str] = {}
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0

    @property
    def text(self) -> str:
        return "\n".join([*self._declarations.values(), *self._definitions])

    def load(self) -> jit.MachineCode:
        threads.install()
        return jit.MachineCode(self.text)

    # Instructions

    def write(self, line: str) -> None:
        self._lines.append(f"  {line}")

    def emit(self, type_: str, instruction: str, pointee: str | None = None) -> Term:
        result = self._fresh(type_, pointee)
        self.write(f"{result.text} = {instruction}")
        return result

    def term(self, value: Any, type_: str = "i64") -> Term:
        if isinstance(value, Term):
            return value
        term = Term(self, type_, "")
        if term.element in _SUFFIXES:
            with np.errstate(over="ignore"):
                rounded = float(np.float32(value) if term.element == "float" else value)
            literal = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            literal = str(int(value))
        term.text = f"splat ({term.element} {literal})" if term.lanes else literal
        return term

    def variable(self, initial: int, slots: int = 1) -> Term:
        """Integers on the stack, of which the first is set."""
        address = self.emit("ptr", f"alloca i64, i64 {slots}", "i64")
        self._lines.insert(0, self._lines.pop())
        address.store(initial)
        return address

    def filled(self, number: float, lanes: int = 0) -> Term:
        return self.term(number, vector(self.element, lanes or self.lanes))

    def call(self, result: str, name: str | Term, *arguments: Any) -> Term:
        terms = [self.term(argument) for argument in arguments]
        if isinstance(name, str):
            self._declarations[name] = f"declare {result} @{name}({', '.join(term.type for term in terms)})"
        instruction = f"call {result} {name.text if isinstance(name, Term) else '@' + name}({_join(terms)})"
        if result != "void":
            return self.emit(result, instruction)
        self.write(instruction)
        return Term(self, "void", "")

    def intrinsic(self, name: str, first: Term, *others: Any) -> Term:
        others = tuple(self.term(other, first.type) for other in others)
        return self.call(first.type, f"llvm.{name}.{_suffix(first)}", first, *others)

    def total(self, terms: Term) -> Term:
        """The sum of a vector's lanes, by halves."""
        while terms.lanes > 1:
            half = terms.lanes // 2
            terms = terms.shuffle(terms, range(half)) + terms.shuffle(terms, range(half, 2 * half))
        return self.emit(terms.element, f"extractelement {terms}, i64 0")

    def min(self, left: Any, right: Any) -> Term:
        return self.intrinsic("smin", self.term(left), right)

    def max(self, left: Any, right: Any) -> Term:
        return self.intrinsic("smax", self.term(left), right)

    def select(self, condition: Term, if_true: Any, if_false: Any) -> Term:
        first = self.term(if_true, if_false.type if isinstance(if_false, Term) else "i64")
        return self.emit(first.type, f"select {condition}, {first}, {self.term(if_false, first.type)}", first.pointee)

    def within(self, start: Any, stop: Any, lanes: int = 0) -> Term:
        """The mask of `0 <= start + lane < stop`, for a `stop` that is not negative."""
        lanes = lanes or self.lanes
        return self.positions(start, lanes) < self.positions(stop, lanes, 0)

    def positions(self, start: Any, lanes: int, step: int = 1) -> Term:
        """`start + lane * step`, biased so that a signed comparison, the only cheap one, orders them as unsigned."""
        steps = ", ".join(f"i32 {lane * step - (1 << 31)}" for lane in range(lanes))
        return self.term(start).convert("trunc", "i32").splat(lanes) + Term(self, vector("i32", lanes), f"<{steps}>")

    def even_part(self, size: Any, most: Any, multiple: int = 1) -> Term:
        """The length of the parts when `size` is cut into as few as possible of at most about `most`. Never 0."""
        size = self.max(size, 1)
        return round_up(ceil_div(size, ceil_div(size, self.max(most, 1))), multiple)

    # Control

    @contextmanager
    def function(self, name: str, *parameters: str) -> Iterator[list[Term]]:
        """Every function returns an int32, which is 0 unless it calls `fail_if`."""
        outer = self._lines, self._block
        terms = [self._fresh(type_) for type_ in parameters]
        self._lines, self._block = [], "entry"
        yield terms
        self._definitions += [f"define i32 @{name}({_join(terms)}) nounwind {{", "entry:", *self._lines, "ret i32 0 }"]
        self._lines, self._block = outer

    @contextmanager
    def routine(self) -> Iterator[tuple[Term, Term, Term]]:
        """The entry point that `abi.Routine` describes. Its context is a table of pointers."""
        with self.function("routine", "ptr", "ptr", "ptr") as (context, buffers, sizes):
            yield context.to("ptr"), buffers.to("ptr"), sizes.to("i64")

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        taken, after = self._label(), self._label()
        self.write(f"br {condition}, label %{taken}, label %{after}")
        self._enter(taken)
        yield
        self.write(f"br label %{after}")
        self._enter(after)

    def return_if(self, condition: Term, status: int = 0) -> None:
        with self.when(condition):
            self.write(f"ret i32 {status}")
            self._enter(self._label())

    def repeat(self, start: Any, stop: Any, carried: list[Term]) -> Iterator[None]:
        """Loop while `carried[0]`, which begins as `start`, is below `stop`. The body updates `carried` in place."""
        carried.insert(0, self.term(start))
        initial = list(carried)
        before, body, after = self._block, self._label(), self._label()
        self.write(f"br {initial[0] < stop}, label %{body}, label %{after}")
        self._enter(body)
        position = len(self._lines)
        phis = carried[:] = [self._fresh(term.type, term.pointee) for term in initial]
        yield
        self.write(f"br {carried[0] < stop}, label %{body}, label %{after}")
        merges = [
            f"phi {first.type} [{first.text}, %{before}], [{last.text}, %{self._block}]"
            for first, last in zip(initial, carried)
        ]
        self._lines[position:position] = [f"  {phi.text} = {merge}" for phi, merge in zip(phis, merges)]
        self._enter(after)
        carried[:] = [self.emit(phi.type, merge, phi.pointee) for phi, merge in zip(phis[1:], merges[1:])]

    def range(self, start: Any, stop: Any, step: Any = 1, carried: list[Term] | None = None) -> Iterator[Term]:
        """The body may replace the items of `carried`, which afterwards holds their final values."""
        carried = [] if carried is None else carried
        for _ in self.repeat(start, stop, carried):
            index = carried.pop(0)
            yield index
            carried.insert(0, index + step)

    def parts(self, start: Any, stop: Any, step: Any) -> Iterator[tuple[Term, Term]]:
        """The start and length of each part; the last may be shorter."""
        for first in self.range(start, stop, step):
            yield first, self.min(step, stop - first)

    def thread_count(self, work: Term) -> Term:
        """How many threads are worth waking for this many multiply-adds."""
        return self.select(work < 1 << 20, 1, self.call("i64", "astjit_thread_count"))

    def tasks(self, counts: Sequence[Term], workers: Term, *scratch: Any) -> Iterator[tuple[list[Term], list[Term]]]:
        """Share a grid of tasks among threads. Gives a task's indices, and private buffers of these many elements."""
        failed = self.variable(0)
        total = counts[0]
        for count in counts[1:]:
            total = total * count
        with self.function("task", "ptr", "i64", "i64") as (frame, begin, end):
            lengths = [round_up(self.term(length) + self.lanes, 64) for length in scratch]
            memory = self.call("ptr", "malloc", sum(lengths) * self.itemsize + 64)
            address = memory.convert("ptrtoint", "i64")
            with self.when(address.compare("eq", 0)):
                failed.store(1)
            self.return_if(address.compare("eq", 0))
            buffers = [memory.to("i8") + ((0 - address) & 63)]
            for length in lengths[:-1]:
                buffers.append(buffers[-1].to(self.element) + length)
            for rest in self.range(begin, end):
                indices = []
                for count in reversed(counts[1:]):
                    rest, index = divmod(rest, count)
                    indices.append(index)
                yield [rest, *reversed(indices)], [buffer.to(self.element) for buffer in buffers]
            self.call("void", "free", memory)
            captured = self._capture(frame)
        shared = self.variable(0, len(captured))
        for slot, term in enumerate(captured):
            (shared + slot).store(term)
        task = Term(self, "ptr", "@task")
        with self.when(workers <= 1):
            self.call("i32", task, shared, 0, total)
        with self.when(workers > 1):
            self.call("void", "astjit_parallel_for", task, shared, total)
        self.return_if(failed.load() > 0, 1)

    def _capture(self, frame: Term) -> list[Term]:
        """Make the function being written load from `frame` whatever it uses of the one around it."""
        numbers = {int(number) for number in re.findall(r"%v(\d+)", "\n".join(self._lines))}
        names = [f"%v{number}" for number in sorted(numbers) if number < int(frame.text[2:])]
        body, self._lines = self._lines, []
        for slot, name in enumerate(names):
            self.write(f"{name} = load {self._types[name]}, {frame.to('i64') + slot}")
        self._lines += body
        return [Term(self, self._types[name], name) for name in names]

    def _fresh(self, type_: str, pointee: str | None = None) -> Term:
        name = f"%v{len(self._types)}"
        self._types[name] = type_
        return Term(self, type_, name, pointee)

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label


def _join(terms: Sequence[Term]) -> str:
    return ", ".join(map(str, terms))
