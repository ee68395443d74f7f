"""Results lie in memory as eager's do, so that later views, writes and raw bytes agree."""

import warnings

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, load, ran_natively, variants
from harness import outcome

import astjit


def layout(result):
    if paddle.is_tensor(result):
        return result.is_contiguous(), None if result.is_contiguous() else result.strides
    return result.dtype.str, result.flags.c_contiguous, result.flags.f_contiguous, result.ravel("K").round(3)


VIEWS = ["y.t()", "y.T[1:]", "y[:, 1]", "y[:, :6]", "y[::2]", "y.t().detach()", "y.t().reshape([-1])", "y[1]"]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_returned_view_has_eagers_strides(view, has_gradient):
    function = load(f"def run(x):\n y = paddle.tanh(paddle.exp(x) * 2 + 1).exp() * 3 - x\n return {view}")["run"]
    compiled = astjit.compile(function, full_graph=True)
    for width in (3, 4, 5, 5, 5, 8, 9, 1, 9):
        x = paddle.randn([4096, width + 1])
        x.stop_gradient = not has_gradient
        want, got = function(x), compiled(x)
        assert_same((want, layout(want)), (got, layout(got)))
    assert ran_natively(compiled)


def test_a_returned_view_that_kernels_also_read_splits_nothing():
    def attend(x):
        keys = (paddle.tanh(x) * 2).reshape([8, 2, 4]).transpose([1, 0, 2])
        return paddle.exp(keys * 0.5).sum(1) + 1, keys, keys

    compiled = agree(attend, (x := paddle.randn([8, 8]),))
    _, keys, again = compiled(x)
    assert keys is again and keys.strides == attend(x)[1].strides
    assert [variant.executable.plan.native_calls for variant in variants(compiled)] == [1]


def test_a_view_that_a_loop_carries_has_eagers_strides():
    def turn(x):
        while x.sum() < 1000:
            x = (x * 2 + 1).t()
        return x

    compiled = agree(turn, (x := paddle.ones([4, 4]),))
    assert layout(compiled(x)) == layout(turn(x))


@pytest.mark.parametrize("view", ["x.view([-1])", "x[1:].view([-1])", "paddle.view_as(other=FLAT, x=x)"])
def test_view_raises_for_a_strided_input_as_in_eager(view):
    function = load(f"FLAT = paddle.ones([64])\ndef run(x):\n return paddle.exp({view} * 2) + 1")["run"]
    x = paddle.randn([8, 8])
    compiled = agree(function, (x,))
    assert outcome(function, x.t()) == outcome(compiled, x.t()) == "raised ValueError"


ARRAYS = [
    *("np.exp(a.T) * 2 + 1", "np.exp(a) * 2 + 1", "np.exp(a * 2 + 1)[:, [2, 0, 1]]", "np.zeros_like(np.exp(a).T) + 1"),
    *("(np.exp(a) * 2 + 1).T.astype('float64')", "np.concatenate([np.exp(a.T), np.sin(a.T) + 1])"),
    *("(np.exp(a) * 2 + 1).astype('>f4')", "np.array(np.exp(a) * 100 + 1, '>i8')", "np.exp(a.astype('>f4')) * 2 + 1"),
    "np.full_like(np.exp(a) * 2 + 1, 3, dtype='>f8')",
]


@pytest.mark.parametrize("expression", ARRAYS)
def test_an_array_has_numpys_order_of_axes_and_bytes(expression):
    function = load(f"def run(a):\n return {expression}, np.tanh(np.sin(a) * 2 + 1).sum(0)", np=np)["run"]
    compiled = astjit.compile(function, full_graph=True)
    a = np.random.default_rng(0).integers(0, 3, (128, 128)).astype("float32")
    for given in (a, a.T, a[::-1], a.astype(">f4"), a):
        for _ in range(3):
            assert_same(layout(function(given)[0]), layout(compiled(given)[0]))
    assert ran_natively(compiled)


@pytest.mark.parametrize("size", [4096, 100_000])
def test_an_array_owns_its_memory(size):
    def run(a):
        return np.tanh(np.exp(a * 2 + 1) * 3 - a) + np.sin(a)

    compiled = agree(run, (a := np.ones(size, "float32"),))
    result = compiled(a)
    result.resize(size + 1, refcheck=False)
    assert result.base is None and ran_natively(compiled)


def test_a_written_array_keeps_its_order():
    def run(a):
        b = np.exp(a.T) * 2 + np.sin(a.T)
        b[0] = 1
        b *= 2
        return b

    compiled = agree(run, (a := np.ones((128, 128), "float32"),))
    assert compiled(a).flags.f_contiguous


def test_ascontiguousarray_copies_when_numpy_does():
    def run(a, count):
        part = a[:, :count]
        return np.ascontiguousarray(a), np.ascontiguousarray(part), np.exp(a) * 2 + np.sin(a)

    compiled, a = astjit.compile(run), np.ones((6, 6))
    for given, count in [(a, 8), (a, 7), (a, 6), (a, 6), (a, 3), (a.T, 6), (a[::2], 6), (a, 6)]:
        want, got = ([np.shares_memory(each, a) for each in function(given, count)] for function in (run, compiled))
        assert got == want
    strict = astjit.compile(run, full_graph=True)
    with pytest.raises(astjit.GraphBreakError, match="makes a copy only at other sizes"):
        strict(a, 8), strict(a, 7)


@pytest.mark.parametrize("action", ["raise", "warn"])
def test_underflow_is_reported_when_numpy_is_set_to(action):
    def run(a):
        return np.tanh(np.exp(a * -200) * 2 + 1) * 3

    compiled = agree(run, (a := np.ones(50_000, "float32"),), full_graph=False)
    assert ran_natively(compiled)
    with np.errstate(under=action), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert outcome(run, a).startswith("raised")
        assert [outcome(compiled, a) for _ in range(3)] == [outcome(run, a)] * 3
