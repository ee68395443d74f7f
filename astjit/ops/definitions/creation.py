"""Tensors made from numbers."""

from typing import Any

import numpy as np

from astjit.ir.dtypes import DType
from astjit.ir.graph import Node, Value
from astjit.ir.rewrite import is_tensor
from astjit.ops.arguments import integer, result_sizes, spread
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.effects import FROM_NUMPY
from astjit.ops.registry import after, declare, operation
from astjit.ops.scalars import Scalar, Shape, Size, compute, kind_of, pinned, python_number
from astjit.ops.tensors import Tensor, concat, constant, full, iota, select

MAX_SIZES = 8  # a longer list of integers is data rather than a shape


def filled(shape: Shape, value: Any) -> Tensor:
    check(all(size >= 0 for size in shape))
    dtype = recorded_dtype()
    if isinstance(value, Tensor):
        check(value.size == 1)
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
    def new(x: Tensor, *sizes: Any, shape: Any = None, dtype: Any = None) -> Tensor:
        return filled(spread(sizes, shape), value)


_register("zeros", 0)
_register("ones", 1)


@operation("paddle.full", sized_by=(0, "shape", "size"))
def full_of_shape(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return filled(result_sizes([shape]), fill_value)


@operation("Tensor.new_full", sized_by=(1, "size"))
def new_full(x: Tensor, shape: Any, fill_value: Any, *, dtype: Any = None) -> Tensor:
    return full_of_shape(shape, fill_value)


@operation("paddle.full_like")
def full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return filled(x.shape, fill_value)


def count_up(start: Size, end: Size, step: int) -> Tensor:
    length = compute("max", -((start - end) // step), 0)
    counted = iota([length]) if step == 1 else iota([length]) * step
    return counted if isinstance(start, int) and start == 0 else counted + start


@operation("paddle.arange", sized_by=after(0), sized_by_floats=True)
def arange(start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    if end is None:
        start, end = 0, start
    dtype = recorded_dtype()
    start, end, step = (integer(n) if isinstance(n, Tensor) else python_number(n) for n in (start, end, step))
    if all(kind_of(number) is int for number in (start, end, step)):
        exact = {"float32": 2**24, "int32": 2**31 - 1}.get(dtype, 2**53)
        check(abs(start) <= exact and abs(end) <= exact)
        return count_up(start, end, pinned(step)).cast(dtype)
    # Paddle adds the step again and again, and so do the rounding errors.
    check(dtype.is_float)
    first, last, stride = (np.dtype(dtype).type(pinned(number)) for number in (start, end, step))
    check((last - first) * stride > 0)
    steps = np.full(int(np.ceil(abs((last - first) / stride))), stride)
    steps[0] = first
    return constant(np.cumsum(steps))


@operation("paddle.linspace", sized_by=(2, "num", "steps"))
def linspace(start: Any, stop: Any, num: Any, dtype: Any = None) -> Tensor:
    dtype, count = recorded_dtype(), integer(num)
    check(dtype.is_float and count > 1)
    first, last = full((), start, dtype), full((), stop, dtype)
    step = (last - first).cast("float64") / (count - 1)
    index = iota([count])
    rising = first.cast("float64") + step * index.cast("float64")
    falling = last.cast("float64") - step * (count - 1 - index).cast("float64")
    return select(index < count // 2, rising, falling).cast(dtype)


@operation("paddle.eye", sized_by=after(0))
def eye(num_rows: Any, num_columns: Any = None, dtype: Any = None) -> Tensor:
    shape = [integer(num_rows), integer(num_rows if num_columns is None else num_columns)]
    check(all(size > 0 for size in shape))
    return iota(shape, 0).eq(iota(shape, 1)).cast(recorded_dtype())


def _leaves(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _leaves(item)] if isinstance(data, tuple | list) else [data]


def from_numbers(data: Any, dtype: DType) -> Tensor:
    """A number, or nested lists of numbers."""
    leaves = _leaves(data)
    kinds = {kind_of(leaf) for leaf in leaves}
    if not isinstance(data, tuple | list):
        result = full((), data, dtype)
    elif any(isinstance(leaf, Scalar) for leaf in leaves):
        check(len(leaves) == len(data) and (len(kinds) == 1 or dtype.is_float))
        result = concat([full([1], leaf, dtype) for leaf in leaves], 0)
    else:
        with np.errstate(all="raise"):
            result = constant(np.array(data).astype(dtype))
    if kinds == {int} and dtype == "int64" and result.ndim <= 1 and len(leaves) <= MAX_SIZES:
        result.elements = tuple(leaves)
    return result


def _only_copy(node: Node, used: set[Value]) -> None:
    """Skip the slow wrapper where it would only copy an array."""
    array = node.args[0] if 0 < len(node.args) <= 2 and node.kwargs.keys() <= {"dtype"} else None
    is_array = isinstance(array, Value) and is_tensor(array) and array.tensor.device == "numpy"
    if is_array and (node.result.tensor.device, node.result.tensor.dtype) == ("cpu", node.args[0].tensor.dtype):
        node.args, node.kwargs, node.callee = node.args[:1], {}, FROM_NUMPY


@operation("paddle.to_tensor", takes_array=True, respell=_only_copy)
def to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Tensor:
    check(stop_gradient is True)
    return data.cast(recorded_dtype()) if isinstance(data, Tensor) else from_numbers(data, recorded_dtype())


declare("paddle", "empty_like", uninitialized=True)
declare("paddle", "vander", sized_by=after(1))
declare("Tensor", "new_empty", sized_by=after(1), uninitialized=True)
declare("paddle", "empty", sized_by=after(0), uninitialized=True)
declare("paddle", "range tril_indices triu_indices", sized_by=after(0))
declare("paddle", "logspace", sized_by=(2, "num", "steps"))
declare("paddle", "as_tensor asarray", view=True)
