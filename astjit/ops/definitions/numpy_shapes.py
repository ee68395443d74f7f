"""NumPy's constructors, conversions, subscripts and changes of shape, on tensors that stand for arrays."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy import _core  # which keeps the functions that a library replaces in `numpy`

from astjit.ir.graph import Node
from astjit.ops.arguments import axis_of, integers, spread, tensors
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions import creation, indexing, shapes
from astjit.ops.definitions.numpy_math import cast, converted, declare_numpy, lowers, operands
from astjit.ops.registry import define
from astjit.ops.scalars import kind_of, pinned
from astjit.ops.tensors import Tensor, constant


def _may_not_copy(node: Node) -> bool:
    return node.kwargs.get("copy", True) is not True or len(node.args) > 2


define("Tensor.numpy")
declare_numpy("concatenate stack", data=1, out=2)
declare_numpy("take", data=2, out=3, selects=True)
declare_numpy("take_along_axis", data=2, selects=True)
declare_numpy("append", data=2)
declare_numpy("column_stack copy dstack full_like hstack ones_like pad repeat roll tile vstack zeros_like", data=1)
declare_numpy("ndarray.flatten tril triu")
declare_numpy("eye full identity indices linspace logspace ones tri tril_indices triu_indices zeros", data=0)
declare_numpy("arange", data=0, sized_by_floats=True)
declare_numpy("asarray ascontiguousarray atleast_1d atleast_2d meshgrid", view=True)
declare_numpy("array", view=True, view_when=_may_not_copy)
declare_numpy("ndarray.astype", view=True, view_when=_may_not_copy, converts=True)
declare_numpy("broadcast_to expand_dims flip fliplr flipud ravel reshape squeeze", data=1, view=True)
declare_numpy("diag diagonal moveaxis rot90 swapaxes transpose", data=1, view=True, strides="permuted")
declare_numpy("ndarray.T ndarray.mT", view=True, strides="permuted")
declare_numpy("array_split split", data=1, view=True, strides="picked")

lowers("Tensor.numpy")(lambda x: x)
lowers("copy")(lambda x: converted(x, recorded_dtype()))
lowers("ndarray.T")(shapes.reverse_axes)
lowers("ndarray.mT")(shapes.swap_last)
lowers("moveaxis")(shapes.moveaxis)
lowers("roll")(lambda x, shift, axis=None: shapes.roll(x, shift, axis))
lowers("swapaxes")(lambda x, axis1, axis2: shapes.swap(x, axis1, axis2))
lowers("tril")(lambda x, k=0: shapes.tril(x, k))
lowers("triu")(lambda x, k=0: shapes.triu(x, k))
lowers("tile")(lambda x, reps: shapes.tile(x, reps))
lowers("repeat")(shapes.repeat_interleave)
lowers("ravel ndarray.flatten")(lambda x: x.reshape([x.size]))
lowers("eye")(lambda rows, columns=None, *, dtype=None: creation.eye(rows, columns))


@lowers("paddle.to_tensor")
def to_tensor(data: Tensor, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Tensor:
    check(stop_gradient is True and isinstance(data, Tensor))
    return cast(data, recorded_dtype())


@lowers("array asarray ascontiguousarray ndarray.astype")
def array(x: Any, dtype: Any = None, *, copy: Any = True) -> Tensor:
    if isinstance(x, Tensor):
        return cast(x, recorded_dtype())
    check(recorded_dtype() != "float32" or isinstance(x, tuple | list))
    return creation.from_numbers(x, recorded_dtype())


def _filled(shape: Any, value: Any) -> Tensor:
    check(all(size >= 0 for size in shape))
    element = cast(value, recorded_dtype()) if isinstance(value, Tensor) else converted(value, recorded_dtype())
    return element.broadcast(shape)


def _register_filling(name: str, value: int) -> None:
    lowers(name)(lambda shape, dtype=None: _filled(integers(shape), value))
    lowers(f"{name}_like")(lambda x, dtype=None: _filled(tensors([x])[0].shape, value))


_register_filling("zeros", 0)
_register_filling("ones", 1)
lowers("full")(lambda shape, fill_value, dtype=None: _filled(integers(shape), fill_value))
lowers("full_like")(lambda x, fill_value, dtype=None: _filled(tensors([x])[0].shape, fill_value))


@lowers("arange")
def arange(*bounds: Any, dtype: Any = None) -> Tensor:
    if all(kind_of(bound) is int for bound in bounds):
        return creation.arange(*bounds)
    return constant(_core.arange(*map(pinned, bounds), dtype=recorded_dtype()))


@lowers("linspace")
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    check(all(kind_of(number) in (int, float) for number in (start, stop, num)))
    with np.errstate(all="raise"):
        return constant(_core.linspace(pinned(start), pinned(stop), pinned(num), endpoint, dtype=recorded_dtype()))


@lowers("reshape")
def reshape(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    return shapes.reshape_to(tensors([x])[0], spread(sizes, shape))


@lowers("transpose")
def transpose(x: Tensor, *order: Any, axes: Any = None) -> Tensor:
    return shapes.permute(x, *order, axis=axes) if order or axes is not None else shapes.reverse_axes(x)


@lowers("squeeze")
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    if axis is None:
        return shapes.squeeze(x)
    axes = [axis_of(position, x.ndim) for position in integers(axis)]
    check(all(x.shape[position] == 1 for position in axes))
    return x.drop(*axes)


@lowers("expand_dims")
def expand_dims(x: Tensor, axis: Any) -> Tensor:
    given = integers(axis)
    return shapes.unsqueeze(x, sorted(axis_of(position, x.ndim + len(given)) for position in given))


@lowers("broadcast_to")
def broadcast_to(x: Tensor, shape: Any) -> Tensor:
    return _filled(integers(shape), x)


@lowers("flip")
def flip(x: Tensor, axis: Any = None) -> Tensor:
    return shapes.flip(x, list(range(x.ndim)) if axis is None else axis)


@lowers("concatenate")
def concatenate(arrays: Any, axis: Any = 0) -> Tensor:
    return shapes.concatenate(operands(*tensors(arrays)), axis)


@lowers("stack")
def stack(arrays: Any, axis: Any = 0) -> Tensor:
    return shapes.stack(operands(*tensors(arrays)), axis)


@lowers("hstack")
def hstack(arrays: Any) -> Tensor:
    return concatenate(arrays, min(tensors(arrays)[0].ndim - 1, 1))


@lowers("vstack")
def vstack(arrays: Any) -> Tensor:
    return concatenate([x.unsqueeze(0) if x.ndim == 1 else x for x in tensors(arrays)])


@lowers("column_stack")
def column_stack(arrays: Any) -> Tensor:
    return concatenate([x.unsqueeze(1) if x.ndim == 1 else x for x in tensors(arrays)], 1)


@lowers("split")
def split(x: Tensor, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    if not isinstance(indices_or_sections, tuple | list):
        return shapes.split(x, indices_or_sections, axis)
    cuts = [0, *integers(indices_or_sections), x.shape[axis_of(axis, x.ndim)]]
    lengths = [end - start for start, end in pairwise(cuts)]
    check(all(length > 0 for length in lengths))
    return shapes.split(x, lengths, axis)


@lowers("meshgrid")
def meshgrid(*vectors: Tensor, indexing: str = "xy") -> list[Tensor]:
    grids = shapes.meshgrid(tensors(vectors))
    return [shapes.swap(grid, 0, 1) for grid in grids] if indexing == "xy" else grids


@lowers("pad")
def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    check(mode in ("constant", "edge", "reflect"))
    is_nested = isinstance(pad_width, tuple | list) and isinstance(pad_width[0], tuple | list)
    for axis, given in zip(range(x.ndim), pad_width if is_nested else [pad_width] * x.ndim, strict=True):
        widths = integers(given)
        x = shapes.pad_axis(x, axis, widths[0], widths[-1], mode.replace("edge", "replicate"), constant_values)
    return x


@lowers("operator.getitem")
def getitem(x: Tensor, subscript: Any) -> Tensor:
    return indexing.subscript_of(x, subscript)


@lowers("take")
def take(x: Tensor, indices: Tensor, axis: Any = None) -> Tensor:
    x, axis = (x.reshape([x.size]), 0) if axis is None else (x, axis_of(axis, x.ndim))
    return x.take(indexing.wrapped(indices, x.shape[axis]), axis)


@lowers("take_along_axis")
def take_along_axis(arr: Tensor, indices: Tensor, axis: Any = -1) -> Tensor:
    return indexing.take_along_axis(arr, indices, axis)
