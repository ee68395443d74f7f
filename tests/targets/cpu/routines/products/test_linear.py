"""Rows times a frozen weight, with terms in pairs and without."""

import ctypes

import numpy as np
import pytest
from native_graphs import AARCH64, AVX2, AVX512, can_run
from routine_runner import Narrow, Primitives, Wide, emitted_for, run

from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.products import pairing

PAIRS = {"triple": AVX2.triple, "cpu": "znver3", "features": AVX2.features, "poisons": True}
needs_avx2 = pytest.mark.skipif(not can_run(AVX2), reason="pairs are taken only on x86")


def layer(rows, depth, columns, dtype="float32"):
    """A residual layer, whose rows lie apart and are counted at run time."""
    graph = Primitives(dtype)
    shape = (count := graph.size(rows)), columns
    x, weight = graph.input(count, depth + 3), graph.input(depth, columns)
    a = graph("slice", (count, depth), x, starts=(0, 2), steps=(1, 1))
    return graph, graph("add", shape, graph("matmul", shape, a, weight), graph.input(*shape)), weight


def uses_linear(selected, pairs):
    (routine,) = (node.kwargs["routine"] for node in selected.nodes() if node.op == "routine")
    return ("products.linear", pairs) in [
        (code.module, code.arguments[-1]) for code in (routine.entry, *routine.context) if code
    ]


@pytest.mark.parametrize(
    ("cpu", "dtype", "pairs"),
    [
        pytest.param(target.Target(**PAIRS), "float32", True, marks=needs_avx2),
        pytest.param(Wide(**PAIRS), "float32", True, marks=needs_avx2),
        pytest.param(target.BASELINE, "float32", False, marks=needs_avx2),
        (Narrow(**vars(target.host()) | {"poisons": True}), "float64", False),
    ],
    ids=["paired", "wide", "baseline", "narrow"],
)
def test_any_size_on_any_number_of_threads(threads, cpu, dtype, pairs):
    with target.targeting(cpu):
        for sizes in (9, 64, 96), (14, 392, 141), (31, 72, 300), *[(403, 200, 97)] * pairs:
            graph, result, weight = layer(*sizes, dtype)
            threads(1)
            graph.check(result, frozen=[weight])
            selected = graph.select(result, frozen=[weight])
            assert uses_linear(selected, pairs)
            (alone,) = run(selected, *graph.arguments, *graph.packed)
            threads(3)
            np.testing.assert_array_equal(run(selected, *graph.arguments, *graph.packed)[0], alone)
        for rows in 0, 1:  # fewer than it was chosen for
            _, x, weight, residual = graph.arguments
            (few,) = run(selected, rows, x[:rows], weight, residual[:rows], *graph.packed)
            np.testing.assert_allclose(few, alone[:rows], atol=1e-4)


def paired(x, weight):
    graph = Primitives()
    a, b = graph.input(*x.shape), graph.input(*weight.shape)
    graph.arguments = [x.astype("float32"), weight.astype("float32")]
    with target.targeting(target.Target(**PAIRS)):
        selected = graph.select(graph("matmul", (len(x), weight.shape[1]), a, b), frozen=[b])
        assert uses_linear(selected, True)
        return run(selected, *graph.arguments, *graph.packed)[0]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def assert_within_rounding(x, weight, tolerance=1e-6):
    """Each element's error must be small beside its own terms, as that of a plain product is."""
    x, weight = (each.astype("float32").astype("float64") for each in (x, weight))
    assert (np.abs(paired(x, weight) - x @ weight) <= tolerance * (np.abs(x) @ np.abs(weight))).all()


@needs_avx2
def test_rows_of_any_scale_keep_their_accuracy():
    scales = 10.0 ** np.linspace(-24, 24, 48)[:, None]
    for x in normal(48, 256), np.abs(normal(48, 256)) + 3, np.maximum(normal(48, 256), 0):
        assert_within_rounding(x * scales, normal(256, 96) * 0.02)


@needs_avx2
def test_at_every_limit_at_once_the_error_is_within_the_bound_of_a_plain_product():
    depth = 384
    x, weight = normal(16, depth) * 1e-3, normal(depth, 96)
    x[:, :13] = np.sign(x[:, :13])  # nearly all of each row, on the weight's smallest rows
    weight[:13] /= 5
    weight[:, 5] /= 5
    assert pairing.survey(weight)[0] > 0
    assert_within_rounding(x, weight, depth * 2.0**-24)


