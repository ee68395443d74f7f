"""The arithmetic of an optimizer's step, in primitives.

All that can exit, and all that is read of more than one element, goes first and yields scalars. What follows is
elementwise and cannot exit, so its writes need no undoing.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from astjit.bridge.paddle_optimizers import Group, Member, Rule
from astjit.ir.graph import ScalarType, TensorType, Value
from astjit.ops.builder import BUILDER, check
from astjit.ops.scalars import Scalar, compute, single
from astjit.ops.tensors import Tensor, elementwise
from astjit.passes.lower import build_update
from astjit.targets import cpu

_LARGEST_FLOAT32 = 3.4e38


def compile_update(groups: tuple[Group, ...]) -> Callable[..., Any]:
    """Compile a function of the learning rate and each member's inputs. If that gives None, it has written nothing."""
    return cpu.load(cpu.cached(_plan_update, groups))


def _plan_update(groups: tuple[Group, ...]) -> cpu.Program:
    """The program reports no steps, so no signal's handler runs between its writes."""
    inputs = [Value(ScalarType(float), 0.5)]
    for group in groups:
        for member in group.members:
            counts = [math.prod(shape) for shape in group.rule.shapes(member.shape)]
            inputs += [Value(TensorType("float32", (count,))) for count in counts]
    return cpu.compile_program(build_update(inputs, partial(_update, groups), "update"), reports=False)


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
    """Whether eager's clipping changes `.grad` itself."""
    return member.is_clipped and group.clip[0] == "global norm" and bool(member.shape)


def _update(groups: tuple[Group, ...], rate: Scalar, *tensors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    remaining, prepared = iter(tensors), []
    for group in groups:
        inputs = [list(islice(remaining, 2 + len(group.rule.accumulators))) for _ in group.members]
        scales = _clipping_scales(group, [gradient for _, gradient, *_ in inputs])
        for member, own, scale in zip(group.members, inputs, scales):
            own_rate = rate * member.rate_factor
            prepared.append((group, member, own, scale, own_rate, _scalars(group.rule, own_rate, own[2:])))
    for group, member, (weight, gradient, *state), scale, own_rate, numbers in prepared:
        if member.is_clipped and group.clip[0] == "value":
            gradient = elementwise("minimum", elementwise("maximum", gradient, group.clip[1]), group.clip[2])
        elif member.is_clipped:
            unclipped, gradient = gradient, gradient * scale
            if _clips_in_place(group, member):
                yield unclipped, gradient
        if member.l1:
            gradient += ((weight > 0).cast("float32") - (weight < 0).cast("float32")) * member.l1
        if member.l2:
            gradient += weight * member.l2
        decayed = weight - weight * (own_rate * member.decay) if member.decay else weight
        for old, new in _writes(group.rule, decayed, gradient, *state, *numbers):
            yield weight if old is decayed else old, new


def _scalars(rule: Rule, rate: Scalar, state: list[Tensor]) -> tuple[Any, ...]:
    """The numbers that `_writes` takes after the accumulators."""
    if not rule.betas:
        return (rate,)
    first, second = (1 - _number(power) for power in state[:2])
    correction = compute("sqrt", second)
    return rate * correction / first, rule.epsilon * correction


def _writes(rule: Rule, weight: Tensor, gradient: Tensor, *operands: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each input that the rule updates, and what replaces it."""
    if rule.betas:
        power1, power2, moment1, moment2, *largest, rate, epsilon = operands
        beta1, beta2 = map(single, rule.betas)
        mean = moment1 * beta1 + gradient * (1 - beta1)
        square = moment2 * beta2 + gradient * (1 - beta2) * gradient
        yield from ((power1, power1 * beta1), (power2, power2 * beta2), (moment1, mean), (moment2, square))
        if largest:
            square = elementwise("maximum", square, largest[0])
            yield largest[0], square
        direction = mean / (square.apply("sqrt") + epsilon)
    elif rule.momentum is not None:
        velocity, rate = operands
        new = velocity * rule.momentum + gradient
        yield velocity, new
        direction = gradient + new * rule.momentum if rule.is_nesterov else new
    else:
        direction, (rate,) = gradient, operands
    yield weight, weight - direction * rate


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
