"""NumPy's constructors, conversions, subscripts and changes of shape, on tensors that stand for arrays."""

from itertools import pairwise
from typing import Any, Literal

from numpy import _core  # which keeps the functions that a library replaces in `numpy`

from astjit.ir.graph import Node
from astjit.ops.arguments import axis_of, call, flat_unless, integers, tensor
from astjit.ops.builder import check, recorded_dtype
from astjit.ops.definitions import creation, indexing, shapes, unary
from astjit.ops.definitions.numpy_math import cast, converted, declare_numpy, fitting, lowers, operands
from astjit.ops.registry import define
from astjit.ops.scalars import Size, kind_of, pinned
from astjit.ops.tensors import Tensor, constant


def _may_not_copy(node: Node) -> bool:
    return node.kwargs.get("copy", True) is not True or len(node.args) > 2


define("Tensor.numpy")
declare_numpy("concatenate stack", data=1, out=2)
declare_numpy("take", data=2, out=3, selects=True)
declare_numpy("take_along_axis", data=2, selects=True)
declare_numpy("append", data=2)
declare_numpy("column_stack copy dstack hstack pad repeat roll tile vstack", data=1)
declare_numpy("full_like ones_like zeros_like", data=1, takes_tensor=True)
declare_numpy("ndarray.flatten tril triu")
declare_numpy("eye full identity indices linspace logspace ones tri tril_indices triu_indices zeros", data=0)
declare_numpy("arange", data=0, sized_by_floats=True)
declare_numpy("atleast_1d atleast_2d meshgrid", view=True)
declare_numpy("asarray ascontiguousarray", view=True, takes_tensor=True)
declare_numpy("array", view=True, view_when=_may_not_copy, takes_tensor=True)
declare_numpy("ndarray.astype", view=True, view_when=_may_not_copy, converts=True)
declare_numpy("broadcast_to expand_dims flip fliplr flipud ravel reshape squeeze", data=1, view=True)
declare_numpy("diag diagonal moveaxis rot90 swapaxes transpose", data=1, view=True, strides="permuted")
declare_numpy("ndarray.T ndarray.mT", view=True, strides="permuted")
declare_numpy("array_split split", data=1, view=True, strides="picked")

lowers("Tensor.numpy copy")(unary.copy)
lowers("ndarray.T")(shapes.reverse_axes)
lowers("ndarray.mT")(shapes.swap_last)
lowers("moveaxis")(shapes.moveaxis)
lowers("roll")(shapes.roll)
lowers("swapaxes")(shapes.swap)
lowers("tril")(shapes.tril)
lowers("triu")(shapes.triu)
lowers("tile")(shapes.tile)
lowers("repeat")(shapes.repeat_interleave)
lowers("ravel ndarray.flatten")(lambda x: shapes.flatten(tensor(x)))
lowers("reshape")(shapes.view)
lowers("operator.getitem")(indexing.subscript_of)
lowers("take_along_axis")(indexing.take_along_axis)
lowers("eye")(lambda rows, columns=None, *, dtype=None: call(creation.eye, (rows, columns), {}))


@lowers("paddle.to_tensor")
def to_tensor(data: Tensor, dtype: Any = None, place: Any = None, stop_gradient: Literal[True] = True) -> Tensor:
    return cast(data, recorded_dtype())


@lowers("array asarray ascontiguousarray ndarray.astype")
def array(x: Any, dtype: Any = None, *, copy: Any = True) -> Tensor:
    if isinstance(x, Tensor):
        return cast(x, recorded_dtype())
    check(recorded_dtype() != "float32" or isinstance(x, tuple | list), "it rounds a single number to float32")
    return creation.from_numbers(x, recorded_dtype())


@lowers("full")
def full(shape: list[Size], fill_value: Any, dtype: Any = None) -> Tensor:
    check(all(size >= 0 for size in shape), "a size is negative")
    fill = cast if isinstance(fill_value, Tensor) else converted
    return fill(fill_value, recorded_dtype()).broadcast(shape)


@lowers("full_like")
def full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return full(list(x.shape), fill_value)


