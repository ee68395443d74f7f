"""Subscripts, gathers and scatters. An index out of range makes the run exit, so that eager decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from astjit.ir.graph import Node, subscript_items
from astjit.ops.arguments import axes_of, axis_of, fixed, indices, integer, integers, numeric, tensor
from astjit.ops.builder import BUILDER, check, recorded_dtype
from astjit.ops.effects import has_one_array, is_numpy
from astjit.ops.registry import Condition, after, argument, declare, operation
from astjit.ops.scalars import Scalar, Size, broadcast_shapes, compute, example, pinned, product, replaced, same
from astjit.ops.strided_places import Write, updated
from astjit.ops.tensors import Tensor, constant, elementwise, emit, full, iota, require, require_in_range, select

_ALONG_AN_AXIS = {"fallible": True, "sized_by": (2, "axis", "dim"), "selects": True}
_SELECTING_VIEW = {"view": True, "shares": True, "selects": True}


@dataclass
class Run:
    """The positions that a slice or an integer picks on one axis."""

    start: Size
    length: Size
    step: int = 1
    is_integer: bool = False


def _bounded(position: Size, low: Size, high: Size) -> Size:
    """A position, clipped to the bounds.

    Small constants, as in `x[1:]`, are taken to be in range, which keeps the sizes that follow simple.
    """
    if example(low) <= example(position) <= example(high) and any(
        isinstance(gap, int) and abs(gap) <= 2 for gap in (position, high - position)
    ):
        check(low <= position <= high, "a bound of a slice is out of range")
        return position
    return compute("min", compute("max", position, low), high)


def run_of(item: Any, size: Size) -> Run:
    """What an integer or a slice picks on an axis of this size."""
    if not isinstance(item, slice):
        index = integer(item)
        index = index + size if index < 0 else index
        check(0 <= index < size, "an index is out of range")
        return Run(index, 1, is_integer=True)
    step = 1 if item.step is None else fixed(item.step)
    check(0 < abs(step) < 2**31, "the step of a slice is out of range")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    ends = [low, high] if step > 0 else [high, low]
    for which, given in enumerate((item.start, item.stop)):
        if given is not None:
            position = integer(given)
            ends[which] = _bounded(position + size if position < 0 else position, low, high)
    span = ends[1] - ends[0] if step > 0 else ends[0] - ends[1]
    if isinstance(span, Scalar) and (item.start is None or item.stop is None):
        return Run(ends[0], (span + abs(step) - 1) // abs(step), step)  # an open end cannot be passed
    return Run(ends[0], (compute("max", span, 0) + abs(step) - 1) // abs(step), step)


def expand_subscript(subscript: Any, rank: int) -> list[Any]:
    """One item for each axis, and None for each new axis."""
    items = subscript_items(subscript)
    at, *more = [index for index, item in enumerate(items) if item is Ellipsis] or [len(items)]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    check(missing >= 0 and not more, "its subscript has too many items")
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def wrapped(index: Tensor, size: Size) -> Tensor:
    """Indices into an axis of this size, in which negative ones count from the end."""
    index = indices(index)
    return select(index < 0, index + size, index)


def with_numbers(subscript: Any, x: Tensor, picked: Sequence[int]) -> tuple[Any, ...]:
    """One item for each axis, with a number for each tensor that is a position. `picked` is the result's shape."""
    items, sizes, lengths = [], list(x.shape), list(picked)
    for item in reversed(expand_subscript(subscript, x.ndim)):
        size = 1 if item is None else sizes.pop()
        if isinstance(item, Tensor) and item.ndim == 0:
            item = integer(item) if item.elements else BUILDER.get().item(wrapped(item, size), 0)
        elif item is None or isinstance(item, slice | Tensor):
            length = lengths.pop() if lengths else 1
            item = _with_bounds(item, size, length) if isinstance(item, slice) else item
        items.append(item)
    return tuple(items[::-1])


def _with_bounds(run: slice, size: Size, length: int) -> slice:
    """A slice with numbers for bounds. A tensor's value is not recorded, so it is taken to give this length."""

    def number(bound: Any, guess: int) -> Any:
        if not isinstance(bound, Tensor) or bound.elements:
            return None if bound is None else integer(bound)
        check(run.step is None and bound.size == 1, "a slice has a step and a tensor for a bound")
        return BUILDER.get().item(elementwise("maximum", wrapped(bound, size), 0), guess)

    positions, end = range(example(size)), None if isinstance(run.stop, Tensor) else example(number(run.stop, 0))
    start = number(run.start, len(positions[:end]) - length)
    return slice(start, number(run.stop, positions[example(start) :].start + length), run.step)


