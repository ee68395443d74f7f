"""NumPy's arithmetic, reductions and products, on tensors that stand for arrays.

NumPy warns of an overflow, a division by zero or an invalid operation only where a result is not finite. So the
array forms that may warn take `checked=True`, and then the run exits at a result that is not.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.ir.dtypes import dtype_named
from astjit.ops.arguments import axes_of, floating, is_constant
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions import distances, linear, reductions, trigonometry, unary
from astjit.ops.registry import OPS, Function, Kind, after, argument, define, given_at
from astjit.ops.scalars import kind_of, product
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
    """Give operations an array form, with the decorated function as its decomposition."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def lowering(*args: Any, checked: bool = False, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if checked:
                require(unary.isfinite(result))
            return result

        for name in names.split():
            op = OPS[name if "." in name else f"numpy.{name}"]
            facts: Any = {"decomposition": lowering, "original": op, "warns": warns, "fallible": True}
            op.on_arrays = define(f"array.{op.name}", Kind.ARRAY, **facts)
        return function

    return register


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
declare_numpy("nan_to_num", writes=lambda args, kwargs: [] if argument(args, kwargs, 1, "copy", True) else args[:1])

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


def converted(x: Any, dtype: str) -> Tensor:
    """An array or a number as an operand of that dtype."""
    if isinstance(x, Tensor):
        return x.cast(dtype)
    if dtype == "float32" and issubclass(kind_of(x), int | float):
        check(is_constant(x, math.inf, -math.inf) or not abs(x) > float(np.finfo(dtype).max))
    return full((), x, dtype)


def operands(*given: Any) -> list[Tensor]:
    """In the result's dtype, which is the one that most functions compute in."""
    return [converted(x, recorded_dtype()) for x in given]


def common(*given: Any) -> list[Tensor]:
    """In the dtype that NumPy promotes them to."""
    samples = [x.dtype if isinstance(x, Tensor) else kind_of(x)(0) for x in given]
    return [converted(x, np.result_type(*samples).name) for x in given]


def _register_arithmetic(op: str, names: str, warns: tuple[int, ...] | None, on_bool: str = "") -> None:
    @lowers(names, warns)
    def arithmetic(x: Any, y: Any) -> Tensor:
        chosen = on_bool if recorded_dtype() == "bool" else op
        check(chosen)
        return elementwise(chosen, *operands(x, y))


_register_arithmetic("add", "operator.add add", (0, 1), on_bool="or")
_register_arithmetic("sub", "operator.sub subtract", (0, 1))
_register_arithmetic("mul", "operator.mul multiply", (0, 1), on_bool="and")
_register_arithmetic("div", "operator.truediv divide true_divide", (0,))
_register_arithmetic("floordiv", "operator.floordiv floor_divide", ())
_register_arithmetic("maximum", "maximum", None, on_bool="or")
_register_arithmetic("minimum", "minimum", None, on_bool="and")
_register_arithmetic("and", "operator.and_ bitwise_and", None, on_bool="and")
_register_arithmetic("or", "operator.or_ bitwise_or", None, on_bool="or")
_register_arithmetic("xor", "operator.xor bitwise_xor", None, on_bool="xor")


def _register_comparison(op: str, name: str) -> None:
    @lowers(f"operator.{op} {name}")
    def comparison(x: Any, y: Any) -> Tensor:
        x, y = common(x, y)
        return elementwise(op, *(side.cast("int32") if side.dtype == "bool" else side for side in (x, y)))


for _op, _name in zip(
    ("eq", "ne", "lt", "le", "gt", "ge"), ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
):
    _register_comparison(_op, _name)


def _register_logic(op: str) -> None:
    lowers(f"logical_{op}")(lambda x, y: elementwise(op, *operands(x, y)))


for _op in ("and", "or", "xor"):
    _register_logic(_op)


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


@lowers("fmax")
def fmax(x: Any, y: Any) -> Tensor:
    x, y = map(floating, operands(x, y))
    return select((x >= y) | y.ne(y), x, y)


@lowers("fmin")
def fmin(x: Any, y: Any) -> Tensor:
    x, y = map(floating, operands(x, y))
    return select((x <= y) | y.ne(y), x, y)


def _register_unary(names: str, function: Callable[[Tensor], Tensor], warns: tuple[int, ...] | None = None) -> None:
    lowers(names, warns)(lambda x: function(*operands(x)))


def _register_primitive(op: str, warns: tuple[int, ...] | None) -> None:
    _register_unary(op, lambda x: floating(x).apply(op), warns)


def _register_rounding(op: str, names: str) -> None:
    _register_unary(names, lambda x: x.apply(op) if x.is_float else x)


for _op in ("sqrt", "log", "log1p", "sin", "cos"):
    _register_primitive(_op, (0,))
