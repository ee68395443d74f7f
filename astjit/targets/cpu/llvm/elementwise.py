"""The elementwise primitives, on registers of any width."""

import math
import operator
from collections.abc import Callable

from astjit.ir.dtypes import dtype_named
from astjit.ir.primitives import COMPARISONS, OPERATORS, TRANSCENDENTAL
from astjit.targets.cpu.llvm import elementary, target
from astjit.targets.cpu.llvm.registers import Register, literal, suffix_of

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sub": "xor"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round": "nearbyint", "trunc": "trunc"}

# Roughly how many instructions each takes, where that is not one.
COSTS = {"div": 4, "sqrt": 4, "floordiv": 40, "mod": 40, "pow": 80, "sin": 24, "cos": 24, "expm1": 40, "log1p": 40}
COSTS |= {"exp": 22, "tanh": 18, "erf": 24, "log": 30, "atan": 30, "cumsum": 8, "literal": 0, "scalar": 0}


def compute(op: str, dtype: str, *operands: Register, active: Register | None = None) -> Register:
    """Apply an elementwise primitive. Lanes that are not `active` hold rubbish, which must not make the run exit."""
    x = operands[0]
    if op == "cast":
        return cast(x, dtype)
    if op in COMPARISONS:
        return x.compare(op, operands[1])
    if op in _ROUNDINGS:
        return x.intrinsic(_ROUNDINGS[op]) if x.is_float else x
    if op in ("floordiv", "mod"):
        quotient, remainder = divide(x, operands[1], active)
        return quotient if op == "floordiv" else remainder
    if dtype == "bool" and op in ("abs", "neg"):
        return x
    return _FUNCTIONS[_ON_BOOLS.get(op, op) if dtype == "bool" else op](*operands)


def cast(x: Register, dtype: str) -> Register:
    if x.dtype == (wanted := dtype_named(dtype)):
        return x
    if dtype == "bool":
        return x.compare("ne", 0)
    grows = wanted.bytes > x.dtype.bytes
    if x.dtype == "bool":
        return x.select(x.code.constant(1, dtype), 0)
    if wanted.is_float:
        return x.convert(("fpext" if grows else "fptrunc") if x.is_float else "sitofp", dtype)
    if not x.is_float:
        return x.convert("sext" if grows else "trunc", dtype)
    if not target.current().is_x86:
        name = f"llvm.fptosi.sat.{suffix_of(dtype, x.lanes)}.{suffix_of(x.dtype, x.lanes)}"
        return x.code.call(dtype, name, x, lanes=x.lanes)
    # What does not fit is undefined for LLVM, and the least integer for eager on this CPU.
    return (abs(x) < -float(least(dtype))).select(x.convert("fptosi", dtype), least(dtype))


def least(dtype: str) -> int:
    """The most negative integer of a dtype."""
    return -(1 << (8 * dtype_named(dtype).bytes - 1))


def exit_where(flags: Register, active: Register | None) -> None:
    flags.code.exit_if(flags & active if active and flags.lanes > 1 else flags)


def divide(a: Register, b: Register, active: Register | None = None) -> tuple[Register, Register]:
    """Python's `divmod`, but floats divided by zero give infinity or NaN, and a remainder of zero has `a`'s sign."""
    if not a.is_float and (not b.is_constant or b.name in ("0", "-1")):
        fails = b.compare("eq", 0) | a.compare("eq", least(a.dtype)) & b.compare("eq", -1)
        exit_where(fails, active)
        b = fails.select(1, b)
    remainder = a % b
    overshoots = remainder.compare("ne", 0) & ((remainder < 0) ^ (b < 0))
    floored = overshoots.select(remainder + b, remainder)
    if not a.is_float:
        return a.apply("sdiv", b) - cast(overshoots, a.dtype), floored
    ratio, zero = a / b, a.code.constant(0.0, a.dtype)
    nearly = (a - remainder) / b - cast(overshoots, a.dtype)
    whole = nearly.intrinsic("floor")
    whole = (nearly - whole > 0.5).select(whole + 1.0, whole)
    whole = nearly.compare("eq", 0.0).select(zero.intrinsic("copysign", ratio), whole)
    return b.compare("eq", 0.0).select(ratio, whole), floored


def _extreme(test: str) -> Callable[[Register, Register], Register]:
    def extreme(a: Register, b: Register) -> Register:
        # A constant is cheaper in front, where its test for NaN folds. Only zeros can be equal and yet differ.
        if b.is_constant and not any(literal(zero, b.dtype) in b.name for zero in (0.0, -0.0)):
            a, b = b, a
        result = a.compare(test, b).select(a, b)  # one instruction, which keeps a NaN in `b`
        if not a.is_float:
            return result
        bits = result.reinterpret()
        return (bits | a.compare("uno", a).convert("sext", bits.dtype)).reinterpret()

    return extreme


def _power(base: Register, exponent: Register) -> Register:
    for number, shortcut in _POWERS.items():
        if exponent.name == literal(number, base.dtype):
            return shortcut(base)
    return elementary.power(base, exponent)


def _reciprocal(x: Register) -> Register:
    return x.code.constant(1.0, x.dtype) / x


def _root(x: Register) -> Register:
    return x.compare("eq", -math.inf).select(math.inf, abs(x.intrinsic("sqrt")))


_POWERS: dict[float, Callable[[Register], Register]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: _reciprocal,
    0.5: _root,
    -0.5: lambda x: _reciprocal(_root(x)),
}

_FUNCTIONS: dict[str, Callable[..., Register]] = {
    **{name: getattr(elementary, name) for name in TRANSCENDENTAL},
    **{name: getattr(operator, name) for name in ("neg", "abs")},
    **OPERATORS,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "pow": _power,
    "maximum": _extreme("gt"),
    "minimum": _extreme("lt"),
    "select": Register.select,
}
