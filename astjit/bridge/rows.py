"""Reading a tensor's rows in turn, so that Paddle's backward pass does not fill a whole tensor for each."""

from collections.abc import Sequence

import paddle

from astjit.bridge.paddle_api import own_paddle

_GROWTH = 16


class Rows:
    """The slices of a tensor along an axis.

    Those that one `unbind` gives share one backward pass over the tensor. They are taken in runs that grow for as long
    as the reader goes on to a neighbour, so a reader of a few rows does not pay for all.
    """

    def __init__(self, tensor: paddle.Tensor, axis: int) -> None:
        self._tensor = tensor
        self._axis = axis
        self._positions = range(tensor.shape[axis])
        self._run = range(0)
        self._rows: Sequence[paddle.Tensor] = ()

    def __getitem__(self, index: int) -> paddle.Tensor:
        index, run = self._positions[index], self._run
        if index not in run:
            count = _GROWTH * max(len(run), 1) if index in (run.stop, run.start - 1) else 1
            start = max(index + 1 - count, 0) if index == run.start - 1 else index
            self._run = run = self._positions[start : max(start + count * (start == index), index + 1)]
            part = self._tensor[(*[slice(None)] * self._axis, slice(run.start, run.stop))]
            self._rows = own_paddle.unbind(part, self._axis)
        return self._rows[index - run.start]
