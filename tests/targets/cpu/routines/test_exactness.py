"""What a convolution keeps exactly: eager's zeros, the sign of a sum of positive terms, and where NaN arises."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from native_backward import counting_native_backwards
from paddle import nn

import astjit
from astjit.compiler import placement

RANDOM = np.random.default_rng(0)
DENSE = RANDOM.standard_normal((32, 32, 3, 3)).astype("float32")
SHAPE = 1, 32, 28, 28
PEAKS = (RANDOM.random(SHAPE) * (RANDOM.random(SHAPE) < 0.002)).astype("float32")
WEIGHTS = {
    "dense": DENSE,
    "positive": abs(DENSE),
    "rectified": DENSE.clip(0),
    "causal": DENSE * np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]]),
    "narrow": DENSE * np.float32([[1e-12, 1e-6, 1e-12], [1e-6, 1, 1e-6], [1e-12, 1e-6, 1e-12]]),
    "one positive filter": np.concatenate([DENSE[:-1], abs(DENSE[-1:])]),
}


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr(placement, "unprofitable", lambda *_: ())


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2D, nn.Conv2DTranspose])
@pytest.mark.parametrize("name", WEIGHTS)
def test_zeros_and_signs_are_eagers(routines, name, kind, freeze):
    layer, x = kind(32, 32, 3, padding=1, bias_attr=False).eval(), paddle.to_tensor(PEAKS)
    layer.weight.set_value(WEIGHTS[name] if kind is nn.Conv2D else WEIGHTS[name].swapaxes(0, 1).copy())
    with paddle.no_grad():
        wanted, compiled = layer(x), astjit.compile(layer, full_graph=True, freeze=freeze)
        got = [compiled(x) for _ in range(3)][-1]
    np.testing.assert_array_equal(np.sign(got.numpy()), np.sign(wanted.numpy()))
    assert routines[-1].startswith("winograd") == freeze


def test_a_frozen_weight_that_is_pruned_later_needs_no_new_code(routines):
    layer, x = nn.Conv2D(32, 32, 3, padding=1, bias_attr=False).eval(), paddle.to_tensor(PEAKS)
    compiled = astjit.compile(layer, full_graph=True, freeze=True)
    for name in ("dense", "rectified"):
        layer.weight.set_value(WEIGHTS[name])
        with paddle.no_grad():
            wanted = F.conv2d(x, layer.weight, padding=1)
            for _ in range(3):
                np.testing.assert_array_equal(np.sign(compiled(x).numpy()), np.sign(wanted.numpy()))
        assert routines == ["winograd_4x4"]


def differentiated(function, x, weight, make_seed):
    x, weight = (paddle.to_tensor(array, stop_gradient=False) for array in (x, weight))
    y = function(x, weight)
    y.backward(paddle.to_tensor(make_seed(y.shape)))
    return y.numpy(), x.grad.numpy(), weight.grad.numpy()


def test_zeros_and_signs_of_gradients_are_eagers():
    def spread(x, weight):
        return F.conv2d(x, weight, padding=1)

    arguments = PEAKS, WEIGHTS["rectified"], lambda shape: PEAKS
    with counting_native_backwards() as count:
        compiled = astjit.compile(spread, full_graph=True)
        got = [differentiated(compiled, *arguments) for _ in range(3)][-1]
    assert count()
    for mine, wanted in zip(got, differentiated(spread, *arguments), strict=True):
        np.testing.assert_array_equal(np.sign(mine), np.sign(wanted))


@pytest.mark.parametrize(
    ("convolve", "side", "weight_shape", "options"),
    [
        (F.conv2d, 13, (8, 8, 3, 3), {"padding": 1}),
        (F.conv2d, 14, (8, 4, 3, 3), {"stride": 2, "groups": 2}),
        (F.conv2d, 14, (8, 8, 1, 1), {"stride": 2}),
        (F.conv2d, 13, (8, 1, 3, 3), {"padding": 1, "groups": 8}),
        (F.conv2d, 13, (8, 1, 3, 3), {"padding": 2, "stride": 2, "dilation": 2, "groups": 8}),
        (F.conv2d, 3, (80, 8, 3, 3), {"padding": 1}),
        (F.conv2d_transpose, 9, (8, 5, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
)
def test_an_infinity_reaches_what_it_reaches_in_eager(convolve, side, weight_shape, options):
    def function(x, weight):
        return convolve(x, weight, **options)

    def filled(shape, is_infinite):
        array = np.full(shape, 0.5, "float32")
        array.flat[[0, -1]] = np.inf if is_infinite else 1
        return array

    with counting_native_backwards() as count:
        compiled = astjit.compile(function, full_graph=True)
        for place in (None, None, None, "x", "seed", "weight"):
            arrays = filled((2, 8, side, side), place == "x"), filled(weight_shape, place == "weight")
            arguments = *arrays, lambda shape, place=place: filled(shape, place == "seed")
            for got, wanted in zip(differentiated(compiled, *arguments), differentiated(function, *arguments)):
                np.testing.assert_array_equal(got, wanted, err_msg=f"with an infinite {place}")
    assert count() >= 3
