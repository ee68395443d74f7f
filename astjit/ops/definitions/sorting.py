"""Sorting, searching, counting and selecting by value."""

import math
from typing import Any

from astjit.ir.graph import Node
from astjit.ir.rewrite import count_elements
from astjit.ops.arguments import Numeric, axis_of
from astjit.ops.builder import check, is_old_paddle
from astjit.ops.registry import after, declare, operation
from astjit.ops.scalars import Size
from astjit.ops.tensors import Tensor, emit

_COMPARING = 3  # what Paddle takes for a comparison, in simple passes


def _sorting(node: Node) -> float:
    return _COMPARING * count_elements(node.operands[:1]) * math.log2(1 + count_elements(node.results[:1]))


_ORDERING = {"sized_by": after(1), "extra_work": _sorting}


def _first_in_order(x: Tensor, axis: Any, count: Size | None, descending: bool, method: str) -> tuple[Tensor, Tensor]:
    """So many elements along an axis, or all, and their positions."""
    axis = axis_of(axis, x.ndim)
    rows = x.detach().move(axis, x.ndim - 1)
    check(count is None or 0 < count <= x.shape[axis], "it takes no elements, or more than there are")
    check(x.shape[axis] < 2**31 and (not is_old_paddle() or x.size > 0), "its operand is too long, or empty")
    count = x.shape[axis] if count is None else count
    order = emit("order", [rows], "int64", [*rows.shape[:-1], count], descending=descending, method=method)
    positions = order.move(x.ndim - 1, axis)
    return x.gather(positions, axis), positions


@operation("_C_ops.argsort", extra_work=_sorting)
def sort_both(x: Numeric, axis: int = -1, descending: bool = False, stable: bool = False) -> tuple[Tensor, Tensor]:
    return _first_in_order(x, axis, None, descending, "stable_sort" if stable else "sort")


@operation("paddle.sort", **_ORDERING)
def sort(x: Numeric, axis: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return sort_both(x, axis, descending, stable)[0]


@operation("paddle.argsort", **_ORDERING)
def argsort(x: Numeric, axis: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return sort_both(x, axis, descending, stable)[1]


@operation("paddle.topk", **_ORDERING)
def topk(
    x: Numeric, k: Size, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _first_in_order(x, -1 if axis is None else axis, k, largest, "top" if sorted else "unsorted_top")


declare("paddle", "bucketize msort searchsorted")
declare("paddle", "kthvalue median mode nanmedian", sized_by=after(1))
declare("paddle", "nanquantile quantile", fallible=True, sized_by=(2, "axis", "dim"))
declare("paddle", "histogram histogram_bin_edges histogramdd", fallible=True, sized_by=(1, "bins"))
declare("paddle", "argwhere masked_select nonzero unique unique_consecutive", sized_by_values=True)
declare("paddle", "bincount", sized_by_values=True, fallible=True)
declare("_legacy_C_ops", "argsort")
