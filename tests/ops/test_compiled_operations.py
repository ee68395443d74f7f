"""Every operation, compiled whole, against eager over several calls: results, written operands, random stream."""

import numpy as np
import paddle
import pytest
from operation_recipes import CASES, arguments, function_named, tensors_in

import astjit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def call(function, args):
    return function(*args)


def observe(runner, name, recipe, seed):
    args = arguments(recipe, seed)
    paddle.seed(seed)
    results = tensors_in(runner(function_named(name), args))
    if "empty" in name.split(".")[-1].split("_") and name != "paddle.is_empty":
        results = [paddle.zeros_like(result) for result in results]
    if name == "_C_ops.batch_norm":
        results = results[:3]  # the others are scratch space for the gradient
    return [*results, *tensors_in(args), paddle.rand([1])]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_operation_compiles_to_what_eager_does(name, recipe):
    compiled = astjit.compile(call, full_graph=True)
    for seed in range(3):
        actual, expected = observe(compiled, name, recipe, seed), observe(call, name, recipe, seed)
        assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected]
        for got, wanted in zip(actual, expected):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=2e-5, atol=1e-6)
