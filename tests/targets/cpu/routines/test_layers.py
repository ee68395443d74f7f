"""Paddle's layers through `astjit.compile`, against eager."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import astjit


def assert_close(got, wanted):
    wanted = wanted.numpy()
    np.testing.assert_allclose(got.numpy(), wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())


def network():
    return nn.Sequential(
        *(nn.Conv2D(3, 32, 5, 2, 2), nn.BatchNorm2D(32), nn.ReLU()),
        *(nn.Conv2D(32, 32, 3, padding=1), nn.Swish(), nn.MaxPool2D(3, 2, 1)),
        *(nn.Conv2D(32, 32, 3, padding=2, dilation=2, groups=32), nn.ReLU6(), nn.AvgPool2D(3, 1, 1)),
        *(nn.Conv2D(32, 10, 1), nn.Conv2DTranspose(10, 6, 4, 2, 1, groups=2)),
    )


@pytest.mark.parametrize("freeze", [False, True])
def test_a_network_at_changing_sizes(routines, freeze):
    eager = network().eval()
    compiled = astjit.compile(copy.deepcopy(eager), full_graph=True, freeze=freeze)
    with paddle.no_grad():
        for step in range(8):
            for _ in range(2):
                x = paddle.randn([2, 3, 45 + step, 61 - 3 * step])
                assert_close(compiled(x), eager(x))
            if step == 4:
                chosen = len(routines)
    assert len(routines) == chosen
    assert {name.split("+")[0] for name in routines} >= {"conv", "pool", "conv_input_grad"}
    assert any(name.startswith("winograd" if freeze else "matmul") for name in routines)


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_pyramid_is_pooled_and_resized_at_changing_sizes(routines, pool, mode):
    def pyramid(x):
        return sum(F.interpolate(pool(x, bins), x.shape[2:], mode=mode) for bins in (2, 6)) * x

    compiled = astjit.compile(pyramid, full_graph=True)
    for step, plane in enumerate([(31, 40), (35, 43), (37, 38), (41, 29), (24, 36), (5, 4), (12, 61), (3, 7)]):
        x, weights = (paddle.randn([2, 8, *plane]) for _ in range(2))
        x.stop_gradient = False
        for _ in range(2):
            outcomes = []
            for function in compiled, pyramid:
                (y := function(x)).backward(weights)
                outcomes.append((y, x.grad.clone()))
                x.clear_gradient()
            for got, wanted in zip(*outcomes):
                assert_close(got, wanted)
        if step == 2:
            chosen = len(routines)
    assert len(routines) == chosen and "adaptive_pool_grad" in routines


def test_live_weights_are_read_on_every_call(routines):
    eager = network().eval()
    compiled = astjit.compile(copy.deepcopy(eager), full_graph=True)
    x = paddle.randn([1, 3, 48, 48])
    with paddle.no_grad():
        for _ in range(4):
            assert_close(compiled(x), eager(x))
            changed = {
                name: value * paddle.uniform(value.shape, min=0.8, max=1.2)
                for name, value in eager.state_dict().items()
            }
            for model in (eager, compiled):
                model.set_state_dict(changed)
    assert any(name.startswith("conv") for name in routines)


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (lambda: nn.Conv2D(6, 10, (3, 2), (2, 1), (1, 0), groups=2), (3, 6, 17, 19), "conv_weight_grad"),
        (lambda: nn.Conv2D(24, 24, 3, padding="SAME"), (2, 24, 20, 22), "conv_input_grad"),
        (lambda: nn.Conv2D(9, 18, 3, 2, 1, groups=9, data_format="NHWC"), (3, 17, 19, 9), "conv_weight_grad"),
        (lambda: nn.Conv1D(7, 9, 5, padding=4, dilation=2), (4, 7, 301), "conv_weight_grad"),
        (lambda: nn.Conv2DTranspose(8, 5, 3, 3, 1, output_padding=2), (3, 8, 13, 11), "conv_weight_grad"),
        (lambda: nn.Conv2D(24, 70, 3, 2, 1), (9, 24, 3, 5), "matmul"),
        (lambda: nn.MaxPool2D(3, 2, 1, ceil_mode=True), (4, 9, 34, 31), "pool_grad"),
        (lambda: nn.AvgPool2D(3, 2, 1, exclusive=False), (4, 9, 34, 31), "pool_grad"),
        (lambda: nn.Conv2D(1, 12, (3, 40)), (3, 1, 17, 40), "fold"),
        (lambda: nn.MaxPool2D((17, 9), padding=(4, 0)), (4, 9, 34, 31), "pool_grad"),
        (lambda: nn.AdaptiveMaxPool2D((5, 7)), (4, 9, 34, 31), "adaptive_pool_grad"),
        (lambda: nn.MultiHeadAttention(36, 3), (3, 21, 36), "matmul"),
    ],
)
def test_gradients(routines, build, shape, expected, monkeypatch):
    monkeypatch.setattr("astjit.compiler.placement.unprofitable", lambda *_: ())
    eager = nn.Sequential(build(), nn.Tanh())
    compiled = astjit.compile(copy.deepcopy(eager), full_graph=True)
    for _ in range(3):
        values = paddle.randn(shape).round()
        outcomes = []
        for model in (compiled, eager):
            x = values.clone()
            x.stop_gradient = False
            model.clear_gradients()
            y = model(x)
            (y * y).sum().backward()
            gradients = [x.grad, *(weight.grad for weight in model.parameters())]
            outcomes.append((y, paddle.concat([gradient.flatten() for gradient in gradients])))
        for got, wanted in zip(*outcomes):
            assert_close(got, wanted)
    assert any(name.startswith(expected) for name in routines)


def test_a_cell_in_a_loop_sees_new_weights(routines):
    cell = nn.GRUCell(20, 35)

    def run(x, state, steps):
        while steps > 0:
            state, _ = cell(x, state)
            steps = steps - 1
        return state

    compiled = astjit.compile(run, full_graph=True)
    with paddle.no_grad():
        for steps in (5, 7, 6, 9):
            arguments = paddle.randn([4, 20]), paddle.randn([4, 35]), paddle.to_tensor(steps)
            cell.weight_hh.set_value(cell.weight_hh * 1.1)
            assert_close(compiled(*arguments), run(*arguments))
    assert any(name.startswith("matmul") for name in routines)
