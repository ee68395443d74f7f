"""Operators, comparisons, logic and the other functions of two operands."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from astjit.ir.dtypes import DType
from astjit.ir.primitives import ARITHMETIC
from astjit.ops.arguments import Floats, Numeric, is_constant, numeric, tensor
from astjit.ops.builder import check, is_old_paddle, recorded_dtype
from astjit.ops.registry import declare, operation
from astjit.ops.scalars import Number, Scalar, broadcast_shapes, kind_of, python_number, single
from astjit.ops.tensors import Tensor, elementwise, full, gated, select, with_gradient

_WIDTH = {"bool": 0, "int32": 1, "int64": 2, "float32": 3, "float64": 4}
_CATEGORY = {"bool": 0, "int32": 1, "int64": 1, "float32": 2, "float64": 2}
_ON_BOOLS = {"add": "or", "mul": "and"}

# What these do to tensors that hold known sizes can be done to the sizes as well.
_ON_SIZES = ("add", "sub", "mul", "floordiv")


def common_dtype(x: Tensor, y: Tensor) -> str:
    """The dtype that Paddle promotes to. Beside a tensor with axes, one with none counts only by its category."""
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
        check(isinstance(y, Tensor) and kind_of(x) in (int, float, bool), "its left operand is a NumPy number")
        return promoted(y, x)[::-1]
    kind = kind_of(y)
    if issubclass(kind, float) and not x.is_float:  # np.float64 is a float, but np.float32 is not
        x = x.cast("float32")
    elif x.dtype == "bool" and kind is not bool:
        check(kind is int, "a NumPy number meets a tensor of bools")
        x = x.cast("int64")
    return x, through_double(y, x.dtype)


def through_double(number: Any, dtype: DType) -> Any:
    """A Python number for an operand of that dtype. Paddle passes most numbers as doubles, which may round them."""
    number = python_number(number)
    check(not dtype.is_int or abs(number) <= 2**53, "Paddle rounds an integer above 2**53")
    return number


def combine(op: str, x: Any, y: Any) -> Tensor:
    """Apply a binary primitive as Paddle's operators do, with promotion."""
    x, y = promoted(x, y)
    if (x if isinstance(x, Tensor) else y).dtype == "bool":
        check(op in _ON_BOOLS, "its operands hold bools")
        op = _ON_BOOLS[op]
    result = elementwise(op, x, y)
    if op in _ON_SIZES and result.dtype.is_int:
        _combine_sizes(op, result, x, y)
    return result


