"""Functions of one tensor: mathematics, tests, clipping, casts and copies."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from astjit.ir.primitives import DTYPES
from astjit.ops.arguments import Floats, Numeric, Real
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.registry import declare, given_at, operation
from astjit.ops.scalars import Number
from astjit.ops.tensors import Tensor, select, with_gradient, with_slope


def primitive(op: str, x: Real) -> Tensor:
    return x.apply(op)


def rounding(op: str, x: Tensor, decimals: Literal[0] = 0) -> Tensor:
    return x.apply(op) if x.is_float else x


exp, log, sqrt, tanh = (partial(primitive, op) for op in ("exp", "log", "sqrt", "tanh"))

operation("paddle.tanh", "_legacy_C_ops.tanh", takes_none=True)(tanh)
for _op in ("exp", "expm1", "sqrt"):
    operation(f"paddle.{_op}")(partial(primitive, _op))
for _op in ("log", "log1p", "erf", "sin", "cos"):
    operation(f"paddle.{_op}", saves="operands")(partial(primitive, _op))
for _op in ("floor", "ceil", "round", "trunc"):
    operation(f"paddle.{_op}")(partial(rounding, _op))


@operation("paddle.rsqrt")
def rsqrt(x: Real) -> Tensor:
    y = 1 / sqrt(x)
    return with_gradient(y, (x, lambda g: -0.5 * g * y * y * y))


@operation("paddle.reciprocal")
def reciprocal(x: Real) -> Tensor:
    y = 1 / x
    return with_gradient(y, (x, lambda g: -g * y * y))


@operation("paddle.frac", takes_none=True)
def frac(x: Real) -> Tensor:
    return x - x.apply("trunc")


def logarithm(base: int, x: Tensor) -> Tensor:
    """Computed in float64, whose spare precision makes it exact at powers of the base."""
    check(x.dtype == "float32", "its operand is not float32")
    y = (log(x.cast("float64")) / math.log(base)).cast(x.dtype)
    return with_gradient(y, (x, lambda g: g / (x * math.log(base))))


operation("paddle.log2", saves="operands")(partial(logarithm, 2))
operation("paddle.log10", saves="operands")(partial(logarithm, 10))


@operation("paddle.abs", "operator.abs", saves="operands")
def absolute(x: Numeric) -> Tensor:
    return abs(x)


@operation("paddle.square", "_C_ops.square", saves="operands")
def square(x: Numeric) -> Tensor:
    return x * x


@operation("paddle.sign")
def sign(x: Numeric) -> Tensor:
    unit = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return with_slope(select(x.ne(x), x, unit), x, lambda: 0) if x.is_float else unit


@operation("paddle.isnan")
def isnan(x: Floats) -> Tensor:
    return x.ne(x)


@operation("paddle.isinf")
def isinf(x: Floats) -> Tensor:
    return abs(x).eq(math.inf)


@operation("paddle.isfinite")
def isfinite(x: Floats) -> Tensor:
    return abs(x) < math.inf


@operation("paddle.nan_to_num")
def nan_to_num(x: Floats, nan: Number = 0.0, posinf: Number | None = None, neginf: Number | None = None) -> Tensor:
    largest = float(np.finfo(x.dtype).max)
    x = select(x.ne(x), nan, x)
    x = select(x.eq(math.inf), largest if posinf is None else posinf, x)
    return select(x.eq(-math.inf), -largest if neginf is None else neginf, x)


def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """Keep `x` within bounds, but let NaN pass. Callers state the gradient, as Paddle's differ at the bounds."""
    raised = select(x < low, low, x)
    return select(raised > high, high, raised)


# A bound that is not given is a finite one, so even infinity is clipped.
_DEFAULT_BOUNDS = {
    "float32": (float(np.finfo("float32").min), float(np.finfo("float32").max)),
    "float64": (float(np.finfo("float64").min), float(np.finfo("float64").max)),
    "int32": (-(2**31), 2**31 - 1 - 2**7),
    "int64": (-(2**63), 2**63 - 1 - 2**39),
}


@operation("paddle.clip", saves="operands")
def clip(x: Numeric, min: Number | None = None, max: Number | None = None) -> Tensor:
    lowest, highest = _DEFAULT_BOUNDS[x.dtype]
    x = x.cast(recorded_dtype())
    low = lowest if min is None else through_double(min, x.dtype)
    high = highest if max is None else through_double(max, x.dtype)
    check(low <= high, "`min` is above `max`")
    return with_gradient(clamp(x, low, high), (x, lambda g: select((x >= low) & (x <= high), g, 0)))


_NAMED_CASTS = [f"Tensor.{name}" for name in ("float", "double", "int", "long", *sorted(DTYPES))]


@operation("paddle.cast", "Tensor.astype", "Tensor.to", "Tensor.cpu", *_NAMED_CASTS, view=True, converts=True)
def cast(x: Tensor, dtype: Any = None) -> Tensor:
    result = x.cast(recorded_dtype())
    if result is not x and x.elements and result.dtype.is_int and all(abs(n) < 2**31 for n in x.elements):
        result.elements = x.elements
    return result


operation("Tensor.type_as", view=True, converts=True)(lambda x, y: cast(x))


@operation("Tensor.clone", "paddle.clone", "operator.pos")
@operation("Tensor.contiguous", view=True)
@operation("Tensor.detach", view=True, shares=True)
def copy(x: Tensor) -> Tensor:
    """The operand itself. Lowering then gives the result a node of its own, with the recorded `stop_gradient`."""
    return x


@operation("paddle.assign", writes=given_at(1, "output"), takes_array=True)
def assign(x: Tensor, output: None = None) -> Tensor:
    return x


declare("paddle", "angle deg2rad frexp isneginf isposinf isreal rad2deg sgn signbit")
declare("paddle", "digamma erfinv gammaln i0 i0e i1 i1e lgamma logit multigammaln polygamma sinc stanh")
declare("paddle", "conj imag positive real", view=True)
declare("Tensor", "byte char float16 half int16 int8 short", view=True, converts=True)
declare("Tensor", "bfloat16 cdouble cfloat complex128 complex64", view=True)
