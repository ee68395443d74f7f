"""Products and convolutions in int8 and bfloat16, on the host and with the instructions of other CPUs."""

import re
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import emulated_dots
import numpy as np
import primitive_reference
import pytest
from emulated_dots import CPUS, emulating
from llvmlite import binding as llvm
from routine_runner import Primitives, Wide, emitted_for, result_plane, run

from astjit import cores
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.program import pack
from astjit.targets.cpu.routines.channels_last import methods
from astjit.targets.cpu.routines.products.narrow.formats import Kind, format_for
from astjit.targets.cpu.routines.products.narrow.tiles import MOST_ROWS

PRECISIONS = ["int8", "bfloat16"]
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.skipif(not format_for(target.host(), "int8"), reason="this CPU has no dot products")


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def as_bfloat16(array):
    """Rounded to eight significant bits."""
    fractions, exponents = np.frexp(array)
    return np.ldexp(np.rint(fractions * 256) / 256, exponents)


def error(got, wanted, axis=None):
    return np.max(np.linalg.norm(got - wanted, axis=axis) / np.linalg.norm(wanted, axis=axis))


@contextmanager
def three_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cores.chosen, "value", 3)
        yield


class Product:
    """A weight's product with any number of rows."""

    def __init__(self, weight, precision, transposed=False):
        graph, (depth, columns) = Primitives(), weight.shape
        rows = graph.size(2)
        a, b = graph.input(rows, depth), graph.input(*(weight.T if transposed else weight).shape)
        graph.arguments[-1] = np.ascontiguousarray(weight.T if transposed else weight)
        right = graph("transpose", weight.shape, b, perm=(1, 0)) if transposed else b
        self.selected = graph.select(graph("matmul", (rows, columns), a, right), frozen=[b], precision=precision)
        self.weights = graph.arguments[-1], *graph.packed
        self.names = [node.kwargs["routine"].name for node in self.selected.nodes() if node.op == "routine"]

    def __call__(self, a, **options):
        assert self.names[-1].startswith(("int8_", "bfloat16_"))
        return run(self.selected, len(a), a, *self.weights, **options)[0]


