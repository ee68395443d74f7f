"""Convolutions, pooling and their gradients, for any window and by each route."""

import itertools
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from routine_runner import Primitives, assert_close, result_plane, run

from astjit.targets.cpu.routines.channels_first import pooling, unfolding


def check_convolution(images, inputs, outputs, plane, window, dtype="float32", varying=False, **attributes):
    attributes = {"strides": (1, 1), "padding": (0, 0, 0, 0), "dilations": (1, 1), "groups": 1} | attributes
    groups = attributes["groups"]
    graph = Primitives(dtype)
    other = result_plane(plane, window, attributes["strides"], attributes["padding"], attributes["dilations"])
    if varying:
        images, plane, other = graph.size(images), [*map(graph.size, plane)], [*map(graph.size, other)]
    x, dy = graph.input(images, inputs * groups, *plane), graph.input(images, outputs * groups, *other)
    weight = graph.input(outputs * groups, inputs, *window)
    graph.check(
        graph("conv", dy.tensor.shape, x, weight, **attributes),
        graph("conv_input_grad", x.tensor.shape, dy, weight, **attributes),
        graph("conv_weight_grad", weight.tensor.shape, x, dy, **attributes),
    )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=settings().max_examples * 4)
@given(st.data(), pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(0, 3), pairs(0, 25), st.booleans())
def test_any_convolution_and_its_gradients(data, window, strides, dilations, before, after, extra, varying):
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]
    plane = [max(1, reach[axis] - before[axis] - after[axis]) + extra[axis] for axis in (0, 1)]
    inputs, outputs = data.draw(st.just((1, 1)) | pairs(1, 20))
    images, groups = data.draw(pairs(1, 3))
    attributes = {"strides": strides, "padding": (*before, *after), "dilations": dilations, "groups": groups}
    with mock.patch.object(unfolding, "is_faster", return_value=False):
        check_convolution(images, inputs, outputs, plane, window, varying=varying, **attributes)


@pytest.mark.parametrize(
    ("sizes", "attributes"),
    [
        ((1, 3, 10, (70, 90), (7, 7)), {"strides": (2, 2), "padding": (3, 3, 3, 3)}),
        ((2, 150, 140, (7, 7), (3, 3)), {"padding": (1, 1, 1, 1)}),
        ((1, 40, 20, (61, 59), (3, 3)), {"padding": (1, 1, 1, 1)}),
        ((1, 2, 3, (2, 4500), (1, 5)), {"strides": (1, 2), "padding": (0, 2, 0, 2)}),
        ((1, 1, 1, (3, 2500), (3, 3)), {"padding": (1, 1, 1, 1), "groups": 2}),
        ((2, 1, 1, (15, 14), (7, 7)), {"padding": (3, 3, 3, 3), "groups": 15}),
        ((2, 1, 1, (67, 130), (3, 3)), {"padding": (1, 1, 1, 1), "groups": 3}),
        ((2, 1, 1, (67, 130), (5, 5)), {"strides": (2, 2), "padding": (2, 1, 2, 3), "groups": 3}),
        ((2, 1, 1, (7, 7), (3, 3)), {"padding": (1, 1, 1, 1), "groups": 150}),
        ((1, 1, 1, (9, 21), (2, 3)), {"strides": (2, 2), "padding": (4, 9, 5, 9), "groups": 5, "dtype": "float64"}),
        ((2, 1, 1, (15, 14), (9, 9)), {"padding": (4, 4, 4, 4), "groups": 3}),
        ((1, 110, 103, (17, 33), (3, 3)), {"dilations": (6, 6), "padding": (6, 6, 6, 6)}),
        ((1, 55, 330, (35, 33), (3, 3)), {"strides": (2, 2), "padding": (1, 1, 1, 1), "dtype": "float64"}),
        ((2, 3, 5, (33, 48), (16, 16)), {"strides": (16, 16)}),
        ((2, 3, 5, (9, 9), (3, 3)), {"dilations": (12, 12), "padding": (12, 12, 12, 12)}),
        ((2, 40, 7, (9, 30), (4, 30)), {}),
        ((3, 19, 21, (9, 5), (1, 1)), {}),
        ((3, 19, 21, (1, 1), (1, 1)), {}),
        ((3, 5, 40, (2, 2), (3, 3)), {"padding": (1, 1, 1, 1)}),
        ((3, 5, 50, (4, 7), (3, 2)), {"strides": (2, 3), "dilations": (1, 2), "padding": (1, 0, 1, 2)}),
        ((1, 5, 33, (2, 2), (1, 1)), {}),
        ((3, 19, 1, (1, 1), (1, 1)), {}),
        ((3, 19, 1, (6, 6), (1, 1)), {}),
        ((0, 2, 3, (5, 5), (3, 3)), {"varying": True}),
        ((2, 9, 11, (13, 12), (3, 3)), {"strides": (2, 2), "padding": (1, 1, 1, 1), "dtype": "float64"}),
        ((2, 1, 1, (13, 12), (3, 3)), {"padding": (1, 1, 1, 1), "groups": 7, "dtype": "float64"}),
    ],
)
def test_convolutions_that_take_several_blocks_or_other_routes(sizes, attributes):
    check_convolution(*sizes, **attributes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(st.data(), pairs(1, 21), pairs(1, 4), pairs(1, 2), pairs(0, 12), pairs(0, 12), pairs(0, 25), st.booleans())
def test_any_convolution_unfolded(dtype, data, window, strides, dilations, before, after, extra, varying):
    window = 1 + window[0] % 4, window[1]
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]
    plane = [max(1, reach[axis] - before[axis] - after[axis]) + extra[axis] for axis in (0, 1)]
    counts = *data.draw(pairs(1, 3)), data.draw(st.integers(1, 9))
    attributes = {"strides": strides, "padding": (*before, *after), "dilations": dilations}
    with mock.patch.object(unfolding, "is_faster", return_value=True):
        check_convolution(*counts, plane, window, dtype, varying, **attributes)


