"""Gradients through branches and loops on tensors: one native segment, joined to autograd once for each call."""

import numpy as np
import paddle
import pytest
from agreement import ran_natively, variants
from native_backward import counting_native_backwards

import astjit


def fixed_point(x, w, b):
    """At convergence the error is 0, where the slope of its root is infinite; but no gradient flows through it."""
    error = x.abs().sum() + 1
    while error > 0.05:
        new = paddle.tanh(x @ w * 0.2 + b)
        error = ((new - x) * 8).round().square().sum().sqrt()
        x = new
    return x


def two_states(x, w, b):
    memory = x * b
    while memory.abs().sum() < 60:
        memory = memory * 1.5 + paddle.sigmoid(x @ w)
        x = paddle.tanh(memory) * b
    return x


def swapped(x, w, b):
    y, count = x @ w, 0
    while (x.abs() + y.abs()).sum() < 200:
        x, y = y, x * 1.5 + paddle.sin(y)
        count += 1
    return x + y * b, count


def one_value_in_two_names(x, w, b):
    y = z = x @ w
    while y.abs().sum() < 100:
        y = z = y * 1.2 + z * 0.5 + b
    return y * z


def branch_in_a_loop(x, w, b):
    """`w` gets a gradient only if some round takes its branch."""
    while x.abs().sum() < 40:
        if x.sum() > 0:  # noqa: SIM108
            x = x * 2 + paddle.sin(x @ w) * 0.1
        else:
            x = x * 2 + paddle.cos(b) * 0.01
    return x.square().mean(), x.detach() + 1


def nested(x, w, b):
    total = (x * b).sum()
    for _ in range((b.abs().sum() * 0 + 3).astype("int64")):
        y = paddle.tanh(x @ w)
        while y.abs().sum() < 30:
            y = y * 3 + b
        total = total + y.sin().sum()
    return total


def truncated(x, w, b):
    while x.abs().sum() < 40:
        x = x.detach() * 2 + paddle.tanh(x.detach() @ w) * 0.1
    return x * 2 if x.sum() > 0 else x.detach() * 3


def two_results(x, w, b):
    while x.abs().sum() < 40:
        x = x * 2 + paddle.tanh(x @ w) * 0.1
    logits = x * b
    return logits.sin().sum(), logits


def growing(x, w, b):
    while x.abs().sum() < 100:
        x = paddle.concat([x, paddle.tanh(x @ w) + b])
    return x * 2


def draw(seed):
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=(2 + seed % 3, 4)), rng.normal(size=(4, 4)), rng.normal(size=4)
    return [paddle.to_tensor(array, stop_gradient=False) for array in arrays]


def observe(function, seed):
    inputs = draw(seed)
    results = function(*inputs)
    first, *others = results if isinstance(results, tuple) else [results]
    if not first.stop_gradient:
        first.backward(paddle.ones_like(first).cumsum(-1).cos())
    return [first, *others, *(x.grad for x in inputs)]


def assert_same(got, wanted):
    for ours, eagers in zip(got, wanted, strict=True):
        assert (ours is None) == (eagers is None)
        if eagers is not None:
            np.testing.assert_allclose(np.array(ours), np.array(eagers), rtol=1e-7, atol=1e-9, equal_nan=False)


def warmed_up(function):
    compiled = astjit.compile(function, full_graph=True)
    astjit.reset(compiled)
    for seed in 2 * list(range(8)):
        assert_same(observe(compiled, seed), observe(function, seed))
    return compiled


@pytest.mark.parametrize(
    "function",
    [fixed_point, two_states, swapped, one_value_in_two_names, branch_in_a_loop, nested, truncated, growing],
)
def test_a_call_joins_autograd_once(function):
    with counting_native_backwards() as runs:
        compiled = warmed_up(function)
        before = runs()
        differentiable = sum(not observe(compiled, seed)[0].stop_gradient for seed in range(8))
    assert runs() - before == differentiable > 0
    assert not any("while" in variant.executable.source for variant in variants(compiled) if variant.executable)


def test_a_second_result_that_needs_a_gradient_ends_the_segment_after_the_loop():
    with counting_native_backwards() as runs:
        compiled = warmed_up(two_results)
        before, inputs = runs(), draw(1)
        loss, logits = compiled(*inputs)
        assert_same(paddle.grad(loss, logits, retain_graph=True), [logits.cos()])
        loss.backward()
    assert runs() == before + 1


def retained(function, x, w, b):
    y = function(x, w, b)
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(SystemError):
        y.backward()


def changed_in_place(function, x, w, b):
    weight = w * 1
    y = function(x, weight, b)
    weight.scale_(2.0)
    with pytest.raises(RuntimeError):
        y.backward()


def differentiated_twice(function, x, w, b):
    for _ in range(2):
        (slope,) = paddle.grad(function(x, w, b * x.sum()), x, create_graph=True)
        slope.square().sum().backward()


@pytest.mark.parametrize("play", [retained, changed_in_place, differentiated_twice])
def test_no_seam_with_autograd(play):
    got, wanted = draw(1), draw(1)
    play(compiled := warmed_up(two_states), *got)
    assert ran_natively(compiled)
    play(two_states, *wanted)
    assert_same([x.grad for x in got], [x.grad for x in wanted])
