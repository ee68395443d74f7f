"""Undoing a write restores every element, however few of them were saved."""

import contextlib

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sketches import Sketch

from astjit.compiler import compile_graph
from astjit.compiler.plan import Settings
from astjit.runtime.operands import checked
from astjit.targets.replay.undo import Exit, Journal

SHAPE = (9, 10, 11, 12)
VALUES = np.arange(1, np.prod(SHAPE) + 1).reshape(SHAPE)

bounds = st.none() | st.integers(-14, 14)
rows = st.lists(st.integers(-9, 8), min_size=2, max_size=2)
items = st.one_of(
    st.integers(-10, 10),
    st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, 5, -1])),
    st.sampled_from([None, ..., True]),
    rows,
    (rows | st.integers(-9, 8)).map(paddle.to_tensor),
)


@given(st.lists(st.lists(items, min_size=1, max_size=3), min_size=1, max_size=3), st.sampled_from(["float32", "int64"]))
def test_assignments_are_undone(subscripts, dtype):
    tensor, journal = paddle.to_tensor(VALUES.astype(dtype)), Journal()
    for subscript in map(tuple, subscripts):
        journal.save_part(tensor, subscript)
        with contextlib.suppress(Exception):
            checked(paddle.Tensor.__setitem__)(tensor, subscript, 0)
    journal.undo(Exit())
    np.testing.assert_array_equal(tensor.numpy(), VALUES)


IDS = paddle.to_tensor([1, 4])


@pytest.mark.parametrize(
    ("op", "arguments", "in_part"),
    [
        ("Tensor.scatter_", (IDS, paddle.zeros([2, 64])), True),
        ("Tensor.index_add_", (IDS, 1, paddle.ones([64, 2])), True),
        ("Tensor.index_add_", (IDS, -1, paddle.ones([64, 2])), True),
        ("Tensor.index_put_", ((IDS, IDS), paddle.zeros([2])), True),
        ("Tensor.put_along_axis_", (IDS.reshape([2, 1]), paddle.zeros([2, 1]), 0), True),
        ("Tensor.index_fill_", (IDS, 0, 1), False),
    ],
)
def test_indexed_writes_are_undone(op, arguments, in_part):
    values = np.arange(64 * 64, dtype="float32").reshape(64, 64)
    tensors = [item for item in paddle.utils.flatten(arguments) if not isinstance(item, int)]
    g = Sketch(paddle.to_tensor(values), 1, *tensors)
    tensor, flag, *others = g.inputs
    inputs = iter(others)
    g(op, tensor, *paddle.utils.map_structure(lambda a: a if isinstance(a, int) else next(inputs), arguments))
    for _ in g.branch(flag, keys=(1,)):
        g.finish()
    executable = compile_graph(g.graph, Settings(native=False))
    assert ("save_part" in executable.source) == in_part

    tensor = paddle.to_tensor(values)
    assert executable.run(tensor, 2, *tensors) is None
    np.testing.assert_array_equal(tensor.numpy(), values)
    assert executable.run(tensor, 1, *tensors) == (0,)
    assert (tensor.numpy() != values).any()


def test_many_parts_are_no_larger_than_the_whole():
    tensor, journal = paddle.to_tensor(VALUES), Journal()
    for step in range(1000):
        journal.save_part(tensor, (step % 9, 0, 0))
        tensor[step % 9, 0, 0] = -step
    assert len(journal._steps) < 100
    journal.undo(Exit())
    np.testing.assert_array_equal(tensor.numpy(), VALUES)
