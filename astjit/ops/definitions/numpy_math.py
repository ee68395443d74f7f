"""NumPy's arithmetic, reductions and products, on tensors that stand for arrays.

NumPy warns of an overflow, a division by zero or an invalid operation only where a result is not finite. So the
array forms that may warn are called with `checked=True`, and then the run exits at a result that is not.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np

from astjit.ir.dtypes import dtype_named
from astjit.ops.arguments import Converted, Real, axes_of, floating, is_constant, numeric
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions import linear, reductions, trigonometry, unary
from astjit.ops.registry import OPS, Function, Kind, after, argument, define, first, given_at
from astjit.ops.scalars import Number, kind_of, product, python_number
from astjit.ops.tensors import Tensor, elementwise, full, require, select

_SIZE_KEYWORDS = """
    axes axis axis1 axis2 bins destination indices_or_sections k M N n num offset pad_width repeats reps shape source
"""


def declare_numpy(names: str, data: int | None = None, out: int | None = None, **facts: Any) -> None:
    """Add NumPy's operations. Any of them may raise or warn for some values. A name with no dot is a function's.

    The first `data` parameters hold data and the others may be sizes. `out` is that parameter's position.
    """
    if data is not None:
        facts["sized_by"] = after(data, _SIZE_KEYWORDS)
    if out is not None:
        facts["writes"] = given_at(out, "out")
    for name in names.split():
        define(name if "." in name else f"numpy.{name}", fallible=True, **facts)


def lowers(names: str, warns: tuple[int, ...] | None = None) -> Callable[[Function], Function]:
    """Give operations an array form, with the decorated function as its decomposition.

    `warns` is None if NumPy never warns, or else the positions of the operands that are finite if the result is.
    """

    def register(function: Function) -> Function:
        for name in names.split():
            op = OPS[name if "." in name else f"numpy.{name}"]
            facts: Any = {"decomposition": function, "original": op, "warns": warns, "fallible": True}
            op.on_arrays = define(f"array.{op.name}", Kind.ARRAY, **facts)
        return function

    return register


def _first_unless_copied(args: Sequence[Any], kwargs: Any) -> Sequence[Any]:
    return [] if argument(args, kwargs, 1, "copy", True) else first(args, kwargs)


declare_numpy(
    """abs absolute bitwise_not cbrt ceil deg2rad degrees fabs floor invert isfinite isinf isnan isneginf isposinf
    logical_not negative positive rad2deg radians reciprocal rint sign signbit sqrt square trunc""",
    out=1,
)
declare_numpy(
    """add bitwise_and bitwise_or bitwise_xor copysign divide dot equal float_power floor_divide fmax fmin
    fmod greater greater_equal heaviside hypot left_shift less less_equal logaddexp logical_and logical_or
    logical_xor matmul maximum minimum mod multiply not_equal outer remainder right_shift subtract
    true_divide""",
    out=2,
)
declare_numpy("clip", out=3)
declare_numpy("cross digitize inner interp isclose isin kron searchsorted sinc")
declare_numpy("where", sized_when=lambda args, kwargs: len(args) == 1)
declare_numpy("nan_to_num", writes=_first_unless_copied)

declare_numpy("exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh", out=1, is_series=True)
declare_numpy("arcsin arccos arctan arcsinh arccosh arctanh", out=1, is_series=True)
declare_numpy("arctan2 power", out=2, is_series=True)
declare_numpy("around round", out=2, may_do_nothing=True)
declare_numpy("all amax amin any argmax argmin max min nanmax nanmin ptp", data=1, out=2)
declare_numpy("cumprod cumsum mean nansum prod sum", data=1, out=3)
declare_numpy("std var", data=1, out=3, is_series=True)
declare_numpy("trace", data=1, out=5)
declare_numpy("tensordot", data=2)
declare_numpy("argsort count_nonzero sort numpy.linalg.norm", data=1)
declare_numpy("diff", data=1, may_do_nothing=True)
declare_numpy("numpy.linalg.det numpy.linalg.inv numpy.linalg.solve")
declare_numpy("argwhere bincount flatnonzero nonzero unique", sized_by_values=True)
declare_numpy("einsum", view=True, strides="permuted")


def fitting(number: Any, dtype: str) -> Any:
    """A number that NumPy converts to that dtype with no warning."""
    if dtype == "float32" and issubclass(kind_of(number), int | float):
        fits = is_constant(number, math.inf, -math.inf) or not abs(number) > float(np.finfo(dtype).max)
        check(fits, "a number does not fit float32")
    return number


def converted(x: Any, dtype: str) -> Tensor:
    """An array or a number as an operand of that dtype."""
    return x.cast(dtype) if isinstance(x, Tensor) else full((), fitting(x, dtype), dtype)


def operands(*given: Any) -> list[Tensor]:
    """Arrays or numbers in the result's dtype, which is the one that most functions compute in."""
    return [converted(x, recorded_dtype()) for x in given]