def routines_for(op, source, weight, strides=(1, 1), padding=(0, 0, 0, 0)):
    graph = Primitives()
    x, w = graph.input(*source), graph.input(*weight)
    dy = graph.input(source[0], weight[0], *result_plane(source[2:], weight[2:], strides, padding))
    given, result = (x, dy) if op == "conv" else (dy, x)
    y = graph(op, result.tensor.shape, given, w, strides=strides, padding=padding, dilations=(1, 1), groups=1)
    return [node.kwargs["routine"].name for node in graph.select(y).nodes() if node.op == "routine"]


def test_only_windows_that_waste_a_sliding_routine_are_unfolded():
    assert routines_for("conv", (4, 1, 30, 100), (20, 1, 4, 100)) == ["unfold", "matmul"]
    assert routines_for("conv_input_grad", (4, 2, 40, 50), (20, 2, 40, 1)) == ["matmul", "fold"]
    for op, (channels, side) in itertools.product(("conv", "conv_input_grad"), [(32, 56), (128, 14), (512, 7)]):
        chosen = routines_for(op, (1, channels, side, side), (channels, channels, 3, 3), padding=(1, 1, 1, 1))
        assert chosen == [f"tiled_{op}" if side > 7 else op]


@pytest.mark.parametrize(("window", "groups"), [(1, 1), (3, 1), (3, 2), (3, 10)])
@pytest.mark.parametrize("side", [3, 7, 19])
def test_batch_norm_residual_and_clamp_are_fused(window, groups, side):
    graph = Primitives()
    shape = 2, 10, side, side
    x = graph.input(*shape)
    attributes = {"strides": (1, 1), "padding": (window // 2,) * 4, "dilations": (1, 1), "groups": groups}
    y = graph("conv", shape, x, graph.input(10, 10 // groups, window, window), **attributes)
    deviation = graph("sqrt", (10,), graph("add", (10,), graph("abs", (10,), graph.input(10)), graph("full", (10,), 1)))
    y = graph(
        "div", shape, graph("sub", shape, y, graph.spread(graph.input(10), shape, 1)), graph.spread(deviation, shape, 1)
    )
    y = graph("maximum", shape, graph("add", shape, y, x), graph("full", shape, 0.0))
    graph.arguments[0][0, 0, 1, 1] = np.nan
    assert graph.check(graph("minimum", shape, y, graph("full", shape, 6.0))) == ["routine"]


@pytest.mark.parametrize("kind", ["max", "avg", "avg_padded"])
@pytest.mark.parametrize(("by_boxes", "largest"), [(False, 6), (True, 20)])
@given(st.data(), pairs(0, 20), st.booleans())
def test_any_pooling_and_its_gradient(kind, by_boxes, largest, data, extra, padded):
    graph = Primitives()
    window, strides = data.draw(pairs(1, largest)), data.draw(pairs(1, largest // 2))
    plane = [size + more for size, more in zip(window, extra)]
    padding = tuple(size // 2 * padded for size in window * 2)
    x, dy = graph.input(2, 7, *plane), graph.input(2, 7, *result_plane(plane, window, strides, padding))
    graph.arguments[0] = graph.arguments[0].round()  # ties
    attributes = {"kind": kind, "window": window, "strides": strides, "padding": padding}
    results = graph("pool", dy.tensor.shape, x, **attributes), graph("pool_grad", x.tensor.shape, x, dy, **attributes)
    with mock.patch.object(pooling, "_suits_boxes", return_value=by_boxes):
        graph.check(*results)


@pytest.mark.parametrize("kind", ["max", "avg"])
@given(pairs(1, 40), pairs(1, 20), st.sampled_from(["float32", "float64"]))
def test_any_adaptive_pooling_and_its_gradient(kind, plane, counts, dtype):
    graph = Primitives(dtype)
    x, dy = (graph.input(2, 13, *map(graph.size, sizes)) for sizes in (plane, counts))
    graph.arguments[2] = graph.arguments[2].round()  # ties
    pooled = graph("adaptive_pool", dy.tensor.shape, x, kind=kind)
    graph.check(pooled, graph("adaptive_pool_grad", x.tensor.shape, x, dy, kind=kind))


@pytest.mark.parametrize(("window", "stride", "module"), [(40, 40, "boxes"), (39, 1, "boxes"), (3, 2, "rolling")])
def test_few_large_windows_are_not_pooled_by_a_stencil(window, stride, module):
    graph, attributes = Primitives(), {"window": (window,) * 2, "strides": (stride,) * 2, "padding": (0, 0, 0, 0)}
    shape = 1, 2, *result_plane((40, 40), **attributes)
    (node,) = graph.select(graph("pool", shape, graph.input(1, 2, 40, 40), kind="max", **attributes)).nodes()
    assert node.kwargs["routine"].entry.module == f"channels_first.{module}"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("by_boxes", [False, True])
def test_max_pooling_treats_ties_nan_and_infinities_as_eager_does(dtype, by_boxes, monkeypatch):
    monkeypatch.setattr(pooling, "_suits_boxes", lambda node: by_boxes)
    graph = Primitives(dtype)
    x, dy = graph.input(2, 30, 9, 11), graph.input(2, 30, 5, 6)
    attributes = {"kind": "max", "window": (3, 3), "strides": (2, 2), "padding": (1, 1, 1, 1)}
    results = graph("pool", dy.tensor.shape, x, **attributes), graph("pool_grad", x.tensor.shape, x, dy, **attributes)
    values = graph.rng.choice([np.nan, -np.inf, -np.inf, -np.inf, np.inf, 0.0, 1.0], x.tensor.shape).astype(dtype)
    pooled, gradient = run(graph.select(*results), values, graph.arguments[1])

    tensor = paddle.to_tensor(values, stop_gradient=False)
    expected = F.max_pool2d(tensor, 3, 2, 1)
    expected.backward(paddle.to_tensor(graph.arguments[1]))
    np.testing.assert_array_equal(pooled, expected.numpy())
    assert_close(gradient, tensor.grad.numpy())
