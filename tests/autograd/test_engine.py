"""A signal's handler may run at any instruction of a compiled backward or update. The program sees what eager shows."""

import gc
import itertools
import signal
import sys
import weakref

import numpy as np
import paddle
import pytest
from agreement import ran_natively
from native_backward import counting_native_backwards
from paddle import nn

import astjit
from astjit.autograd import engine, join
from astjit.compiler import linking
from astjit.runtime.optimizers import fused_steps, step


class Deadline(KeyError):
    pass


@pytest.fixture(params=[KeyboardInterrupt, Deadline])
def error(request):
    """What the handler of SIGUSR1 raises."""

    def handler(number, frame):
        raise error.with_traceback(None)

    error = request.param()
    usual = signal.signal(signal.SIGUSR1, handler)
    yield error
    signal.signal(signal.SIGUSR1, usual)


def interrupted_at(moment, inside, action):
    """Signal at this event in a call of `inside`, from its very start. Gives the exception, and whether it was due."""
    events, sent = itertools.count(), []

    def trace(frame, event, argument):
        if event == "call" and frame.f_code is not inside.__code__ and frame.f_back.f_trace is None:
            return None
        if next(events) == moment:
            sent.append(event)
            signal.raise_signal(signal.SIGUSR1)
        return trace

    usual = sys.gettrace()
    gc.disable()  # Python drops what is raised in a finalizer, whatever garbage that belongs to
    sys.settrace(trace)
    try:
        action()
    except BaseException as error:
        return error, bool(sent)
    finally:
        sys.settrace(usual)
        gc.enable()
    return None, bool(sent)


def network():
    paddle.seed(0)
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.Tanh())))


def settle(net, x):
    while x.abs().sum() < 3000:
        x = 2 * x + net(x)
    return x


def straight(net, x):
    return net(x)


def gradients(net):
    return np.concatenate([weight.grad.numpy().ravel() for weight in net.parameters()])


@pytest.mark.parametrize("function", [straight, settle])
@pytest.mark.parametrize("is_partial", [False, True], ids=["backward", "grad"])
def test_an_interruption_comes_out_unchanged_after_the_whole_pass(function, is_partial, error):
    net, x, compiled = network(), paddle.full([32, 64], 0.5), astjit.compile(function)
    astjit.reset(compiled)
    function(net, x).sum().backward()
    wanted = gradients(net)
    with counting_native_backwards() as runs:
        for _ in range(4):
            compiled(net, x).sum().backward()
        for moment in itertools.count():
            net.clear_gradients()
            loss = compiled(net, x).sum()
            run_pass = (lambda loss=loss: paddle.grad(loss, net[0].weight)) if is_partial else loss.backward
            raised, is_due = interrupted_at(moment, join._Hook.on_seed, run_pass)
            assert raised is (error if is_due else None)
            assert error.__context__ is None
            if is_partial:
                loss.backward()
            np.testing.assert_allclose(gradients(net), wanted, rtol=1e-3, atol=1e-3)
            if not is_due:
                break
    assert runs() > moment > 10


@pytest.mark.parametrize("times", [1, 2])
def test_an_interruption_while_the_backward_is_compiled(times, error, monkeypatch):
    """The first waits for the pass, and a second ends it."""
    net, x = network(), paddle.ones([32, 64])
    net(x).sum().backward()
    wanted = gradients(net)
    with counting_native_backwards() as runs:
        compiled = astjit.compile(net)
        losses = [compiled(x).sum() for _ in range(4)]
    for name in ("_link_backward", "compile_for_paddle")[:times]:
        usual = getattr(linking, name)
        monkeypatch.setattr(linking, name, lambda *args, f=usual: signal.raise_signal(signal.SIGUSR1) or f(*args))
    net.clear_gradients()
    with pytest.raises(type(error)) as caught:
        losses.pop().backward()
    assert caught.value is error
    np.testing.assert_allclose(gradients(net), wanted * (times == 1), rtol=1e-3, atol=1e-3)
    net.clear_gradients()
    losses.pop().backward()
    np.testing.assert_allclose(gradients(net), wanted, rtol=1e-3, atol=1e-3)
    assert runs() == 1


def test_an_exception_of_the_users_hook_is_still_paddles():
    def outcome(net):
        for _ in range(3):
            y = net(paddle.ones([32, 64]))
        y.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(OSError, match="ZeroDivisionError"):
            y.backward()

    outcome(network())
    outcome(compiled := astjit.compile(network()))
    assert ran_natively(compiled)


def update_weights(optimizer):
    optimizer.step()


def test_an_interrupted_update_is_done_wholly_or_not_at_all(error):
    net, compiled = nn.Linear(2, 2), astjit.compile(update_weights)
    optimizer = paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.1, 1), parameters=net.parameters())
    net(paddle.ones([2])).sum().backward()
    for _ in range(3):
        compiled(optimizer)

    def state():
        powers = (x for name, x in optimizer.state_dict().items() if "beta2_pow" in name)
        return [x.numpy() for x in (*net.parameters(), *powers)]

    seen = set()
    for moment in itertools.count():
        before = state()
        raised, is_due = interrupted_at(moment, step._step, lambda: compiled(optimizer))
        assert raised is (error if is_due else None)
        seen.add(frozenset(bool((old != new).all()) for old, new in zip(before, state())))
        if not is_due:
            break
    assert seen == {frozenset({True}), frozenset({False})}
    assert fused_steps(optimizer) > 2


@pytest.mark.parametrize("function", [straight, settle])
@pytest.mark.parametrize("ending", ["nothing", "backward", "grad", "create_graph", "failure"])
def test_a_run_is_freed_without_the_collector(function, ending):
    net, compiled = network(), astjit.compile(function)
    astjit.reset(compiled)
    for _ in range(4):
        compiled(net, paddle.full([32, 64], 0.5).requires_grad_()).sum().backward()
    gc.disable()
    try:
        x = paddle.full([32, 64], 0.5).requires_grad_()
        y = compiled(net, x)
        (run,) = (reference for reference in engine._unplaced.values() if id(x) in map(id, reference().stand_ins))
        held = [run, weakref.ref(x)]
        if ending == "backward":
            y.backward()
        elif ending == "failure":
            net[0].weight._bump_inplace_version()
            with pytest.raises(RuntimeError):
                y.backward()
        elif ending != "nothing":
            paddle.grad(y, x, create_graph=ending == "create_graph")
        x = y = None
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