def _index_tensor(item: Any) -> Any:
    if not isinstance(item, list):
        return item
    check(all(type(index) is int for index in item), "a list in its subscript holds more than constant integers")
    return constant(np.array(item, "int64"))


def subscript_of(x: Tensor, subscript: Any) -> Tensor:
    """`x[subscript]`, for integers, slices, new axes, and index tensors on neighbouring axes."""
    items = [_index_tensor(item) for item in expand_subscript(subscript, x.ndim)]
    advanced = [item for item in items if isinstance(item, Tensor)]
    if advanced:
        check(all(each.size > 0 for each in (x, *advanced)), "Paddle gives other shapes for empty tensors")
        # Paddle places the axes in its own way when anything stands between the indices, or a new axis before them.
        places = [at for at, item in enumerate(items) if item is not None and not isinstance(item, slice)]
        is_plain = places[-1] - places[0] == len(places) - 1 and not any(item is None for item in items[: places[0]])
        check(is_plain, "its indices are apart, or follow a new axis")
    shape: list[Size] = []
    first = axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, Tensor):
            shape.append(x.shape[axis])
            first = len(shape) - len(advanced)  # right once the last of them is reached
        else:
            run = run_of(item, x.shape[axis])
            x = x.slice(axis, run.start, run.length, run.step)
            shape += [] if run.is_integer else [run.length]
        axis += 1
    return take_jointly(x.reshape(shape), advanced, first) if advanced else x.reshape(shape)


def take_jointly(x: Tensor, coordinates: Sequence[Tensor], first: int) -> Tensor:
    """Index consecutive axes by tensors that are broadcast together."""
    sizes = x.shape[first : first + len(coordinates)]
    flat = wrapped(coordinates[0], sizes[0])
    for size, coordinate in zip(sizes[1:], coordinates[1:]):
        index = wrapped(coordinate, size)
        # The gather checks only the joint index, so one that is out of range must spoil it.
        is_valid = (index >= 0) & (index < size) & (flat >= 0) & (flat < x.size)
        flat = select(is_valid, flat * size + index, -1)
    return x.reshape([*x.shape[:first], product(sizes), *x.shape[first + len(sizes) :]]).take(flat, first)


def _is_basic(node: Node) -> bool:
    """Whether a subscript gives a view. An index array makes a new tensor, and for NumPy so does a list."""
    has_list = any(isinstance(item, list) for item in subscript_items(node.args[1]))
    return has_one_array(node) and not (has_list and any(map(is_numpy, node.operands[:1])))


def _masked(x: Tensor, items: Sequence[Any]) -> Tensor:
    """`x[mask]` or `x[:, mask]`: one mask, among slices that take everything."""
    axis, *others = (at for at, item in enumerate(items) if not (isinstance(item, slice) and _takes_all(item)))
    mask = items[axis]
    check(not others and 0 < mask.ndim <= x.ndim - axis, "its subscript has more than a mask")
    check(not x.needs_grad, "it may select nothing, which gives no gradient")
    mask = mask.shaped(x.shape[axis : axis + mask.ndim])
    check(x.size > 0, "Paddle gives other shapes for empty tensors")
    x = x.reshape([*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :]])
    return x.take(true_positions(mask.reshape([mask.size]), BUILDER.get().shape[axis]), axis)


def _takes_all(run: slice) -> bool:
    return run.start is None and run.stop is None and run.step is None


def true_positions(mask: Tensor, recorded_count: int) -> Tensor:
    """Where a vector is true. Each position is added at its rank among those, and the others add nothing."""
    ranks = emit("cumsum", [mask.cast("int64")], "int64", mask.shape, axis=0)
    count = compute("max", BUILDER.get().item(ranks.slice(0, mask.size - 1, 1), recorded_count), 0)
    slots = full([mask.size + 1], 0, "int64")
    positions = select(mask, iota(mask.shape), 0)
    return emit("scatter_add", [slots, ranks, positions], "int64", slots.shape, axis=0).slice(0, 1, count)


