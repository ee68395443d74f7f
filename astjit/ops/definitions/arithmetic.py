"""Operators, comparisons, logic and the other functions of two operands."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from astjit.ir.dtypes import DType
from astjit.ops.arguments import fixed, floating, is_constant, shaped_like
from astjit.ops.builder import check, is_old_paddle, recorded_dtype
from astjit.ops.registry import declare, operation
from astjit.ops.scalars import Scalar, kind_of, python_number, single
from astjit.ops.tensors import Tensor, elementwise, full, gated, select, with_gradient

_WIDTH = {"bool": 0, "int32": 1, "int64": 2, "float32": 3, "float64": 4}
_CATEGORY = {"bool": 0, "int32": 1, "int64": 1, "float32": 2, "float64": 2}

# What these do to tensors that hold known sizes can be done to the sizes as well.
_ON_SIZES = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")}


def common_dtype(x: Tensor, y: Tensor) -> str:
    """A tensor with no axes counts only by its category, beside one that has some."""
    for weak, strong in ((x, y), (y, x)):
        if weak.ndim == 0 < strong.ndim and _CATEGORY[weak.dtype] <= _CATEGORY[strong.dtype]:
            return strong.dtype
    return max(x.dtype, y.dtype, key=_WIDTH.__getitem__)


def promoted(x: Any, y: Any) -> tuple[Any, Any]:
    """The operands of an operator: tensors of one dtype, or a tensor and a number that takes its dtype."""
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        dtype = common_dtype(x, y)
        return x.cast(dtype), y.cast(dtype)
    if not isinstance(x, Tensor):
        # A NumPy number on the left is NumPy's to handle.
        check(isinstance(y, Tensor) and kind_of(x) in (int, float, bool))
        return promoted(y, x)[::-1]
    kind = kind_of(y)
    if issubclass(kind, float) and not x.is_float:  # np.float64 is a float, but np.float32 is not
        x = x.cast("float32")
    elif x.dtype == "bool" and kind is not bool:
        check(kind is int)
        x = x.cast("int64")
    return x, through_double(y, x.dtype)


def through_double(number: Any, dtype: DType) -> Any:
    """Paddle passes most numbers as doubles, which is exact only up to 2**53."""
    number = python_number(number)
    if dtype.is_int:
        check(abs(number) <= 2**53)
    return number


def combine(op: str, x: Any, y: Any) -> Tensor:
    x, y = promoted(x, y)
    if (x if isinstance(x, Tensor) else y).dtype == "bool":
        op = {"add": "or", "mul": "and"}.get(op, "")
        check(op)
    result = elementwise(op, x, y)
    if op in _ON_SIZES and result.dtype.is_int:
        _combine_sizes(op, result, x, y)
    return result


def _combine_sizes(op: str, result: Tensor, x: Any, y: Any) -> None:
    sides = [side.elements if isinstance(side, Tensor) else (side,) for side in (x, y)]
    if sides[0] and sides[1] and result.ndim <= 1 and all(kind_of(side[0]) is int for side in sides if side):
        count = max(len(sides[0]), len(sides[1]))
        left, right = (side * (count // len(side)) for side in (sides[0], sides[1]))
        elements = tuple(map(_ON_SIZES[op], left, right))
        if all(abs(element) < 2**31 for element in elements):
            result.elements = elements


def _register(op: str, *names: str, **facts: Any) -> None:
    """An operator, which takes numbers too, and the functions that do the same to two tensors."""
    operation(f"operator.{op}", **facts)(lambda x, y: combine(op, x, y))
    operation(*(f"paddle.{name}" for name in names), **facts)(lambda x, y: combine(op, x, _tensor(y)))


def _tensor(x: Any) -> Tensor:
    check(isinstance(x, Tensor))
    return x


@operation("operator.floordiv", fallible=True)
def floor_divide_operator(x: Any, y: Any) -> Tensor:
    """Paddle gives a number one axis here, so that a tensor with none gains one."""
    quotient = combine("floordiv", x, y)
    return quotient.reshape([1]) if quotient.ndim == 0 and not isinstance(y, Tensor) else quotient


operation("paddle.floor_divide", fallible=True)(lambda x, y: combine("floordiv", x, _tensor(y)))
_register("mod", "mod", fallible=True)
for _op, _names in {
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than greater",
    "ge": "greater_equal",
}.items():
    _register(_op, *_names.split())


def equal(x: Any, y: Any) -> Tensor:
    """Paddle takes floats that are nearer than 1e-15 for equal."""
    x, y = promoted(x, y)
    is_same = elementwise("eq", x, y)
    return is_same | (abs(x - y) < 1e-15) if (x if isinstance(x, Tensor) else y).is_float else is_same


operation("operator.eq")(equal)
operation("operator.ne")(lambda x, y: ~equal(x, y))
operation("paddle.equal")(lambda x, y: equal(x, _tensor(y)))
operation("paddle.not_equal")(lambda x, y: ~equal(x, _tensor(y)))


def unsigned_zero(x: Tensor) -> Tensor:
    """Paddle multiplies by a number as `x * number + 0`, which turns -0 into 0."""
    return x + 0.0 if x.is_float else x


@operation("operator.add", "paddle.add", saves="nothing", takes_none=True)
def add(x: Any, y: Any, *, alpha: Any = 1) -> Tensor:
    return combine("add", x, y if is_constant(alpha, 1) else multiply(y, alpha))


@operation("operator.sub", saves="nothing", takes_none=True)
@operation("paddle.subtract", takes_none=True)
def subtract(x: Any, y: Any, *, alpha: Any = 1) -> Tensor:
    return combine("sub", x, y if is_constant(alpha, 1) else multiply(y, alpha))


@operation("operator.mul", saves="factors", saves_result=False, takes_none=True)
@operation("paddle.multiply", saves="operands", takes_none=True)
@operation("paddle.mul", saves="factors", takes_none=True)
def multiply(x: Any, y: Any) -> Tensor:
    result = combine("mul", x, y)
    return result if isinstance(x, Tensor) and isinstance(y, Tensor) else unsigned_zero(result)


@operation("operator.truediv", saves="factors", takes_none=True)
@operation("paddle.divide", fallible=True, takes_none=True)
@operation("paddle.true_divide")
def divide(x: Any, y: Any, *, rounding_mode: None = None) -> Tensor:
    check(rounding_mode is None)
    x, y = promoted(x, y)
    if not (x if isinstance(x, Tensor) else y).is_float:
        check(all(isinstance(side, Tensor) or issubclass(kind_of(side), int) for side in (x, y)))
        x, y = (side.cast("float32") if isinstance(side, Tensor) else side for side in (x, y))
    quotient = elementwise("div", x, y)
    return unsigned_zero(quotient) if is_old_paddle() and not isinstance(y, Tensor) else quotient  # it multiplies


@operation("operator.pow", "paddle.pow", fallible=True, saves="operands")
def power(x: Any, y: Any) -> Tensor:
    if isinstance(y, Tensor):
        x, y = promoted(x, y)
        # Paddle has its own rules for the gradient at a base of 0.
        check(y.is_float and not (y.needs_grad and (isinstance(x, Tensor) or x <= 0)))
        return elementwise("pow", x, y)
    check(kind_of(y) in (int, float))
    x = x.cast(recorded_dtype())
    if not x.is_float:
        check(is_constant(y, 1, 2))
    elif isinstance(y, Scalar):
        check(not x.needs_grad or y != 0)
        return elementwise("pow", x, full((), y, "float32").cast(x.dtype))
    return constant_power(x, single(y))


def constant_power(x: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return select(full(x.shape, True, "bool"), 1, x)  # the gradient is zeros, not None
    if exponent == 1:
        return x
    return with_gradient(_raised(x, exponent), (x, lambda g: g * exponent * constant_power(x, exponent - 1)))


def _raised(x: Tensor, exponent: float) -> Tensor:
    if exponent in (2, 3, 4):
        square = x * x
        return square if exponent == 2 else square * (x if exponent == 3 else square)
    if exponent in (-1, -2):
        return 1 / constant_power(x, -exponent)
    if exponent in (0.5, -0.5):
        root = select(x.eq(-math.inf), math.inf, unsigned_zero(x).apply("sqrt"))
        return root if exponent > 0 else 1 / root
    return elementwise("pow", x, exponent)


@operation("operator.neg", saves="nothing")
@operation("paddle.neg", "paddle.negative")
def negative(x: Tensor) -> Tensor:
    check(x.dtype != "bool")
    return 0 - x  # -0 never comes out


@operation("operator.invert", "paddle.bitwise_not", "paddle.bitwise_invert")
def invert(x: Tensor) -> Tensor:
    check(not x.is_float)
    return ~x


@operation("paddle.logical_not")
def logical_not(x: Tensor) -> Tensor:
    return ~x.cast("bool")


def _register_logic(op: str, operator_name: str) -> None:
    @operation(f"operator.{operator_name}", f"paddle.bitwise_{op}")
    def bitwise(x: Tensor, y: Tensor) -> Tensor:
        check(not _tensor(x).is_float)
        return elementwise(op, x, _tensor(y))

    @operation(f"paddle.logical_{op}")
    def logical(x: Tensor, y: Tensor) -> Tensor:
        x, y = promoted(_tensor(x), _tensor(y))
        return elementwise(op, x.cast("bool"), y.cast("bool"))


_register_logic("and", "and_")
_register_logic("or", "or_")
_register_logic("xor", "xor")


@operation("operator.lshift")
def shift_left(x: Tensor, y: Any) -> Tensor:
    check(0 <= fixed(y) < 31 and _tensor(x).dtype.is_int)
    return x * 2 ** fixed(y)


@operation("operator.rshift")
def shift_right(x: Tensor, y: Any) -> Tensor:
    check(0 <= fixed(y) < 31 and _tensor(x).dtype.is_int)
    return x // 2 ** fixed(y)


def _register_extremum(op: str, ignoring_nan: str, wins: Callable[[Tensor, Tensor], Tensor]) -> None:
    operation(f"paddle.{op}", saves="operands")(lambda x, y: combine(op, _tensor(x), _tensor(y)))

    @operation(f"paddle.{ignoring_nan}")
    def extremum(x: Tensor, y: Tensor) -> Tensor:
        x, y = promoted(floating(x), floating(y))
        is_first = wins(x, y) | y.ne(y)
        x, y = x.broadcast(is_first.shape), y.broadcast(is_first.shape)
        value = select(is_first & x.ne(y), x, y)  # of two zeros the second, though the gradient goes to the first
        return with_gradient(value, (x, lambda g: gated(g, is_first)), (y, lambda g: gated(g, ~is_first)))


_register_extremum("maximum", "fmax", operator.ge)
_register_extremum("minimum", "fmin", operator.le)


@operation("paddle.scale")
def scale(x: Tensor, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True, act: None = None) -> Tensor:
    check(act is None and x.dtype != "bool")
    if isinstance(scale, Tensor):
        check(scale.size == 1)
        scale = scale.detach().reshape(()).cast(x.dtype)
    bias = through_double(bias, x.dtype)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@operation("paddle.lerp")
def lerp(x: Tensor, y: Tensor, weight: Any) -> Tensor:
    weight = weight.detach() if isinstance(weight, Tensor) else full((), weight, floating(x).dtype)
    between = floating(x) + weight * (_tensor(y) - x)
    x, y = x.broadcast(between.shape), y.broadcast(between.shape)
    return with_gradient(between, (x, lambda g: (1 - weight) * g), (y, lambda g: weight * g))


@operation("paddle.add_n", takes_list=True)
def add_n(inputs: Any) -> Tensor:
    parts = [inputs] if isinstance(inputs, Tensor) else inputs
    check(all(part.dtype != "bool" for part in parts))
    return sum((shaped_like(part, parts[0]) for part in parts[1:]), parts[0])


def _has_only_a_condition(args: Sequence[Any], kwargs: Any) -> bool:
    return sum(value is not None for value in (*args, *kwargs.values())) - ("name" in kwargs) < 3


@operation("paddle.where", sized_when=_has_only_a_condition)
def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = recorded_dtype()
    return select(condition, _where_operand(x).cast(dtype), _where_operand(y).cast(dtype))


def _where_operand(x: Any) -> Tensor:
    """A number becomes a tensor as in `to_tensor`, so a float is rounded to the default dtype first."""
    if isinstance(x, Tensor):
        return x
    kind = kind_of(x)
    if kind is float:
        # A result of float64 does not tell what the default dtype was, unless rounding makes no difference.
        check(recorded_dtype() == "float32" or (not isinstance(x, Scalar) and single(x) == x))
        return full((), x, recorded_dtype())
    return full((), x, np.dtype(kind).name)


declare(
    "paddle",
    """allclose bitwise_left_shift bitwise_right_shift complex copysign equal_all heaviside isclose isin ldexp
    logaddexp nextafter polar""",
)
declare("paddle", "gammainc gammaincc gcd lcm", fallible=True)
declare("_legacy_C_ops", "elementwise_add")
