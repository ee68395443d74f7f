"""Checking subscripts. Paddle checks integers and masks, but reads and writes wherever an index array points."""

import math
import sys
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import paddle

from astjit.bridge.paddle_api import own_methods, own_paddle
from astjit.bridge.paddle_internals import IS_OLD
from astjit.ir.graph import subscript_items
from astjit.runtime.operands.call_rules import MALFORMED, FatalOperand, values_of

_ARRAYS = (paddle.Tensor, np.ndarray, list, tuple, range)
_PLAIN = frozenset({int, np.int32, np.int64, slice, NoneType, EllipsisType})


def is_advanced(index: Any) -> bool:
    """Whether a subscript holds more than integers, slices, None and an ellipsis."""
    return not _PLAIN.issuperset(map(type, subscript_items(index)))


def may_stray(tensor: paddle.Tensor, index: Any) -> bool:
    """Whether a read needs the check. That takes as long as reading a few rows, so a list of those is settled here."""
    if type(index) is list and set(map(type, index)) == {int} and (shape := tensor.shape) and tensor.is_contiguous():
        return min(index) < -shape[0] or max(index) >= shape[0]
    return is_advanced(index)


def check_subscript(tensor: paddle.Tensor, index: Any, parameter: str = "index") -> None:
    """Refuse an index array that points outside the tensor."""
    if isinstance(index, paddle.Tensor) and index.dtype == paddle.bool:
        return
    items = tuple(map(_read, subscript_items(index)))
    shape = tensor.shape
    if len(items) == 1 and shape and isinstance(rows := items[0], np.ndarray) and rows.dtype.kind == "i" and rows.ndim:
        return check_range(rows, -shape[0], shape[0], parameter, f"an axis of size {shape[0]}")  # the usual, in short
    spare_axes = len(shape) - sum(map(_axes_taken, items))
    if spare_axes < 0 and _lands_before_first_axis(items, spare_axes):
        raise FatalOperand(IndexError, parameter, f"has too many indices for a tensor of rank {len(shape)}")
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if spare_axes < 0 or any(array.size == 0 for array in arrays):
        return  # Paddle raises, or touches nothing
    sliced_shape, uses = _apply_plain_items(items, list(shape), spare_axes)
    for array, axis, intended_axis in uses:
        size = sliced_shape[axis]
        note = "" if axis == intended_axis else " (Paddle skips each `None` when it finds the axis of an index array)"
        check_range(array, -size, size, parameter, f"an axis of size {size}{note}")


def _lands_before_first_axis(items: Any, spare_axes: int) -> bool:
    """Whether an ellipsis of fewer than no axes puts an array on a negative axis, which Paddle does not check."""
    axis = 0
    for item in items:
        if axis < 0 and _is_mask_or_array(item):
            return True
        axis += spare_axes if item is Ellipsis else isinstance(item, slice) or _is_mask_or_array(item)
    return False


def _apply_plain_items(items: Any, sizes: list[int], spare_axes: int) -> tuple[list[int], list[Any]]:
    """The shape that integers, slices and None leave; and each index array, with its actual and its intended axis."""
    kept: list[int] = []
    uses = []
    new_axes = 0
    for item in items:
        taken = spare_axes if item is Ellipsis else _axes_taken(item)
        own, sizes = sizes[:taken], sizes[taken:]
        if item is None:
            own = [1]
            new_axes += 1
        elif isinstance(item, slice):
            own = [len(range(own[0])[item])]
        elif item is not Ellipsis and np.ndim(item) == 0:
            own = []
        elif isinstance(item, np.ndarray) and item.dtype.kind == "i":
            uses.append((item, len(kept) - new_axes, len(kept)))
        kept += own
    return kept + sizes, uses


def check_range(indices: np.ndarray, start: int, stop: int, parameter: str, what: str) -> None:
    if indices.size:
        least, greatest = _extremes(indices)
        if least < start or greatest >= stop:
            culprit = least if least < start else greatest
            raise FatalOperand(IndexError, parameter, f"holds {culprit}, which is out of range for {what}")


