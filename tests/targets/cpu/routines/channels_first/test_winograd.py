"""Convolutions with live weights, and their gradients, in Winograd's tiles; and what makes them give up the tiles."""

import numpy as np
import primitive_reference
import pytest
from native_graphs import CPUS, can_run
from routine_runner import Primitives, run

from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.channels_first import unfolding
from astjit.targets.cpu.routines.channels_first.winograd import costs

OPS = "conv", "conv_input_grad", "conv_weight_grad"


class Layer:
    """A convolution and its gradients, of which the first two have an epilogue."""

    def __init__(self, images=2, channels=17, filters=24, height=9, width=10, padding=(1, 1, 1, 1), varies=False):
        self.graph = graph = Primitives()
        images = graph.size(images) if varies else images
        plane = height + padding[0] + padding[2] - 2, width + padding[1] + padding[3] - 2
        x, dy = graph.input(images, channels, height, width), graph.input(images, filters, *plane)
        weight = graph.input(filters, channels, 3, 3)
        self.x, self.dy, self.weight = graph.arguments[-3:]
        window = {"strides": (1, 1), "padding": padding, "dilations": (1, 1), "groups": 1}
        operands = (dy, x, weight), (x, dy, weight), (weight, x, dy)
        y, dx, dw = (graph(op, like.tensor.shape, *args, **window) for op, (like, *args) in zip(OPS, operands))
        self.results = graph("neg", y.tensor.shape, y), graph("neg", dx.tensor.shape, dx), dw

    def computed(self, monkeypatch, in_tiles):
        monkeypatch.setattr(costs, "is_faster", lambda node: in_tiles)
        monkeypatch.setattr(unfolding, "is_faster", lambda node: False)
        selected = self.graph.select(*self.results)
        assert sum(node.op == "routine" and "tiled" in node.kwargs["routine"].name for node in selected.nodes()) == (
            3 * in_tiles
        )
        return run(selected, *self.graph.arguments)

    def given_up(self, monkeypatch):
        """Those whose result has the very bits of the direct routine's."""
        pairs = zip(OPS, self.computed(monkeypatch, False), self.computed(monkeypatch, True))
        return [op for op, direct, tiled in pairs if np.array_equal(direct, tiled, equal_nan=True)]


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 17, 24, 9, 10, (1, 1, 1, 1)),
        (1, 16, 35, 5, 67, (0, 0, 0, 0)),
        (3, 20, 16, 6, 7, (2, 0, 1, 2)),
        (1, 150, 141, 6, 5, (1, 1, 1, 1)),
        (5, 16, 16, 42, 39, (1, 1, 1, 1)),
    ],
    ids=str,
)
def test_sizes(sizes, monkeypatch):
    layer = Layer(*sizes)
    assert not layer.given_up(monkeypatch)
    layer.graph.check(*layer.results)


@pytest.mark.parametrize("name", ["baseline", "wide"])
def test_other_vector_widths(name, monkeypatch):
    if not can_run(CPUS[name]):
        pytest.skip("another architecture")
    with target.targeting(CPUS[name]):
        layer = Layer(width=37)
        assert not layer.given_up(monkeypatch)
        layer.graph.check(*layer.results)


def test_an_empty_batch(monkeypatch):
    y, dx, dw = Layer(images=0, varies=True).computed(monkeypatch, True)
    assert y.size == dx.size == 0
    assert not dw.any()


@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_what_is_not_finite_reaches_only_its_own_windows(number, monkeypatch):
    layer = Layer()
    layer.x[0, 16, 0, 3] = layer.dy[1, 23, 8, 9] = number
    assert layer.given_up(monkeypatch) == list(OPS)


def test_a_window_of_zeros_gives_zero(monkeypatch):
    layer = Layer()
    layer.x[0, :, 1:4, 1:4] = layer.dy[1, :, 4:7, 5:8] = 0
    y, dx, _ = layer.computed(monkeypatch, True)
    assert not y[0, :, 2, 2].any()
    assert not dx[1, :, 5, 6].any()


def test_a_flat_part_of_an_image_ties(monkeypatch):
    layer = Layer()
    layer.x[1, :, 3:6, 3:7] = layer.x[1, :, :1, :1]
    layer.dy[:] = layer.dy[:, :, :1, :1]
    assert layer.given_up(monkeypatch) == ["conv"]