@pytest.mark.parametrize("cpu", ["host", "zen4", "skylake", "graviton3"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_height_and_ragged_sides(cpu, precision):
    kind = format_for(CPUS[cpu][0] if cpu in CPUS else target.host(), precision).kind
    for depth, columns, transposed in (64, 64, False), (131, 109, True), (65, 1100, False):
        a, weight = normal(16, depth), normal(depth, columns)
        with emulating(cpu):
            product = Product(weight, precision, transposed)
            whole = product(a)
            for rows in range(9):
                np.testing.assert_array_equal(product(a[:rows], at_end=rows % 2), whole[:rows])
            with three_threads():
                np.testing.assert_array_equal(product(a), whole)
        if kind is Kind.BYTES:
            assert 0.001 < error(whole, a @ weight, axis=1) < 0.025
        else:
            assert error(whole, (as_bfloat16(a) if kind is Kind.PAIRS else a) @ as_bfloat16(weight), axis=1) < 1e-5


def test_a_row_reads_halves_as_one_stream_or_as_several(monkeypatch):
    a, weight = normal(1, 131), normal(131, 1100)
    for prefers_one in False, True:
        kind = type(f"Prefers{prefers_one}", (Wide,), {"prefers_one_stream": prefers_one})
        monkeypatch.setattr(emulated_dots, "Wide", kind)
        with emulating("skylake"):
            assert error(Product(weight, "bfloat16")(a), a @ as_bfloat16(weight), axis=1) < 1e-5


@pytest.mark.parametrize("cpu", ["haswell", "skylake"])
@pytest.mark.parametrize("has_spare_adders", [False, True] if target.host().is_x86 else [False])
def test_many_rows_widen_bfloat16_once(cpu, has_spare_adders, monkeypatch):
    monkeypatch.setattr(target.Target, "has_spare_adders", has_spare_adders)
    a, weight = normal(50, 520), normal(520, 150)
    a[1, 1:] = 0  # which keeps the first strip from pairing
    with emulating(cpu):
        product = Product(weight, "bfloat16", transposed=has_spare_adders)
        assert product.selected.body.nodes[-1].kwargs["routine"].context[1].module == "products.linear"
        for rows in a, a[4:], a[4:11]:
            assert error(product(rows), rows @ as_bfloat16(weight), axis=1) < 1e-5


@pytest.mark.parametrize("cpu", ["host", "zen4", "skylake", "graviton3", "alderlake"])
def test_no_sum_saturates_or_wraps_around(cpu):
    """Each row lies along one column, so all of its products have one sign, and their sum is the largest possible."""
    signs = np.sign(normal(128, 32))
    columns = [signs, np.abs(signs), signs * np.abs(normal(128, 32)), np.eye(128, 32), np.tri(128, 32, -100)]
    weight = np.hstack([*columns, *(-part for part in columns)]).astype("float32")
    a = np.ascontiguousarray(weight.T)
    with emulating(cpu):
        got = Product(weight, "int8")(a)
    np.testing.assert_allclose(got.diagonal(), np.square(a).sum(1), rtol=0.03)
    np.testing.assert_allclose(got, Product(weight, "int8")(a), atol=1e-4)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_llvm_emits_the_instruction_and_spills_no_sum(cpu, precision):
    def assembly(text, cpu):
        return jit._machine(cpu, 1).emit_assembly(llvm.parse_assembly(text))

    model, *instructions = CPUS[cpu]
    with mock.patch.object(jit, "emit_object", assembly):
        texts = emitted_for(model, lambda: Product(normal(64, 64), precision).selected)
    instruction = instructions[PRECISIONS.index(precision)]
    innermost = re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?\t\S+\t\1\n)", "".join(texts))
    loops = [body for _, body in innermost if instruction in body]
    assert len(loops) >= MOST_ROWS  # one for each height of tile
    assert cpu == "core2" or not any(re.search(r"mm\d+, -?\d*\(%r[sb]p\)", body) for body in loops)


@pytest.mark.parametrize("rows_scale, weight_scale", [(1e-25, 1), (1e15, 1), (1, 1e-25), (1, 1e15)])
def test_int8_takes_any_magnitude(rows_scale, weight_scale):
    weight = np.sign(normal(128, 64))
    a = np.vstack([weight.T[:4], np.zeros((1, 128), "float32")])
    got = Product(weight * weight_scale, "int8")(a * rows_scale).astype("float64") / rows_scale / weight_scale
    assert error(got, a @ weight) < 0.03 and not got[-1].any()


def test_int8_survives_outlying_channels():
    """As in GPT-2's head: where the inputs are huge, the weights hardly differ from one column to the next."""
    a, weight, outliers = normal(8, 256), normal(256, 300), [3, 70, 200]
    a[:, outliers] = 200
    weight[outliers] = 2 + weight[outliers] / 50
    got, wanted = Product(weight, "int8")(a), a @ weight
    assert error(got - got.mean(1, keepdims=True), wanted - wanted.mean(1, keepdims=True)) < 0.05


def test_one_outlier_coarsens_only_its_block():
    a, weight = normal(8, 1024), normal(1024, 64)
    a[:, 5], weight[5] = 60, np.sign(weight[5])
    assert np.abs(Product(weight, "int8")(a) - a @ weight).mean() < 1.5  # one scale for a row gives about 3.5


def test_each_column_has_its_own_scale():
    a, weight = normal(30, 128), normal(128, 64) * np.logspace(-6, 0, 64, dtype="float32")
    weight[:, 0] = 0
    got = Product(weight, "int8")(a)
    assert error(got[:, 1:], a @ weight[:, 1:], axis=0) < 0.04 and not got[:, 0].any()


def test_layers_that_would_not_gain_stay_wide():
    for shape in (16, 512), (512, 10), (32, 32), (65, 64), (144, 32):
        assert not any("int8" in name for name in Product(normal(*shape), "int8").names)
    with target.targeting(target.BASELINE):
        assert Product(normal(64, 64), "int8").names == ["matmul"]


@pytest.mark.parametrize("precision, share", [("int8", 0.26), ("bfloat16", 0.51)])
@pytest.mark.parametrize("transposed", [False, True])
def test_packing_takes_little_more_than_its_result(precision, share, transposed):
    weight = normal(1024, 3072)
    product = Product(weight, precision, transposed)
    (base, packed), form = product.weights, product.selected.inputs[-1].tensor.layout
    tracemalloc.start()
    try:
        pack(base, form)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert packed.nbytes < share * weight.nbytes and peak < 3 << 20


@pytest.fixture
def narrow_at_any_cost(monkeypatch):
    monkeypatch.setattr(methods.Narrow, "cycles", -1e9)


def convolved(precision, x, weight, strides=(1, 1), padding=(0, 0, 0, 0), dilations=(1, 1)):
    """The narrow result and the exact one, with a bias for an epilogue. The code is chosen for a larger image."""
    graph, groups = Primitives(), x.shape[1] // weight.shape[1]
    settings = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}

    def sizes(images, *plane):
        return [images, *plane, *result_plane(plane, weight.shape[2:], strides, padding, dilations)]

    images, height, width, *plane = map(graph.size, sizes(2, 30, 30))
    source, filters, bias = (
        graph.input(images, x.shape[1], height, width),
        graph.input(*weight.shape),
        graph.input(len(weight)),
    )
    graph.arguments[:-1] = *sizes(len(x), *x.shape[2:]), x, weight
    shape = images, len(weight), *plane
    y = graph("add", shape, graph("conv", shape, source, filters, **settings), graph.spread(bias, shape, 1))
    selected = graph.select(y, frozen=[filters], precision=precision)
    assert f"{precision}_conv+add" in [node.kwargs["routine"].name for node in selected.nodes() if node.op == "routine"]
    (got,) = run(selected, *graph.arguments, *graph.packed)
    with three_threads():
        np.testing.assert_array_equal(run(selected, *graph.arguments, *graph.packed, at_end=False)[0], got)
    return got, primitive_reference.evaluate(graph.graph, *graph.arguments)[1]


