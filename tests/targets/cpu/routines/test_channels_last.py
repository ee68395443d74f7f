"""Frozen convolutions on images whose channels lie last, and the pass that puts them so."""

import math
import random
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import primitive_reference
import pytest
from hypothesis import given
from hypothesis import strategies as st
from native_graphs import AARCH64, AVX2, AVX512, can_run
from paddle import nn
from routine_runner import Narrow, Primitives, Wide, emitted_for, result_plane, run

import astjit
from astjit.compiler import frozen, placement
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines import packing
from astjit.targets.cpu.routines.channels_last import budget, layout, methods

SAME = 1, 1, 1, 1


@pytest.fixture(scope="module", autouse=True)
def _however_small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "unprofitable", lambda *_: ())
        yield


@pytest.fixture(scope="class")
def always():
    """Whatever it costs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_planar_cycles", lambda *_: math.inf)
        patch.setattr(layout, "_LEAST_PIXELS", 1)
        patch.setattr(layout.unfolding, "has_few_positions", lambda _: False)
        yield


@pytest.fixture
def avx2_costs():
    """For a test of what the cost model picks, which depends on the width of vectors."""
    with target.targeting(AVX2 if can_run(AVX2) else target.current()):
        yield


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def only(monkeypatch, scheme):
    def methods_for(*arguments):
        return [each for each in methods.methods_for(*arguments) if getattr(each, "scheme", type(each)) == scheme]

    monkeypatch.setattr(layout, "methods_for", methods_for)


class Network(Primitives):
    def __init__(self, dtype="float32"):
        super().__init__(dtype)
        self.weights = []

    def conv(self, x, filters, window=(1, 1), varying=False, **settings):
        settings = {"strides": (1, 1), "padding": (0, 0, 0, 0), "dilations": (1, 1), "groups": 1} | settings
        _, channels, *plane = x.tensor.example_shape
        plane = result_plane(plane, window, settings["strides"], settings["padding"], settings["dilations"])
        self.weights.append(self.input(filters, channels // settings["groups"], *window))
        shape = x.tensor.shape[0], filters, *map(self.size if varying else int, plane)
        return self("conv", shape, x, self.weights[-1], **settings)

    def pool(self, x, kind, window, strides, padding):
        shape = *x.tensor.shape[:2], *result_plane(x.tensor.shape[2:], window, strides, padding)
        return self("pool", shape, x, kind=kind, window=window, strides=strides, padding=padding)

    def biased(self, x):
        return self("add", x.tensor.shape, x, self.spread(self.input(x.tensor.shape[1]), x.tensor.shape, 1))

    def rectified(self, x):
        shape, zeros = x.tensor.shape, self("full", x.tensor.shape, 0.0)
        return self("select", shape, self("gt", shape, x, zeros), x, zeros)

    def checked(self, *results):
        """Compares with the reference, and gives the modules of the routines."""
        self.check(*results, frozen=self.weights)
        return [node.kwargs["routine"].entry.module.removeprefix("channels_last.") for node in self.calls(*results)]

    def calls(self, *results):
        return [node for node in self.select(*results, frozen=self.weights).nodes() if node.op == "routine"]


def every_routine():
    net = Network()
    x = net.conv(net.input(2, 3, 27, 30), 24, (3, 3), padding=SAME)
    x = net.biased(net.conv(x, 24, (3, 3), padding=SAME, groups=24))
    x = net.conv(net.rectified(net.conv(x, 192, (3, 3), padding=SAME)), 128)
    return net, [net.conv(x, 2, (3, 3)), net.pool(x, "max", (3, 3), (2, 2), SAME)]


@pytest.mark.usefixtures("always")
class TestRoutines:
    @given(st.data(), pairs(1, 4), pairs(1, 3), pairs(1, 5), pairs(0, 3), pairs(0, 3), pairs(0, 25), st.booleans())
    def test_any_dense_convolution(self, data, window, strides, dilations, before, after, extra, varying):
        channels, filters = (data.draw(st.sampled_from([2, 3, 8, 13, 16, 41, 72, 128])) for _ in range(2))
        groups, images = data.draw(pairs(1, 2))
        spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilations)]
        plane = [max(span - first - last, 1) + more for span, first, last, more in zip(spans, before, after, extra)]
        net, settings = Network(), {"strides": strides, "dilations": dilations, "padding": (*before, *after)}
        sizes = [*map(net.size if varying else int, (images, *plane))]
        x = net.input(sizes[0], channels * groups, *sizes[1:])
        y = net.conv(net.rectified(x), filters * groups, window, varying, groups=groups, **settings)
        choice = data.draw(st.integers(0, 11))

        def any_method(*arguments):
            found = list(methods.methods_for(*arguments))
            return [found[-choice % len(found)]]

        with mock.patch.object(layout, "methods_for", any_method):
            assert net.checked(y)[0] in ("direct", "winograd", "pointwise")

    @pytest.mark.parametrize(("channels", "window"), [(2100, (1, 1)), (512, (2, 3))])
    def test_a_deep_filter_is_taken_in_chunks(self, channels, window):
        net = Network()
        assert net.checked(net.conv(net.input(1, channels, 5, 7), 20, window)) == ["direct"]

    @pytest.mark.parametrize(
        ("channels", "filters", "window", "settings"),
        [
            (128, 170, (1, 1), {}),
            (128, 88, (3, 3), {"dilations": (2, 2)}),
            (256, 88, (2, 3), {"padding": SAME, "strides": (2, 1), "groups": 2}),
        ],
    )
    def test_skipping_zeros(self, monkeypatch, channels, filters, window, settings):
        only(monkeypatch, methods.Sparse)
        net = Network()
        y = net.conv(net.rectified(net.input(2, channels, 15, 17)), filters, window, **settings)
        net.arguments[0][0, :, 3:7] = -1
        with target.targeting(
            target.current() if target.current().vector_bytes > 16 else Wide(**vars(target.current()))
        ):
            assert net.checked(net.biased(y)) == ["direct"]

    def test_paired_terms_read_and_write_parts_of_a_concatenation(self, monkeypatch):
        monkeypatch.setattr(target.Target, "has_spare_adders", True)
        if not target.current().has_fma or not target.current().is_x86:
            pytest.skip("pairs are written in x86's instructions")
        only(monkeypatch, methods.Paired)
        net = Network()
        x = net.conv(net.input(2, 64, 5, 7), 96)
        net.arguments[-1][7] = 0  # a dead filter, so this one is not paired
        y = net("concat", (2, 196, 5, 7), x, net.biased(net.conv(x, 100)), axis=1)
        assert (
            net.checked(y, net.conv(net("slice", (2, 192, 5, 7), y, starts=(0, 2, 0, 0), steps=(1,) * 4), 96))
            == ["pointwise"] * 3
        )

    @pytest.mark.parametrize("scheme", methods.SCHEMES)
    @pytest.mark.parametrize(
        ("images", "channels", "filters", "plane", "padding", "groups"),
        [
            (1, 33, 83, (23, 17), SAME, 1),
            (2, 20, 26, (14, 14), (0, 0, 0, 0), 2),
            (1, 16, 16, (4, 301), (2, 0, 1, 2), 1),
            (9, 40, 31, (3, 7), (4, 5, 0, 3), 1),
        ],
    )
    def test_winograd(self, monkeypatch, scheme, images, channels, filters, plane, padding, groups):
        only(monkeypatch, scheme)
        net, settings = Network(), {"strides": (methods.SCHEMES[scheme].stride,) * 2, "groups": groups}
        y = net.conv(
            net.input(images, channels * groups, *plane), filters * groups, (3, 3), padding=padding, **settings
        )
        assert net.checked(net.biased(y)) == ["winograd"] and net.packed[0][0] == 1

    @pytest.mark.parametrize("scheme", ["4x4", "4x4_strided"])
    @pytest.mark.parametrize("operand", [0, 1])
    @pytest.mark.parametrize("special", [np.inf, np.nan])
    def test_winograd_keeps_what_is_not_finite_in_its_windows(self, monkeypatch, scheme, operand, special):
        only(monkeypatch, scheme)
        net, strides = Network(), (methods.SCHEMES[scheme].stride,) * 2
        y = net.conv(net.input(2, 32, 19, 22), 32, (3, 3), strides=strides, padding=(1, 0, 1, 0))
        net.arguments[operand][1, 5, -1, -1] = special
        net.checked(y)
        assert net.packed[0][0] == (operand == 0)

    @pytest.mark.parametrize("scheme", ["4x4", "4x4_strided"])
    @pytest.mark.parametrize("scale", [0, 1e-6])
    def test_winograd_keeps_faint_windows_beside_bright_ones(self, monkeypatch, scheme, scale):
        only(monkeypatch, scheme)
        net, strides = Network(), (methods.SCHEMES[scheme].stride,) * 2
        y = net.conv(net.input(1, 32, 33, 33), 32, (3, 3), strides=strides, padding=SAME)
        net.arguments[1][::3], net.arguments[1][1], net.arguments[1][:, ::4] = 0, net.arguments[1][1] * 1e-42, 0
        net.arguments[0][..., 9:15, 11:18] *= scale
        (got,) = run(net.select(y, frozen=net.weights), *net.arguments, *net.packed)
        _, wanted = primitive_reference.evaluate(net.graph, *net.arguments)
        assert (abs(got - wanted).max(1) <= 1e-4 * abs(wanted).max(1)).all() and net.packed[0][0] == 1

    def test_a_filter_that_has_lost_a_channel_gives_exact_zeros_where_only_that_is_lit(self, monkeypatch):
        only(monkeypatch, "4x4")
        net = Network()
        y = net.conv(net.input(1, 32, 24, 24), 32, (3, 3), padding=SAME)
        net.arguments[1][20, 0] = net.arguments[0][0, 1:, 6:15, 6:15] = 0
        (got,) = run(net.select(y, frozen=net.weights), *net.arguments, *net.packed)
        assert not got[0, 20, 7:14, 7:14].any() and got[0, 19, 7:14, 7:14].all()

    @pytest.mark.parametrize(("dtype", "groups"), [("float64", 1), ("float32", 2), ("float32", 40)])
    def test_a_transposed_convolution_of_stride_one(self, dtype, groups):
        net, settings = Network(dtype), {"strides": (1, 1), "padding": (1, 0, 2, 1), "dilations": (1, 1)}
        x, weight = net.input(2, 40, 13, 17), net.input(40, 40 // groups, 3, 3)
        net.weights.append(weight)
        net.arguments[0][0, :, :6] = 0  # where Winograd's result is computed again
        y = net("conv_input_grad", (2, 40, 12, 18), x, weight, groups=groups, **settings)
        assert net.checked(y) == ["channelwise" if groups == 40 else "winograd"]

    @pytest.mark.parametrize(
        ("channels", "plane", "window", "settings"),
        [
            (40, (9, 14), (5, 5), {"padding": (2, 2, 2, 2)}),
            (3, (41, 197), (3, 3), {"padding": (1, 0, 0, 1), "strides": (2, 2)}),
            (16, (23, 20), (2, 3), {"padding": (4, 9, 1, 7), "strides": (3, 1), "dilations": (1, 2)}),
            (21, (12, 14), (4, 5), {"padding": SAME, "dilations": (3, 1)}),
        ],
    )
    def test_depthwise(self, channels, plane, window, settings):
        net = Network()
        y = net.conv(net.input(2, channels, *plane), channels, window, groups=channels, **settings)
        assert net.checked(net.biased(y)) == ["channelwise"]

    @pytest.mark.parametrize("kind", ["max", "avg", "avg_padded"])
    def test_pooling(self, kind):
        net = Network()
        y = net.pool(net.conv(net.input(2, 8, 13, 14), 19), kind, (3, 3), (2, 2), (1, 1, 1, 2))
        assert net.checked(y)[-1] == "channelwise"

    def test_a_maximum_forgets_nan_as_eager_does(self, routines, serving):
        layer = nn.Sequential(nn.Conv2D(8, 16, 1), nn.MaxPool2D(3, 2, 1)).eval()
        x, compiled = paddle.randn([4, 8, 14, 13]), astjit.compile(layer, full_graph=True, freeze=True)
        x = paddle.where(paddle.rand([4, 1, 14, 13]) < 0.3, float("nan"), x).astype("float32")
        for _ in range(3):
            np.testing.assert_allclose(compiled(x).numpy(), F.max_pool2d(layer[0](x), 3, 2, 1).numpy(), atol=1e-5)
        assert routines == ["conv+add", "pool"]

    @pytest.mark.parametrize("kind", [Wide, Narrow])
    def test_other_vector_widths(self, kind):
        net, results = every_routine()
        with target.targeting(kind(**vars(target.current()))):
            assert set(net.checked(*results)) >= {"direct", "winograd", "channelwise"}

    @pytest.mark.parametrize("cpu", [AARCH64, AVX512], ids=["aarch64", "avx512"])
    def test_code_is_emitted_for_cpus_that_cannot_run_here(self, cpu):
        net, results = every_routine()
        assert len(emitted_for(cpu, lambda: net.select(*results, frozen=net.weights))) > 6

    @pytest.mark.parametrize("seed", range(25))
    def test_any_views_and_reductions_keep_their_meaning(self, seed):
        net, pick = Network(), random.Random(seed)
        values = [net.conv(net.input(pick.choice([1, 2]), 5, pick.choice([1, 4]), 6), 8)]
        for _ in range(6):
            values.append(_random_step(net, pick, values[-1]))
        x = values[-1]
        x = x if len(x.tensor.shape) == 4 else net("reshape", (1, *_factors(pick, x, 3)), x)
        net.checked(net.conv(x, 8), pick.choice(values))


def _factors(pick, x, count):
    left, factors = math.prod(x.tensor.shape), []
    for _ in range(count - 1):
        factors.append(pick.choice([n for n in range(1, 9) if left % n == 0]))
        left //= factors[-1]
    return *factors, left


def _random_step(net, pick, x):
    shape = x.tensor.shape
    axis = pick.randrange(len(shape))

    def resized(*sizes):
        return *shape[:axis], *sizes, *shape[axis + 1 :]

    match pick.choice(["transpose", "split", "merge", "repeat", "slice", "reduce", "concat"]):
        case "transpose":
            order = tuple(pick.sample(range(len(shape)), len(shape)))
            return net("transpose", [shape[axis] for axis in order], x, perm=order)
        case "split":
            first = math.gcd(shape[axis], 2)
            return net("reshape", resized(first, shape[axis] // first), x)
        case "merge":
            return net("reshape", (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]), x)
        case "repeat":
            spaced = net("broadcast", resized(shape[axis], 2), net("reshape", resized(shape[axis], 1), x))
            return net("reshape", resized(2 * shape[axis]), spaced)
        case "slice":
            starts, steps = zip(*((size - 1, -2) if index == axis else (0, 1) for index, size in enumerate(shape)))
            return net("slice", resized((shape[axis] + 1) // 2), x, starts=starts, steps=steps)
        case "reduce":
            return net("sub", shape, x, net("broadcast", shape, net("reduce_max", resized(1), x, axes=(axis,))))
    return net("concat", resized(2 * shape[axis]), net.input(*shape), x, axis=axis)


class Pyramid(nn.Layer):
    """Concatenations of which a part is read again, squeeze-and-excitation, and both kinds of upsampling."""

    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2D(3, 32, 3, padding=1), nn.Conv2D(32, 32, 3, 2, 1)
        self.inner, self.gate = nn.Conv2D(32, 32, 3, padding=1, groups=32), nn.Conv2D(96, 96, 1)
        self.head = nn.Conv2D(96, 19, 1)

    def forward(self, x):
        x = F.relu(self.stem(x))
        y = F.interpolate(F.swish(self.down(x)), scale_factor=2)[..., : x.shape[2], : x.shape[3]]
        y = paddle.concat([x, y, self.inner(x) + x], 1)
        y = self.head(y * F.sigmoid(self.gate(F.adaptive_avg_pool2d(y, 1))))
        return F.interpolate(y, scale_factor=2, mode="bilinear"), x


def test_a_network_takes_any_size_without_new_code(routines, serving, avx2_costs):
    model = Pyramid().eval()
    compiled = astjit.compile(model.forward, full_graph=True, freeze=True)
    for step, plane in enumerate([(24, 30), (26, 34), (28, 22), (31, 45), (4, 3), (9, 130)]):
        x = paddle.randn([2, 3, *plane])
        for got, wanted in zip([compiled(x) for _ in range(2)][-1], model(x), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=2e-5 * float(wanted.abs().max()))
        if step == 2:
            chosen = list(routines)
    assert routines == chosen and any(name.startswith("winograd") for name in routines)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_zeros_are_not_skipped_beside_what_is_not_finite(routines, serving, special):
    model = nn.Sequential(nn.Conv2D(3, 128, 1), nn.ReLU(), nn.Conv2D(128, 256, 1)).eval()
    compiled, x = astjit.compile(model.forward, full_graph=True, freeze=True), paddle.randn([1, 3, 16, 16])
    for changed in None, x, model[2].weight:
        if changed is not None:
            changed[0, 1, 0, 0] = special
        for _ in range(3):
            np.testing.assert_allclose(compiled(x).numpy(), model(x).numpy(), atol=1e-5)
    assert routines[:2] == [
        "conv+add+gt+select",
        "sparse_conv+add" if target.current().vector_bytes > 16 else "conv+add",
    ]


def test_a_sigmoid_saturates_as_it_does_unfused(always):
    net, ramp = Network(), np.float32([*np.linspace(-120, 120, 475), -88.6, -88.8, np.inf, -np.inf, np.nan])
    x = net.conv(net.input(1, 1, 20, 24), 19)
    net.arguments[0].flat, net.arguments[1][:] = ramp, 1
    ones = net("full", shape := x.tensor.shape, 1.0)
    y = net("div", shape, ones, net("add", shape, ones, net("exp", shape, net("neg", shape, x))))
    (got,) = run(net.select(y, frozen=net.weights), *net.arguments, *net.packed)
    np.testing.assert_allclose(got, primitive_reference.evaluate(net.graph, *net.arguments)[1], rtol=2e-6)


def test_only_the_result_is_transposed_and_no_part_is_copied():
    net = Network()
    x = net.conv(net.input(1, 3, 24, 24), 32, (3, 3), padding=SAME)
    y = net("concat", (1, 80, 24, 24), x, net.conv(x, 48, (3, 3), padding=SAME), axis=1)
    y = net.conv(y, 8)
    assert net.check(y, frozen=net.weights).count("transpose") == 1
    (concat,) = (node for node in net.select(y, frozen=net.weights).nodes() if node.op == "concat")
    assert all(concat.kwargs["homes"])


def test_a_lone_depthwise_convolution_does_not_repay_transposing():
    net = Network()
    assert net.checked(net.conv(net.input(1, 32, 32, 32), 32, (3, 3), padding=SAME, groups=32)) == [
        "channels_first.rolling"
    ]


@pytest.mark.parametrize(("images", "side", "module"), [(1, 2, "matvec"), (3, 1, "matvec"), (2, 3, "matmul")])
def test_a_large_model_does_not_pack_weights_over_tiny_planes(monkeypatch, images, side, module):
    monkeypatch.setattr(packing, "_LARGE_BYTES", 1 << 20)
    net = Network()
    assert (
        net.checked(net.conv(net.input(images, 171, side, side), 173, (3, 3), padding=SAME))[-1] == f"products.{module}"
    )
    assert not net.packed


def test_memory_goes_to_the_weights_that_gain_most_from_it(monkeypatch, avx2_costs):
    net = Network()
    results = [net.conv(net.input(1, 128, side, side), 128, (3, 3), padding=SAME) for side in (12, 24)]

    def sizes():
        net.select(*results, frozen=net.weights)
        return [round(form.nbytes / net.arguments[1].nbytes) for form in net.packed]

    assert sizes() == [4, 4]
    monkeypatch.setattr(budget, "_allowance", lambda *_: 6 * net.arguments[1].nbytes)
    assert sizes() == [2, 4]
    monkeypatch.setattr(budget, "_allowance", lambda *_: 0)
    assert sizes() == []


@pytest.mark.parametrize("sides", [(2, 2, 40, 40), (2, 40, 2, 40), (40, 40, 2, 2)])
@pytest.mark.parametrize("room", [4.1, 100])
def test_variants_share_their_forms_and_the_allowance(monkeypatch, always, serving, sides, room):
    layer = nn.Conv2D(64, 64, 3, padding=1).eval()
    monkeypatch.setattr(budget, "_allowance", lambda *_: room * layer.weight.numpy().nbytes)
    functions = {side: astjit.compile(lambda x: layer(x), freeze=True, full_graph=True) for side in sides}
    for side in sides:
        x = paddle.randn([1, 64, side, side])
        np.testing.assert_allclose(functions[side](x).numpy(), layer(x).numpy(), atol=5e-5)
    sizes = [form.size / layer.weight.size for form in frozen._packs[id(layer.weight)].forms.values()]
    assert sum(sizes) <= room
    assert round(max(sizes)) == 4 or (room < 5 and sides[0] == 2)


def test_a_weight_is_not_packed_again_for_a_small_gain():
    net = Network()
    y = net.conv(net.input(1, 128, 24, 24), 128, (3, 3), padding=SAME)
    (call,) = net.calls(y)
    net.weights[0].packed_as = tuple(value.tensor.layout for value in call.args if value.tensor.layout.parameters)
    smaller = Network()
    z = smaller.conv(smaller.input(8, 128, 6, 6), 128, (3, 3), padding=SAME)
    assert smaller.calls(z)[0].kwargs["routine"].name == "winograd_2x2"
    smaller.weights[0].packed_as = net.weights[0].packed_as
    assert smaller.calls(z)[0].kwargs["routine"].name == "winograd_4x4"


@pytest.mark.parametrize("unit", [1, 1 / 64])
def test_a_convolution_of_integers_is_exact(routines, serving, unit):
    layer = nn.Conv2D(32, 32, 3, padding=1, bias_attr=False).eval()
    layer.weight.set_value(paddle.sign(layer.weight) * unit)
    compiled, x = astjit.compile(layer.forward, freeze=True, full_graph=True), paddle.randn([1, 32, 24, 24]).sign()
    for _ in range(3):
        np.testing.assert_array_equal(compiled(x).numpy(), layer(x).numpy())
    assert routines == ["winograd_4x4"]


class Refiner(nn.Layer):
    """Concatenations in a loop, across a branch, and under a write."""

    def __init__(self, data_format, writes):
        super().__init__()
        self.axis, self.writes = data_format.index("C"), writes
        self.left, self.right = (nn.Conv2D(32, 16, 3, padding=1, data_format=data_format) for _ in range(2))

    def forward(self, x, rounds):
        while rounds > 0:
            x = paddle.concat([F.relu(self.left(x)), paddle.tanh(self.right(x))], self.axis)
            rounds = rounds - 1
        part = self.left(x)
        whole = paddle.concat([part, self.right(x)], self.axis)
        if self.writes:
            whole[:, 1:3] = 0
        return (self.right(whole) + part if rounds.sum() < 0 else self.left(whole) * part), whole


@pytest.mark.parametrize(("data_format", "writes"), [("NCHW", False), ("NHWC", False), ("NHWC", True)])
def test_concatenations_amid_control_flow(routines, serving, data_format, writes):
    model = Refiner(data_format, writes).eval()
    compiled = astjit.compile(model.forward, freeze=True)
    for rounds in 3.0, 2.5, 4.0, 3.5, 2.0, 1.5:
        x = paddle.randn([1, 32, 16, 16] if data_format == "NCHW" else [1, 16, 16, 32])
        for got, wanted in zip(*(function(x, paddle.to_tensor(rounds)) for function in (compiled, model)), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=2e-5 * float(wanted.abs().max()))
    assert routines and all(name.startswith("winograd") for name in routines)
