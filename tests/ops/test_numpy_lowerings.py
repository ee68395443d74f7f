"""Each NumPy lowering gives what NumPy gives, and exits wherever NumPy would warn or raise."""

import lowering_cases as cases
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lowering_arrays import CALLS, DTYPES, arguments, in_numpy, primitives_of
from primitive_reference import evaluate

from astjit.ops import OPS


def assert_same(outcome, wanted):
    for got, expected in zip(outcome[1:], wanted, strict=True):
        expected = np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=1e-4 if got.dtype == "float32" else 1e-9, atol=1e-5)


@pytest.mark.parametrize("call", CALLS)
def test_ordinary_values_are_computed_by_primitives(call):
    graph, _ = primitives_of(call, arguments(0, ["float64", "float32"], 3, 4, 0))
    assert cases.calls_left(graph) == []
    inputs = arguments(1, ["float64", "float32"], 4, 5, 0)
    assert_same(evaluate(graph, *inputs.values()), in_numpy(call, inputs))


@pytest.mark.parametrize("call", CALLS)
@settings(max_examples=settings().max_examples // 6)
@given(seed=st.integers(0, 2**16), dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)))
def test_any_dtypes_and_values_give_what_numpy_gives_or_exit(call, seed, dtypes):
    recorded = arguments(seed, dtypes, 3, 4, 0)
    if in_numpy(call, recorded) is None:
        return
    graph, _ = primitives_of(call, recorded)
    for edges in range(0 if cases.calls_left(graph) else 4):
        inputs = arguments(seed + 1, dtypes, 2 + edges, 5 - edges, edges)
        outcome, wanted = evaluate(graph, *inputs.values()), in_numpy(call, inputs)
        assert outcome is None or wanted is not None, "NumPy warns or raises"
        if outcome is not None:
            assert_same(outcome, wanted)


def test_every_lowering_is_among_the_calls():
    used = set().union(*(primitives_of(call, arguments(0, DTYPES, 3, 4, 0))[1] for call in CALLS))
    others = {"absolute", "invert", "remainder", "true_divide"}  # second names of one function
    borders = {"Tensor.numpy", "paddle.to_tensor"}
    unused = {name for name, op in OPS.items() if op.on_arrays and op.on_arrays.name not in used}
    writes = {name for name in unused if name.startswith("changed.")}  # statements, which have tests of their own
    assert unused - writes == borders | {f"numpy.{name}" for name in others}
