"""The pure forms of operations that write in place: each gives the new values of what is written."""

import functools
from collections.abc import Callable
from typing import Any

from astjit.ops.arguments import shaped_like
from astjit.ops.builder import DECOMPOSITIONS, check, decomposes
from astjit.ops.definitions.arithmetic import through_double
from astjit.ops.definitions.indexing import Run, expand_subscript, run_of
from astjit.ops.gradients import variable
from astjit.ops.registry import TABLE
from astjit.ops.scalars import example, same
from astjit.ops.tensors import Tensor, concat, full, iota, select, with_gradient

PURE = "pure."


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.cast(like.dtype)
    return full((), through_double(value, like.dtype), like.dtype)


@decomposes(f"{PURE}Tensor.fill_")
def fill(x: Tensor, value: Any) -> Tensor:
    check(not isinstance(value, Tensor))
    return _as_tensor(value, x).broadcast(x.shape)


@decomposes(f"{PURE}Tensor.zero_")
def zero(x: Tensor) -> Tensor:
    return fill(x, 0)


@decomposes(f"{PURE}operator.setitem")
def setitem(x: Tensor, subscript: Any, value: Any) -> Tensor:
    value = _as_tensor(value, x)
    if isinstance(subscript, Tensor) and subscript.dtype == "bool":
        check(value.ndim == 0 and subscript.ndim <= x.ndim and not value.needs_grad)  # as in `masked_fill`
        for axis in range(subscript.ndim):
            subscript = subscript.resized(axis, x.shape[axis])
        return select(subscript.reshape([*subscript.shape, *[1] * (x.ndim - subscript.ndim)]), value, x)
    items = expand_subscript(subscript, x.ndim)
    check(not any(item is None or isinstance(item, Tensor) for item in items))
    runs = [run_of(item, size) for item, size in zip(items, x.shape)]
    if any(example(run.length) == 0 for run in runs):
        check(any(run.length == 0 for run in runs) and value.ndim == 0)
        return _instead_of(value, x)
    value = value.broadcast([run.length for run in runs if not run.is_integer])
    value = value.reshape([run.length for run in runs])
    result = _overwritten(x, runs, value)
    return _instead_of(x, value) if result is value else result


def _instead_of(lost: Tensor, kept: Tensor) -> Tensor:
    """`kept`, with a gradient of zeros for `lost`. An optimizer would skip a weight that had None."""
    if not lost.requires_grad:
        return kept
    return with_gradient(variable(kept), (kept, lambda g: g), (lost, lambda g: full(lost.shape, 0, lost.dtype)))


def _overwritten(x: Tensor, runs: list[Run], value: Tensor, axis: int = 0) -> Tensor:
    if axis == len(runs):
        return value
    run, size = runs[axis], x.shape[axis]
    inner = _overwritten(x.slice(axis, run.start, run.length, run.step), runs, value, axis + 1)
    if run.step == 1 and same(run.length, size):
        return inner
    if run.step == 1 and all(isinstance(number, int) for number in (run.start, run.length, size)):
        end = run.start + run.length
        spans = ((0, run.start), (end, size - end))
        before, after = ([x.slice(axis, start, length)] if length else [] for start, length in spans)
        return concat([*before, inner, *after], axis)
    offset = iota([size]) - run.start
    if run.is_integer:
        return select(offset.eq(0).along(axis, x.ndim), inner, x)
    source = offset // run.step
    is_written = (source * run.step).eq(offset) & (source >= 0) & (source < run.length)
    return select(is_written.along(axis, x.ndim), inner.take(select(is_written, source, 0), axis), x)


def _keeping_shape(twin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In place, broadcasting cannot make the first operand grow."""

    @functools.wraps(twin)
    def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return shaped_like(twin(x, *args, **kwargs), x)

    return in_place


def register_twins() -> None:
    """`x.add_(y)` writes what `x.add(y)` gives."""
    decomposes(f"{PURE}F.batch_norm")(DECOMPOSITIONS["F.batch_norm"])
    for name in TABLE:
        stem = name.partition(".")[2].removesuffix("_")
        twin = DECOMPOSITIONS.get(f"paddle.{stem}") or DECOMPOSITIONS.get(f"F.{stem}")
        if name.endswith("_") and TABLE[name].writes and twin:
            decomposes(PURE + name)(_keeping_shape(twin))
