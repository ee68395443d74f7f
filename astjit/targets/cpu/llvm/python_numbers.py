"""Python's arithmetic on int, float and bool in 64 bits. Wherever that would differ from Python, the run exits."""

import math
from typing import Any

import numpy as np

from astjit.ir.graph import ScalarType, Value
from astjit.ir.primitives import COMPARISONS
from astjit.targets.cpu.llvm.elementwise import cast, compute, divide, least
from astjit.targets.cpu.llvm.registers import Index, Register, Variable

_EXACT_IN_FLOAT = 2**53


def dtype_of(scalar: Any) -> str:
    """The dtype of the register that holds a number, or a scalar Value."""
    kind = scalar.type.kind if isinstance(scalar, Value) and isinstance(scalar.type, ScalarType) else type(scalar)
    if issubclass(kind, bool | np.bool_):
        return "bool"
    return "int64" if issubclass(kind, int | np.integer) else "float64"


def compute_scalar(name: str, dtype: str, *operands: Register) -> Register:
    """The primitive `scalar.<name>`. It exits if the result is not of `dtype`, which the recording gave."""
    result = _compute(name, dtype, *operands)
    if result.dtype != dtype:
        result.code.exit_if(result.code.constant(True, "bool"))
    return cast(result, dtype)


def _compute(name: str, dtype: str, a: Register, *others: Register) -> Register:
    if name in ("constant", "bool", "float"):
        return cast(a, dtype)
    if name in COMPARISONS:
        return compare(name, a, *others)
    if name in ("min", "max"):
        return _extreme("lt" if name == "min" else "gt", dtype, a, *others)
    if name in ("int", "floor", "ceil"):
        return _integer(a, "trunc" if name == "int" else name)
    if name == "sqrt":
        a.code.exit_if(cast(a, "float64") < 0.0)
        return cast(a, "float64").intrinsic("sqrt")
    if name == "truediv":
        a, b = (_exact_float(x) if not (a.is_float or others[0].is_float) else cast(x, "float64") for x in (a, *others))
        a.code.exit_if(b.compare("eq", 0.0))
        return a / b
    common = "float64" if any(x.is_float for x in (a, *others)) else "int64"
    operands = [cast(x, common) for x in (a, *others)]
    if name == "pow":
        return _power(dtype, *operands)
    if name in ("floordiv", "mod"):
        a.code.exit_if(operands[1].compare("eq", 0))
        result = divide(operands[0], operands[1])[name == "mod"]
        return result.intrinsic("copysign", operands[1]) if name == "mod" and result.is_float else result
    if common == "float64":
        return compute(name, common, *operands)
    if name in ("neg", "abs"):
        a.code.exit_if(operands[0].compare("eq", least(common)))
        return compute(name, common, *operands)
    return checked(name, *operands)


def checked(name: str, a: Register, b: Index) -> Register:
    """Integer arithmetic that exits if it overflows. `name` is "add", "sub" or "mul"."""
    pair = a.code.call("{i64, i1}", f"llvm.s{name}.with.overflow.i64", a, b)
    a.code.exit_if(a.code.emit("bool", 1, f"extractvalue {pair}, 1"))
    return a.code.emit("int64", 1, f"extractvalue {pair}, 0")


def compare(test: str, a: Register, b: Register) -> Register:
    """Compare two numbers of any classes exactly, as Python does."""
    if a.is_float or b.is_float:
        return _exact_float(a).compare(test, _exact_float(b))
    return a.compare(test, b) if a.dtype == b.dtype else cast(a, "int64").compare(test, cast(b, "int64"))


def _exact_float(x: Register) -> Register:
    if x.dtype == "int64":
        x.code.exit_if((x + _EXACT_IN_FLOAT).compare("ugt", 2 * _EXACT_IN_FLOAT))
    return cast(x, "float64")


def _integer(x: Register, rounding: str) -> Register:
    if x.is_float:
        x.code.exit_if(~(abs(x) < 2.0**63))
        x = x.intrinsic(rounding)
    return cast(x, "int64")


def _extreme(test: str, dtype: str, *operands: Register) -> Register:
    """The winner keeps its own class, so among mixed classes one of the recorded class has to win."""
    code, has_floats = operands[0].code, any(x.is_float for x in operands)
    keys = [_exact_float(x) if has_floats else cast(x, "int64") for x in operands]
    best, is_other_class = keys[0], code.constant(operands[0].dtype != dtype, "bool")
    for key, x in zip(keys[1:], operands[1:]):
        wins = key.compare(test, best)
        best, is_other_class = wins.select(key, best), wins.select(x.dtype != dtype, is_other_class)
    code.exit_if(is_other_class)
    return cast(best, dtype)


def _power(dtype: str, base: Register, exponent: Register) -> Register:
    code = base.code
    if not base.is_float:
        code.exit_if(exponent < 0 if dtype == "int64" else exponent > -1)
    if base.is_float or dtype != "int64":
        result = cast(base, "float64").intrinsic("pow", cast(exponent, "float64"))
        code.exit_if(~(abs(result) < math.inf))
        return result
    code.exit_if(exponent > 64)
    total = Variable(code.constant(1))
    for _ in code.loop(0, exponent, carried=[total]):
        total.value = checked("mul", total.value, base)
    return total.value