_register_primitive("exp", ())
_register_primitive("expm1", ())
_register_primitive("tanh", None)
_register_rounding("floor", "floor")
_register_rounding("ceil", "ceil")
_register_rounding("trunc", "trunc")
_register_rounding("round", "rint round around")
_register_unary("operator.neg negative", lambda x: -x)
_register_unary("operator.pos positive", lambda x: x)
_register_unary("operator.abs abs absolute fabs", unary.absolute)
_register_unary("operator.invert invert bitwise_not logical_not", lambda x: ~x)
_register_unary("sign", unary.sign)
_register_unary("square", unary.square, (0,))
_register_unary("reciprocal", lambda x: 1 / floating(x), ())
_register_unary("deg2rad radians", lambda x: x * (math.pi / 180))
_register_unary("rad2deg degrees", lambda x: x * (180 / math.pi), (0,))
_register_unary("tan", lambda x: floating(x).apply("sin") / x.apply("cos"), (0,))
_register_unary("exp2", lambda x: elementwise("pow", 2, floating(x)), ())
_register_unary("log2", lambda x: unary.logarithm(x, 2), (0,))
_register_unary("log10", lambda x: unary.logarithm(x, 10), (0,))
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
def clip(x: Tensor, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    check(recorded_dtype() != "bool")
    (x,) = operands(x)
    bounds = a_min if min is None else min, a_max if max is None else max
    # Between two scalar bounds, NumPy keeps the sign of a zero that equals one of them.
    keeps_zeros = not any(bound is None or (isinstance(bound, Tensor) and bound.ndim) for bound in bounds)
    for op, bound in zip(("maximum", "minimum"), bounds):
        if bound is not None:
            (limit,) = operands(bound)
            x = elementwise(op, limit, x) if keeps_zeros else elementwise(op, x, limit)
    return x


def cast(x: Tensor, dtype: str) -> Tensor:
    """As `astype` does, which warns of a value that does not fit."""
    if x.is_float and dtype_named(dtype).is_int:
        require(abs(x) < (2.0**31 if dtype == "int32" else 2.0**63))
    elif (x.dtype, dtype) == ("float64", "float32"):
        require(unary.isfinite(x.cast(dtype)).eq(unary.isfinite(x)))
    return x.cast(dtype)


def reduced_axes(x: Any, axis: Any) -> tuple[int, ...]:
    check(isinstance(x, Tensor) and not (isinstance(axis, tuple) and not axis))  # no axes are not all axes
    return axes_of(axis, x.ndim)


def _register_total(op: str, name: str, warns: tuple[int, ...]) -> None:
    @lowers(name, warns)
    def total(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdim: bool = False) -> Tensor:
        axes = reduced_axes(x, axis)
        check(recorded_dtype() != "bool")
        return reductions.finish(cast(x, recorded_dtype()).reduce(op, axes), axes, keepdim)


def _register_extremum(op: str, names: str) -> None:
    @lowers(names)
    def extremum(x: Tensor, axis: Any = None, *, keepdim: bool = False) -> Tensor:
        axes = reduced_axes(x, axis)
        return reductions.finish(x.cast(recorded_dtype()).reduce(op, axes), axes, keepdim)


def _register_position(op: str) -> None:
    lowers(op)(lambda x, axis=None, *, keepdim=False: reductions.position(op, x, axis, keepdim))


_register_total("reduce_sum", "sum", (0,))
_register_total("reduce_prod", "prod", (0,))
_register_extremum("reduce_max", "max amax any")
_register_extremum("reduce_min", "min amin all")
_register_position("argmax")
_register_position("argmin")


@lowers("count_nonzero")
def count_nonzero(x: Tensor, axis: Any = None, *, keepdim: bool = False) -> Tensor:
    axes = reduced_axes(x, axis)
    return reductions.finish(x.cast("bool").cast("int64").sum(axes), axes, keepdim)


@lowers("mean", warns=(0,))
def mean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdim: bool = False) -> Tensor:
    axes = reduced_axes(x, axis)
    check(product(x.shape[axis] for axis in axes) > 0)
    return reductions.finish(floating(cast(x, recorded_dtype())).mean(axes), axes, keepdim)


@lowers("var", warns=(0,))
def var(x: Tensor, axis: Any = None, *, ddof: Any = 0, keepdim: bool = False) -> Tensor:
    return reductions.variance(x.cast(recorded_dtype()), reduced_axes(x, axis), ddof, keepdim)


@lowers("std", warns=(0,))
def std(x: Tensor, axis: Any = None, *, ddof: Any = 0, keepdim: bool = False) -> Tensor:
    return unary.sqrt(var(x, axis, ddof=ddof, keepdim=keepdim))


@lowers("numpy.linalg.norm", warns=(0,))
def norm(x: Tensor, p: Any = None, axis: Any = None, keepdim: bool = False) -> Tensor:
    axes = reduced_axes(x, axis)
    check(p is None or len(axes) == 1)  # otherwise it is a norm of matrices
    return reductions.finish(reductions.p_norm(x.cast(recorded_dtype()), 2 if p is None else p, axes), axes, keepdim)


@lowers("cumsum", warns=(0,))
def cumsum(x: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    return reductions.running_sum(cast(x, recorded_dtype()), axis)


lowers("diff", warns=())(distances.diff)


@lowers("operator.matmul matmul", warns=())
def matmul(x: Tensor, y: Tensor) -> Tensor:
    return linear.plain_product(*operands(x, y))


@lowers("dot", warns=())
def dot(x: Tensor, y: Tensor) -> Tensor:
    check(isinstance(y, Tensor) and y.ndim <= 2)
    return matmul(x, y)


@lowers("outer", warns=(0, 1))
def outer(x: Tensor, y: Tensor) -> Tensor:
    return linear.outer(*operands(x, y))
