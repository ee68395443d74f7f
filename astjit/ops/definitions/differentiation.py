"""Gradients as operations: `paddle.grad`, and the backward pass of a whole segment."""

import math
from itertools import zip_longest
from typing import Any, Literal

from astjit.ir.graph import leaves_of
from astjit.ops.arguments import tensor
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
def _backward(outputs: Any, inputs: Any) -> list[Tensor]:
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
    retain_graph: Any = None,
    create_graph: bool = False,
    only_inputs: Literal[True] = True,
    allow_unused: bool = False,
    no_grad_vars: Any = None,
) -> list[Tensor]:
    """Differentiate as far back as the segment's inputs, which is right only while they have no history that matters.

    `opaque_inputs` in `astjit.autograd.differentiate` says of which inputs a run must check that.
    """
    check(no_grad_vars is None or not leaves_of(no_grad_vars), "`no_grad_vars` is given")
    outputs, inputs = leaves_of(outputs), leaves_of(inputs)
    pairs = zip_longest(outputs, leaves_of(grad_outputs))
    seeds = [full(y.shape, 1, y.dtype) if seed is None else tensor(seed).shaped(y.shape) for y, seed in pairs]
    check(all(seed.dtype == y.dtype for seed, y in zip(seeds, outputs)), "`grad_outputs` has another dtype")
    return [g for g in gradients(outputs, seeds, inputs) if g is not None]
