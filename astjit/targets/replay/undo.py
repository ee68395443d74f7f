"""Undo what a run has changed so far, so that an exit leaves no trace."""

from collections.abc import Callable
from functools import partial
from math import prod
from operator import index
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_watch
from astjit.bridge.paddle_tensors import bump_inplace_version, memory_of
from astjit.ops.registry import EACH
from astjit.signals import raise_if_interruption

_LEAST_PART = 256  # elements that a part counts as, for the step that holds it


class Exit(Exception):
    """The run has left the recorded paths."""


class Log(list[Any]):
    """What one native call has overwritten."""

    is_silent = False  # its writes leave the tensors' versions alone


_EMPTY = Log()


class Journal:
    """The steps that would undo one run of a graph, which adds to them before each effect."""

    __slots__ = ("_committed", "_log", "_room", "_saved", "_steps", "_written")

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._saved: set[int] = set()
        self._room: dict[int, int] = {}  # how many more elements of a tensor may be saved in parts
        self._log = _EMPTY  # of the last native call
        self._written: list[paddle.Tensor] = []  # once for each write in the earlier logs
        self._committed = False

    def save_random_state(self) -> None:
        self._steps.append(partial(_rewind, paddle_watch.draws_so_far(), paddle.get_rng_state()))

    def save_stop_gradient(self, tensor: paddle.Tensor) -> None:
        self._steps.append(partial(setattr, tensor, "stop_gradient", tensor.stop_gradient))

    def save_contents(self, tensor: Any) -> None:
        """Back up a whole tensor or array. Steps are undone last to first, so only its first write needs that."""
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
        """Back up `tensor[subscript]`, which may be a row of a large cache. Parts never outgrow the whole."""
        if id(tensor) in self._saved:
            return
        if found := _part_of(tensor, subscript):
            subscript, part = found
            self._spend(tensor, part.size)
            if self._room[id(tensor)] > 0:
                self.save_stop_gradient(tensor)
                self._steps.append(partial(_restore_part, tensor, subscript, part.copy()))
                return
        self.save_contents(tensor)

    def log(self, *tensors: paddle.Tensor) -> Log:
        """A list in which a native call notes what it overwrites in these tensors. Logs never outgrow the whole."""
        for old, _, _, tensor in _entries(self._log):
            self._spend(tensor, len(old) // tensor.element_size())
        self._count_last_log()
        for tensor in tensors:
            if self._room.get(id(tensor), 1) <= 0:
                self.save_contents(tensor)
        self._log = Log()
        if not self._saved.issuperset(map(id, tensors)):
            self._steps.append(partial(_restore_logged, self._log))
        return self._log

    def _count_last_log(self) -> None:
        if self._log.is_silent:
            paddle_watch.report_writes(self._log[3::4])
        else:
            self._written += self._log[3::4]

    def _spend(self, tensor: paddle.Tensor, count: int) -> None:
        self._room[id(tensor)] = self._room.get(id(tensor), prod(tensor.shape)) - max(count, _LEAST_PART)

    def commit(self) -> None:
        """Note a write that was not backed up, as nothing after it is expected to fail."""
        self._committed = True

    def undo(self, cause: BaseException) -> None:
        """Undo the run. Raise `cause` if it is an interrupt, or if an eager run would now repeat a write."""
        if self._committed:
            raise cause
        self._log, self._written = _EMPTY, []
        while self._steps:
            self._steps.pop()()
        raise_if_interruption(cause)

    def close(self) -> None:
        """Count the logged writes in their tensors' versions. That waits until now, as it cannot be undone."""
        self._count_last_log()
        for tensor in self._written:
            bump_inplace_version(tensor)


def _rewind(draws: dict[int, int], state: object) -> None:
    """Restore the random stream, unless another thread has drawn and would be given its numbers a second time."""
    if not paddle_watch.others_have_drawn(draws):
        paddle.set_rng_state(state)


def _has_history(tensor: paddle.Tensor) -> bool:
    return paddle.is_grad_enabled() and not tensor.stop_gradient and not tensor.is_leaf


def _part_of(tensor: Any, subscript: tuple[Any, ...]) -> tuple[Any, np.ndarray] | None:
    """The subscript as NumPy takes it, and what it selects. None unless Paddle is sure to select the same elements."""
    if not isinstance(tensor, paddle.Tensor) or _has_history(tensor) or (memory := memory_of(tensor)) is None:
        return None
    try:
        items = tuple(_as_numpy_takes_it(item, axis, memory.shape) for axis, item in enumerate(subscript))
        return items, memory[items]
    except (IndexError, TypeError, ValueError):
        return None


def _as_numpy_takes_it(item: Any, axis: int, shape: tuple[int, ...]) -> Any:
    if type(item) is str and item == EACH:
        return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    if type(item) is int or item is Ellipsis:
        return item
    if type(item) is slice and (item.step is None or index(item.step) > 0):
        return slice(*(bound if bound is None else index(bound) for bound in (item.start, item.stop, item.step)))
    if isinstance(item, paddle.Tensor | list) and (array := np.array(item)).dtype.kind == "i":
        return array
    raise TypeError


def _entries(log: list[Any]) -> list[tuple[bytes, bytes, bytes, paddle.Tensor]]:
    """Each write in a log, as `astjit.targets.cpu.updates.with_log` describes it."""
    return list(zip(log[::4], log[1::4], log[2::4], log[3::4]))


def _restore_logged(log: list[Any]) -> None:
    for old, distances, place, tensor in reversed(_entries(log)):
        offset, *numbers = np.frombuffer(place, "int64")
        positions = np.array([offset])
        for size, stride in zip(numbers[::2], numbers[1::2]):
            positions = np.add.outer(positions, np.arange(size) * stride).ravel()
        if positions.size and (memory := memory_of(tensor)) is not None:
            positions = positions + np.frombuffer(distances or bytes(8), "int64")
            memory.reshape(-1)[positions] = np.frombuffer(old, memory.dtype)


def _restore_part(tensor: paddle.Tensor, subscript: tuple[Any, ...], contents: np.ndarray) -> None:
    memory = memory_of(tensor)
    assert memory is not None
    memory[subscript] = contents


def _restore(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    tensor.detach().copy_(contents, False)


def _restore_with_history(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    """Restore a tensor so that its gradient goes past the write, which autograd cannot forget."""
    with paddle.enable_grad():
        tensor[...] = contents
