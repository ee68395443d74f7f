"""Subscripts of tensors. Paddle checks integers and masks, but reads and writes wherever an index array points."""

from typing import Any

import numpy as np
import paddle

from astjit.runtime.operands.refusal import Refusal, extremes, values_of

_ARRAYS = (paddle.Tensor, np.ndarray, list, tuple, range)


def check_subscript(tensor: paddle.Tensor, index: Any, parameter: str = "index") -> None:
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        if isinstance(item, _ARRAYS):
            break
    else:
        return

    items = [_read(item) for item in items]
    shape = tensor.shape
    spare_axes = len(shape) - sum(map(_axes_taken, items))
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if spare_axes < 0 or any(array.size == 0 for array in arrays):
        return  # Paddle raises, or touches nothing
    axis = 0
    for item in items:
        if isinstance(item, np.ndarray) and item.dtype.kind == "i":
            check_range(item, -shape[axis], shape[axis], parameter, f"axis {axis} of size {shape[axis]}")
        axis += spare_axes if item is Ellipsis else _axes_taken(item)


def check_range(indices: np.ndarray, start: int, stop: int, parameter: str, what: str) -> None:
    if indices.size:
        least, greatest = extremes(indices)
        if least < start or greatest >= stop:
            culprit = least if least < start else greatest
            raise Refusal(IndexError, parameter, f"holds {culprit}, which is out of range for {what}")


def check_assigned_value(tensor: paddle.Tensor, index: Any, value: Any) -> None:
    """Paddle broadcasts an empty value from memory that it does not own."""
    is_empty = isinstance(value, paddle.Tensor | np.ndarray) and 0 in value.shape
    if is_empty and 0 not in tensor.detach()[index].shape:
        raise Refusal(ValueError, "value", "is empty, but the elements that it is assigned to are not")


def _read(item: Any) -> Any:
    return values_of(item) if isinstance(item, _ARRAYS) else item


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.ndim if item.dtype.kind == "b" else 1
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1