@pytest.mark.usefixtures("narrow_at_any_cost")
@pytest.mark.parametrize(
    "cpu, precision", [("host", "int8"), ("zen4", "int8"), ("zen4", "bfloat16"), ("graviton3", "bfloat16")]
)
@pytest.mark.parametrize(
    "image, filters, settings",
    [
        ((1, 64, 21, 23), (80, 1, 1), {}),
        ((2, 131, 5, 8), (97, 1, 1), {"strides": (2, 3)}),
        ((3, 70, 6, 5), (40, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((1, 49, 9, 7), (70, 2, 3), {"strides": (2, 1), "padding": (0, 3, 2, 1), "dilations": (3, 2)}),
        ((1, 64, 7, 9), (530, 1, 1), {}),
        ((1, 64, 1, 1), (64, 1, 1), {"padding": (1, 0, 0, 0)}),
        ((0, 64, 4, 4), (64, 3, 3), {}),
    ],
)
def test_convolutions(cpu, precision, image, filters, settings):
    with emulating(cpu):
        got, wanted = convolved(precision, normal(*image), normal(filters[0], image[1], *filters[1:]), **settings)
    assert np.linalg.norm(got - wanted) <= {"int8": 0.025, "bfloat16": 0.004}[precision] * np.linalg.norm(wanted)


@pytest.mark.usefixtures("narrow_at_any_cost")
@pytest.mark.parametrize("cpu", ["zen4", "graviton3"])
def test_bfloat16_takes_groups(cpu):
    for filters, settings in ((96, 34, 5, 5), {"padding": (2, 2, 2, 2)}), ((192, 66, 1, 1), {"strides": (2, 1)}):
        x, weight = as_bfloat16(normal(2, 3 * filters[1], 5, 7)), as_bfloat16(normal(*filters))
        with emulating(cpu):
            assert error(*convolved("bfloat16", x, weight, **settings)) < 1e-5


@pytest.mark.usefixtures("narrow_at_any_cost")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_what_an_images_pixels_share_costs_no_precision(precision):
    with emulating("zen4"):
        got, wanted = convolved(precision, normal(2, 64, 12, 12) + 50 * normal(2, 64, 1, 1), normal(64, 64, 3, 3))
    assert np.linalg.norm(got - wanted) < 0.025 * np.linalg.norm(wanted - wanted.mean((2, 3), keepdims=True))


@pytest.mark.usefixtures("narrow_at_any_cost")
def test_bfloat16_on_small_planes_is_not_centred(monkeypatch):
    monkeypatch.setattr(methods, "_CENTRED_PIXELS", 1000)
    x, weight = as_bfloat16(normal(1, 33, 4, 5)), as_bfloat16(normal(40, 33, 3, 3))
    with emulating("zen4"):
        assert error(*convolved("bfloat16", x, weight, padding=(1, 1, 1, 1))) < 1e-5


def test_arms_dot_products_are_found(tmp_path):
    (description := tmp_path / "cpuinfo").write_text("processor\t: 0\nFeatures\t: fp asimd asimddp svebf16\n")
    assert target.arm_features(description) == {"dotprod"}
