"""Blends and sorting between guard pages, at every width of vector."""

import pytest
from native_graphs import CPUS, can_run
from primitive_reference import evaluate
from routine_runner import Primitives, assert_close, run

from astjit.ir.graph import Return
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.lookups.calls import select_lookups


def indices(graph, high, *shape):
    array = graph.rng.integers(-2, high + 2, shape, "int32")
    array.flat[0] = 2**30
    return graph("constant", shape, array, dtype="int32")


@pytest.mark.parametrize(
    ("cpu", "dtype", "channels", "rows"),
    [
        ("baseline", "float32", 19, 9),
        ("avx2", "float64", 16, 9),
        ("avx2", "float32", 3, 700),
        ("wide", "float32", 70, 9),
    ],
)
def test_blends_and_their_gradients(cpu, dtype, channels, rows):
    if not can_run(CPUS[cpu]):
        pytest.skip("the host lacks these instructions")
    graph = Primitives(dtype)
    tables = graph("transpose", (2, rows, channels), graph.input(2, channels, rows), perm=(0, 2, 1))
    index, weights, dy = indices(graph, rows, 2, 2, 67, 3), graph.input(2, 2, 67, 3), graph.input(2, 67, channels)
    down, across = (
        indices(graph, rows - 4, 5, 2, 3),
        graph("constant", (5, 3, 2), graph.rng.integers(-1, 4, (5, 3, 2)), dtype="int32"),
    )
    lists = indices(graph, 1, 5), down, graph.input(5, 2, 3), across, graph.input(5, 3, 2)
    results = (
        graph("blend", dy.tensor.shape, tables, index, weights),
        graph("blend_table_grad", tables.tensor.shape, dy, index, weights),
        graph("blend_weight_grad", index.tensor.shape, tables, index, dy),
        graph("outer_blend", (5, 6, channels), tables, *lists),
        graph("outer_blend_grad", tables.tensor.shape, graph.input(5, 6, channels), *lists),
    )
    check(graph, results, CPUS[cpu])


def test_sorting_at_the_width_of_avx512():
    graph = Primitives()
    x = graph.input(3, 301)
    results = [graph("order", (3, count), x, descending=True, method="top", dtype="int64") for count in (2, 300)]
    check(graph, tuple(results), CPUS["wide"])


def check(graph, results, cpu):
    graph.graph.body.end = Return(0, results)
    expected = evaluate(graph.graph, *graph.arguments)[1:]
    with target.targeting(cpu):
        selected = select_lookups(graph.graph)
        assert sum(node.op == "routine" for node in selected.nodes()) == len(results)
        for at_end in (True, False):
            for got, wanted in zip(run(selected, *graph.arguments, at_end=at_end), expected, strict=True):
                assert_close(got.astype(graph.dtype), wanted.astype(graph.dtype))
