"""Operations on shapes and small constants, done on Python's numbers. The recorder knows those as sizes."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.bridge.paddle_programs import Variable
from astjit.loading.calls import LONGEST_LITERAL, Call, Number
from astjit.loading.trees import expression

_EXACT = ("bool", "int32", "int64")  # in these Python computes as Paddle does, short of overflow
_KINDS = {"bool": bool, "int32": int, "int64": int, "float32": float, "float64": float}
_ELEMENTWISE: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "add": ("a + b", operator.add),
    "subtract": ("a - b", operator.sub),
    "multiply": ("a * b", operator.mul),
    "floor_divide": ("a // b", operator.floordiv),
    "remainder": ("a % b", operator.mod),
    "maximum": ("max(a, b)", max),
    "minimum": ("min(a, b)", min),
    "equal": ("a == b", operator.eq),
    "not_equal": ("a != b", operator.ne),
    "less_than": ("a < b", operator.lt),
    "less_equal": ("a <= b", operator.le),
    "greater_than": ("a > b", operator.gt),
    "greater_equal": ("a >= b", operator.ge),
}
_LOGICAL: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "logical_and": ("a and b", operator.and_),
    "logical_or": ("a or b", operator.or_),
}
_UNCHANGED = ("assign", "assign_out", "flatten", "memcpy", "reshape", "share_data", "squeeze", "unsqueeze")


def evaluate(call: Call) -> list[Number] | None:
    """The elements of the operation's result, if it is a scalar or a short vector that needs no tensor."""
    result = call.result
    if not isinstance(result, Variable) or result.dtype not in _KINDS or len(result.shape) > 1:
        return None
    try:
        with np.errstate(over="ignore"):
            found = _from_nothing(call)
        if found is None and result.dtype in _EXACT:
            found = _from_numbers(call)
        if found is None or not all(_fits(number, result.dtype) for number in found):
            return None
    except (ArithmeticError, IndexError):  # which Paddle reports in its own way, and only if that code is reached
        return None
    return found


def _fits(number: Number, dtype: str) -> bool:
    return type(number) is not int or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _are_constant(numbers: Any) -> bool:
    return isinstance(numbers, list) and not any(isinstance(number, ast.expr) for number in numbers)


def _from_nothing(call: Call) -> list[Number] | None:
    """Constants, and what is read from a shape. A size is always read, since files declare sizes that do not hold."""
    dtype, attributes = call.result.dtype, call.operation.attributes

    def converted(numbers: list[Any]) -> list[Number]:
        return [float(np.float32(each)) if dtype == "float32" else _KINDS[dtype](each) for each in numbers]

    match call.name:
        case "full_int_array":
            return converted(attributes["value"])
        case "full" if 0 <= math.prod(call["shape"]) <= LONGEST_LITERAL and not _is_nan(attributes["value"]):
            return converted([attributes["value"]]) * math.prod(call["shape"])
        case "assign_value" if len(attributes["values"]) <= LONGEST_LITERAL:
            return converted(attributes["values"])
        case "cast" if _are_constant(known := call.scope.numbers(call.inputs["x"])):
            return None if any(map(_is_nan, known or ())) else converted(known or [])
        case "shape" | "shape64":
            return _shape(call, call.inputs["input"])
        case "numel":
            return [_product(_shape(call, call.inputs["x"]))]
        case "array_length":
            return [call.spell("len(x)")]
    return None


def _is_nan(number: Any) -> bool:
    return bool(number != number)


def _shape(call: Call, variable: Variable) -> list[Number]:
    if (known := call.scope.numbers(variable)) is not None:
        return [len(known)] * len(variable.shape)
    tensor = call.scope.tensor(variable)
    return [expression("x.shape[axis]", x=tensor, axis=axis) for axis in range(len(variable.shape))]


def _apply(name: str, a: Number, b: Number) -> Number:
    template, function = _ELEMENTWISE.get(name) or _LOGICAL[name]
    if _are_constant([a, b]):
        return function(a, b)
    neutral = {"add": 0, "multiply": 1}.get(name)
    return b if a == neutral else a if b == neutral else expression(template, a=a, b=b)


def _product(numbers: list[Number]) -> Number:
    return functools.reduce(functools.partial(_apply, "multiply"), numbers, 1)


def _from_numbers(call: Call) -> list[Number] | None:
    name, scope = call.name, call.scope
    operands = [operand for operand in call.inputs.values() if operand]
    if not operands:
        return None
    if name in ("concat", "stack") and call.result.dtype != "bool":
        return _joined(call, operands[0])
    if (x := scope.numbers(operands[0])) is None or not isinstance(operands[0], Variable):
        return None
    if operands[0].dtype not in _EXACT:
        return None
    is_bool = operands[0].dtype == "bool"
    if name in _UNCHANGED or (name == "cast" and is_bool == (call.result.dtype == "bool")):
        return x
    if name in ("cast", "logical_not"):
        template = "not a" if name == "logical_not" else "int(a)" if is_bool else "a != 0"
        return [expression(template, a=number) for number in x]
    if name in (_LOGICAL if is_bool else _ELEMENTWISE):
        y = scope.numbers(operands[1]) if operands[1].dtype == operands[0].dtype else None
        if not x or not y or (len(x) != len(y) and 1 not in (len(x), len(y))):
            return None
        return [_apply(name, x[at % len(x)], y[at % len(y)]) for at in range(max(len(x), len(y)))]
    return None if is_bool else _from_integers(call, x)


def _joined(call: Call, parts: list[Variable]) -> list[Number] | None:
    """Integers are read from tensors too if they stand among sizes, since they then make a shape."""
    scope = call.scope
    if (known := scope.numbers(parts)) is not None:
        return known
    is_mixed = any(scope.numbers(part) is not None for part in parts)
    if not is_mixed or not all(scope.numbers(part) is not None or part.shape in ((), (1,)) for part in parts):
        return None
    return [number for part in parts for number in scope.integers(part)]


def _from_integers(call: Call, x: list[Number]) -> list[Number] | None:
    match call.name:
        case "slice" if call["axes"] == [0] and _are_constant(call["starts"]) and _are_constant(call["ends"]):
            (start,), (end,) = call["starts"], call["ends"]
            return [x[start]] if call["decrease_axis"] else x[start:end]
        case "gather" if _are_constant(places := call.scope.numbers(call.inputs["index"])):
            return [x[place] for place in places or ()]
        case "prod":
            return [_product(x)]
        case "increment" if call["value"] % 1 == 0:
            return [_apply("add", number, int(call["value"])) for number in x]
        case "scale" if type(call["scale"]) is int and call["bias"] % 1 == 0:
            steps = [("multiply", call["scale"]), ("add", int(call["bias"]))][:: 1 if call["bias_after_scale"] else -1]
            for name, amount in steps:
                x = [_apply(name, number, amount) for number in x]
            return x
        case "shape_broadcast" if (y := call.scope.numbers(call.inputs["y"])) is not None:
            x, y = [1] * (len(y) - len(x)) + x, [1] * (len(x) - len(y)) + y
            return [_apply("maximum", a, b) for a, b in zip(x, y)]
    return None
