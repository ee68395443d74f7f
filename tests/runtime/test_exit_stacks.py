"""`contextlib.ExitStack` in a graph. Only an exit that would react to an exception divides the function."""

import contextlib

import paddle
import pytest
from agreement import assert_same, native_calls
from harness import outcome

import astjit
from astjit.runtime.api import compiled_of

X = paddle.to_tensor([1.0, -2.0, 3.0])
WEIGHT = paddle.to_tensor([0.5, 1.5, 2.5], stop_gradient=False)


@contextlib.contextmanager
def scope(log, name):
    log.append(f"enter {name}")
    try:
        yield len(name)
    finally:
        log.append(f"leave {name}")


def fail(log):
    log.append("fail")
    raise KeyError


def entering(x, log):
    with contextlib.ExitStack() as stack:
        sizes = [stack.enter_context(scope(log, name)) for name in ("a", "bc")]
        y = paddle.tanh(x) * sum(sizes)
        stack.enter_context(paddle.no_grad())
        stack.callback(log.append, "called")
        return y, x * WEIGHT + 1


def handing_over(x, log):
    with contextlib.ExitStack() as stack:
        stack.enter_context(scope(log, "a"))
        stack.callback(lambda *, word: log.append(word), word="called")
        rest = stack.pop_all()
    log.append("between")
    y = paddle.tanh(x) * 2
    rest.close()
    return y


def raising(x, log):
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope(log, "a"))
            stack.callback(fail, log)
            x = paddle.tanh(x) * 2
            raise ValueError
    except KeyError as error:
        log.append(type(error.__context__).__name__)
    return x


def suppressing(x, log):
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyError))
        stack.callback(fail, log)
        x = paddle.tanh(x) * 2 + 1
    return x


def pushing(x, log):
    with contextlib.ExitStack() as first:
        first.push(lambda kind, error, traceback: log.append(kind.__name__) or True)
        second = first.pop_all()
    with second:
        second.callback(fail, log)
        x = paddle.tanh(x) * 2 + 1
    return x


@pytest.mark.parametrize(
    ("function", "is_whole"),
    [(entering, True), (handing_over, True), (raising, True), (suppressing, False), (pushing, False)],
)
def test_a_stack_unwinds_as_pythons_does(function, is_whole):
    compiled = astjit.compile(function, full_graph=True)
    for _ in range(6):
        theirs, ours = [], []
        assert_same(outcome(function, X, theirs), compiled(X, ours))
        assert theirs == ours and paddle.is_grad_enabled()
    assert native_calls(compiled)
    assert any(path.is_divided for path in compiled_of(compiled).root.walk()) != is_whole
