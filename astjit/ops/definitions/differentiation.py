"""Gradients as operations: `paddle.grad`, and the backward pass of a whole segment."""

import math
from typing import Any

from astjit.ops.builder import check
from astjit.ops.effects import GRAD
from astjit.ops.gradients import gradients
from astjit.ops.registry import Kind, define, operation
from astjit.ops.tensors import Tensor, emit, full

BACKWARD = "astjit.backward"  # (outputs, inputs): the gradients of the inputs
# These stand in the joint graph for an output's gradient, and for a gradient that is None.
PLACEHOLDERS = SEED, ABSENT = "seed", "absent"
define(SEED, fallible=True)  # which keeps one that nothing reads
define(ABSENT, fallible=True)


@operation(BACKWARD, fallible=True)
def _backward(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    seeds = [emit(SEED, [], output.dtype, output.shape, number=number) for number, output in enumerate(outputs)]
    for seed in seeds:
        seed.requires_grad = True
    found = gradients(outputs, seeds, inputs)
    results = [emit(ABSENT, [], x.dtype, x.shape) if g is None else g for x, g in zip(inputs, found)]
    for result in results:
        result.requires_grad = True  # as declared, although a constant does not
    return results


@operation(GRAD, kind=Kind.AUTOGRAD, fallible=True, calls=math.inf)
def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Any = None,
) -> list[Tensor]:
    """This sees no further back than the segment's inputs, and so holds only while `opaque_inputs` have no history."""
    check(only_inputs and not no_grad_vars)
    outputs, inputs = _listed(outputs), _listed(inputs)
    given = [None] * len(outputs) if grad_outputs is None else _listed(grad_outputs)
    seeds = [_seed_for(output, seed) for output, seed in zip(outputs, given, strict=True)]
    return [g for g in gradients(outputs, seeds, inputs) if g is not None]


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, tuple | list) else [tensors]


def _seed_for(output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return full(output.shape, 1, output.dtype)
    check(given.dtype == output.dtype and given.ndim == output.ndim)
    for axis, size in enumerate(output.shape):
        given = given.resized(axis, size)
    return given
