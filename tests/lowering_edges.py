"""Holds a lowered call and its backward pass, as native code, to eager at special values.

A run may exit, since eager then decides. Where it does not, NaN and each infinity must be where eager has them.
"""

import itertools
import zlib
from dataclasses import replace
from functools import cached_property

import lowering_cases as cases
import numpy as np
import paddle
from native_graphs import run
from primitive_reference import evaluate

from astjit.autograd import differentiate
from astjit.ir.graph import Block
from astjit.ops.definitions.differentiation import ABSENT, PLACEHOLDERS, SEED
from astjit.passes.outputs import separate_outputs
from astjit.passes.simplify import simplify
from astjit.targets.cpu.loading import compile_native

KINKS = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0, 6.0, 20.0, -20.0, 100.0, -100.0]
NOT_FINITE = [np.inf, -np.inf, np.nan]
EXTREME = {"float32": [1e30, -1e30, 1e-30, -1e-30, 1e-40], "float64": [1e200, -1e200, 1e-200, 1e-310, 800.0, -800.0]}
ODD_SEEDS = [0.0, np.inf, -np.inf, np.nan]


def is_float(given):
    return isinstance(given, np.ndarray) and given.dtype.kind == "f"


def spoiled(array, values, how, rng):
    """With some of the values in one place, in one row, in half of the places, or one of them everywhere."""
    array = array.copy()
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    if how == "one":
        rows[rng.integers(len(rows)), rng.integers(rows.shape[1])] = rng.choice(values)
    elif how == "row":
        rows[rng.integers(len(rows))] = rng.choice(values)
    elif how == "half":
        rows[...] = np.where(rng.random(rows.shape) < 0.5, rng.choice(values, rows.shape), rows)
    elif how == "all":
        rows[...] = rng.choice(values)
    return array


def difference(got, wanted, noise):
    """The first place where they differ by more than rounding. NaN and each infinity equal only themselves."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} in place of {wanted.dtype}{list(wanted.shape)}"
    if not is_float(got):
        agree = got == wanted
    else:
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        agree = np.isclose(got, wanted, rtol=10 * noise, atol=noise * max(1, largest), equal_nan=True)
    if agree.all():
        return None
    at = tuple(np.argwhere(~agree)[0].tolist())
    return f"{got[at]} in place of {wanted[at]} at {at}"


class Joint:
    """A call and its backward pass as one graph of primitives, which takes the results' gradients last."""

    is_native = True  # or else the reference evaluator runs it, which takes no time to compile

    def __init__(self, expression, dtype, trained=None, sizes=cases.RECORDED_SIZES):
        self.expression, self.dtype, self.sizes = expression, dtype, sizes
        arguments = cases.draw(expression, sizes, dtype, 0)
        self.floats = [name for name, given in arguments.items() if is_float(given)]
        self.trained = self.floats if trained is None else trained
        tensors = cases.as_tensors(arguments, self.trained).items()
        recorded = cases.Recording(
            expression, {n: cases.track(x, False) if n in cases.INPUTS else x for n, x in tensors}
        )
        self.seed_shapes = [(real.shape, real.numpy().dtype) for real in recorded.reals if not real.stop_gradient]
        graph = differentiate.with_backward(recorded.graph) if self.seed_shapes else recorded.graph
        graph = cases.lowered(graph)
        self.is_lowered = set(cases.calls_left(graph)) <= set(PLACEHOLDERS)
        absent = {node.result for node in graph.nodes() if node.op == ABSENT}
        self.has_gradient = [value not in absent for value in graph.body.end.values[len(recorded.reals) :]]
        seeds = [node.result for node in graph.nodes() if node.op == SEED]
        nodes = [node for node in graph.nodes() if node.op not in PLACEHOLDERS]
        end = replace(graph.body.end, values=tuple(x for x in graph.body.end.values if x not in absent))
        self.graph = replace(graph, inputs=[*graph.inputs, *seeds], body=Block(nodes, end))
        if self.is_lowered:
            simplify(self.graph)

    @cached_property
    def native(self):
        separate_outputs(self.graph)
        return compile_native(self.graph)

    def eager(self, arguments, seeds):
        tensors = cases.as_tensors(arguments, self.trained)
        results = cases.eager(self.expression, tensors)
        found = {f"result {at}": result.numpy() for at, result in enumerate(results)}
        if seeds:
            paddle.autograd.backward([y for y in results if not y.stop_gradient], list(map(paddle.to_tensor, seeds)))
            gradients = {name: tensors[name].grad for name in self.trained}
            assert self.has_gradient == [g is not None for g in gradients.values()], "other gradients are None"
            found |= {f"gradient of {name}": g.numpy() for name, g in gradients.items() if g is not None}
        return found

    def differences(self, arguments, seeds):
        """None if the run exits."""
        inputs = [*(given for name, given in arguments.items() if name in cases.INPUTS), *seeds]
        outcome = run(self.native, *inputs) if self.is_native else evaluate(self.graph, *inputs)
        if outcome is None:
            return None
        pairs = zip(outcome[1:], self.eager(arguments, seeds).items(), strict=True)
        # In either precision, the gradient of Paddle's average pooling has a factor in float32.
        noise = 2e-5 if self.dtype == "float32" else 1e-7 if "avg_pool" in self.expression else 1e-10
        return [(what, fault) for got, (what, wanted) in pairs if (fault := difference(got, wanted, noise))]

    def trials(self, rounds, without=()):
        """Each gives a description, the arguments, and the gradients of the results."""
        rng = np.random.default_rng(zlib.crc32(self.expression.encode()))
        kinds = {"kinks": KINKS, "zeros": [0.0, -0.0], "not finite": NOT_FINITE, "extreme": EXTREME[self.dtype]}
        for seed, kind, how in itertools.product(range(rounds), kinds, ("one", "row", "half", "all")):
            if kind in without:
                continue
            arguments = cases.draw(self.expression, self.sizes, self.dtype, seed)
            if "count" in arguments:  # which decides the shapes of results
                arguments |= cases.draw("count", self.sizes, self.dtype, 0)
            chosen = [name for name in self.floats if rng.random() < 0.6] or self.floats
            if kind == "extreme":  # what a sum of several products overflows to depends on its order
                chosen = [str(rng.choice(chosen))]
            arguments |= {name: spoiled(arguments[name], kinds[kind], how, rng) for name in chosen}
            seeds = [np.asarray(rng.uniform(-1.5, 1.5, shape), dtype) for shape, dtype in self.seed_shapes]
            trial = f"round {seed}, {kind} in {how} of {chosen}"
            yield trial, arguments, seeds
            if seeds:
                odd = [0.0] if kind == "extreme" else ODD_SEEDS
                seeds = [spoiled(seed, odd, rng.choice(["one", "half", "all"]), rng) for seed in seeds]
                yield f"{trial}, odd seeds", arguments, seeds
