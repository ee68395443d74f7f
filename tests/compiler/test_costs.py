"""A little work on a large operand does not pay for a pass over all of it."""

import tracemalloc

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import agree, assert_same, variants

import astjit
from astjit.targets.replay.undo import Journal

N = 512
ROW = paddle.linspace(-1, 1, N)
MATRIX = np.arange(N * N, dtype="float32").reshape(N, N) / N**2


def executable_of(compiled):
    return next(variant.executable for variant in variants(compiled) if variant.executable)


def largest_input(executable):
    """In elements, of any native call."""
    calls = [node for node in executable.plan.graph.nodes() if node.op == "native"]
    assert calls
    tensors = [value for node in calls for value in node.operands if hasattr(value.type, "shape")]
    return max(np.prod(value.tensor.example_shape) for value in tensors)


@pytest.mark.parametrize("pick", [lambda a, i: a[i], lambda a, i: a.T[i], lambda a, i: a[[i, 3]][0]])
def test_only_the_rows_read_of_an_array_are_converted(pick):
    def function(array, x, i):
        return paddle.tanh(x + paddle.to_tensor(pick(array, i) * 2)) * 3 + 1

    compiled = agree(function, *[(MATRIX, ROW, i) for i in (1, 2, 5)])
    assert largest_input(executable_of(compiled)) <= 2 * N


@pytest.mark.parametrize("pick", [lambda t, i: t[i], lambda t, i: t.T[i], lambda t, i: t[i : i + 1].squeeze(0)])
def test_only_the_rows_read_of_a_strided_tensor_are_copied(pick):
    def function(tensor, x, i):
        return paddle.tanh(x + pick(tensor, i) * 2) * 3 + 1

    compiled = agree(function, *[(paddle.to_tensor(MATRIX).T, ROW, i) for i in (1, 2, 5)])
    assert largest_input(executable_of(compiled)) == N


def test_a_row_of_a_contiguous_tensor_is_read_by_the_kernel():
    compiled = agree(lambda tensor, x: paddle.tanh(x + tensor[3]) * 3, (paddle.to_tensor(MATRIX), ROW))
    counts = executable_of(compiled).plan
    assert counts.native_operations == counts.operations == 4


def test_arrays_are_converted_only_for_work_that_repays_it():
    def long_chain(a):
        return np.sqrt(np.maximum((a * 2 + 1) * a - 3, 0) + 1) / 2

    def every_step_escapes(a):
        b = a * 2
        c = b + 1
        d = c - a
        return b, c, d, d * d, d + 1

    assert executable_of(agree(long_chain, (MATRIX,))).plan.native_calls == 1
    assert executable_of(agree(every_step_escapes, (MATRIX,))).plan.native_calls == 0


@pytest.mark.parametrize(
    ("make", "left"), [(lambda: paddle.zeros([N, N]), 0), (lambda: paddle.ones([N, N]).msort(), 1)]
)
def test_a_large_tensor_is_not_copied_to_write_a_few_rows(make, left):
    def function(x):
        out = make()
        out[0], out[7] = paddle.tanh(x) * 2 + 1, paddle.exp(x) * 2 - 1
        return out

    executable = executable_of(agree(function, (ROW,)))
    assert [node.op for node in executable.plan.graph.nodes()].count("operator.setitem") == left
    (program,) = next(iter(executable.plan.natives.values())).programs
    assert not any("copy" in step.label for step in program.steps[1:]) and program.arena_bytes < 16 * N


def test_writes_that_numpy_makes_do_not_copy_the_array():
    def function(row):
        out = np.zeros((N, N), "float32")
        out[0] = row * 2
        out[1] += row
        out[2, 3] = 5
        return out

    row = ROW.numpy()
    compiled = agree(function, (row,))
    tracemalloc.start()
    try:
        compiled(row)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert MATRIX.nbytes < peak < 1.5 * MATRIX.nbytes


def test_a_write_in_place_leaves_what_was_read_before_it():
    def function(a):
        out = a * 2
        before, total = out[0].copy(), out.sum()
        out[0] = 7
        out[1:] = out[:-1]
        out[2] *= 3
        return out, before, total

    assert executable_of(agree(function, (MATRIX[:4, :3].copy(),))).plan.native_calls == 0


def test_a_view_of_constants_is_weighed_like_any_other():
    compiled = agree(lambda a: np.tanh(a * np.asarray([1.0, 2.0]) + 1) * 2, (MATRIX.reshape(-1, 2),))
    assert executable_of(compiled).plan.native_calls == 1


def test_a_call_that_may_give_its_operand_is_not_written_into_as_if_fresh():
    def function(a, order, x):
        b = np.diff(a, n=order)
        b += 1
        return paddle.tanh(x * 2 + 1) if x.sum() > 0 else x

    compiled = astjit.compile(function)
    for order in (1, 2, 3, 1, 2, 3):
        compiled(np.zeros(20), order, ROW + 1)
    assert executable_of(compiled)
    array = np.zeros(20)
    compiled(array, 0, ROW - 1)
    assert array.tolist() == [1] * 20