@needs_avx2
def test_pairs_are_taken_and_a_row_does_not_depend_on_its_neighbours():
    x, weight = normal(12, 128), normal(128, 96)
    first, plain = paired(x, weight), paired(x * 2.0**40, weight) / 2.0**40
    assert (first != plain).any()
    x[1] *= 1e6
    x[11] = x[0]
    np.testing.assert_array_equal(paired(x, weight)[[0, 2, 3, 11]], first[[0, 2, 3, 0]])


@needs_avx2
def test_sparse_rows_and_those_that_are_not_finite_are_as_in_a_plain_product():
    x, weight = normal(20, 64), normal(64, 96)
    x[0], x[5], x[9, 1], x[14, 4], x[19, 7] = 0, np.eye(64)[4], np.inf, np.nan, -np.inf
    got, special = paired(x, weight), [0, 5, 9, 14, 19]
    with np.errstate(invalid="ignore"):
        wanted = (x[:, :, None] * weight).sum(1)
    np.testing.assert_array_equal(got[special], wanted[special])
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@needs_avx2
def test_the_callers_rounding_mode_is_kept():
    x, weight, library, downward = normal(12, 64), normal(64, 96), ctypes.CDLL(None), 0x400
    paired(x, weight)  # so that nothing is compiled in the other mode
    library.fesetround(downward)
    try:
        paired(x, weight)
        assert library.fegetround() == downward
    finally:
        library.fesetround(0)


UNSAFE = {
    "masked": np.triu,
    "in blocks": lambda weight: weight * np.kron(np.eye(2), np.ones((64, 48))),
    "positive": np.abs,
    "a small row": lambda weight: weight * np.where(np.arange(128) == 9, 1e-4, 1)[:, None],
    "a small column": lambda weight: weight * np.where(np.arange(96) == 9, 1e-2, 1),
    "a smallish row and column": lambda weight: weight / np.outer(*(1 + 7 * (np.arange(n) == 9) for n in weight.shape)),
    "a large element": lambda weight: weight + 1e3 * (weight == weight.max()),
    "tiny": lambda weight: weight * 1e-20,
    "zero": np.zeros_like,
}


@needs_avx2
@pytest.mark.parametrize("name", UNSAFE)
def test_an_uneven_weight_is_multiplied_plainly(name):
    weight = UNSAFE[name](normal(128, 96)).astype("float32")
    assert pairing.survey(normal(128, 96))[0] > 0 == pairing.survey(weight)[0]
    assert_within_rounding(normal(16, 128), weight)


@needs_avx2
@pytest.mark.parametrize(("x_size", "weight_size", "unit"), [(2000, 30, 1), (1, 20000, 1), (2000, 30, 2.0**-7)])
def test_a_product_of_integers_is_exact(x_size, weight_size, unit):
    x, weight = (normal(16, 256) * x_size).round(), (normal(256, 96) * weight_size).round() * np.float32(unit)
    np.testing.assert_array_equal(paired(x, weight), x.astype("float64") @ weight)


def test_a_weight_in_bfloat16_is_not_taken_for_integers():
    assert pairing.survey((normal(64, 96).view("int32") & -(1 << 16)).view("float32"))[0] > 0


@needs_avx2
def test_an_infinite_weight_reaches_only_its_column():
    x, weight = normal(16, 64), normal(64, 96)
    weight[1, 3] = np.inf
    np.testing.assert_allclose(paired(x, weight), (x[:, :, None] * weight).sum(1), atol=1e-4)


@pytest.mark.parametrize(
    "cpu",
    [AARCH64, AVX512, pytest.param(target.Target(AVX512.triple, "znver4", AVX512.features), marks=needs_avx2)],
    ids=["aarch64", "avx512", "zen4"],
)
def test_code_is_emitted_for_other_cpus(cpu):
    graph, result, weight = layer(20, 64, 96)
    assert len(emitted_for(cpu, lambda: graph.select(result, frozen=[weight]))) >= 3
