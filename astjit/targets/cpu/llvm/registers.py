"""Values of LLVM IR, with Python's operators for arithmetic. Each operation writes an instruction to their module."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from astjit.ir.dtypes import DType, dtype_named

if TYPE_CHECKING:
    from astjit.targets.cpu.llvm.assembly import Module

_TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64", "bool": "i1", "int8": "i8"}
_TYPES |= {"int16": "i16", "bfloat16": "bfloat"}
_SUFFIXES = {**_TYPES, "float32": "f32", "float64": "f64"}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_ORDERINGS = ("lt", "le", "gt", "ge")  # of integers, LLVM has a signed and an unsigned form of each
_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103
_SAME_WIDTH = {"float32": "int32", "float64": "int64", "int32": "float32", "int64": "float64"}


def type_of(dtype: str, lanes: int = 1) -> str:
    element = _TYPES.get(dtype, dtype)
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix_of(dtype: str, lanes: int) -> str:
    return _SUFFIXES[dtype] if lanes == 1 else f"v{lanes}{_SUFFIXES[dtype]}"


def literal(number: Any, dtype: str) -> str:
    """LLVM's spelling of a number, rounded or wrapped to the dtype."""
    if dtype == "bool":
        return "true" if number else "false"
    if dtype_named(dtype).is_float:
        if dtype == "float32" and abs(float(number)) >= _ROUNDS_TO_INFINITY:  # NumPy would warn
            number = math.copysign(math.inf, number)
        return "0x" + struct.pack(">d", np.dtype(dtype).type(number)).hex()
    half = 1 << (8 * dtype_named(dtype).bytes - 1)
    return str((int(number) + half) % (2 * half) - half)


@dataclass(eq=False, slots=True)
class Register:
    """An SSA value or a constant. One with a single lane is a scalar, and spreads to the lanes of what it meets."""

    code: Module
    name: str
    dtype: DType  # or else "ptr", or another type as LLVM spells it
    lanes: int = 1
    home: object = None  # the function that defines it, unless it is a constant

    def __str__(self) -> str:
        return f"{self.type} {self.use()}"

    def use(self) -> str:
        """Its name as an operand. A function that uses a register of the one around it thereby captures it."""
        if self.home and self.home is not self.code.current:
            self.code.current.captured[self.name] = self
        return self.name

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_constant(self) -> bool:
        return self.home is None and self.name != "?"

    def copy(self, number: int) -> Register:
        """What a marked register is in one copy of an unrolled body."""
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

    def interleave(self, other: Register) -> Register:
        return self.shuffle([lane + side for lane in range(self.lanes) for side in (0, self.lanes)], other)

    def fold(self, combine: Callable[[Register, Register], Register] = operator.add) -> Register:
        """All the lanes combined into a scalar, by halves."""
        if (half := self.lanes // 2) == 0:
            return self
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def convert(self, opcode: str, dtype: str) -> Register:
        return self.code.emit(dtype, self.lanes, f"{opcode} {self} to {type_of(dtype, self.lanes)}")

    def reinterpret(self) -> Register:
        """A float's bits as an integer, or the other way round."""
        return self.convert("bitcast", _SAME_WIDTH[self.dtype])

    def apply(self, opcode: str, other: Operand, dtype: str | None = None) -> Register:
        first, second = self.code.alike(self, other)
        return self.code.emit(dtype or self.dtype, first.lanes, f"{opcode} {first}, {second.use()}")

    def compare(self, test: str, other: Operand) -> Register:
        """`test` names a primitive comparison, or any other of LLVM's predicates."""
        if self.is_float:
            return self.apply(f"fcmp {_FLOAT_TESTS.get(test, test)}", other, "bool")
        sign = "" if test not in _ORDERINGS else "u" if self.dtype == "bool" else "s"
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

    def __invert__(self) -> Register:
        return self ^ -1

    def __abs__(self) -> Register:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    __and__ = partialmethod(apply, "and")
    __or__ = partialmethod(apply, "or")
    __xor__ = partialmethod(apply, "xor")
    __lt__ = partialmethod(compare, "lt")
    __gt__ = partialmethod(compare, "gt")
    __le__ = partialmethod(compare, "le")
    __ge__ = partialmethod(compare, "ge")
    __radd__ = __add__
    __rmul__ = __mul__


Operand = Register | float
Index = Register | int


@dataclass(eq=False)
class Variable:
    """A register that a loop or a conditional block may rebind."""

    value: Register


def word(base: Register, number: Index) -> Register:
    """The address of a word in a table of 64-bit words."""
    return base.code.advance(base, "int64", number)


def is_null(pointer: Register) -> Register:
    return pointer.compare("eq", pointer.code.null)


def required(pointer: Register) -> Register:
    """The pointer, after an exit if it is null."""
    pointer.code.exit_if(is_null(pointer))
    return pointer