def _combine_sizes(op: str, result: Tensor, x: Any, y: Any) -> None:
    """If both operands hold known sizes, note those that the result holds."""
    sides = [side.elements if isinstance(side, Tensor) else (side,) for side in (x, y)]
    if sides[0] and sides[1] and result.ndim <= 1 and all(kind_of(side[0]) is int for side in sides if side):
        count = max(len(sides[0]), len(sides[1]))
        left, right = (side * (count // len(side)) for side in (sides[0], sides[1]))
        elements = tuple(map(ARITHMETIC[op], left, right))
        if all(abs(element) < 2**31 for element in elements):
            result.elements = elements


def _of_tensors(function: Callable[[Any, Any], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """An operator's function, on tensors only: Paddle's functions treat a number otherwise than its operators."""
    return function(x, y)


@operation("operator.floordiv", fallible=True)
def floor_divide(x: Any, y: Any) -> Tensor:
    """Paddle gives a number one axis here, so that a tensor with none gains one."""
    quotient = combine("floordiv", x, y)
    return quotient.reshape([1]) if quotient.ndim == 0 and not isinstance(y, Tensor) else quotient


@operation("operator.eq")
def equal(x: Any, y: Any) -> Tensor:
    """Paddle takes floats that are nearer than 1e-15 for equal."""
    x, y = promoted(x, y)
    is_same = elementwise("eq", x, y)
    return is_same | (abs(x - y) < 1e-15) if (x if isinstance(x, Tensor) else y).is_float else is_same


operation("operator.ne")(lambda x, y: ~equal(x, y))
operation("paddle.equal")(partial(_of_tensors, equal))
operation("paddle.not_equal")(partial(_of_tensors, lambda x, y: ~equal(x, y)))
operation("paddle.floor_divide", fallible=True)(partial(_of_tensors, floor_divide))
for _op, _names in {
    "mod": ["paddle.mod"],
    "lt": ["paddle.less_than"],
    "le": ["paddle.less_equal"],
    "gt": ["paddle.greater_than", "paddle.greater"],
    "ge": ["paddle.greater_equal"],
}.items():
    operation(f"operator.{_op}", fallible=_op == "mod")(partial(combine, _op))
    operation(*_names, fallible=_op == "mod")(partial(_of_tensors, partial(combine, _op)))


def unsigned_zero(x: Tensor) -> Tensor:
    """Turn -0 into 0, as Paddle does when it multiplies by a number: it computes `x * number + 0`."""
    return x + 0.0 if x.is_float else x


@operation("operator.add", "paddle.add", saves="nothing", takes_none=True)
def add(x: Any, y: Any, *, alpha: Any = 1) -> Tensor:
    return combine("add", x, y if is_constant(alpha, 1) else multiply(y, alpha))


@operation("operator.sub", "paddle.subtract", saves="nothing", takes_none=True)
def subtract(x: Any, y: Any, *, alpha: Any = 1) -> Tensor:
    return combine("sub", x, y if is_constant(alpha, 1) else multiply(y, alpha))


@operation("operator.mul", "paddle.multiply", "paddle.mul", saves="factors", saves_result=False, takes_none=True)
def multiply(x: Any, y: Any) -> Tensor:
    result = combine("mul", x, y)
    return result if isinstance(x, Tensor) and isinstance(y, Tensor) else unsigned_zero(result)


@operation("operator.truediv", "paddle.true_divide", saves="factors", takes_none=True)
@operation("paddle.divide", fallible=True, saves="factors", takes_none=True)
def divide(x: Any, y: Any, *, rounding_mode: None = None) -> Tensor:
    x, y = promoted(x, y)
    if not (x if isinstance(x, Tensor) else y).is_float:
        are_whole = all(isinstance(side, Tensor) or issubclass(kind_of(side), int) for side in (x, y))
        check(are_whole, "it divides integers and a NumPy float")
        x, y = (side.cast("float32") if isinstance(side, Tensor) else side for side in (x, y))
    if is_old_paddle() and not isinstance(y, Tensor):  # it multiplies by the reciprocal
        return unsigned_zero(x * (1.0 / full((), y, "float64")).cast(x.dtype))
    return elementwise("div", x, y)


@operation("operator.pow", "paddle.pow", fallible=True, passes=6, saves="operands")
def power(x: Any, y: Any) -> Tensor:
    if isinstance(y, Tensor):
        x, y = promoted(x, y)
        check(y.is_float, "the exponent is a tensor of integers")
        check(not (y.needs_grad and (isinstance(x, Tensor) or x <= 0)), "the exponent is trained and a base may be 0")
        return elementwise("pow", x, y)
    check(kind_of(y) in (int, float), "the exponent is a bool or a NumPy number")
    x = tensor(x).cast(recorded_dtype())
    if not x.is_float:
        check(is_constant(y, 1, 2), "it raises integers to a power other than 1 or 2")
    elif isinstance(y, Scalar):
        check(not x.needs_grad or y != 0, "it has a gradient at an exponent of 0")
        return elementwise("pow", x, full((), y, "float32").cast(x.dtype))
    return constant_power(x, single(y))


def constant_power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, by products and roots where those will do."""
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


@operation("operator.neg", "paddle.neg", "paddle.negative", saves="nothing")
def negative(x: Numeric) -> Tensor:
    return 0 - x  # -0 never comes out


@operation("operator.invert", "paddle.bitwise_not", "paddle.bitwise_invert")
def invert(x: Tensor) -> Tensor:
    check(not x.is_float, "its operand holds floats")
    return ~x


@operation("paddle.logical_not")
def logical_not(x: Tensor) -> Tensor:
    return ~x.cast("bool")


def bitwise(op: str, x: Tensor, y: Tensor) -> Tensor:
    check(not x.is_float, "its operands hold floats")
    return elementwise(op, x, y)


def logical(op: str, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(op, *(side.cast("bool") for side in promoted(x, y)))


def shift(op: str, x: Tensor, y: int) -> Tensor:
    check(0 <= y < 31 and x.dtype.is_int, "it does not shift integers by 0 to 30 bits")
    return elementwise(op, x, 2**y)


def ignoring_nan(wins: str, x: Floats, y: Floats) -> Tensor:
    """`fmax` or `fmin`, given the comparison by which the first operand wins."""
    x, y = promoted(x, y)
    is_first = elementwise(wins, x, y) | y.ne(y)
    x, y = x.broadcast(is_first.shape), y.broadcast(is_first.shape)
    value = select(is_first & x.ne(y), x, y)  # of two zeros the second, though the gradient goes to the first
    return with_gradient(value, (x, lambda g: gated(g, is_first)), (y, lambda g: gated(g, ~is_first)))


for _op, _name in {"and": "and_", "or": "or_", "xor": "xor"}.items():
    operation(f"operator.{_name}", f"paddle.bitwise_{_op}")(partial(bitwise, _op))
    operation(f"paddle.logical_{_op}")(partial(logical, _op))
operation("operator.lshift")(partial(shift, "mul"))
operation("operator.rshift")(partial(shift, "floordiv"))
operation("paddle.maximum", saves="operands")(partial(_of_tensors, partial(combine, "maximum")))
operation("paddle.minimum", saves="operands")(partial(_of_tensors, partial(combine, "minimum")))
operation("paddle.fmax", saves="operands")(partial(ignoring_nan, "ge"))
operation("paddle.fmin", saves="operands")(partial(ignoring_nan, "le"))


@operation("paddle.scale")
def scale(x: Numeric, scale: Any = 1.0, bias: Number = 0.0, bias_after_scale: bool = True, act: None = None) -> Tensor:
    if isinstance(scale, Tensor):
        check(scale.size == 1, "`scale` has several elements")
        scale = scale.detach().reshape(()).cast(x.dtype)
    bias = through_double(bias, x.dtype)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@operation("paddle.lerp")
def lerp(x: Floats, y: Tensor, weight: Any) -> Tensor:
    weight = weight.detach() if isinstance(weight, Tensor) else full((), weight, x.dtype)
    between = x + weight * (y - x)
    x, y = x.broadcast(between.shape), y.broadcast(between.shape)
    return with_gradient(between, (x, lambda g: (1 - weight) * g), (y, lambda g: weight * g))


@operation("paddle.add_n", takes_list=True)
def add_n(inputs: Any) -> Tensor:
    first, *others = map(numeric, inputs if isinstance(inputs, tuple | list) else [inputs])
    return sum((part.shaped(first.shape) for part in others), first)


def _has_only_a_condition(args: Sequence[Any], kwargs: Any) -> bool:
    return sum(value is not None for value in (*args, *kwargs.values())) - ("name" in kwargs) < 3


@operation("paddle.where", sized_when=_has_only_a_condition)
def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = recorded_dtype()
    return select(condition, _where_operand(x).cast(dtype), _where_operand(y).cast(dtype))


def _where_operand(x: Any) -> Tensor:
    """Make a tensor of a number as `to_tensor` does, which rounds a float to the default dtype first."""
    if isinstance(x, Tensor):
        return x
    kind = kind_of(x)
    if kind is float:
        # A result of float64 does not tell what the default dtype was, unless rounding makes no difference.
        is_exact = recorded_dtype() == "float32" or (not isinstance(x, Scalar) and single(x) == x)
        check(is_exact, "a float is rounded to the default dtype on its way to float64")
        return full((), x, recorded_dtype())
    return full((), x, np.dtype(kind).name)


@operation("paddle.masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = full((), value, x.dtype)
    check(not value.needs_grad, "Paddle gives a `value` that is trained a wrong gradient")
    return select(mask.cast("bool"), value.broadcast(broadcast_shapes(x.shape, mask.shape)), x)


declare("paddle", "allclose equal_all isclose isin")
declare("paddle", "bitwise_left_shift bitwise_right_shift complex copysign heaviside ldexp logaddexp nextafter polar")
declare("paddle", "gammainc gammaincc gcd lcm", fallible=True)
declare("_legacy_C_ops", "elementwise_add")