def _extremes(values: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest of at least one value."""
    if values.size > 64:
        return values.min().item(), values.max().item()
    few = values.ravel().tolist()  # a NumPy reduction takes microseconds to start
    return min(few), max(few)


def read(tensor: paddle.Tensor, index: Any) -> paddle.Tensor:
    """`tensor[index]` for an advanced index."""
    if (forwards := _through_copy(tensor, index, lambda items: True)) is None:
        return tensor[index]
    axes, index = forwards
    return _flipped(tensor, axes)[index]


def write(tensor: paddle.Tensor, index: Any, value: Any) -> None:
    """`tensor[index] = value` for an advanced index."""
    if (forwards := _through_copy(tensor, index, lambda items: _fills_any_strides(items, value))) is None:
        tensor[index] = value
        return
    axes, index = forwards
    copy = _flipped(tensor, axes)
    copy[index] = value
    tensor[...] = _flipped(copy, axes)


def index_put_(*args: Any, **kwargs: Any) -> Any:
    """Paddle 3.3 looks for the tensor that it returns among the positional arguments, even if there are none."""
    if not args and (keyword := next((name for name in ("x", "input") if name in kwargs), None)):
        args = (kwargs.pop(keyword),)
    return own_paddle.index_put_(*args, **kwargs)


def _flipped(tensor: paddle.Tensor, axes: list[int]) -> paddle.Tensor:
    """A contiguous copy, with these axes reversed."""
    return own_paddle.flip(tensor, axes) if axes else own_methods.clone(tensor)


def _through_copy(
    tensor: paddle.Tensor, index: Any, heeds_strides: Callable[[list[Any]], bool]
) -> tuple[list[int], tuple[Any, ...]] | None:
    """The axes to flip in a copy, and the subscript that selects the same elements of that; None if no copy is needed.

    Beside an index array, Paddle takes a negative stride for a huge positive one. It may also apply the strides of a
    view to its own contiguous copy, which overruns if the view has gaps: 3.2 always, and 3.3 unless `heeds_strides`.
    """
    items = subscript_items(index)
    has_step = any(type(item) is slice and item.step is not None for item in items)
    if not has_step and tensor.is_contiguous():
        return None
    try:
        known = list(map(_read, items))
        if not any(map(_is_mask_or_array, known)):
            return None  # tensors that are numbers give a view
        axes, axis, spare_axes = [], 0, tensor.ndim - sum(map(_axes_taken, known))
        forwards: list[Any] = []
        for item, seen in zip(items, known):
            taken = spare_axes if item is Ellipsis else _axes_taken(seen)
            if type(item) is slice and (run := range(tensor.shape[axis])[item]).step < 0 and len(run) > 1:
                last = tensor.shape[axis] - 1
                forwards.append(slice(last - run[0], last - run[-1] + 1, -run.step))
                axes.append(axis)
            elif axis and taken and _selects_from(seen, tensor.shape[axis : axis + taken]):
                forwards += seen.nonzero()  # Paddle would fill along the first axes, if the mask fits those too
            else:
                forwards.append(item)
            axis += taken
    except MALFORMED:
        return None
    has_gaps = sum(stride * (size - 1) for stride, size in zip(tensor.strides, tensor.shape)) >= math.prod(tensor.shape)
    is_safe = min(tensor.strides, default=0) >= 0 and (not has_gaps or (not IS_OLD and heeds_strides(known)))
    return None if is_safe and not axes else (axes, tuple(forwards))


def _selects_from(item: Any, sizes: list[int]) -> bool:
    """Whether it is a mask of these sizes that selects something."""
    return _is_mask(item) and list(item.shape) == sizes and bool(item.any())


def _fills_any_strides(items: list[Any], value: Any) -> bool:
    """Whether a number is written through a lone mask, which Paddle leaves to `masked_fill_`."""
    return len(items) == 1 and _is_mask(items[0]) and isinstance(value, int | float)


def check_assigned_value(tensor: paddle.Tensor, index: Any, value: Any) -> None:
    """Refuse a number that C++ fails to convert, and an empty value that Paddle would broadcast."""
    if isinstance(value, paddle.Tensor | np.ndarray):
        if 0 in value.shape:
            _check_empty_value(tensor, index)
    elif not _converts(value, tensor):
        read(tensor.detach(), index)  # Paddle rejects a bad subscript first
        if isinstance(value, complex):
            raise FatalOperand(TypeError, "value", "is complex, but the tensor that it is assigned to is not")
        raise FatalOperand(OverflowError, "value", "is too large to convert to a float")


def _converts(number: Any, tensor: paddle.Tensor) -> bool:
    if type(number) is complex:
        return tensor.dtype in (paddle.bool, paddle.complex64, paddle.complex128)
    return type(number) is not int or abs(number) <= sys.float_info.max or tensor.dtype == paddle.bool


def _check_empty_value(tensor: paddle.Tensor, index: Any) -> None:
    """Paddle broadcasts an empty value from memory that it does not own, except by an index array."""
    has_array = any(item is not True and _is_mask_or_array(_read(item)) for item in subscript_items(index))
    if not has_array and 0 not in tensor.detach()[index].shape:
        raise FatalOperand(ValueError, "value", "is empty, but the elements that it is assigned to are not")


def _read(item: Any) -> Any:
    return values_of(item) if isinstance(item, _ARRAYS) else item


def _is_mask(item: Any) -> bool:
    return item is True or (isinstance(item, np.ndarray) and item.dtype.kind == "b")


def _is_mask_or_array(item: Any) -> bool:
    return _is_mask(item) or (isinstance(item, np.ndarray) and item.ndim > 0)


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.ndim if item.dtype.kind == "b" else 1
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1