def promoted_dtype(*given: Any) -> str:
    return np.result_type(*(x.dtype if isinstance(x, Tensor) else kind_of(x)(0) for x in given)).name


def common(*given: Any) -> list[Tensor]:
    """Arrays or numbers in the dtype that NumPy promotes them to."""
    dtype = promoted_dtype(*given)
    return [converted(x, dtype) for x in given]


def arithmetic(op: str, x: Any, y: Any, *out: Any) -> Tensor:
    check(not out, "`out` is given by position, of which NumPy may warn")
    if recorded_dtype() == "bool":
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
    return elementwise(op, *operands(x, y))


def comparison(op: str, x: Any, y: Any) -> Tensor:
    return elementwise(op, *(side.cast("int32") if side.dtype == "bool" else side for side in common(x, y)))


def ignoring_nan(wins: str, x: Any, y: Any) -> Tensor:
    """`fmax` or `fmin`, given the comparison by which the first operand wins."""
    x, y = map(floating, operands(x, y))
    return select(elementwise(wins, x, y) | y.ne(y), x, y)


lowers("operator.add add", (0, 1))(partial(arithmetic, "add"))
lowers("operator.sub subtract", (0, 1))(partial(arithmetic, "sub"))
lowers("operator.mul multiply", (0, 1))(partial(arithmetic, "mul"))
lowers("operator.truediv divide true_divide", (0,))(partial(arithmetic, "div"))
lowers("operator.floordiv floor_divide", ())(partial(arithmetic, "floordiv"))
lowers("maximum")(partial(arithmetic, "maximum"))
lowers("minimum")(partial(arithmetic, "minimum"))
lowers("fmax")(partial(ignoring_nan, "ge"))
lowers("fmin")(partial(ignoring_nan, "le"))
for _op, _name in {"and": "and_", "or": "or_", "xor": "xor"}.items():
    lowers(f"operator.{_name} bitwise_{_op} logical_{_op}")(partial(arithmetic, _op))
for _op, _name in zip("eq ne lt le gt ge".split(), "equal not_equal less less_equal greater greater_equal".split()):
    lowers(f"operator.{_op} {_name}")(partial(comparison, _op))


@lowers("operator.mod mod remainder", warns=())
def remainder(x: Any, y: Any) -> Tensor:
    x, y = operands(x, y)
    rest = x % y
    return select(rest.eq(0), select(y < 0, full((), -0.0, y.dtype), 0), rest) if rest.is_float else rest


@lowers("operator.pow power", warns=())
def power(x: Any, y: Any) -> Tensor:
    base, exponent = operands(x, y)
    if is_constant(y, 2):
        return base * base
    # NumPy takes the square root for some exponents of 0.5 and not for others, which shows in the sign of a zero.
    return floating(base).apply("sqrt") if is_constant(y, 0.5) else elementwise("pow", floating(base), exponent)


def _register_unary(names: str, function: Callable[[Tensor], Tensor], warns: tuple[int, ...] | None = None) -> None:
    lowers(names, warns)(lambda x: function(*operands(x)))


for _op in ("sqrt", "log", "log1p", "sin", "cos"):
    _register_unary(_op, partial(unary.primitive, _op), (0,))
for _op in ("exp", "expm1"):
    _register_unary(_op, partial(unary.primitive, _op), ())
for _op in ("floor", "ceil", "trunc"):
    _register_unary(_op, partial(unary.rounding, _op))
_register_unary("rint round around", partial(unary.rounding, "round"))
_register_unary("tanh", unary.tanh)
_register_unary("operator.neg negative", lambda x: -x)
_register_unary("operator.pos positive", lambda x: x)
_register_unary("operator.abs abs absolute fabs", lambda x: abs(numeric(x)))
_register_unary("operator.invert invert bitwise_not logical_not", lambda x: ~x)
_register_unary("sign", unary.sign)
_register_unary("square", unary.square, (0,))
_register_unary("reciprocal", lambda x: 1 / floating(x), ())
_register_unary("deg2rad radians", lambda x: x * (math.pi / 180))
_register_unary("rad2deg degrees", lambda x: x * (180 / math.pi), (0,))
_register_unary("tan", trigonometry.tan, (0,))
_register_unary("exp2", lambda x: elementwise("pow", 2, floating(x)), ())
_register_unary("log2", partial(unary.logarithm, 2), (0,))
_register_unary("log10", partial(unary.logarithm, 10), (0,))
_register_unary("arctan", trigonometry.atan)
_register_unary("arcsin", trigonometry.asin, (0,))
_register_unary("arccos", trigonometry.acos, (0,))
_register_unary("sinh", trigonometry.sinh, (0,))
_register_unary("cosh", trigonometry.cosh, (0,))
_register_unary("arcsinh", trigonometry.asinh)
_register_unary("arccosh", trigonometry.acosh, (0,))
_register_unary("arctanh", trigonometry.atanh, (0,))
lowers("arctan2")(lambda y, x: trigonometry.atan2(*operands(y, x)))
lowers("isnan")(unary.isnan)
lowers("isinf")(unary.isinf)
lowers("isfinite")(unary.isfinite)


