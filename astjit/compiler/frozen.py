"""Frozen weights in the forms that routines read fastest, made once and again whenever a weight changes.

A packed form is one more input of a native function, so new weights need no new code. It belongs to its weight: all
variants share it, and it is freed with the weight.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_tensors, paddle_watch
from astjit.bridge.paddle_tensors import inplace_version
from astjit.ir.dtypes import Layout
from astjit.targets import cpu

_SAMPLES = 16


def with_packed_weights(function: Callable[..., Any], needs: Sequence[tuple[int, Layout]]) -> Callable[..., Any]:
    """A function of a graph's own inputs, for the code of a program that also takes these packed forms of them."""
    paddle_watch.watch_writes(_forget_between)
    return lambda *arguments: function(*arguments, *[_packed(arguments[at], layout) for at, layout in needs])


class _Packs:
    """The packed forms of one weight, and how to tell that they are out of date."""

    __slots__ = ("end", "forms", "memory", "reference", "samples", "start", "state")

    def __init__(self, weight: paddle.Tensor) -> None:
        self.forms: dict[Layout, paddle.Tensor] = {}
        self.reference = weakref.ref(weight, partial(_packs.pop, id(weight)))
        self.memory = paddle_tensors.twin_of(weight)  # held, so that no other contents come to lie at this address
        self.start = weight.data_ptr()
        self.end = self.start + weight.size * weight.element_size()
        # Writes by C++ alone, as through `out=`, replace the whole tensor, so a few elements show them.
        elements = paddle_tensors.memory_of(self.memory)
        self.samples = np.empty(0) if elements is None else elements.reshape(-1)[:: elements.size // _SAMPLES | 1]
        self.state = self.state_of(weight)

    def state_of(self, weight: paddle.Tensor) -> tuple[int, int, bytes]:
        return inplace_version(weight), weight.data_ptr(), self.samples.tobytes()


_packs: dict[int, _Packs] = {}  # by the weight's id


def _packed(weight: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    packs = _packs.get(id(weight))
    if packs is None or packs.state != packs.state_of(weight):
        packs = _packs[id(weight)] = _Packs(weight)
    if layout not in packs.forms:
        packs.forms[layout] = paddle_tensors.tensor_over(cpu.pack(paddle_tensors.array_over(weight), layout))
    return packs.forms[layout]


def _forget_between(start: int, end: int) -> None:
    for key, packs in list(_packs.items()):
        if start < packs.end and packs.start < end:
            _packs.pop(key, None)


def forget_packed_weights() -> None:
    _packs.clear()
