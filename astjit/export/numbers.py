"""Scalar nodes in a static program. A number known only at run time is a 0-d tensor of its full width."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from astjit.bridge.callees import function_of
from astjit.bridge.paddle_static import Static
from astjit.export.refusals import refusal
from astjit.ir.dtypes import DType, dtype_named
from astjit.ir.graph import ListType, Node, ScalarType, Value
from astjit.ir.primitives import COMPARISONS

_ON_FLOATS = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "floor", "ceil", "round")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "mod", "neg", "abs", *COMPARISONS)},
    **{name: getattr(paddle, name) for name in ("pow", "maximum", "minimum", *_ON_FLOATS)},
    "min": paddle.minimum,
    "max": paddle.maximum,
    "floordiv": paddle.floor_divide,
}
_CONVERSIONS = frozenset({"int", "float", "bool", "trunc", "float32", "float64", "int32", "int64"})


def dtype_of(operand: Any) -> DType:
    """The dtype of a Value, or the one that NumPy gives a constant."""
    if not isinstance(operand, Value):
        return dtype_named(np.asarray(operand).dtype.name)
    kind = operand.type.item if isinstance(operand.type, ListType) else operand.type
    return dtype_named(np.dtype(kind.kind).name) if isinstance(kind, ScalarType) else kind.dtype


def static_dtype(value: Static) -> DType:
    return dtype_named(value.dtype.name.lower())


def typed(operand: Any, dtype: str) -> Static:
    """A number or a value as a tensor of this dtype. Left to itself, static mode rounds numbers to float32."""
    if isinstance(operand, Static):
        return operand if static_dtype(operand) == dtype else paddle.cast(operand, dtype)
    number = operand.item() if isinstance(operand, np.generic) else operand
    if isinstance(number, complex):
        return paddle.complex(typed(number.real, "float64"), typed(number.imag, "float64")).astype(dtype)
    if isinstance(number, int) and abs(number) > 2**53 and dtype == "int64":  # `full` goes through a double
        return typed(number >> 32, dtype) * typed(2**32, dtype) + typed(number % 2**32, dtype)
    return paddle.full([], int(number) if dtype_named(dtype).kind in ("int", "uint") else number, dtype)


def size_of(tensor: Static, axis: int) -> int | Static:
    known: int = tensor.shape[axis]
    return known if known >= 0 else typed(paddle.shape(tensor)[axis], "int64")


def compute(node: Node, args: list[Any]) -> Any:
    """The result of a scalar node: a Python number if that is known already."""
    dtype = dtype_of(node.result)
    if node.op == "size":
        return size_of(*args)
    if node.op == "item":
        return typed(paddle.reshape(args[0], []) if args[0].ndim else args[0], dtype)
    if not any(isinstance(argument, Static) for argument in args):
        return function_of(node)(*args)

    name = function_of(node).__name__
    if name in _CONVERSIONS:
        return typed(args[0], dtype)
    if name not in _FUNCTIONS or (name in _ON_FLOATS and len(args) > 1) or len(args) > 2:
        raise refusal(node.location, f"`{name}` is applied to a number known only at run time", "compute it on tensors")
    working = np.result_type(*map(dtype_of, node.args), dtype, np.int32).name
    if name in _ON_FLOATS or name == "truediv":
        working = "float64"
    return typed(_FUNCTIONS[name](*(typed(argument, working) for argument in args)), dtype)