@operation("operator.getitem", fallible=True, view_when=_is_basic, **_SELECTING_VIEW)
def getitem(x: Tensor, subscript: Any) -> Tensor:
    if any(isinstance(item, Tensor) and item.dtype == "bool" for item in subscript_items(subscript)):
        return _masked(x, subscript_items(subscript))
    result = subscript_of(x, items := with_numbers(subscript, x, BUILDER.get().shape))
    if x.elements and x.ndim == 1 and not isinstance(subscript, tuple | list | Tensor) and result.ndim <= 1:
        run = run_of(items[0], len(x.elements))
        result.elements = x.elements[pinned(run.start) :: run.step][: pinned(run.length)]
    return result


@operation("paddle.slice", "paddle.strided_slice", sized_by=after(1), strides="picked", **_SELECTING_VIEW)
def strided_slice(x: Tensor, axes: list[Size], starts: list[Size], ends: list[Size], strides: Any = None) -> Tensor:
    steps = [1] * len(axes) if strides is None else integers(strides)
    check(len(axes_of(axes, x.ndim)) == len(starts) == len(ends) == len(steps), "its lists differ in length")
    items = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps):
        check(step > 0, "a stride is not positive")
        items[axis_of(axis, x.ndim)] = slice(start, end, step)
    return subscript_of(x, tuple(items))


