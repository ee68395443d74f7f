"""The lanes beyond the end of a row never reach a result, and never make a run exit."""

from dataclasses import replace

import numpy as np
import pytest
from native_graphs import CPUS, Sketch, can_run, check

from astjit.targets.cpu.llvm import target

LENGTHS = [7, 9, 20, 35]  # each leaves a tail at every width


@pytest.fixture(params=[False, True], ids=["zeros", "poison"])
def poisons(request):
    return request.param


@pytest.fixture(params=CPUS.values(), ids=CPUS, autouse=True)
def cpu(request, poisons):
    if not can_run(request.param):
        pytest.skip("this CPU lacks the features")
    with target.targeting(replace(request.param, poisons=poisons)):
        yield


def check_rows(build, dtype):
    """`build(sketch, a, b)` gives values from two positive arrays, at fixed lengths and at one known at run time."""
    sketch, results, inputs = Sketch(), [], [LENGTHS[-1]]
    random = np.random.default_rng(0)
    for length in [sketch.scalar(), *LENGTHS]:
        results += build(sketch, sketch.tensor(3, length, dtype=dtype), sketch.tensor(3, length, dtype=dtype))
        inputs += list(random.uniform(1, 3, (2, 3, length if length in LENGTHS else inputs[0])).astype(dtype))
    assert check(sketch.returns(*results), inputs, tolerance=1e-4) is not None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["div", "mod"])
def test_zero_over_zero_enters_no_reduction(op, dtype):
    def build(sketch, a, b):
        quotient = getattr(sketch, op)(a, b)
        folds = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax")
        return [sketch.reduce(fold, quotient, 1) for fold in folds]

    check_rows(build, dtype)


def test_a_logarithm_of_zero_enters_no_sum_or_scan():
    def build(sketch, a, b):
        entropy = sketch.mul(a, sketch.log(sketch.div(a, b)))
        return [sketch.reduce("reduce_sum", entropy, 1), sketch.view("cumsum", entropy, a.type.shape, axis=0)]

    check_rows(build, "float32")


def test_an_idle_divisor_of_zero_is_no_exit():
    check_rows(lambda sketch, a, b: [sketch.reduce("reduce_sum", sketch.floordiv(a, b), 1), sketch.mod(a, b)], "int32")


@pytest.mark.parametrize("op", ["div", "mod"])
def test_zero_over_zero_is_masked_where_the_mask_is_a_constant(op):
    sketch, results = Sketch(), []
    for length in (4, 8, 16):
        a, b = sketch.tensor(length), sketch.tensor(length)
        is_kept = sketch.lt(sketch.node("iota", "int32", [length], axis=0), length // 2)
        quotient = getattr(sketch, op)(sketch.select(is_kept, a, 0.0), sketch.select(is_kept, b, 0.0))
        results.append(sketch.reduce("reduce_sum", sketch.select(is_kept, quotient, 0.0), 0))
    check(sketch.returns(*results), [np.full(value.type.shape, 3, "float32") for value in sketch.graph.inputs])
