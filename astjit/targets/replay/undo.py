"""What a run has changed so far, so that an exit leaves no trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from operator import index
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_watch
from astjit.bridge.paddle_tensors import memory_of
from astjit.signals import raise_if_interruption

_LEAST_PART = 256  # elements that a part counts as, for the step that holds it


class Exit(Exception):
    """The run has left the recorded paths."""


class Journal:
    """Made afresh for each run of a graph that has effects."""

    __slots__ = ("_committed", "_room", "_saved", "_steps")

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._saved: set[int] = set()
        self._room: dict[int, int] = {}  # how many more elements of a tensor may be saved in parts
        self._committed = False

    def save_random_state(self) -> None:
        self._steps.append(partial(_rewind, paddle_watch.draws_so_far(), paddle.get_rng_state()))

    def save_stop_gradient(self, tensor: paddle.Tensor) -> None:
        self._steps.append(partial(setattr, tensor, "stop_gradient", tensor.stop_gradient))

    def save_contents(self, tensor: Any) -> None:
        """Steps are undone last to first, so only the first write to a tensor needs a copy."""
        if id(tensor) in self._saved:
            return
        self._saved.add(id(tensor))
        if isinstance(tensor, np.ndarray):
            self._steps.append(partial(np.copyto, tensor, tensor.copy()))
        elif _has_history(tensor):
            self._steps.append(partial(_restore_with_history, tensor, tensor.clone()))
        else:
            self.save_stop_gradient(tensor)
            self._steps.append(partial(_restore, tensor, tensor.detach().clone()))

    def save_part(self, tensor: Any, subscript: tuple[Any, ...]) -> None:
        """Before a write to `tensor[subscript]`, which may be a row of a large cache. Parts never outgrow the whole."""
        if id(tensor) in self._saved:
            return
        if found := _part_of(tensor, subscript):
            subscript, part = found
            self._room[id(tensor)] = self._room.get(id(tensor), prod(tensor.shape)) - max(part.size, _LEAST_PART)
            if self._room[id(tensor)] > 0:
                self.save_stop_gradient(tensor)
                self._steps.append(partial(_restore_part, tensor, subscript, part.copy()))
                return
        self.save_contents(tensor)

    def commit(self) -> None:
        """Nothing further on is expected to fail, so writes from here on are not backed up."""
        self._committed = True

    def undo(self, cause: BaseException) -> None:
        """Undo the run. Raise `cause` if it is an interrupt, or if an eager run would now repeat a write."""
        if self._committed:
            raise cause
        while self._steps:
            self._steps.pop()()
        raise_if_interruption(cause)


def _rewind(draws: dict[int, int], state: object) -> None:
    """Another thread would be given its numbers a second time. Then the order of the draws is anyone's guess anyway."""
    if not paddle_watch.others_have_drawn(draws):
        paddle.set_rng_state(state)


def _has_history(tensor: paddle.Tensor) -> bool:
    return paddle.is_grad_enabled() and not tensor.stop_gradient and not tensor.is_leaf


def _part_of(tensor: Any, subscript: tuple[Any, ...]) -> tuple[Any, np.ndarray] | None:
    """The subscript as NumPy takes it, and what it selects. None unless Paddle is sure to select the same elements."""
    if not isinstance(tensor, paddle.Tensor) or _has_history(tensor) or (memory := memory_of(tensor)) is None:
        return None
    try:
        items = tuple(map(_as_numpy_takes_it, subscript))
        return items, memory[items]
    except (IndexError, TypeError, ValueError):
        return None


def _as_numpy_takes_it(item: Any) -> Any:
    if type(item) is int or item is Ellipsis:
        return item
    if type(item) is slice and (item.step is None or index(item.step) > 0):
        return slice(*(bound if bound is None else index(bound) for bound in (item.start, item.stop, item.step)))
    if isinstance(item, paddle.Tensor | list) and (array := np.array(item)).dtype.kind == "i":
        return array
    raise TypeError


def _restore_part(tensor: paddle.Tensor, subscript: tuple[Any, ...], contents: np.ndarray) -> None:
    memory = memory_of(tensor)
    assert memory is not None
    memory[subscript] = contents


def _restore(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    tensor.detach().copy_(contents, False)


def _restore_with_history(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    """Autograd cannot forget a write, but overwriting the whole tensor routes its gradient past that write."""
    with paddle.enable_grad():
        tensor[...] = contents
