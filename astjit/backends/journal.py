"""What a run has changed so far, so that an exit leaves no trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle


class Exit(Exception):
    """The run has left the recorded paths."""


class Journal:
    """Made afresh for each run of a graph that has effects."""

    __slots__ = ("_committed", "_saved", "_steps")

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._saved: set[int] = set()
        self._committed = False

    def save_random_state(self) -> None:
        self._steps.append(partial(paddle.set_rng_state, paddle.get_rng_state()))

    def save_stop_gradient(self, tensor: paddle.Tensor) -> None:
        self._steps.append(partial(setattr, tensor, "stop_gradient", tensor.stop_gradient))

    def save_contents(self, tensor: Any) -> None:
        """Steps are undone last to first, so only the first write to a tensor needs a copy."""
        if id(tensor) in self._saved:
            return
        self._saved.add(id(tensor))
        if isinstance(tensor, np.ndarray):
            self._steps.append(partial(np.copyto, tensor, tensor.copy()))
        elif paddle.is_grad_enabled() and not tensor.stop_gradient and not tensor.is_leaf:
            self._steps.append(partial(_restore_with_history, tensor, tensor.clone()))
        else:
            self.save_stop_gradient(tensor)
            self._steps.append(partial(_restore, tensor, tensor.detach().clone()))

    def commit(self) -> None:
        """Nothing further on is expected to fail, so writes from here on are not backed up."""
        self._committed = True

    def undo(self, cause: BaseException) -> None:
        """Undo the run. Raise `cause` if it is an interrupt, or if an eager run would now repeat a write."""
        if self._committed:
            raise cause
        while self._steps:
            self._steps.pop()()
        if not isinstance(cause, Exception):
            raise cause


def _restore(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    tensor.detach().copy_(contents, False)


def _restore_with_history(tensor: paddle.Tensor, contents: paddle.Tensor) -> None:
    """Autograd cannot forget a write, but overwriting the whole tensor routes its gradient past that write."""
    with paddle.enable_grad():
        tensor[...] = contents
