"""Frozen weights in the forms that routines read fastest, made once and again whenever a weight changes.

A packed form is one more input of a native function, so new weights need no new code. It belongs to its weight: all
variants share it, and it is freed with the weight.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import paddle

from astjit import worker
from astjit.bridge import paddle_tensors, paddle_watch
from astjit.bridge.paddle_tensors import inplace_version
from astjit.ir.graph import TensorType, Value

Function = Callable[..., Any]
# A function and its arguments after the weight's array. It gives the packed array, or None if the weight is unfit.
Recipe = tuple[Any, ...]

_SAMPLES = 16


class Frozen:
    """The inputs of a graph that are frozen, and the packed forms of them that compiling it has asked for."""

    def __init__(self, weights: Collection[Value] = ()) -> None:
        self.weights = weights
        self.forms: dict[tuple[Value, Recipe], Value] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self.weights and value.tensor.is_static

    def packed(self, weight: Value, shape: tuple[int, ...], *recipe: Any) -> Value:
        return self.forms.setdefault((weight, recipe), Value(TensorType(weight.tensor.dtype, shape)))


class FrozenFunction:
    """A native function of `inputs`. `compile_with` makes one that takes the packed forms after them."""

    def __init__(self, inputs: list[Value], weights: set[Value], compile_with: Callable[[Frozen], Function]) -> None:
        self._inputs = inputs
        self._weights = weights
        self._compile_with = compile_with
        self._compile(without=set())
        paddle_watch.watch_writes(_forget_between)

    def _compile(self, without: set[Value]) -> None:
        frozen = Frozen(self._weights - without)
        function = self._compile_with(frozen)
        self._current = function, [(self._inputs.index(weight), recipe) for weight, recipe in frozen.forms]
        self._weights = self._weights - without

    def run(self, *arguments: Any) -> Any:
        function, needs = self._current
        forms = [_packed(arguments[at], recipe) for at, recipe in needs]
        if type(None) not in map(type, forms):
            return function(*arguments, *forms)
        worker.run(self._compile, {self._inputs[at] for (at, _), form in zip(needs, forms) if form is None})
        return self.run(*arguments)


class _Packs:
    """The packed forms of one weight, and how to tell that they are out of date."""

    __slots__ = ("end", "forms", "memory", "reference", "samples", "start", "state")

    def __init__(self, weight: paddle.Tensor) -> None:
        self.forms: dict[Recipe, paddle.Tensor | None] = {}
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


def _packed(weight: paddle.Tensor, recipe: Recipe) -> paddle.Tensor | None:
    packs = _packs.get(id(weight))
    if packs is None or packs.state != packs.state_of(weight):
        packs = _packs[id(weight)] = _Packs(weight)
    if recipe not in packs.forms:
        pack, *arguments = recipe
        array = pack(weight.numpy(), *arguments)
        packs.forms[recipe] = None if array is None else paddle_tensors.tensor_over(array)
    return packs.forms[recipe]


def _forget_between(start: int, end: int) -> None:
    for key, packs in list(_packs.items()):
        if start < packs.end and packs.start < end:
            _packs.pop(key, None)


def forget_packed_weights() -> None:
    _packs.clear()
