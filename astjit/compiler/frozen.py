"""Frozen weights in the forms that routines read fastest, made once and again whenever a weight changes.

A packed form is one more input of a native function, so new weights need no new code. It belongs to its weight: all
variants share it, and it is freed with the weight.
"""

import math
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

_PLACES, _RUN = 4, 4  # a weight is sampled in a few short runs, as each place is a miss in every cache
_LEAST_COARSE, _COARSE_SAMPLES = 1 << 16, 256  # elements; a smaller weight may well stay in a cache
_WORD = 4  # bytes, of which the elements of a weight have one or two


def with_packed_weights(function: Callable[..., Any], needs: Sequence[tuple[int, Layout]]) -> Callable[..., Any]:
    """A function of a graph's own inputs, for the code of a program that also takes these packed forms of them.

    It exits if a form cannot hold its weight.
    """
    paddle_watch.watch_writes(_forget_between)
    cpu.watch_out_arguments()
    (positions, layouts), caller = zip(*needs), object()

    def run(*arguments: Any) -> Any:
        weights = list(map(arguments.__getitem__, positions))
        key = caller, id(weights[0])  # one function may serve several Layers in turn
        bundle = _bundles.get(key)
        if bundle is None or not bundle.is_current(weights):
            bundle = _bundles[key] = _Bundle(weights, layouts)
        return function(*arguments, *bundle.addresses) if bundle.addresses else None

    return run


def seems_coarse(weight: paddle.Tensor) -> bool:
    """Whether a large matrix seems to come from a checkpoint in bfloat16, by a sample that is not just a few values."""
    count = math.prod(weight.shape)
    if count < _LEAST_COARSE or weight.ndim != 2 or weight.dtype != paddle.float32:
        return False
    if (memory := paddle_tensors.memory_of(weight)) is None:
        return False
    bits = memory.reshape(-1)[count // 2 :][:_COARSE_SAMPLES].view("uint32")
    return not np.bitwise_or.reduce(bits) & 0xFFFF and len(set(bits.tolist())) > _COARSE_SAMPLES // 4


def forms_of(weight: paddle.Tensor) -> tuple[Layout, ...]:
    """Those that a convolution's weight has been packed into. Any other weight has the same form at every size."""
    packs = _packs.get(id(weight))
    return tuple(packs.forms) if packs and weight.ndim == 4 else ()


def are_unfit(inputs: Sequence[Any]) -> bool:
    """Whether a packed form has proved unable to hold one of these."""
    return any(packs.is_unfit for packs in filter(None, map(_packs.get, map(id, inputs))))


class _Seal:
    """How to tell that some weights have changed. It asks all at once, since a decoder has hundreds for each token."""

    __slots__ = ("_places", "_state", "_words")

    def __init__(self, weights: Sequence[paddle.Tensor], samples: np.ndarray) -> None:
        """`samples` are the addresses of words in the weights, whose memory the caller keeps alive."""
        first, last = (int(samples.min()), int(samples.max())) if samples.size else (0, -_WORD)
        first &= -_WORD  # NumPy would copy all of an unaligned array, with whatever lies between the weights
        self._words = paddle_tensors.words_at(first, (last - first) // _WORD + 1)
        self._places = (samples - first) // _WORD
        self._state = self._state_of(weights)

    def _state_of(self, weights: Sequence[paddle.Tensor]) -> tuple[list[int], list[int], bytes]:
        versions, addresses = list(map(inplace_version, weights)), list(map(paddle.Tensor.data_ptr, weights))
        return versions, addresses, self._words.take(self._places).tobytes()

    def is_intact(self, weights: Sequence[paddle.Tensor]) -> bool:
        return self._state_of(weights) == self._state


class _Packs:
    """The packed forms of one weight."""

    __slots__ = ("end", "forms", "is_unfit", "memory", "reference", "samples", "seal", "start")

    def __init__(self, weight: paddle.Tensor) -> None:
        self.forms: dict[Layout, np.ndarray] = {}
        self.is_unfit = False  # for a form that was asked for
        self.reference = weakref.ref(weight, partial(_forget, id(weight)))
        self.memory = paddle_tensors.twin_of(weight)  # held, so that no other contents come to lie at this address
        count, width = math.prod(weight.shape), weight.element_size()
        self.start = weight.data_ptr()
        self.end = self.start + count * width
        # A write through a raw pointer mostly replaces the whole tensor, so a few elements show it.
        runs = np.add.outer(np.arange(1, 2 * _PLACES, 2) * count // (2 * _PLACES + 1), np.arange(_RUN))
        elements = runs[runs < count * weight.is_contiguous()]
        self.samples = np.add.outer(self.start + elements * width, np.arange(0, width, _WORD)).reshape(-1)
        self.seal = _Seal([weight], self.samples)


class _Bundle:
    """The packed forms that one call takes."""

    __slots__ = ("_packs", "_seal", "addresses")

    def __init__(self, weights: list[paddle.Tensor], layouts: Sequence[Layout]) -> None:
        self._packs = list(map(_packs_of, weights))
        self._seal = _Seal(weights, np.concatenate([packs.samples for packs in self._packs]))
        self.addresses: list[int] = []
        for weight, packs, layout in zip(weights, self._packs, layouts):
            if layout not in packs.forms:
                if (form := cpu.pack(paddle_tensors.array_over(weight), layout)) is None:
                    packs.is_unfit = True
                    return
                packs.forms.setdefault(layout, np.ascontiguousarray(form))  # another thread's may be in use by now
        self.addresses = [packs.forms[layout].ctypes.data for packs, layout in zip(self._packs, layouts)]

    def is_current(self, weights: list[paddle.Tensor]) -> bool:
        return list(map(_packs.get, map(id, weights))) == self._packs and self._seal.is_intact(weights)


_packs: dict[int, _Packs] = {}  # by the weight's id
_bundles: dict[tuple[object, int], _Bundle] = {}


def _packs_of(weight: paddle.Tensor) -> _Packs:
    packs = _packs.get(id(weight))
    if packs is None or not packs.seal.is_intact([weight]):
        _forget(id(weight))
        packs = _packs[id(weight)] = _Packs(weight)
    return packs


def _forget(key: int, _reference: object = None) -> None:
    if _packs.pop(key, None):
        _bundles.clear()  # which would keep its memory


def _forget_between(start: int, end: int) -> None:
    for key, packs in list(_packs.items()):
        if start < packs.end and packs.start < end:
            _forget(key)


def forget_packed_weights() -> None:
    _packs.clear()
    _bundles.clear()
