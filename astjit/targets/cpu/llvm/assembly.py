"""Writing one function of LLVM IR as text, in SSA form, with Python's operators for arithmetic.

A loop body is unrolled without being written twice: a line that holds the mark `?` is repeated once for each copy, with
the copy's number in its place, and whatever is computed from a marked register is marked too.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astjit.targets.cpu.llvm import target

ITEM_BYTES = {"float32": 4, "float64": 8, "int32": 4, "int64": 8, "bool": 1}

_TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64", "bool": "i1", "byte": "i8"}
_SUFFIXES = {**_TYPES, "float32": "f32", "float64": "f64"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103
_SAME_WIDTH = {"float32": "int32", "float64": "int64", "int32": "float32", "int64": "float64"}


def type_of(dtype: str, lanes: int = 1) -> str:
    element = _TYPES.get(dtype, dtype)
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix_of(dtype: str, lanes: int) -> str:
    return _SUFFIXES[dtype] if lanes == 1 else f"v{lanes}{_SUFFIXES[dtype]}"


def literal(number: Any, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if dtype.startswith("float"):
        if dtype == "float32" and abs(float(number)) >= _ROUNDS_TO_INFINITY:  # NumPy would warn
            number = math.copysign(math.inf, number)
        return "0x" + struct.pack(">d", np.dtype(dtype).type(number)).hex()
    half = 1 << (8 * ITEM_BYTES.get(dtype, 1) - 1)
    return str((int(number) + half) % (2 * half) - half)


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """A value or a constant. One with a single lane is a scalar, and spreads to the lanes of what it meets."""

    code: Function
    name: str
    dtype: str
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%") and self.name != "?"

    def copy(self, number: int) -> Register:
        return replace(self, name=self.name.replace("?", str(number)))

    def spread(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        if self.is_constant:
            return Register(self.code, f"splat ({self})", self.dtype, lanes)
        return self.code.constant("poison", self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, number: int) -> Register:
        return self if self.lanes == 1 else self.code.emit(self.dtype, 1, f"extractelement {self}, i32 {number}")

    def with_lane(self, number: int, scalar: Register) -> Register:
        if self.lanes == 1:
            return scalar
        return self.code.emit(self.dtype, self.lanes, f"insertelement {self}, {scalar}, i32 {number}")

    def shuffle(self, lanes: Sequence[int], other: Register | None = None) -> Register:
        if len(lanes) == 1:
            return self.lane(lanes[0])
        order, second = self.code.vector(lanes, "int32"), other or f"{self.type} zeroinitializer"
        return self.code.emit(self.dtype, len(lanes), f"shufflevector {self}, {second}, {order}")

    def convert(self, opcode: str, dtype: str) -> Register:
        return self.code.emit(dtype, self.lanes, f"{opcode} {self} to {type_of(dtype, self.lanes)}")

    def reinterpret(self) -> Register:
        """A float's bits as an integer, or the other way round."""
        return self.convert("bitcast", _SAME_WIDTH[self.dtype])

    def apply(self, opcode: str, other: Operand, dtype: str | None = None) -> Register:
        first, second = self.code.alike(self, other)
        return self.code.emit(dtype or self.dtype, first.lanes, f"{opcode} {first}, {second.name}")

    def compare(self, test: str, other: Operand) -> Register:
        if self.is_float:
            return self.apply(f"fcmp {_FLOAT_TESTS.get(test, test)}", other, "bool")
        sign = "" if test in ("eq", "ne") or len(test) == 3 else "u" if self.dtype == "bool" else "s"
        return self.apply(f"icmp {sign}{test}", other, "bool")

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        first, second = self.code.alike(if_true, if_false, lanes=self.lanes)
        return self.code.emit(first.dtype, first.lanes, f"select {self}, {first}, {second}")

    def intrinsic(self, name: str, *others: Operand) -> Register:
        operands = self.code.alike(self, *others)
        lanes = operands[0].lanes
        return self.code.call(self.dtype, f"llvm.{name}.{suffix_of(self.dtype, lanes)}", *operands, lanes=lanes)

    def fenced(self) -> Register:
        """The same value, about which LLVM may assume nothing. It costs no instruction.

        Where a lane is known to be zero in both operands, LLVM takes it to be zero in their quotient and remainder
        too, and drops a later `select` that would have replaced the NaN there by zero.
        """
        return self if self.lanes == 1 else self.intrinsic("arithmetic.fence")

    def __add__(self, other: Operand) -> Register:
        if self.is_float:
            return self.apply("fadd", other)
        return self if other == 0 else self.apply("add", other)

    def __mul__(self, other: Operand) -> Register:
        return self if other == 1 else self.apply("fmul" if self.is_float else "mul", other)

    def __sub__(self, other: Operand) -> Register:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: Operand) -> Register:
        return self.code.alike(other, self)[0] - self

    def __neg__(self) -> Register:
        return self.code.emit(self.dtype, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __truediv__(self, other: Operand) -> Register:
        return self.apply("fdiv", other).fenced()

    def __mod__(self, other: Operand) -> Register:
        """Has the sign of the dividend, as in C."""
        return self.apply("frem", other).fenced() if self.is_float else self.apply("srem", other)

    def __floordiv__(self, other: Operand) -> Register:
        """Truncates, so it is Python's only where neither side is negative."""
        return self.apply("sdiv", other)

    def __rfloordiv__(self, other: int) -> Register:
        return self.code.constant(other) // self

    def __and__(self, other: Operand) -> Register:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.apply("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __abs__(self) -> Register:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __lt__(self, other: Operand) -> Register:
        return self.compare("lt", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare("gt", other)

    def __le__(self, other: Operand) -> Register:
        return self.compare("le", other)

    def __ge__(self, other: Operand) -> Register:
        return self.compare("ge", other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Register | float
Index = Register | int


@dataclass(eq=False)
class Variable:
    """A register that a loop or a conditional block may rebind."""

    value: Register


class Function:
    """Control falls to the block labelled `exit` when a check fails; whoever writes the function supplies it."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: dict[str, str] = {}
        self.copies = 1
        self.block = "entry"
        self._names = 0

    def text(self, signature: str) -> str:
        return "\n".join([f"define {signature} nounwind {{", *self.lines, "}"])

    def new_name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def write(self, line: str) -> None:
        self.lines.append(self._repeated(line))

    def _repeated(self, line: str) -> str:
        return "\n".join([line.replace("?", str(copy)) for copy in range(self.copies)]) if "?" in line else line

    def emit(self, dtype: str, lanes: int, operation: str) -> Register:
        name = self.new_name("%r") + (".?" if "?" in operation else "")
        self.write(f"{name} = {operation}")
        return Register(self, name, dtype, lanes)

    def constant(self, number: Any, dtype: str = "int64", lanes: int = 1) -> Register:
        """`number` may also be a register, which stays what it is, or the text of a constant."""
        if isinstance(number, Register):
            return number
        if isinstance(number, str):
            return Register(self, number, dtype, lanes)
        return Register(self, literal(number, dtype), dtype).spread(lanes)

    def vector(self, numbers: Sequence[Any], dtype: str) -> Register:
        items = ", ".join(f"{type_of(dtype)} {literal(number, dtype)}" for number in numbers)
        return Register(self, f"<{items}>", dtype, len(numbers))

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Register]:
        registers = [operand for operand in operands if isinstance(operand, Register)]
        lanes = max([lanes, *(register.lanes for register in registers)])
        dtype = registers[0].dtype if registers else "int64"
        return [self.constant(operand, dtype).spread(lanes) for operand in operands]

    def per_copy(self, registers: Sequence[Register]) -> Register:
        """One marked register that stands for each of these in its own copy."""
        merged = replace(registers[0], name=self.new_name("%r") + ".?")
        for number, register in enumerate(registers):
            self.write(f"{merged.copy(number).name} = bitcast {register} to {register.type}")
        return merged

    def call(self, dtype: str, function: str | Register, *operands: Index, lanes: int = 1) -> Register:
        arguments = [self.constant(operand) for operand in operands]
        result = type_of(dtype, lanes)
        if isinstance(function, str) and function not in self.declarations:
            self.declarations[function] = f"declare {result} @{function}({', '.join(a.type for a in arguments)})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        operation = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if dtype != "void":
            return self.emit(dtype, lanes, operation)
        self.write(operation)
        return Register(self, "poison", dtype)

    def stack(self, size: int, alignment: int = 8) -> Register:
        name = self.new_name("%r")
        self.lines[0] += f"\n{name} = alloca [{size} x i8], align {alignment}"
        return Register(self, name, "ptr")

    def advance(self, pointer: Register, dtype: str, distance: Index) -> Register:
        if distance == 0:
            return pointer
        element = "i8" if dtype == "bool" else type_of(dtype)
        step = self.constant(distance)
        return self.emit("ptr", step.lanes, f"getelementptr {element}, {pointer}, {step}")

    def load(self, pointer: Register, dtype: str, lanes: int = 1) -> Register:
        if dtype == "bool":
            return self.load(pointer, "byte", lanes).compare("ne", 0)
        return self.emit(dtype, lanes, f"load {type_of(dtype, lanes)}, {pointer}, align 1")

    def store(self, pointer: Register, value: Register) -> None:
        self.write(f"store {value.convert('zext', 'byte') if value.dtype == 'bool' else value}, {pointer}, align 1")

    def clear(self, pointer: Register, size: Index, byte: int = 0) -> None:
        operands = pointer, self.constant(byte, "byte"), size, self.constant(False, "bool")
        self.call("void", "llvm.memset.p0.i64", *operands)

    def fresh(self, pointer: Register, size: Index) -> Register:
        """Marks memory that must be written before it is read. A target that poisons fills it with NaN, or -1."""
        if target.current().poisons:
            self.clear(pointer, size, -1)
        return pointer

    def idle(self, dtype: str, lanes: int) -> Register:
        """What lanes without an element hold. Zeros cost nothing, but no result may depend on them."""
        if target.current().poisons:
            return self.constant(math.nan if dtype.startswith("float") else -1, dtype, lanes)
        return self.constant("zeroinitializer", dtype, lanes)

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    def branch(self, condition: Register, if_true: str, if_false: str, is_rare: bool = False) -> None:
        """Saying that the condition is rarely true keeps registers from being spilled on the common way."""
        odds = ', !prof !{!"branch_weights", i32 1, i32 10000}' * is_rare
        self.write(f"br {condition}, label %{if_true}, label %{if_false}{odds}")

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def any(self, flags: Register) -> Register:
        """Whether a flag is set in any lane of any copy."""
        if "?" in flags.name:
            first, *others = map(flags.copy, range(self.copies))
            flags = first
            for other in others:
                flags |= other
        if flags.lanes == 1:
            return flags
        return self.call("bool", f"llvm.vector.reduce.or.{suffix_of('bool', flags.lanes)}", flags)

    def exit_if(self, flags: Register) -> None:
        onward = self.new_name("checked")
        self.branch(self.any(flags), "exit", onward, is_rare=True)
        self.label(onward)

    @contextmanager
    def when(self, condition: Register, *variables: Variable, is_rare: bool = False) -> Iterator[None]:
        inside, after = self.new_name("then"), self.new_name("after")
        self.branch(condition, inside, after, is_rare)
        skipping, before = self.block, [variable.value for variable in variables]
        self.label(inside)
        yield
        self.jump(after)
        through = self.block
        self.label(after)
        for variable, old in zip(variables, before):
            phi = f"phi {old.type} [{old.name}, %{skipping}], [{variable.value.name}, %{through}]"
            variable.value = self.emit(old.dtype, old.lanes, phi)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int, carried: Sequence[Variable] = ()) -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        head, body, after = self.new_name("loop"), self.new_name("body"), self.new_name("after")
        counter = Variable(self.constant(start))
        variables, entering = [counter, *carried], self.block
        initial = [variable.value for variable in variables]
        current = [replace(initial[0], name=self.new_name("%i"))]
        current += [replace(value, name=self.new_name("%v") + ".?" * (self.copies > 1)) for value in initial[1:]]
        self.jump(head)
        self.label(head)
        phis = len(self.lines) - 1
        for variable, value in zip(variables, current):
            variable.value = value
        self.branch(counter.value < stop, body, after)
        self.label(body)
        yield counter.value
        counter.value = counter.value.apply("add nsw", step)
        self.jump(head)
        for variable, first, value in zip(variables, initial, current):
            phi = f"phi {value.type} [{first.name}, %{entering}], [{variable.value.name}, %{self.block}]"
            self.lines[phis] += "\n" + self._repeated(f"{value.name} = {phi}")
            variable.value = value
        self.label(after)


def word(base: Register, number: Index) -> Register:
    """The address of a word in a table of 64-bit words."""
    return base.code.advance(base, "int64", number)


def is_null(pointer: Register) -> Register:
    return pointer.compare("eq", pointer.code.constant("null", "ptr"))


def module_text(definitions: Sequence[str], functions: Sequence[Function]) -> str:
    declarations = {name: line for function in functions for name, line in function.declarations.items()}
    return "\n".join([*declarations.values(), *definitions])


# (what writes the body, given a Function and the parameters; the dtype of the result; those of the parameters)
Definition = tuple[Callable[..., Index | None], str, tuple[str, ...]]


def routines_text(routines: Mapping[str, Definition], *variables: str) -> str:
    """A module of routines that may call each other. One that exits returns 0, or null."""
    functions, definitions = [], list(variables)
    for name, (write, result, dtypes) in routines.items():
        code = Function()
        parameters = [Register(code, f"%p{number}", dtype) for number, dtype in enumerate(dtypes)]
        value = write(code, *parameters)
        code.write("ret void" if value is None else f"ret {code.constant(value, result)}")
        code.label("exit")
        code.write("ret void" if value is None else f"ret {type_of(result)} zeroinitializer")
        code.declarations = {callee: line for callee, line in code.declarations.items() if callee not in routines}
        functions.append(code)
        definitions.append(code.text(f"{type_of(result)} @{name}({', '.join(map(str, parameters))})"))
    return module_text(definitions, functions)