@lowers("where")
def where(condition: Any, x: Any, y: Any) -> Tensor:
    return select(converted(condition, "bool"), *operands(x, y))


@lowers("clip")
def clip(x: Converted, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    check(x.dtype != "bool", "its operands hold bools")
    bounds = a_min if min is None else min, a_max if max is None else max
    # Between two scalar bounds, NumPy keeps the sign of a zero that equals one of them.
    keeps_zeros = not any(bound is None or (isinstance(bound, Tensor) and bound.ndim) for bound in bounds)
    for op, bound in zip(("maximum", "minimum"), bounds):
        if bound is not None:
            (limit,) = operands(bound)
            x = elementwise(op, limit, x) if keeps_zeros else elementwise(op, x, limit)
    return x


def cast(x: Tensor, dtype: str) -> Tensor:
    """Convert as `astype` does. The run exits at a value that does not fit, of which NumPy warns."""
    if x.is_float and dtype_named(dtype).is_int:
        require(abs(x) < (2.0**31 if dtype == "int32" else 2.0**63))
    elif (x.dtype, dtype) == ("float64", "float32"):
        require(unary.isfinite(x.cast(dtype)).eq(unary.isfinite(x)))
    return x.cast(dtype)


def _flag(given: Any) -> bool:
    check(kind_of(given) is not np.bool_, "an argument is NumPy's bool")  # which NumPy warns of here, or rejects
    return bool(python_number(given))


Flag = Annotated[bool, _flag]


def reduced_axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    check(not isinstance(axis, tuple) or axis, "`axis` is empty")  # which for Paddle means all axes
    return axes_of(axis, x.ndim)


def total(op: str, x: Tensor, axis: Any = None, dtype: Any = None, *, keepdim: Flag = False) -> Tensor:
    return reductions.reduce(op, numeric(cast(x, recorded_dtype())), reduced_axes(x, axis), keepdim)


def extremum(op: str, x: Converted, axis: Any = None, *, keepdim: Flag = False) -> Tensor:
    return reductions.reduce(op, x, reduced_axes(x, axis), keepdim)


lowers("sum", (0,))(partial(total, "reduce_sum"))
lowers("prod", (0,))(partial(total, "reduce_prod"))
lowers("max amax any")(partial(extremum, "reduce_max"))
lowers("min amin all")(partial(extremum, "reduce_min"))
lowers("argmax")(partial(reductions.position, "argmax"))
lowers("argmin")(partial(reductions.position, "argmin"))
lowers("diff", warns=())(reductions.diff)


@lowers("count_nonzero")
def count_nonzero(x: Tensor, axis: Any = None, *, keepdim: Flag = False) -> Tensor:
    return total("reduce_sum", x.cast("bool"), axis, keepdim=keepdim)


@lowers("mean", warns=(0,))
def mean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdim: Flag = False) -> Tensor:
    axes = reduced_axes(x, axis)
    check(product(x.shape[axis] for axis in axes) > 0, "it is a mean of nothing, of which NumPy warns")
    return reductions.mean(floating(cast(x, recorded_dtype())), axes, keepdim)


@lowers("var", warns=(0,))
def var(x: Real, axis: Any = None, *, ddof: Number = 0, keepdim: Flag = False) -> Tensor:
    return reductions.var(x, reduced_axes(x, axis), keepdim=keepdim, correction=ddof)


@lowers("std", warns=(0,))
def std(x: Real, axis: Any = None, *, ddof: Number = 0, keepdim: Flag = False) -> Tensor:
    return unary.sqrt(var(x, axis, ddof=ddof, keepdim=keepdim))


@lowers("numpy.linalg.norm", warns=(0,))
def norm(x: Real, p: Any = None, axis: Any = None, keepdim: Flag = False) -> Tensor:
    axes = reduced_axes(x, axis)
    check(p is None or len(axes) == 1, "it is a norm of matrices")
    return reductions.finish(reductions.p_norm(x, 2 if p is None else p, axes), axes, keepdim)


@lowers("cumsum", warns=(0,))
def cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    return reductions.cumsum(cast(x, recorded_dtype()), axis)


@lowers("operator.matmul matmul", warns=())
def matmul(x: Converted, y: Converted) -> Tensor:
    return linear.matmul(x, y)


@lowers("dot", warns=())
def dot(x: Converted, y: Converted) -> Tensor:
    check(y.ndim <= 2, "its second operand has over two axes")
    return linear.matmul(x, y)


@lowers("outer", warns=(0, 1))
def outer(x: Converted, y: Converted) -> Tensor:
    return linear.outer(numeric(x), y)
