"""Programs that mix NumPy and Paddle, compiled whole."""

import warnings
from dataclasses import replace

import numpy as np
import paddle
import pytest
from agreement import recordings, variants

import astjit
from astjit.bridge.paddle_tensors import tensor_from_numpy
from astjit.compiler import pipeline


@pytest.fixture
def placements(monkeypatch):
    """For each graph that is compiled, the calls that are left to Python."""
    left = []

    def place(graph, settings):
        placement = original(graph, replace(settings, however_small=True))
        left.append([node.op for node in placement.graph.nodes() if node.op.startswith(("numpy", "nd", "operator"))])
        return placement

    original = pipeline.place
    monkeypatch.setattr(pipeline, "place", place)
    return left


def test_array_arithmetic_between_tensors_is_one_native_call(placements):
    def normalise(x):
        a = (x * 2).numpy()
        a = np.clip(a - a.mean(), 0, None)[:, None] / np.sqrt(a.var() + 1)
        return paddle.to_tensor(a.astype(np.float64)) + a.shape[0]

    compiled = astjit.compile(normalise, full_graph=True)
    for size in (5, 5, 5, 7, 9, 11):
        x = paddle.rand([size])
        np.testing.assert_allclose(compiled(x).numpy(), normalise(x).numpy(), rtol=1e-5)
    assert placements and not any(placements)


def test_what_escapes_is_numpys_own_and_views_share_memory(placements):
    def parts(x, offset):
        a = x.numpy() + offset
        return a, a[1:], a.sum(), np.sort(a) * 2

    compiled = astjit.compile(parts, full_graph=True)
    offset = np.arange(4.0)
    for _ in range(4):
        offset += 1
        x = paddle.rand([4])
        results = compiled(x, offset)
        for got, wanted in zip(results, parts(x, offset)):
            assert type(got) is type(wanted) and got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted)
        assert np.shares_memory(results[0], results[1]) and results[0].flags.writeable
    assert placements == [["operator.getitem", "numpy.sort"]]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "bool", "uint8"])
def test_the_quick_conversion_is_to_tensor(dtype):
    base = np.arange(12).reshape(3, 4).astype(dtype)
    for array in (base, base.T, base[::-1, ::2], base[:0], base[1, 1], np.array(base[1, 1])):
        got, wanted = tensor_from_numpy(array), paddle.to_tensor(array)
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
        assert got.stop_gradient and got.is_contiguous() and got.inplace_version == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [([0.0, 1.0], "divide by zero"), ([3e38, 1.0], "overflow"), ([-1.0, 1.0], "invalid value"), ([np.nan, 1.0], None)],
)
def test_warnings_are_numpys(placements, values, message):
    def risky(x):
        a = x.numpy()
        return paddle.to_tensor(np.minimum(np.log(a * 2), 5))

    compiled = astjit.compile(risky)
    for _ in range(3):
        compiled(paddle.to_tensor([1.0, 2.0]))
    assert placements == [[]]
    outcomes = []
    for function in (compiled, risky):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append(function(paddle.to_tensor(values)).numpy())
        assert [message in str(each.message) for each in caught] == ([True] if message else [])
    np.testing.assert_allclose(*outcomes, rtol=1e-6)


def test_an_infinite_mask_keeps_the_graph():
    @astjit.compile(full_graph=True)
    def masked(x, mask):
        return paddle.to_tensor(np.exp(x.numpy() * 2 + mask))

    for _ in range(100):
        assert masked(paddle.zeros([2]), np.array([0, -np.inf], "float32")).tolist() == [1, 0]
    assert recordings(masked) < 10 and any(variant.executable for variant in variants(masked))
