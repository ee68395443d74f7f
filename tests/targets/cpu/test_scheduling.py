"""What is fused, what is shared, and how much memory it takes."""

import numpy as np
import pytest
from native_graphs import Sketch, check, launches

from astjit.targets.cpu.arena import MemoryPlan
from astjit.targets.cpu.schedule import schedule


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def check_static(graph):
    check(graph, [normal(*value.type.shape) for value in graph.inputs], tolerance=1e-4)


def arena_bytes(graph):
    return MemoryPlan(schedule(graph)).static_bytes


@pytest.mark.parametrize("is_static", [True, False])
def test_a_residual_norm_and_a_softmax_are_one_kernel_with_no_intermediate(is_static):
    sketch = Sketch()
    sizes = sketch.scalar(), sketch.scalar()
    shape = (3, 7, 50) if is_static else (3, *sizes)
    total = sketch.add(sketch.tensor(*shape), sketch.tensor(*shape))
    centred = sketch.sub(total, sketch.div(sketch.spread("reduce_sum", total, 2), 50))
    scale = sketch.sqrt(sketch.reduce("reduce_sum", sketch.mul(centred, centred), 2))
    normed = sketch.div(centred, sketch.view("broadcast", scale, shape))
    graph = sketch.returns(sketch.softmax(normed, 2), total, scale)
    plan = MemoryPlan(schedule(graph))
    assert (len(launches(graph)), plan.static_bytes, plan.slots) == (1, 0, {})
    check(graph, [7, 50, normal(3, 7, 50), normal(3, 7, 50)])


def test_splitting_and_merging_heads_needs_no_copy():
    sketch = Sketch()
    heads = sketch.transpose(sketch.view("reshape", sketch.exp(sketch.tensor(10, 96)), [10, 4, 24]), 1, 0, 2)
    graph = sketch.returns(sketch.view("reshape", sketch.neg(heads), [4, 240]))
    assert len(launches(graph)) == 1
    check_static(graph)


def test_a_short_axis_that_is_sliced_away_is_never_stored():
    sketch = Sketch()
    a, b = (sketch.view("broadcast", sketch.tensor(*shape), [60, 70, 2]) for shape in ([60, 1, 2], [1, 70, 2]))
    sides = sketch.maximum(sketch.minimum(a, b), 0)
    graph = sketch.returns(sketch.mul(sketch.slice(sides, 2, 0, 1), sketch.slice(sides, 2, 1, 1)))
    kernel = launches(graph)[-1].kernel
    assert arena_bytes(graph) < 1000
    assert {step.at.strides[kernel.vector] for step in kernel.body if step.at} == {0, 1}
    check_static(graph)


def test_a_cheap_table_of_pairs_is_computed_again_by_each_reader():
    sketch = Sketch()
    a, b = (sketch.view("broadcast", sketch.tensor(*shape), [60, 70, 2]) for shape in ([60, 1, 2], [1, 70, 2]))
    gaps = sketch.sub(a, b)
    areas = sketch.mul(sketch.slice(gaps, 2, 0, 1), sketch.slice(gaps, 2, 1, 1))
    graph = sketch.returns(areas, sketch.reduce("reduce_max", gaps, 0, 1, 2))
    assert arena_bytes(graph) < 1000
    kernel = launches(graph)[-1].kernel
    assert {step.at.strides[kernel.vector] for step in kernel.body if step.at} == {0, 1}
    check_static(graph)


def test_pairwise_distances_read_whole_vectors():
    sketch = Sketch()
    a, b = (sketch.view("broadcast", sketch.tensor(*shape), [30, 41, 16]) for shape in ([30, 1, 16], [1, 41, 16]))
    graph = sketch.returns(sketch.reduce("reduce_sum", sketch.abs(sketch.sub(a, b)), 2))
    kernel = launches(graph)[-1].kernel
    assert kernel.vector < kernel.rows
    assert {step.at.strides[kernel.vector] for step in kernel.body if step.at} == {0, 1}
    check_static(graph)


def test_column_sums_of_one_array_share_a_kernel():
    sketch = Sketch()
    dy, x = sketch.tensor(100, 300), sketch.tensor(100, 300)
    graph = sketch.returns(sketch.reduce("reduce_sum", dy, 0), sketch.reduce("reduce_sum", sketch.mul(dy, x), 0))
    (launch,) = launches(graph)
    assert launch.kernel.vector == 0
    check_static(graph)


@pytest.mark.parametrize(("op", "axes"), [("reduce_sum", (1,)), ("reduce_max", (0, 1)), ("argmin", (1,))])
def test_the_columns_of_a_large_array_are_reduced_a_band_of_rows_at_a_time(op, axes):
    sketch = Sketch()
    graph = sketch.returns(sketch.reduce(op, sketch.abs(sketch.tensor(2, 1040, 1031)), *axes))
    assert launches(graph)[0].loops[-1] == 16
    check_static(graph)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool"])
def test_a_transposition_goes_by_tiles(dtype):
    sketch = Sketch()
    graph = sketch.returns(sketch.transpose(sketch.tensor(2, 37, 53, dtype=dtype), 0, 2, 1))
    assert launches(graph)[0].kernel.tile is not None
    check(graph, [normal(2, 37, 53).clip(0).astype(dtype)])


def test_an_index_out_of_range_exits_though_its_element_is_sliced_away():
    sketch = Sketch()
    x, index = sketch.tensor(5), sketch.tensor(20, dtype="int64")
    graph = sketch.returns(sketch.slice(sketch.node("gather", "float32", [20], x, index, axis=0), 0, 0, 3))
    assert check(graph, [normal(5), np.arange(20) % 5]) is not None
    for bad in (5, -1, 2**62):
        assert check(graph, [normal(5), np.array([0] * 19 + [bad])]) is None


def test_unrolled_steps_share_kernels_and_memory():
    sketch = Sketch()
    xs, state = sketch.tensor(50, 16, 16), sketch.tensor(1, 16, 16)
    for step in range(50):
        state = sketch.softmax(sketch.add(sketch.transpose(state, 0, 2, 1), sketch.slice(xs, 0, step, 1)), 2)
    graph = sketch.returns(state)
    assert len({launch.kernel for launch in launches(graph)}) <= 3  # the first step, the last, and all others
    assert arena_bytes(graph) <= 4 * 16 * 16 * 4
    check_static(graph)


def test_long_chains_neither_recurse_nor_grow_the_code():
    sketch = Sketch()
    x = sketch.tensor(3, 3)
    for _ in range(1500):
        x = sketch.sub(x, sketch.mul(x, 0.001))
    for _ in range(1500):
        x = sketch.transpose(x, 1, 0)
    graph = sketch.returns(x)
    assert sum(len(kernel.body) for kernel in {launch.kernel for launch in launches(graph)}) < 1500
    check_static(graph)
