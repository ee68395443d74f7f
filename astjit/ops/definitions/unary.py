"""Functions of one tensor: mathematics, tests, clipping, casts and copies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.ir.primitives import DTYPES
from astjit.ops.arguments import floating, is_constant
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.registry import declare, given_at, operation
from astjit.ops.scalars import broadcast_shapes
from astjit.ops.tensors import Tensor, full, select, with_gradient, with_slope


def exp(x: Tensor) -> Tensor:
    return x.apply("exp")


def log(x: Tensor) -> Tensor:
    return x.apply("log")


def sqrt(x: Tensor) -> Tensor:
    return x.apply("sqrt")


def tanh(x: Tensor) -> Tensor:
    return x.apply("tanh")


def rsqrt(x: Tensor) -> Tensor:
    y = 1 / sqrt(x)
    return with_gradient(y, (x, lambda g: -0.5 * g * y * y * y))


def reciprocal(x: Tensor) -> Tensor:
    y = 1 / x
    return with_gradient(y, (x, lambda g: -g * y * y))


def _register_real(name: str, function: Callable[[Tensor], Tensor], **facts: Any) -> None:
    """Integers are converted first."""
    operation(f"paddle.{name}", **facts)(lambda x: function(floating(x.cast(recorded_dtype()))))


def _primitive(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(op)


for _name in ("exp", "expm1", "sqrt"):
    _register_real(_name, _primitive(_name))
for _name in ("log", "log1p", "erf", "sin", "cos"):
    _register_real(_name, _primitive(_name), saves="operands")
_register_real("tanh", _primitive("tanh"), takes_none=True)
_register_real("rsqrt", rsqrt)
_register_real("reciprocal", reciprocal)
_register_real("frac", lambda x: x - x.apply("trunc"), takes_none=True)


def logarithm(x: Tensor, base: int) -> Tensor:
    check(x.dtype == "float32")  # the spare precision makes it exact at powers of the base
    y = (log(x.cast("float64")) / math.log(base)).cast(x.dtype)
    return with_gradient(y, (x, lambda g: g / (x * math.log(base))))


operation("paddle.log2")(lambda x: logarithm(x, 2))
operation("paddle.log10")(lambda x: logarithm(x, 10))


def _register_rounding(op: str) -> None:
    @operation(f"paddle.{op}")
    def rounding(x: Tensor, decimals: int = 0) -> Tensor:
        check(is_constant(decimals, 0))
        return x.apply(op) if x.is_float else x


for _name in ("floor", "ceil", "round", "trunc"):
    _register_rounding(_name)


@operation("paddle.abs", "operator.abs", saves="operands")
def absolute(x: Tensor) -> Tensor:
    check(x.dtype != "bool")
    return abs(x)


@operation("paddle.square", "_C_ops.square", saves="operands")
def square(x: Tensor) -> Tensor:
    check(x.dtype != "bool")
    return x * x


@operation("paddle.sign")
def sign(x: Tensor) -> Tensor:
    check(x.dtype != "bool")
    unit = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return with_slope(select(x.ne(x), x, unit), x, lambda: 0) if x.is_float else unit


@operation("paddle.isnan")
def isnan(x: Tensor) -> Tensor:
    return floating(x).ne(x)


@operation("paddle.isinf")
def isinf(x: Tensor) -> Tensor:
    return abs(floating(x)).eq(math.inf)


@operation("paddle.isfinite")
def isfinite(x: Tensor) -> Tensor:
    return abs(floating(x)) < math.inf


@operation("paddle.nan_to_num")
def nan_to_num(x: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = float(np.finfo(floating(x).dtype).max)
    x = select(x.ne(x), nan, x)
    x = select(x.eq(math.inf), largest if posinf is None else posinf, x)
    return select(x.eq(-math.inf), -largest if neginf is None else neginf, x)


def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """NaN passes. Callers state the gradient, since Paddle's kernels differ at the bounds."""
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
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    check(x.dtype != "bool")
    lowest, highest = _DEFAULT_BOUNDS[x.dtype]
    x = x.cast(recorded_dtype())
    low = lowest if min is None else through_double(min, x.dtype)
    high = highest if max is None else through_double(max, x.dtype)
    check(low <= high)
    return with_gradient(clamp(x, low, high), (x, lambda g: select((x >= low) & (x <= high), g, 0)))


@operation("paddle.cast", "Tensor.astype", view=True, converts=True)
def cast(x: Tensor, dtype: Any) -> Tensor:
    result = x.cast(recorded_dtype())
    if result is not x and x.elements and result.dtype.is_int and all(abs(n) < 2**31 for n in x.elements):
        result.elements = x.elements
    return result


@operation("Tensor.to", view=True, converts=True)
def to(x: Tensor, dtype: Any) -> Tensor:
    return cast(x, dtype)


@operation(
    *(f"Tensor.{name}" for name in ("float", "double", "int", "long", "bool", *sorted(DTYPES - {"bool"}))),
    view=True,
    converts=True,
)
def cast_by_name(x: Tensor) -> Tensor:
    return cast(x, None)


@operation("Tensor.type_as", view=True, converts=True)
def type_as(x: Tensor, y: Tensor) -> Tensor:
    return cast(x, None)


@operation("Tensor.clone", "paddle.clone", "operator.pos")
@operation("Tensor.contiguous", "Tensor.detach", view=True)
@operation("Tensor.cpu", view=True, converts=True)
def copy(x: Tensor) -> Tensor:
    """Lowering gives every result a node of its own, which requires a gradient only if the recorded one did."""
    return x


@operation("paddle.assign", writes=given_at(1, "output"), takes_array=True)
def assign(x: Tensor, output: None = None) -> Tensor:
    check(isinstance(x, Tensor) and output is None)
    return x


@operation("paddle.masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = full((), value, x.dtype)
    check(not value.needs_grad)  # Paddle's gradient of it is not a sum of the result's
    return select(mask.cast("bool"), value.broadcast(broadcast_shapes(x.shape, mask.shape)), x)


declare(
    "paddle",
    """angle deg2rad digamma erfinv frexp gammaln i0 i0e i1 i1e isneginf isposinf isreal lgamma logit multigammaln
    polygamma rad2deg sgn signbit sinc stanh""",
)
declare("paddle", "conj imag positive real", view=True)
declare("Tensor", "bfloat16 byte cdouble cfloat char complex128 complex64 float16 half int16 int8 short", view=True)