@operation("paddle.index_select", **_ALONG_AN_AXIS)
def index_select(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    check(index.ndim == 1, "`index` is not a vector")
    # Paddle misplaces the gradient of a negative index, so then the run exits on one.
    return x.take(indices(index) if x.needs_grad else wrapped(index, x.shape[axis]), axis)


@operation("paddle.gather", **_ALONG_AN_AXIS)
def gather(x: Tensor, index: Any, axis: Any = None, *, dim: Any = None) -> Tensor:
    if dim is not None:
        return take_along_axis(x, tensor(index), dim, broadcast=False)
    if not isinstance(index, Tensor):  # gather(input, dim, index)
        return take_along_axis(x, tensor(axis), index, broadcast=False)
    axis = axis_of(0 if axis is None else axis, x.ndim)
    if index.ndim == 2:
        index = index.resized(1, 1).drop(1)
    check(index.ndim <= 1, "`index` has several axes")
    return x.take(wrapped(index, x.shape[axis]), axis)


@operation("paddle.gather_nd", fallible=True)
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    last = axis_of(-1, index.ndim)
    count = pinned(index.shape[last])
    check(0 < count <= x.ndim, "`index` has more coordinates than its operand has axes")
    return take_jointly(x, [index.slice(last, which, 1).drop(last) for which in range(count)], 0)


@operation("paddle.take_along_axis", **_ALONG_AN_AXIS)
def take_along_axis(arr: Tensor, indices: Tensor, axis: int = -1, broadcast: bool = True) -> Tensor:
    axis = axis_of(axis, arr.ndim)
    check(indices.ndim == arr.ndim, "its operands' ranks differ")
    if broadcast:
        common = broadcast_shapes(replaced(arr.shape, axis, 1), replaced(indices.shape, axis, 1))
        arr = arr.broadcast(replaced(common, axis, arr.shape[axis]))
    else:
        for other, size in enumerate(indices.shape):
            if other != axis and not same(size, arr.shape[other]):
                check(size <= arr.shape[other], "`indices` is larger than its operand")
                arr = arr.slice(other, 0, size)
    return arr.gather(wrapped(indices, arr.shape[axis]), axis)


@operation("paddle.index_sample", fallible=True, selects=True)
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    check(x.ndim == 2, "its operand is not a matrix")
    return x.gather(indices(index).resized(0, x.shape[0]), 1)


def _renormalised_weight(args: Sequence[Any], kwargs: Any) -> Sequence[Any]:
    return [argument(args, kwargs, 1, "weight")] if argument(args, kwargs, 3, "max_norm") else []


@operation("F.embedding", fallible=True, writes=_renormalised_weight, selects=True, passes=1)
def embedding(
    x: Tensor,
    weight: Tensor,
    padding_idx: Size | None = None,
    max_norm: None = None,
    norm_type: Any = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    check(weight.ndim == 2 and weight.size > 0, "`weight` is not a matrix with elements")  # or no index is checked
    check(not (weight.needs_grad and (sparse or scale_grad_by_freq)), "its gradient is sparse or scaled")
    index = indices(x)
    rows = weight.take(index, 0)
    if padding_idx is None:
        return rows
    check(-weight.shape[0] <= padding_idx < weight.shape[0], "`padding_idx` is out of range")
    return select(index.eq(padding_idx % weight.shape[0]).unsqueeze(index.ndim), 0, rows)


def _omitted(position: int, keyword: str, default: Any = None) -> Condition:
    """The `sized_when` of a function that finds a size in the data unless a parameter gives it."""

    def is_omitted(args: Sequence[Any], kwargs: Any) -> bool:
        given = argument(args, kwargs, position, keyword, default)
        return isinstance(given, type(default)) and given == default

    return is_omitted


@operation("F.one_hot", fallible=True, sized_by=after(1), sized_when=_omitted(1, "num_classes", -1))
def one_hot(x: Tensor, num_classes: Size) -> Tensor:
    index = indices(x)
    check(num_classes > 0, "the values decide the number of classes")
    require_in_range(index, num_classes)
    return index.unsqueeze(index.ndim).eq(iota([num_classes])).cast(recorded_dtype())


def add_at(x: Tensor, index: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Add the slices of `updates` along an axis to those that a vector of indices names."""
    check(numeric(x).dtype == updates.dtype, "its operands' dtypes differ")
    check(index.ndim == 1, "`index` is not a vector")
    shape = replaced(x.shape, axis, index.shape[0])
    updates = updates.shaped(shape)
    spread = indices(index).along(axis, x.ndim).broadcast(shape)
    return emit("scatter_add", [x, spread, updates], x.dtype, x.shape, axis=axis)


@operation("paddle.index_add", fallible=True)
def index_add(x: Tensor, index: Tensor, axis: int, value: Tensor, alpha: Literal[1] = 1) -> Tensor:
    return add_at(x, index, value, axis_of(axis, x.ndim))


@operation("paddle.scatter", fallible=True)
def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True) -> Tensor:
    if overwrite and not (x.needs_grad or updates.needs_grad):
        check(x.dtype == updates.dtype and x.ndim > 0 and index.ndim == 1, "its operands' dtypes or ranks do not fit")
        index = indices(index)
        require_in_range(index, x.shape[0])
        rows = updates.shaped(replaced(x.shape, 0, index.shape[0]))
        return updated(x, Write(x, rows, index.along(0, x.ndim)))
    hits = add_at(iota([x.shape[axis_of(0, x.ndim)]]) * 0, index, indices(index) * 0 + 1, 0)
    if overwrite:
        require(hits <= 1)  # the last write wins, which the gradient of a sum cannot say
    return add_at(select((hits > 0).along(0, x.ndim), 0, x), index, updates, 0)


@operation("paddle.scatter_nd_add", fallible=True)
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    check(index.ndim == 2 and index.shape[1] == 1, "`index` is not a column")
    return add_at(x, index.drop(1), updates, 0)


@operation("F.sequence_mask", sized_by=after(1), sized_when=_omitted(1, "maxlen"))
def sequence_mask(x: Tensor, maxlen: Size, dtype: Any = "int64") -> Tensor:
    check(maxlen > 0, "`maxlen` is not positive")
    return (iota([maxlen]) < indices(x).unsqueeze(x.ndim)).cast(recorded_dtype())


declare("paddle", "diagonal_scatter")
declare("Tensor", "fill_diagonal_tensor")
declare("paddle", "masked_scatter scatter_add scatter_reduce select_scatter slice_scatter", fallible=True)
declare("paddle", "index_fill index_put multiplex put_along_axis shard_index take", fallible=True)
declare("paddle", "scatter_nd", fallible=True, sized_by=(2, "shape"))
declare("F", "gather_tree", fallible=True)
declare("paddle.geometric", "segment_max segment_mean segment_min segment_sum", sized_by_values=True, fallible=True)
declare("paddle.geometric", "send_u_recv", fallible=True, sized_by=(4, "out_size"))
declare("paddle.geometric", "send_ue_recv", fallible=True, sized_by=(6, "out_size"))
declare("paddle.geometric", "send_uv", fallible=True)
