"""Eager Paddle overruns its memory when an index array writes into a view with gaps. Compiled, it is NumPy's."""

import operator

import numpy as np
import paddle
import pytest
from agreement import variants

import astjit
from astjit.runtime.operands import checked, subscripts

VALUES = np.arange(4 * 5 * 6, dtype="float32").reshape(4, 5, 6)
ROWS = np.array([2, 0])

VIEWS = {
    "offset": lambda x: x[:, 1:],
    "gaps": lambda x: x[..., ::2],
    "column": lambda x: x[..., 1],
}
SUBSCRIPTS = {
    "rows": lambda shape: (ROWS,),
    "columns": lambda shape: (slice(1, None), ROWS),
    "last": lambda shape: (..., ROWS),
    "pairs": lambda shape: (ROWS, ROWS),
    "after an integer": lambda shape: (1, ROWS),
    "mask": lambda shape: (np.arange(np.prod(shape)).reshape(shape) % 3 == 0,),
    "column mask": lambda shape: (slice(None), np.arange(shape[1]) % 2 == 0),
    "empty mask": lambda shape: (slice(None), np.zeros(shape[1], bool)),
}


def as_tensors(items):
    return tuple(paddle.to_tensor(item) if isinstance(item, np.ndarray) else item for item in items)


@pytest.mark.parametrize("subscript", SUBSCRIPTS.values(), ids=SUBSCRIPTS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_are_numpys(view, subscript):
    index = subscript(view(VALUES).shape)
    want = view(VALUES)[index]
    for value in (-1.0, -want):
        array, base = VALUES.copy(), paddle.to_tensor(VALUES)
        view(array)[index] = value
        checked(operator.setitem)(view(base), as_tensors(index), *as_tensors([value]))
        np.testing.assert_array_equal(base.numpy(), array)


@pytest.mark.skipif(subscripts.IS_OLD, reason="Paddle 3.2 needs the copy")
def test_what_paddle_gets_right_is_not_copied(monkeypatch):
    monkeypatch.setattr(subscripts, "_flipped", lambda *args: pytest.fail("copied"))
    base = paddle.to_tensor(VALUES)
    view = base[:, 1:]
    checked(operator.getitem)(view, (1, ROWS))
    checked(operator.setitem)(view, view > 9, 0.0)
    checked(operator.setitem)(base[1:], (slice(None, None, 2), ROWS), 0.0)


def into_a_result(x, index, value):
    y = x * 2
    y[:, 1:][index] = value
    return y + 1


def into_a_view_of_an_argument(x, index, value):
    x[:, 1:][index] += value
    return x + 1


def into_an_argument(x, index, value):
    x[index] = value
    return x + 1


@pytest.mark.parametrize("index", [ROWS, np.array([True, False, True, False])], ids=["array", "mask"])
@pytest.mark.parametrize("function", [into_a_result, into_a_view_of_an_argument, into_an_argument])
def test_recordings_and_replays_are_numpys(function, index):
    """The argument is contiguous at first, since no guard notices when it becomes a view."""
    compiled, value = astjit.compile(function, full_graph=True), -np.arange(6, dtype="float32")
    for width in (6, 6, 6, 8, 8):
        array = np.arange(4 * 5 * width, dtype="float32").reshape(4, 5, width)
        base = paddle.to_tensor(array)
        got = compiled(base[..., :6], *as_tensors([index, value]))
        np.testing.assert_array_equal(got.numpy(), function(array[..., :6], index, value))
        np.testing.assert_array_equal(base.numpy(), array)
    assert variants(compiled)[0].executable


def test_gradients_pass_through_the_copy():
    def overwritten(x, rows, value):
        view = (x * 2)[:, 1:]
        view[rows] = value
        return view.clone()[:, rows]

    compiled, want = astjit.compile(overwritten, full_graph=True), np.zeros_like(VALUES)
    want[1::2, 1::2] = 2
    for _ in range(3):
        x, value = (paddle.to_tensor(each, stop_gradient=False) for each in (VALUES, VALUES[:2, 1:]))
        compiled(x, paddle.to_tensor(ROWS), value).sum().backward()
        np.testing.assert_array_equal(x.grad.numpy(), want)
        np.testing.assert_array_equal(value.grad.numpy(), want[1::2, 1:] / 2)
    assert variants(compiled)[0].executable


def test_index_put_takes_its_target_by_keyword():
    @astjit.compile
    def put(x, rows):
        return paddle.index_put_(x=x, indices=(rows,), value=x[:2] * 2)

    for _ in range(3):
        x = paddle.arange(4.0)
        assert put(x, paddle.to_tensor([3, 0])) is x
        assert x.tolist() == [2, 1, 2, 0]
