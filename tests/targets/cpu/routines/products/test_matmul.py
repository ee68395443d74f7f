"""Products of every shape and stride, their epilogues, and which routine takes each."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from routine_runner import Primitives, assert_close, run

from astjit.targets.cpu import supports

SIZES = [(1, 1, 1), (1, 70, 600), (2, 9, 70), (5, 5, 13), (7, 33, 17), (13, 300, 45), (40, 700, 531), (1100, 20, 9)]


def matrix(graph, rows, columns, transposed):
    if transposed:
        return graph("transpose", (rows, columns), graph.input(columns, rows), perm=(1, 0))
    return graph.input(rows, columns)


def relu(graph, x):
    shape = x.tensor.shape
    zero = graph("full", shape, 0.0)
    return graph("select", shape, graph("gt", shape, x, zero), x, zero)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [*SIZES, (50, 40, 1), (1, 40, 1), (5, 1, 9), (0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_ragged_and_transposed(dtype, transposed, sizes):
    rows, depth, columns = sizes
    graph = Primitives(dtype)
    a, b = matrix(graph, rows, depth, transposed[0]), matrix(graph, depth, columns, transposed[1])
    left = graph.check(graph("matmul", (rows, columns), a, b))
    assert left == ["routine"] or min(sizes) <= 1


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(1001, 3, 3), (3, 3, 1001), (37, 4, 70), (37, 16, 3), (9, 8, 8), (1, 64, 20)])
def test_a_thin_product_is_a_fused_kernel(transposed, sizes):
    rows, depth, columns = sizes
    graph = Primitives()
    a, b = matrix(graph, rows, depth, transposed[0]), matrix(graph, depth, columns, transposed[1])
    left = graph.check(graph("matmul", (rows, columns), a, b))
    assert "reduce_sum" in left and "routine" not in left


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(15, 100, 1), (31, 77, 2), (20, 161, 49), (13, 1300, 19), (26, 600, 203)])
def test_a_few_columns_beyond_the_vectors(sizes, transposed):
    rows, depth, columns = sizes
    graph = Primitives()
    width = graph.size(columns)
    y = graph("matmul", (rows, width), graph.input(rows, depth), matrix(graph, depth, width, transposed))
    assert graph.check(graph("abs", (rows, width), y)) == ["routine"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [*range(1, 15), 25, 26, 31, 32, 47])
def test_every_height_of_strip_adds_to_its_sums_once(rows, transposed):
    graph = Primitives()
    a = matrix(graph, rows, 570, transposed)
    graph.check(*(graph("matmul", (rows, columns), a, graph.input(570, columns)) for columns in (104, 109, 523)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1, 43, 9001), (3, 20, 3000)])
def test_a_few_rows_stream_through_a_wide_operand(sizes, dtype):
    rows, depth, columns = sizes
    graph = Primitives(dtype)
    product = graph("matmul", (rows, columns), graph.input(rows, depth), graph.input(depth, columns))
    assert graph.check(product) == graph.check(relu(graph, product)) == ["routine"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "depth"), [(9, 30_001), (4099, 64), (601, 443)])
def test_a_large_matrix_times_a_vector_is_read_in_bands(rows, depth, dtype):
    graph = Primitives(dtype)
    part = graph("slice", (rows, depth), graph.input(rows + 1, depth + 2), starts=(1, 2), steps=(1, 1))
    product = graph("matmul", (rows, 1), part, graph.input(depth, 1))
    graph.check(product)
    assert [node.kwargs["routine"].name for node in graph.select(product).nodes() if node.op == "routine"] == ["matvec"]


def test_a_narrow_product_with_a_large_transposed_operand_is_turned_round():
    graph = Primitives()
    y = graph("matmul", (530, 10), matrix(graph, 530, 130, transposed=True), graph.input(130, 10))
    assert graph.check(y) == ["routine", "transpose"]


@given(st.tuples(*[st.integers(0, 70)] * 4), st.booleans())
def test_one_selection_serves_every_size(sizes, transposed):
    graph = Primitives()
    batch, rows, depth, columns = map(graph.size, sizes)
    weight = graph("reshape", (1, depth, columns), matrix(graph, depth, columns, transposed))
    shape = batch, rows, columns
    y = graph("matmul", shape, graph.input(batch, rows, depth), graph("broadcast", (batch, depth, columns), weight))
    assert graph.check(graph("add", shape, y, graph.spread(graph.input(columns), shape, 2))) == ["routine"]


@pytest.mark.parametrize("varying", [False, True])
def test_attention_heads_are_strides(varying):
    graph = Primitives()
    batch, length = (graph.size(3), graph.size(19)) if varying else (3, 19)
    packed = graph.input(batch, length, 60)

    def heads(index, perm):
        part = graph("slice", (batch, length, 20), packed, starts=(0, 0, 20 * index), steps=(1, 1, 1))
        shape = batch, length, 4, 5
        return graph("transpose", [shape[axis] for axis in perm], graph("reshape", shape, part), perm=perm)

    scores = graph("matmul", (batch, 4, length, length), heads(0, (0, 2, 1, 3)), heads(1, (0, 2, 3, 1)))
    mixed = graph("matmul", (batch, 4, length, 5), scores, heads(2, (0, 2, 1, 3)))
    assert graph.check(mixed) == ["routine"] * 2


def test_operands_that_no_strides_describe_are_copied():
    graph = Primitives()
    a = graph("transpose", (4, 3, 2, 5, 6), graph.input(2, 3, 4, 5, 6), perm=(2, 1, 0, 3, 4))
    b = graph("slice", (4, 3, 2, 6, 11), graph.input(4, 3, 2, 12, 22), starts=(0, 0, 0, 11, 1), steps=(1, 1, 1, -2, 2))
    assert graph.check(graph("matmul", (4, 3, 2, 5, 11), a, b)) == ["transpose", "slice", "routine"]


@pytest.mark.parametrize("sizes", SIZES[1:])
def test_bias_residual_and_relu_are_fused(sizes):
    rows, depth, columns = sizes
    graph = Primitives()
    shape = rows, columns
    y = graph("matmul", shape, graph.input(rows, depth), graph.input(depth, columns))
    y = graph("add", shape, y, graph.spread(graph.input(columns), shape, 1))
    y = graph("sub", shape, graph.input(*shape), y)
    graph.arguments[-1][0, :3] = np.nan, np.inf, -np.inf
    assert graph.check(relu(graph, y), relu(graph, graph.input(1)))[0] == "routine"
    assert graph.check(graph("maximum", shape, y, graph("full", shape, 0.0))).count("routine") == 1


def test_a_value_that_others_need_ends_the_epilogue():
    graph = Primitives()
    x, weight = graph.input(9, 9), graph.input(9, 9)
    first, second = graph("matmul", (9, 9), x, weight), graph("matmul", (9, 9), weight, x)
    total = graph("add", (81,), graph("reshape", (81,), first), graph("reshape", (81,), second))
    assert graph.check(graph("neg", (81,), total), total) == ["routine", "routine", "neg"]


def test_nothing_moves_past_a_write():
    graph = Primitives()
    x = graph.input(9, 9)
    swapped = graph("transpose", (9, 9), x, perm=(1, 0))
    y = graph("matmul", (9, 9), x, x)
    graph("update", (9, 9), x, graph.input(9, 9), offset=0, strides=(9, 1))
    graph.graph.body.nodes[-1].writes = (x,)
    selected = graph.select(graph("neg", (9, 9), y), graph("matmul", (9, 9), swapped, x))
    # The last product reads the old `x` and its transpose, so both are copied before the write.
    ops = [node.op for node in selected.nodes()]
    assert ops == ["transpose", "routine", "copy", "copy", "update", "neg", "routine"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", SIZES[2:])
def test_a_frozen_weight_is_read_once(sizes, transposed):
    rows, depth, columns = sizes
    graph = Primitives()
    y = graph("matmul", (rows, columns), graph.input(rows, depth), matrix(graph, depth, columns, transposed))
    x, weight = graph.arguments
    selected = graph.select(y, frozen={graph.graph.inputs[1]})
    assert_close(run(selected, x, np.zeros_like(weight), *graph.packed)[0], x @ (weight.T if transposed else weight))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("depth", "columns"), [(77, 1031), (2051, 70)])
@pytest.mark.parametrize(("rows", "varies"), [(1, False), (3, False), (0, True), (2, True), (7, True), (9, True)])
def test_a_few_rows_stream_through_a_packed_weight(rows, varies, depth, columns, dtype):
    graph = Primitives(dtype)
    rows, weight = graph.size(rows) if varies else rows, graph.input(depth, columns)
    y = graph("matmul", (rows, columns), matrix(graph, rows, depth, transposed=varies), weight)
    y = graph("add", (rows, columns), y, graph.input(rows, columns))
    graph.check(y, frozen={weight})
    (call,) = (node for node in graph.select(y, frozen={weight}).nodes() if node.op == "routine")
    assert call.kwargs["routine"].entry.module == "products.streaming"


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(("side", "module"), [(256, "matmul"), (1100, "streaming")])
def test_a_weight_that_stays_in_the_cache_between_its_products_is_not_streamed(side, module, is_frozen):
    graph = Primitives()
    weight = graph.input(side, side)
    results = [graph("matmul", (4, side), graph.input(4, side), weight) for _ in range(4)]
    graph.check(*results, frozen=(frozen := {weight} if is_frozen else set()))
    calls = [node for node in graph.select(*results, frozen=frozen).nodes() if node.op == "routine"]
    assert {call.kwargs["routine"].entry.module for call in calls} == {f"products.{module if is_frozen else 'matmul'}"}


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("is_returned", [False, True])
def test_only_the_rows_that_are_read_are_computed(varies, is_returned):
    graph = Primitives()
    length, rows, start = (graph.size(7), graph.size(21), graph.size(5)) if varies else (7, 21, 5)
    shape = 3, length, 70
    y = graph("reshape", shape, graph("matmul", (rows, 70), graph.input(rows, 20), graph.input(20, 70)))
    y = graph("mul", shape, graph.input(*shape), graph("add", shape, y, graph.spread(graph.input(70), shape, 2)))
    results = graph("slice", (3, 2, 70), y, starts=(0, start, 0), steps=(1, 1, 1)), *[y] * is_returned
    graph.check(*results)
    (call,) = (node for node in graph.select(*results).nodes() if node.op == "routine")
    assert np.prod(call.result.tensor.example_shape) == (21 if is_returned else 6) * 70


def test_integers_are_left_to_paddle():
    graph = Primitives("int64")
    graph("matmul", (2, 2), graph.input(2, 2), graph.input(2, 2))
    assert not supports(graph.graph.body.nodes[0])


@pytest.mark.parametrize("op", ["exp", "tanh", "erf"])
@pytest.mark.parametrize("columns", [3, 5, 11, 45])
def test_elementary_functions_are_fused(op, columns):
    graph = Primitives()
    y = graph("matmul", (7, columns), graph.input(7, 22), graph.input(22, columns))
    assert graph.check(graph("mul", (7, columns), y, graph(op, (7, columns), y))) == ["routine"]


def test_tiny_products_are_left_to_fused_kernels():
    graph = Primitives()
    assert "routine" not in graph.check(graph("matmul", (50, 3, 2), graph.input(50, 3, 4), graph.input(50, 4, 2)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [32, 37, 230])
def test_a_weight_that_many_products_read_is_packed_once(transposed, width):
    graph = Primitives()
    state, weight = graph.input(3, width), matrix(graph, width, width, transposed)
    for _ in range(4):
        state = graph("matmul", (3, width), state, weight)
    left = graph.check(state)
    assert left[-5:] == ["transpose", *["routine"] * 4]
