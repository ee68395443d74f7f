"""An index array beside a reversed axis kills eager Paddle. Compiled, it selects what it does in NumPy."""

import operator

import numpy as np
import paddle
import pytest
from agreement import variants
from hypothesis import given
from hypothesis import strategies as st

import astjit
from astjit.runtime.operands import checked

VALUES = np.arange(4 * 5 * 6, dtype="float32").reshape(4, 5, 6)

bounds = st.none() | st.integers(-3, 3)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -2]))
slices = slices.filter(lambda s: all(len(range(size)[s]) > 1 for size in VALUES.shape))


@given(st.tuples(slices, slices, st.just([3, 0])).flatmap(st.permutations).map(tuple), st.sampled_from([1, -1]))
def test_reads_and_writes_are_numpys(subscript, step):
    array, base = VALUES.copy(), paddle.to_tensor(VALUES)
    view = base[::step, :, ::step]
    want = array[::step, :, ::step][subscript]
    np.testing.assert_array_equal(checked(operator.getitem)(view, subscript).numpy(), want)

    array[::step, :, ::step][subscript] = -want
    checked(operator.setitem)(view, subscript, paddle.to_tensor(-want))
    np.testing.assert_array_equal(base.numpy(), array)


def test_a_view_with_gaps_is_read_within_its_memory():
    """Paddle 3.2 reads past the end."""
    got = checked(operator.getitem)(paddle.to_tensor(VALUES)[:, 1:3], [3, 0])
    np.testing.assert_array_equal(got.numpy(), VALUES[:, 1:3][[3, 0]])


@pytest.mark.parametrize("mask", [True, paddle.to_tensor(True)])
def test_a_mask_without_axes_counts_as_an_array(mask):
    base = paddle.to_tensor(VALUES)
    checked(operator.setitem)(base[::-1], mask, paddle.to_tensor([-1.0]))
    assert (base.numpy() == -1).all()


def picked(x, rows):
    return x[rows, ::-1] * 2 + x[..., [1, 2], ::-1].sum()


def overwritten(x, rows):
    y = x * 2
    y[rows, ::-2] = x[0, :3]
    return y


@pytest.mark.parametrize("rows", [np.array([2, 0]), np.array([True, False, True, False])])
@pytest.mark.parametrize("function", [picked, overwritten])
def test_compiled_values_and_gradients(function, rows):
    compiled, want = astjit.compile(function, full_graph=True), function(VALUES, rows)
    # Both functions are linear, so the gradient of their sum is their response to each element.
    units = np.eye(VALUES.size, dtype="float32").reshape(-1, *VALUES.shape)
    gradient = np.reshape([function(unit, rows).sum() for unit in units], VALUES.shape)
    for _ in range(3):
        x = paddle.to_tensor(VALUES, stop_gradient=False)
        got = compiled(x, paddle.to_tensor(rows))
        got.sum().backward()
        np.testing.assert_allclose(got.numpy(), want)
        np.testing.assert_allclose(x.grad.numpy(), gradient)
    assert variants(compiled)[0].executable