@pytest.mark.parametrize("change", [np.abs, lambda weight: weight * (np.arange(9) < 5).reshape(3, 3)])
def test_weights_of_one_sign_or_with_a_mask(change, monkeypatch):
    layer = Layer()
    layer.weight[:] = change(layer.weight)
    assert layer.given_up(monkeypatch) == ["conv", "conv_input_grad"]


def test_one_weight_may_be_zero_by_chance(monkeypatch):
    layer = Layer()
    layer.weight[3, 4, 1, 1] = 0
    assert not layer.given_up(monkeypatch)


def test_a_huge_source_beside_the_pixels_that_have_a_gradient(monkeypatch):
    layer = Layer()
    layer.dy[:, :, :, 5:], layer.x[:, :, :, 6:] = 0, 1e6
    wanted = (
        layer.computed(monkeypatch, True)[2],
        primitive_reference.evaluate(layer.graph.graph, *layer.graph.arguments)[3],
    )
    np.testing.assert_allclose(*wanted, atol=1e-4)


def assert_right_in_each_element(layer, monkeypatch):
    """To a rounding of its own terms, and so exactly where those are all zero. Gives the results and the true ones."""

    def exact(change):
        arguments = (change(each.astype("float64")) for each in layer.graph.arguments)
        return primitive_reference.evaluate(layer.graph.graph, *arguments)[1:]

    results, wanted = layer.computed(monkeypatch, True), exact(np.positive)
    for got, want, terms in zip(results, wanted, exact(np.abs), strict=True):
        assert (abs(got - want) <= abs(terms) * 2e-5).all()
    return zip(results, wanted)


@pytest.mark.parametrize("cpu", [target.host(), CPUS["wide"]], ids=["host", "wide"])
@pytest.mark.parametrize("padding", [(1, 1, 1, 1), (2, 0, 0, 2)], ids=str)
def test_terms_that_cancel_give_zero_without_giving_up(cpu, padding, monkeypatch):
    with target.targeting(cpu):
        layer = Layer(5, height=42, width=39, padding=padding)
        layer.x[:], layer.dy[:] = np.rint(layer.x * 2), np.rint(layer.dy)
        layer.weight[:] = np.copysign(np.ceil(abs(layer.weight) * 40), layer.weight) / 4096
        assert not layer.given_up(monkeypatch)
        for got, want in assert_right_in_each_element(layer, monkeypatch):
            assert not want.all()
            np.testing.assert_array_equal(np.sign(got), np.sign(want))
        layer.graph.check(*layer.results)


def test_whole_numbers_stay_whole(monkeypatch):
    layer = Layer()
    layer.weight[:] = np.copysign(np.ceil(abs(layer.weight) * 100), layer.weight)
    assert layer.given_up(monkeypatch) == ["conv", "conv_input_grad"]


def test_the_gradient_of_one_pixel_keeps_the_zeros_of_the_source(monkeypatch):
    layer = Layer()
    layer.x[:] = layer.x.clip(0)
    layer.dy[:, :, :, :5] = layer.dy[:, :, :, 6:] = layer.dy[:, :, 1:] = 0
    assert_right_in_each_element(layer, monkeypatch)


def test_a_bright_spot_that_only_the_last_filters_see(monkeypatch):
    layer = Layer(width=60)
    layer.x[0, 3, 5, 5] = 1e5
    layer.weight[:16, 3] *= 1e-5
    layer.dy[0, :, 4:7, 4:7] = 1
    assert_right_in_each_element(layer, monkeypatch)


def test_a_bright_spot_in_both_the_source_and_the_gradient(monkeypatch):
    layer = Layer()
    layer.x[0, :, 5, 5] *= 1e4
    layer.dy[0, :, 5, 5] *= 1e4
    assert_right_in_each_element(layer, monkeypatch)


def test_a_weight_that_is_zero_by_chance_gives_zero(monkeypatch):
    layer = Layer()
    layer.x[:], layer.weight[20, 4, 1, 1] = 0, 0
    layer.x[:, 4, ::3, ::3] = 1
    assert not layer.computed(monkeypatch, True)[0][:, 20, ::3, ::3].any()
