"""The arithmetic of a step, in primitives.

All that can exit, and all that is read of more than one element, goes first and yields scalars. What follows is
elementwise, and reads an old value only on the way to the one that replaces it, so it can be done in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from astjit.ir.graph import ScalarType, TensorType, Value
from astjit.ops.builder import BUILDER, check
from astjit.ops.scalars import Scalar, compute, single
from astjit.ops.tensors import Tensor, elementwise
from astjit.passes.lower import build
from astjit.targets.cpu.loading import compile_native

_LARGEST_FLOAT32 = 3.4e38

Writes = Iterator[tuple[Tensor, Tensor]]  # an input, and what replaces it


class Member(NamedTuple):
    """One parameter. Its inputs are itself, its gradient and its accumulators."""

    shape: tuple[int, ...]
    rate_factor: float
    is_clipped: bool
    l1: float
    l2: float
    decay: float  # AdamW's, which bypasses the moments


class Descent(NamedTuple):
    accumulators: tuple[str, ...] = ()

    def prepare(self, rate: Scalar, *state: Tensor) -> tuple[Any, ...]:
        return (rate,)

    def apply(self, weight: Tensor, gradient: Tensor, *operands: Any) -> Writes:
        (rate,) = operands
        yield weight, weight - gradient * rate


class Momentum(NamedTuple):
    momentum: float
    is_nesterov: bool
    accumulators: tuple[str, ...] = ("velocity",)

    def prepare(self, rate: Scalar, *state: Tensor) -> tuple[Any, ...]:
        return (rate,)

    def apply(self, weight: Tensor, gradient: Tensor, *operands: Any) -> Writes:
        velocity, rate = operands
        new = velocity * self.momentum + gradient
        yield velocity, new
        yield weight, weight - (gradient + new * self.momentum if self.is_nesterov else new) * rate


class Adam(NamedTuple):
    beta1: float
    beta2: float
    epsilon: float
    accumulators: tuple[str, ...]  # the powers of the betas, the two moments, and for AMSGrad the second's maximum

    def prepare(self, rate: Scalar, *state: Tensor) -> tuple[Any, ...]:
        first, second = (1 - _number(power) for power in state[:2])
        correction = compute("sqrt", second)
        return rate * correction / first, self.epsilon * correction

    def apply(self, weight: Tensor, gradient: Tensor, *operands: Any) -> Writes:
        power1, power2, moment1, moment2, *largest, rate, epsilon = operands
        beta1, beta2 = single(self.beta1), single(self.beta2)
        mean = moment1 * beta1 + gradient * (1 - beta1)
        square = moment2 * beta2 + gradient * (1 - beta2) * gradient
        yield from ((power1, power1 * beta1), (power2, power2 * beta2), (moment1, mean), (moment2, square))
        if largest:
            square = elementwise("maximum", square, largest[0])
            yield largest[0], square
        yield weight, weight - mean / (square.apply("sqrt") + epsilon) * rate


class Group(NamedTuple):
    """A rule's `prepare` gives the scalars that its `apply` takes after the accumulators."""

    rule: Descent | Momentum | Adam
    clip: tuple[Any, ...]  # (), ("value", least, most), ("norm", most) or ("global norm", most)
    members: tuple[Member, ...]


def compile_update(groups: tuple[Group, ...]) -> Callable[..., Any]:
    """The function takes the learning rate and each member's inputs. If it gives None, it has written nothing."""
    inputs = [Value(ScalarType(float), 0.5)]
    for group in groups:
        for member in group.members:
            counts = [math.prod(shape) for shape in shapes_of(member.shape, group.rule.accumulators)]
            inputs += [Value(TensorType("float32", (count,))) for count in counts]
    overwritten: list[Value] = []
    graph = build(inputs, partial(_update, groups, overwritten), "update")
    return compile_native(graph, overwritten)


def changed_gradients(groups: tuple[Group, ...]) -> Iterator[int]:
    """The positions among the members' inputs of the gradients that the update writes."""
    start = 0
    for group in groups:
        width = 2 + len(group.rule.accumulators)
        for number, member in enumerate(group.members if group.clip else ()):
            if _clips_in_place(group, member):
                yield start + number * width + 1
        start += len(group.members) * width


def _clips_in_place(group: Group, member: Member) -> bool:
    """Only here does eager change `.grad` itself."""
    return member.is_clipped and group.clip[0] == "global norm" and bool(member.shape)


def shapes_of(shape: Any, accumulators: tuple[str, ...]) -> list[Any]:
    return [shape, shape, *[[1] if name.startswith("beta") else shape for name in accumulators]]


def _update(groups: tuple[Group, ...], overwritten: list[Value], rate: Scalar, *tensors: Tensor) -> Iterator[Tensor]:
    remaining, prepared = iter(tensors), []
    for group in groups:
        inputs = [list(islice(remaining, 2 + len(group.rule.accumulators))) for _ in group.members]
        scales = _clipping_scales(group, [gradient for _, gradient, *_ in inputs])
        for member, own, scale in zip(group.members, inputs, scales):
            own_rate = rate * member.rate_factor
            prepared.append((group, member, own, scale, own_rate, group.rule.prepare(own_rate, *own[2:])))
    for group, member, (weight, gradient, *state), scale, own_rate, numbers in prepared:
        if member.is_clipped and group.clip[0] == "value":
            gradient = elementwise("minimum", elementwise("maximum", gradient, group.clip[1]), group.clip[2])
        elif member.is_clipped:
            unclipped, gradient = gradient, gradient * scale
            if _clips_in_place(group, member):
                overwritten.append(unclipped.value)
                yield gradient
        if member.l1:
            gradient += ((weight > 0).cast("float32") - (weight < 0).cast("float32")) * member.l1
        if member.l2:
            gradient += weight * member.l2
        decayed = weight - weight * (own_rate * member.decay) if member.decay else weight
        for old, new in group.rule.apply(decayed, gradient, *state, *numbers):
            overwritten.append((weight if old is decayed else old).value)
            yield new


def _clipping_scales(group: Group, gradients: list[Tensor]) -> list[Any]:
    if not group.clip or group.clip[0] == "value":
        return [1.0] * len(gradients)
    kind, most = group.clip
    squares = [_number((x * x).sum([0])) if member.is_clipped else 0.0 for member, x in zip(group.members, gradients)]

    def scale(square: Any) -> Any:
        check(square < _LARGEST_FLOAT32)  # what becomes of infinities and NaNs is left to Paddle
        return most / compute("max", compute("sqrt", square), most)

    return list(map(scale, squares)) if kind == "norm" else [scale(sum(squares))] * len(squares)


def _number(x: Tensor) -> Scalar:
    return BUILDER.get().item(x, 0.5)