lowers("zeros")(lambda shape, dtype=None: full(integers(shape), 0))
lowers("ones")(lambda shape, dtype=None: full(integers(shape), 1))
lowers("zeros_like")(lambda x, dtype=None: full_like(tensor(x), 0))
lowers("ones_like")(lambda x, dtype=None: full_like(tensor(x), 1))
lowers("broadcast_to")(lambda x, shape: full(integers(shape), x))


@lowers("arange")
def arange(*bounds: Any, dtype: Any = None) -> Tensor:
    check(len(bounds) <= 3, "it is given further arguments")
    if all(kind_of(bound) is int for bound in bounds):
        return creation.arange(*bounds)
    with creation.refusing_warnings():
        return constant(_core.arange(*map(pinned, bounds), dtype=recorded_dtype()))


@lowers("linspace")
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    check(kind_of(start) in (int, float) and kind_of(stop) in (int, float), "a bound is a bool or a NumPy number")
    with creation.refusing_warnings():
        return constant(_core.linspace(pinned(start), pinned(stop), num, endpoint, dtype=recorded_dtype()))


@lowers("transpose")
def transpose(x: Tensor, *order: Any, axes: Any = None) -> Tensor:
    return shapes.permute(x, *order, axis=axes) if order or axes is not None else shapes.reverse_axes(x)


@lowers("squeeze")
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    if axis is None:
        return shapes.squeeze(x)
    axes = [axis_of(position, x.ndim) for position in integers(axis)]
    check(all(x.shape[position] == 1 for position in axes), "an axis does not have size 1")
    return x.drop(*axes)


@lowers("expand_dims")
def expand_dims(x: Tensor, axis: list[Size]) -> Tensor:
    return shapes.unsqueeze(x, sorted(axis_of(position, x.ndim + len(axis)) for position in axis))


@lowers("flip")
def flip(x: Tensor, axis: Any = None) -> Tensor:
    return shapes.flip(x, list(range(x.ndim)) if axis is None else integers(axis))


@lowers("concatenate")
def concatenate(arrays: list[Tensor], axis: int = 0) -> Tensor:
    return shapes.concatenate(operands(*arrays), axis)


@lowers("stack")
def stack(arrays: list[Tensor], axis: int = 0) -> Tensor:
    return shapes.stack(operands(*arrays), axis)


@lowers("hstack")
def hstack(arrays: list[Tensor]) -> Tensor:
    return concatenate(arrays, min(arrays[0].ndim - 1, 1))


@lowers("vstack")
def vstack(arrays: list[Tensor]) -> Tensor:
    return concatenate([x.unsqueeze(0) if x.ndim == 1 else x for x in arrays])


@lowers("column_stack")
def column_stack(arrays: list[Tensor]) -> Tensor:
    return concatenate([x.unsqueeze(1) if x.ndim == 1 else x for x in arrays], 1)


@lowers("split")
def split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if not isinstance(indices_or_sections, tuple | list):
        return shapes.split(x, indices_or_sections, axis)
    cuts = [0, *integers(indices_or_sections), x.shape[axis_of(axis, x.ndim)]]
    lengths = [end - start for start, end in pairwise(cuts)]
    check(all(length > 0 for length in lengths), "its cuts are not in order within the axis")
    return shapes.split(x, lengths, axis)


@lowers("meshgrid")
def meshgrid(*vectors: Tensor, indexing: str = "xy") -> list[Tensor]:
    grids = shapes.meshgrid(vectors)
    return [shapes.swap(grid, 0, 1) for grid in grids] if indexing == "xy" and len(grids) > 1 else grids


@lowers("pad")
def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    check(mode in ("constant", "edge", "reflect"), f"`mode` is {mode!r}")
    is_nested = isinstance(pad_width, tuple | list) and any(isinstance(item, tuple | list) for item in pad_width)
    pairs = [integers(given) for given in (pad_width if is_nested else [pad_width] * x.ndim)]
    check(len(pairs) == x.ndim, "`pad_width` does not have one item for each axis")
    mode, value = mode.replace("edge", "replicate"), fitting(constant_values, x.dtype)
    for axis, widths in enumerate(pairs):
        x = shapes.pad_axis(x, axis, widths[0], widths[-1], mode, value)
    return x


@lowers("take")
def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    x, axis = flat_unless(x, axis)
    return x.take(indexing.wrapped(indices, x.shape[axis]), axis)
