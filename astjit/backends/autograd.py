"""A native forward and backward as an ordinary part of eager autograd.

A `PyLayer` cannot serve: Paddle frees its context after one backward, and crashes on the next even under
`retain_graph=True`. So the output is joined to the inputs by a few of Paddle's own operations on dummy numbers, whose
hooks swap in the real gradients:

    input --------> tap -+
    small inputs -> tap -+-> concat -> square -> view = output

A tap is a view of one input, or a concatenation of several, which costs less than a node and a hook for each.
Paddle then does the bookkeeping. Squaring saves its operand, so it can raise for a tensor changed in place.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from astjit.graph import paddle_internals, paddle_tensors
from astjit.graph.bundles import SMALL
from astjit.graph.ir import Value
from astjit.graph.paddle_tensors import add_gradient_hook, concat, inplace_version, lend_contents, view_shape

Function = Callable[..., Any]

# Autograd casts a gradient to the dtype that its tensor had, so the dummies have that of the output.
_DUMMIES = {name: paddle.to_tensor(np.ones(1, name), place=paddle.CPUPlace()) for name in ("float32", "float64")}


@dataclass(eq=False)
class Differentiated:
    """Called like a native function. The positions are those of `astjit.graph.differentiate.Split`."""

    forward: Function
    dtype: str  # of the differentiable output
    output_count: int
    output_position: int
    output_is_read: bool
    read_inputs: list[int]
    reached_inputs: list[int]
    inputs: Sequence[Value]
    # Each of these compiles its function when it is first asked for.
    native_backward: Callable[[], Function]  # gives the gradient of each tap
    paddle_backward: Callable[[], Function]  # takes the output's gradient and every input
    paddle_forward: Callable[[], Function]
    stays_in_paddle: bool = False
    native_backward_runs: int = 0

    def __call__(self, *inputs: Any) -> Sequence[Any] | None:
        if self.stays_in_paddle:  # as after `create_graph`, whose backward would have to run the forward again
            return self.paddle_forward()(*inputs)
        if any(inputs[at].stop_gradient for at in self.reached_inputs):  # the graph itself has set the flag
            return self.paddle_forward()(*inputs)
        results = self.forward(*inputs)
        return results and self.joined(inputs, results)

    @cached_property
    def bundles(self) -> list[list[int]]:
        """The positions of the inputs that share each tap."""
        alike: dict[object, list[int]] = {}
        for position in self.reached_inputs:
            kind = self.inputs[position].tensor
            is_small = kind.is_static and kind.shape and 0 < math.prod(kind.example_shape) <= SMALL
            alike.setdefault((kind.dtype, kind.shape[1:]) if is_small else position, []).append(position)
        return list(alike.values())

    def bundled(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each tap, from those of the reached inputs."""
        at = dict(zip(self.reached_inputs, gradients)).__getitem__
        return [concat(list(map(at, bundle)), 0) if len(bundle) > 1 else at(bundle[0]) for bundle in self.bundles]

    def joined(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """What the forward gave, less what it saved, and with a history for the differentiable output."""
        outputs = list(results[: 1 + self.output_count])
        at = 1 + self.output_position
        outputs[at] = _Call(self).attach(outputs[at], inputs, results[1 + self.output_count :])
        return outputs


def stand_in(thing: Any) -> Any:
    """What to keep of an input: its memory and its history as they are now.

    The input itself may be written into with the output, which would close a cycle that no collector sees.
    """
    if type(thing) is not Tensor:  # a parameter, or a number
        return thing
    if thing.stop_gradient:
        return thing.detach()
    if thing.is_leaf:
        return thing
    alias = paddle_tensors.reshape(thing, thing.shape)
    lend_contents(thing, alias)  # or it might be a copy, which misses changes
    return alias


class _Saved:
    """What a backward needs, and the state that it was in."""

    __slots__ = ("addresses", "inputs", "output", "tensors", "values", "versions")

    def __init__(self, inputs: Sequence[Any], values: Sequence[Any], output: Tensor | None) -> None:
        self.inputs = inputs
        self.values = values
        self.output = output
        self.tensors = [value for value in inputs if isinstance(value, Tensor)]
        self.versions = list(map(inplace_version, self.tensors))
        self.addresses = list(map(Tensor.data_ptr, self.tensors))

    def changed(self, property_of: Callable[[Tensor], int], before: list[int]) -> set[int]:
        """The positions of the inputs whose version or address is not what it was."""
        now = list(map(property_of, self.tensors))
        if now == before:
            return set()
        culprits = {id(tensor) for tensor, new, old in zip(self.tensors, now, before) if new != old}
        return {position for position, value in enumerate(self.inputs) if id(value) in culprits}

    def is_stale(self, read_inputs: Sequence[int]) -> bool:
        """Whether a tensor that the backward reads has been changed in place."""
        if self.output is not None and inplace_version(self.output):
            return True
        return not self.changed(inplace_version, self.versions).isdisjoint(read_inputs)


class _Call:
    """One run of the forward. Hooks own it for as long as the output lives, so it lets go of what was saved."""

    def __init__(self, segment: Differentiated) -> None:
        self.segment = segment
        self.saved: _Saved | None = None
        self.seed: Tensor | None = None  # the output's gradient, between two hooks
        self.gradients: dict[int, Tensor] = {}  # by the number of the tap, until that takes it

    def attach(self, output: Tensor, inputs: Sequence[Any], values: Sequence[Any]) -> Tensor:
        taps, dummy = [], _DUMMIES[self.segment.dtype]
        for number, bundle in enumerate(self.segment.bundles):
            first = inputs[bundle[0]]
            tap = concat([inputs[at] for at in bundle], 0) if len(bundle) > 1 else view_shape(first, first.shape)
            add_gradient_hook(tap, partial(self.gradients.pop, number))  # the dummy that arrives is `pop`'s default
            lend_contents(dummy, tap)
            taps.append(tap)
        joined = concat(taps, 0)
        add_gradient_hook(joined, self.on_joined)
        self.dummy = joined.detach()

        self.saved = _Saved(list(map(stand_in, inputs)), values, output if self.segment.output_is_read else None)
        joint = paddle_tensors.square(joined)
        add_gradient_hook(joint, self.on_output)
        lend_contents(output, joint)
        self.shape, self.dtype = output.shape, output.dtype
        view = view_shape(joint, self.shape)  # so that the caller's hooks run before `on_output`
        add_gradient_hook(view, self.on_view)
        return view

    def on_view(self, gradient: Tensor | None) -> Tensor | None:
        """A `PyLayer` further on may give no gradient, on which a view's backward crashes.

        Paddle answers these zeros with the RuntimeError that most of its own operations raise there.
        """
        return paddle.zeros(self.shape, self.dtype) if gradient is None or not gradient._is_initialized() else None

    def on_output(self, gradient: Tensor) -> Tensor:
        self.seed = gradient
        if not self.saved or self.saved.is_stale(self.segment.read_inputs):
            paddle_tensors.bump_inplace_version(self.dummy)
        return self.dummy

    def on_joined(self, dummy: Tensor) -> None:
        """The dummy has been through the square's backward, which leaves a history under `create_graph`."""
        seed, saved, self.seed = self.seed, self.saved, None
        assert seed is not None and saved
        if paddle_internals.frees_graph(sys._getframe(1)):
            self.saved = None
        self.gradients.update(enumerate(self.backward(seed, saved, create_graph=dummy.grad_fn is not None)))

    def backward(self, seed: Tensor, saved: _Saved, create_graph: bool) -> Sequence[Any]:
        segment = self.segment
        read = [saved.inputs[at] for at in segment.read_inputs]
        is_as_compiled = seed.shape == self.shape and (seed.dtype is self.dtype or seed.dtype == self.dtype)
        is_as_compiled &= saved.changed(Tensor.data_ptr, saved.addresses).isdisjoint(segment.read_inputs)
        operands = (seed, *read, *saved.values, *[saved.output] * segment.output_is_read)
        if is_as_compiled and not create_graph and (results := segment.native_backward()(*operands)):
            segment.native_backward_runs += 1
            return results[1:]

        segment.stays_in_paddle |= create_graph
        if saved.changed(inplace_version, saved.versions):
            raise RuntimeError("a tensor needed for this gradient has been modified by an in-place operation")
        with paddle.set_grad_enabled(create_graph):
            results = segment.paddle_backward()(seed, *saved.inputs)
            if results is None:
                raise RuntimeError("a tensor needed for this gradient has changed its shape or dtype")
            copies = [gradient.clone() for gradient in results[1:]]  # autograd adds to a gradient in place
            return segment.bundled(copies)
