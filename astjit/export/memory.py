"""Views and in-place writes, for a program whose values are immutable.

A write gives the tensor that owns the memory a new value, and each view of it is taken again. To carry a write through
views back to the owner, the same views are taken of the owner's element numbers, which tells where the elements lie.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle

from astjit.bridge.callees import function_of
from astjit.bridge.paddle_static import Program, Static, share_memory
from astjit.export import static_calls
from astjit.export.numbers import dtype_of, size_of, static_dtype, typed
from astjit.export.refusals import refusal
from astjit.ir.graph import Node, ScalarType, Value, map_values


@dataclass(frozen=True)
class View:
    """A result that may share memory with `base`."""

    base: Value
    node: Node
    take: Callable[[Static], Static]  # the same view of another tensor


@dataclass
class Memory:
    """What each Value stands for at one point of the program."""

    program: Program
    terms: dict[Value, Any] = field(default_factory=dict)
    views: dict[Value, View] = field(default_factory=dict)
    arrays: list[np.ndarray] = field(default_factory=list)  # constants made since the last branch, and so writable
    conditions: list[Static] = field(default_factory=list)  # expected since the last branch, and not yet enforced

    def copy(self) -> "Memory":
        return replace(self, terms=dict(self.terms), views=dict(self.views), arrays=[], conditions=[])

    def enforced(self, value: Static) -> Static:
        """The same value, computed in a way that raises if one of the conditions is false.

        ONNX has no assertion, but every runtime refuses to gather from beyond a tensor's end.
        """
        if not self.conditions:
            return value
        holds = functools.reduce(paddle.logical_and, self.conditions)
        self.conditions = []
        place = typed(paddle.logical_not(holds), "int64").reshape([1])
        one = typed(paddle.gather(paddle.ones([1], "int64"), place).reshape([]), static_dtype(value))
        return paddle.logical_and(value, one) if static_dtype(value) == "bool" else value * one

    def owns(self, term: Any) -> bool:
        """Whether the term is an array that may be written while the program is built."""
        return isinstance(term, np.ndarray) and any(np.may_share_memory(term, array) for array in self.arrays)

    def owner(self, value: Value) -> Value:
        while self._is_view(value):
            value = self.views[value].base
        return value

    def rebind(self, owner: Value, term: Static) -> None:
        """Give a tensor a new value, and take each of its views again."""
        self.terms[owner] = term
        for value, view in self.views.items():
            if view.base is owner and self._is_view(value):
                self.rebind(value, view.take(term))

    def write(self, target: Value, update: Static, old_owner: Static, index: Any = ...) -> None:
        """`target[index] = update`"""
        chain = []
        while self._is_view(target):
            chain.append(self.views[target])
            target = chain[-1].base
        moves = [view for view in reversed(chain) if not static_calls.is_cast(view.node)]
        if moves or index is not ...:
            places = paddle.arange(paddle.numel(old_owner), dtype="int64").reshape(_sizes(old_owner))
            for view in moves:
                if dtype_of(view.base) != dtype_of(view.node.results[0]):
                    problem = "a tensor is written through this view of another dtype"
                    raise refusal(view.node.location, problem, "write to a `clone()` of the view")
                places = view.take(places)
            places = places if index is ... else static_calls.subscript(places, index)
            if 0 in places.shape:  # which neither Paddle Inference nor ONNX Runtime can scatter to
                return
            update = _scattered(old_owner, places, update)
        else:
            update = _shaped_like(old_owner, update)
        self.rebind(target, update)

    def _is_view(self, value: Value) -> bool:
        """Whether the value shares its base's memory. Strides decide that, so Paddle is tried on stand-ins."""
        if value not in self.views:
            return False
        view = self.views[value]
        with self.program.eagerly():
            try:
                base = self._stand_in(view.base)
                return share_memory(self._view_of(base, value), base)
            except (IndexError, RuntimeError, ValueError):  # sizes from different examples met
                return True

    def _stand_in(self, value: Value) -> Any:
        if isinstance(value.type, ScalarType):
            return value.example
        if value in self.views:
            return self._view_of(self._stand_in(self.views[value].base), value)
        return paddle.zeros([max(size, 1) for size in value.tensor.example_shape], value.tensor.dtype)

    def _view_of(self, base: paddle.Tensor, value: Value) -> Any:
        view = self.views[value]
        given = (view.node.args, view.node.kwargs)
        args, kwargs = map_values(lambda each: base if each is view.base else self._stand_in(each), given)
        result = function_of(view.node)(*args, **kwargs)
        return result[view.node.results.index(value)] if isinstance(result, list | tuple) else result


def _sizes(x: Static) -> list[Any]:
    return [size_of(x, axis) for axis in range(x.ndim)]


def _shaped_like(x: Static, update: Static) -> Static:
    if update.ndim > x.ndim:  # the extra axes have size 1
        update = update.reshape(_sizes(update)[update.ndim - x.ndim :])
    is_alike = list(update.shape) == list(x.shape) and -1 not in x.shape
    return update if is_alike or not x.ndim else paddle.expand(update, _sizes(x))


def _scattered(x: Static, places: Static, update: Static) -> Static:
    dtype = static_dtype(x)
    working = dtype if dtype in ("float32", "float64", "int32", "int64") else "float64"  # the rest have no kernel
    updates = _shaped_like(places, typed(update, working))
    flat = paddle.scatter(*(each.reshape([-1]) for each in (typed(x, working), places, updates)))
    return typed(flat.reshape(_sizes(x)), dtype)
