"""Tensors made from numbers."""

from typing import Any, Literal

import numpy as np

from astjit.ir.dtypes import DType
from astjit.ir.graph import Node, Value, leaves_of
from astjit.ir.rewrite import is_tensor
from astjit.ops.arguments import integer, is_constant, result_sizes, spread
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.effects import FROM_NUMPY
from astjit.ops.registry import after, declare, operation
from astjit.ops.scalars import Number, Scalar, Shape, Size, compute, kind_of, pinned, python_number
from astjit.ops.tensors import Tensor, concat, constant, full, iota, select

_MOST_SIZES = 8  # a longer list of integers is data rather than a shape


def refusing_warnings() -> np.errstate:
    """A context for computing constants with NumPy, which refuses the call where NumPy would warn."""
    return np.errstate(all="call", call=lambda what, _: check(False, f"NumPy reports {what} in its numbers"))


def filled(shape: Shape, value: Any) -> Tensor:
    """A tensor of the result's dtype that holds one value, which is a number or a tensor."""
    check(all(size >= 0 for size in shape), "a size is negative")
    dtype = recorded_dtype()
    if isinstance(value, Tensor):
        check(value.size == 1, "the value has several elements")
        return value.detach().reshape(()).cast(dtype).broadcast(shape)
    return full(shape, through_double(value, dtype), dtype)


def _register(name: str, value: int) -> None:
    @operation(f"paddle.{name}", sized_by=after(0))
    def of_shape(*sizes: Any, shape: Any = None, dtype: Any = None) -> Tensor:
        is_listed = bool(sizes) and isinstance(sizes[0], tuple | list | Tensor)  # so what follows is the dtype
        return filled(result_sizes(sizes[:1] if is_listed else sizes, shape), value)

    @operation(f"paddle.{name}_like")
    def like(x: Tensor, dtype: Any = None) -> Tensor:
        return filled(x.shape, value)

    @operation(f"Tensor.new_{name}", sized_by=after(1))
    def new(x: Any, *sizes: Any, shape: Any = None, dtype: Any = None) -> Tensor:
        return filled(spread(sizes, shape), value)


_register("zeros", 0)
_register("ones", 1)


@operation("paddle.full", sized_by=(0, "shape", "size"))
def full_of_shape(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return filled(result_sizes([shape]), fill_value)


@operation("Tensor.new_full", sized_by=(1, "size"))
def new_full(x: Any, shape: Any, fill_value: Any, *, dtype: Any = None) -> Tensor:
    return full_of_shape(shape, fill_value)


@operation("paddle.full_like")
def full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return filled(x.shape, fill_value)


@operation("paddle.arange", sized_by=after(0), sized_by_floats=True)
def arange(start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    if end is None:
        start, end = 0, start
    dtype = recorded_dtype()
    start, end, step = (integer(n) if isinstance(n, Tensor) else python_number(n) for n in (start, end, step))
    if all(kind_of(number) is int for number in (start, end, step)):
        exact, step = {"float32": 2**24, "int32": 2**31 - 1}.get(dtype, 2**53), pinned(step)
        check(abs(start) <= exact and abs(end) <= exact, f"a bound is too large for {dtype}")
        counted = iota([compute("max", -((start - end) // step), 0)])
        counted = counted if step == 1 else counted * step
        return (counted if is_constant(start, 0) else counted + start).cast(dtype)
    check(dtype.is_float, "it counts in floats and gives integers")
    with refusing_warnings():
        first, last, stride = (np.dtype(dtype).type(pinned(number)) for number in (start, end, step))
        check(0 < (last - first) / stride < np.inf, "its range is empty")
        # Paddle adds the step again and again, and so do the rounding errors.
        steps = np.full(int(np.ceil((last - first) / stride)), stride)
        steps[0] = first
        return constant(np.cumsum(steps))


@operation("paddle.linspace", sized_by=(2, "num", "steps"))
def linspace(start: Number, stop: Number, num: Size, dtype: Any = None) -> Tensor:
    dtype = recorded_dtype()
    check(dtype.is_float and num > 1, "it gives integers, or a single number")
    first, last = full((), start, dtype), full((), stop, dtype)
    step = (last - first).cast("float64") / (num - 1)
    index = iota([num])
    rising = first.cast("float64") + step * index.cast("float64")
    falling = last.cast("float64") - step * (num - 1 - index).cast("float64")
    return select(index < num // 2, rising, falling).cast(dtype)


@operation("paddle.eye", sized_by=after(0))
def eye(num_rows: Size, num_columns: Size | None = None, dtype: Any = None) -> Tensor:
    shape = [num_rows, num_rows if num_columns is None else num_columns]
    check(all(size > 0 for size in shape), "its result is empty")
    return iota(shape, 0).eq(iota(shape, 1)).cast(recorded_dtype())


def from_numbers(data: Any, dtype: DType) -> Tensor:
    """A tensor of a number, or of nested lists of numbers."""
    leaves = leaves_of(data)
    kinds = {kind_of(leaf) for leaf in leaves}
    if not isinstance(data, tuple | list):
        result = full((), data, dtype)
    elif any(isinstance(leaf, Scalar) for leaf in leaves):
        check(not any(isinstance(item, tuple | list) for item in data), "run-time numbers are in nested lists")
        check(len(kinds) == 1 or dtype.is_float, "run-time numbers of several kinds become integers")
        result = concat([full([1], leaf, dtype) for leaf in leaves], 0)
    else:
        with refusing_warnings():
            result = constant(np.array(data).astype(dtype))
    if kinds == {int} and dtype == "int64" and result.ndim <= 1 and len(leaves) <= _MOST_SIZES:
        result.elements = tuple(leaves)
    return result


def _only_copy(node: Node, used: set[Value]) -> None:
    """Skip the slow wrapper of `to_tensor` where it would only copy an array."""
    if not (0 < len(node.args) <= 2 and node.kwargs.keys() <= {"dtype"} and is_tensor(node.args[0])):
        return
    given, result = node.args[0].tensor, node.result.tensor
    if (given.device, result.device) == ("numpy", "cpu") and given.dtype == result.dtype:
        node.args, node.kwargs, node.callee = node.args[:1], {}, FROM_NUMPY


@operation("paddle.to_tensor", takes_array=True, respell=_only_copy)
def to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: Literal[True] = True) -> Tensor:
    return data.cast(recorded_dtype()) if isinstance(data, Tensor) else from_numbers(data, recorded_dtype())


declare("paddle", "empty_like", uninitialized=True)
declare("paddle", "vander", sized_by=after(1))
declare("Tensor", "new_empty", sized_by=after(1), uninitialized=True)
declare("paddle", "empty", sized_by=after(0), uninitialized=True)
declare("paddle", "range tril_indices triu_indices", sized_by=after(0))
declare("paddle", "logspace", sized_by=(2, "num", "steps"))
declare("paddle", "as_tensor asarray", view=True)