@pytest.mark.parametrize(("dtype", "backup"), [("float32", "journal.log"), ("complex64", "journal.save_part")])
def test_a_write_into_a_cache_backs_up_only_its_row(dtype, backup, monkeypatch):
    def step(cache, x, i):
        cache[i] += (paddle.tanh(x) * 2).astype(dtype)
        return x * 2 if (cache[i].astype("float32") * x).sum() > 0 else x * 3

    def run(function):
        cache = paddle.to_tensor(MATRIX, dtype)
        outputs = [function(cache, ROW, i) for i in (1, 2, 3, 4)]
        cache[5] = (-9 * ROW).astype(dtype)  # so that the next call leaves the graph after its write
        return cache, outputs, function(cache, ROW, 5)

    monkeypatch.setattr(Journal, "save_contents", lambda *_: pytest.fail("the whole cache was copied"))
    compiled = astjit.compile(step, full_graph=True)
    assert_same(run(step), run(compiled))
    assert any(backup in variant.source for variant in variants(compiled))


def test_a_write_whose_backup_costs_more_than_it_saves_is_left_to_paddle():
    compiled = agree(lambda x, y: x.add_(y).ndim, (paddle.zeros([N, N]), paddle.ones([N, N])))
    assert executable_of(compiled).plan.native_calls == 0


COLUMN = paddle.arange(N).reshape([N, 1]) * 7 % N


@pytest.mark.parametrize(
    "write",
    [
        lambda table, x: table.scatter_add_(1, COLUMN, x[:, None]),
        lambda table, x: table.put_along_axis_(COLUMN[:2, :1], x[None], axis=-2, reduce="add"),
        lambda table, x: table.index_add_(COLUMN[:1, 0], axis=-1, value=x[:, None]),
    ],
)
def test_a_write_along_an_axis_backs_up_only_its_elements(write, monkeypatch):
    def step(table, x):
        write(table, paddle.tanh(x) + 2)
        return table[0] * 2 if x.sum() > 0 else table[0] * 3

    def run(function):
        table = paddle.to_tensor(MATRIX)
        return table, [function(table, ROW + shift) for shift in (1, 2, 3, -1, 1)]  # the fourth exits after its write

    monkeypatch.setattr(Journal, "save_contents", lambda *_: pytest.fail("the whole table was copied"))
    compiled = astjit.compile(step, full_graph=True)
    assert_same(run(step), run(compiled))
    assert any("journal.save_part" in variant.source for variant in variants(compiled))


def test_elements_put_along_an_axis_are_written_natively():
    def step(table, index, x):
        table.put_along_axis_(index, paddle.tanh(x), axis=1)
        return table[0] * 2 if x.sum() > 0 else table[0] * 3

    def run(function):
        table, repeated = paddle.to_tensor(MATRIX), paddle.concat([COLUMN, COLUMN // 2 * 2], 1)
        return table, [
            function(table, repeated, ROW.reshape([-1, 2]).tile([2, 1]) + shift) for shift in (1, 2, 3, -1, 1)
        ]

    compiled = astjit.compile(step, full_graph=True)
    assert_same(run(step), run(compiled))
    assert "journal.log" in executable_of(compiled).source and "put_along_axis" not in executable_of(compiled).source


def test_a_little_work_after_a_write_does_not_force_a_backup():
    def step(table, x):
        table.fill_diagonal_(3.0)
        return paddle.tanh(x * 2 + 1)

    assert "journal.save" not in executable_of(agree(step, (paddle.to_tensor(MATRIX), ROW))).source


STATISTICS = paddle.zeros([64]), paddle.ones([64])


def mean_square(x, weight):
    return x.square().mean()


def depthwise(x, weight):
    return F.conv2d(x, weight, groups=x.shape[1])


def normalised(x, weight):
    return F.batch_norm(x, *STATISTICS, weight, weight, training=True)


def product(x, weight):
    return paddle.matmul(x, weight)


@pytest.mark.parametrize(
    ("function", "shapes", "native_calls"),
    [
        (mean_square, ([64, N], [1]), 0),
        (mean_square, ([4 * N, N], [1]), 1),
        (product, ([1, N], [N, N]), 0),
        (product, ([N, N], [N, N]), 1),
        (normalised, ([256, 64], [64]), 0),
        (normalised, ([4096, 64], [64]), 1),
        (depthwise, ([1, 8, 32, 32], [8, 1, 7, 7]), 1),
    ],
)
def test_autograd_is_joined_only_for_work_that_repays_it(function, shapes, native_calls):
    operands = [paddle.create_parameter(shape, "float32") for shape in shapes]
    compiled = astjit.compile(function)
    for _ in range(3):
        compiled(*operands)
    assert executable_of(compiled).plan.native_calls == native_calls


def test_numpy_work_that_would_stay_in_numpy_is_left_to_python():
    def padded(a):
        out = np.zeros((len(a) + 2, len(a) + 2))
        out[1:-1, 1:-1] = a[::-1].copy()
        return out, np.max(a[0]), a.T.sum(0)

    compiled = astjit.compile(padded)
    for _ in range(4):
        assert_same(padded(MATRIX[:8, :8]), compiled(MATRIX[:8, :8]))
    assert not variants(compiled)
