"""Blends, sorting and suppression as Paddle calls. Each function takes the result's shape and dtype first."""

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from astjit.bridge.paddle_api import original
from astjit.bridge.paddle_api import own_paddle as paddle

Shape = Sequence[int]


def _by_point(taps: Tensor) -> Tensor:
    """Taps on the axes [table, point, tap, 1]."""
    return taps.transpose([1, 2, 0, 3]).flatten(2).unsqueeze(3)


def _places(index: Tensor, tables: Shape) -> Tensor:
    """For each channel of each tap, its row in tables that have a row of zeros at their end."""
    rows = _by_point(index).astype("int64").flatten(1, 2)
    rows = paddle.where((rows >= 0) & (rows < tables[1]), rows, paddle.full_like(rows, tables[1]))
    return rows.tile([1, 1, tables[2]])


def _picked(tables: Tensor, index: Tensor) -> Tensor:
    padded = paddle.concat([tables, paddle.zeros([tables.shape[0], 1, tables.shape[2]], tables.dtype)], 1)
    rows = paddle.take_along_axis(padded, _places(index, tables.shape), 1, broadcast=False)
    return rows.reshape([*index.shape[1:3], -1, tables.shape[2]])


def _blend(shape: Shape, dtype: str, tables: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (_picked(tables, index) * _by_point(weights)).sum(2).reshape(shape)


def _table_grad(shape: Shape, dtype: str, dy: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    shares = (dy.unsqueeze(2) * _by_point(weights)).flatten(1, 2)
    padded = paddle.zeros([shape[0], shape[1] + 1, shape[2]], dtype)
    return paddle.put_along_axis(padded, _places(index, shape), shares, 1, "add")[:, :-1]


def _weight_grad(shape: Shape, dtype: str, tables: Tensor, index: Tensor, dy: Tensor) -> Tensor:
    dots = (_picked(tables, index) * dy.unsqueeze(2)).sum(3)
    return dots.reshape([*shape[1:3], shape[0], shape[3]]).transpose([2, 0, 1, 3])


def _listed(rows: int, which: Tensor, *lists: Tensor) -> list[Tensor]:
    """The taps of an `outer_blend` as those of a `blend` of all its tables in one."""
    down, shares = (each.unsqueeze([2, 4]) for each in lists[:2])
    across, weights = (each.unsqueeze([1, 3]) for each in lists[2:])
    index = down + across + which.reshape([-1, 1, 1, 1, 1]) * rows
    index = paddle.where((down >= 0) & (across >= 0), index, paddle.full_like(index, -1))
    return [each.flatten(3).flatten(0, 2).unsqueeze([0, 1]) for each in (index, shares * weights)]


def _outer_blend(shape: Shape, dtype: str, tables: Tensor, *taps: Tensor) -> Tensor:
    return _blend(shape, dtype, tables.flatten(0, 1).unsqueeze(0), *_listed(tables.shape[1], *taps))


def _outer_grad(shape: Shape, dtype: str, dy: Tensor, *taps: Tensor) -> Tensor:
    whole = [1, shape[0] * shape[1], shape[2]]
    return _table_grad(whole, dtype, dy.flatten(0, 1).unsqueeze(0), *_listed(shape[1], *taps)).reshape(shape)


def _order(shape: Shape, dtype: str, x: Tensor, descending: bool, method: str) -> Tensor:
    if method.endswith("sort"):
        return paddle.argsort(x.detach(), -1, descending, method == "stable_sort")
    return paddle.topk(x.detach(), shape[-1], -1, descending, method == "top")[1]


def _suppress(shape: Shape, dtype: str, boxes: Tensor, scores: Tensor, **settings: Any) -> Tensor:
    kernel: Any = original("_C_ops.multiclass_nms3")
    limits = settings["least_score"], settings["candidates"], shape[1], settings["most_overlap"], settings["normalized"]
    result = paddle.full(shape, -1, dtype)
    for image in range(shape[0]):
        rows, index, _ = kernel(boxes[image, None], scores[image, None], None, *limits, 1.0, settings["background"])
        if count := rows.shape[0]:
            result[image, :count] = rows[:, 0].astype(dtype) * boxes.shape[1] + index[:, 0].astype(dtype)
    return result


LOOKUPS: dict[str, Callable[..., Tensor]] = {
    "blend": _blend,
    "blend_table_grad": _table_grad,
    "blend_weight_grad": _weight_grad,
    "outer_blend": _outer_blend,
    "outer_blend_grad": _outer_grad,
    "order": _order,
    "suppress": _suppress,
}
