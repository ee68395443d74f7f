"""What threads do to each other through a compiled function is what they would do in eager."""

import contextlib
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from agreement import assert_same, load, native_calls, recordings, variants
from paddle import nn

import astjit
from astjit import worker
from astjit.bridge import paddle_watch
from astjit.runtime.recording.operations import Operation
from astjit.targets.replay import undo

X = paddle.linspace(-2, 2, 64 * 32).reshape([64, 32])


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def meanwhile(compiled, action):
    """Another thread acts after the guards of the next graph have passed, and before it runs."""
    pending, graphs = [action], [variant._namespace for variant in variants(compiled) if variant.executable]
    originals = [graph["run"] for graph in graphs]

    def interleaved(run):
        return lambda *inputs: (pending and on_another_thread(pending.pop()), run(*inputs))[1]

    for graph, run in zip(graphs, originals):
        graph["run"] = interleaved(run)
    yield
    for graph, run in zip(graphs, originals):
        graph["run"] = run
    assert not pending


@contextlib.contextmanager
def company():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set(), thread.join()


COUNTER = """
served = 0
class Slotted:
    __slots__ = ("served",)
def make():
    cell, net, slotted, table, pool = 0, paddle.nn.Tanh(), Slotted(), dict(), list(range(100))
    net.served = slotted.served = 0
    def count():
        global served
        nonlocal cell
        {update}
    def serve(x):
        y = net(x) * 2
        count()
        return y.exp() + 1
    return serve, lambda: {total}
"""
UPDATES = {
    "net.served += 1": "net.served",
    "net.served = net.served + 1": "net.served",
    "before = net.served\n        net.served = before + 1": "net.served",
    "slotted.served += 1": "slotted.served",
    "served += 1": "served",
    "cell = cell + 1": "cell",
    "before = served\n        served = before + 1": "served",
    "before = cell\n        cell = before + 1": "cell",
    "table['n'] = table.get('n', 0) + 1": "table['n']",
}


@pytest.mark.parametrize("begins_alone", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_no_update_is_lost(alone, update, begins_alone):
    serve, total = load(COUNTER.format(update=update, total=UPDATES[update]))["make"]()
    compiled = astjit.compile(serve, full_graph=True)
    for _ in range(5 * begins_alone):
        compiled(X)
    assert not begins_alone or {variant.operations for variant in variants(compiled)} == {4}
    with company():
        for _ in range(5):
            compiled(X)
        with meanwhile(compiled, lambda: compiled(X)):
            compiled(X)
    assert total() == 5 * begins_alone + 7
    assert native_calls(compiled)


def test_a_sum_in_a_tensor_is_left_to_python_once_threads_share_it():
    net = nn.Tanh()
    net.total = paddle.zeros([])

    def serve(x):
        y = net(x) * 2
        net.total = net.total + 1
        return y.exp() + 1

    compiled = astjit.compile(serve)
    for _ in range(3):
        compiled(X)
    for _ in range(4):
        on_another_thread(compiled, X)
    with meanwhile(compiled, lambda: compiled(X)):
        compiled(X)
    assert float(net.total) == 9


def test_a_flag_that_is_cleared_before_the_work_can_be_set_during_it():
    net = nn.Tanh()

    def refresh(x):
        net.is_dirty = False
        return net(x) * 2

    compiled = astjit.compile(refresh)
    with company():
        for _ in range(6):
            net.is_dirty = True
            compiled(X)
        net.is_dirty = True
        with meanwhile(compiled, lambda: setattr(net, "is_dirty", True)):
            compiled(X)
    assert net.is_dirty


def test_a_store_after_an_operation_stays_in_the_region():
    net = nn.Tanh()
    net.state = X

    def step(x):
        net.state = net(net.state + x)
        net.last = x
        return net.state * 2

    compiled = astjit.compile(step)
    with company():
        for _ in range(4):
            compiled(X)
    assert {variant.operations for variant in variants(compiled)} == {3}


@pytest.mark.filterwarnings("ignore:When training")
def test_running_statistics_take_every_threads_batch():
    x = X.tile([32, 1])  # enough to repay joining autograd
    eager, net = (nn.Sequential(nn.BatchNorm1D(32), nn.Tanh()) for _ in range(2))
    astjit.compile(net, full_graph=True)
    for _ in range(3):
        net(x)
    assert variants(net)[0].executable.plan.native_operations == 2
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: net(x), range(12)))
    for _ in range(15):
        eager(x)
    assert_same([eager[0]._mean, eager[0]._variance], [net[0]._mean, net[0]._variance])


def test_an_exit_does_not_undo_another_threads_write():
    total = paddle.zeros([])

    def run(x):
        total.add_(paddle.ones([]))
        y = paddle.tanh(x) * 2
        return y + 1 if y.sum() > 1 else y - 1

    compiled = astjit.compile(run)
    for _ in range(3):
        compiled(X + 1)
    for _ in range(3):
        on_another_thread(compiled, X + 1)
    with meanwhile(compiled, lambda: compiled(X + 1)):
        compiled(X - 1)
    assert float(total) == 8
    assert not any(variant.hazards.exclusive for variant in variants(compiled))


@pytest.mark.parametrize("draw", [lambda: paddle.rand([4]), lambda: paddle.randperm(50), lambda: X.clone().normal_()])
def test_an_exit_rewinds_the_random_stream_only_if_no_other_thread_drew(draw):
    paddle_watch.watch_draws()
    for other_draws in (False, True):
        (notes := undo.Journal()).save_random_state()
        first = on_another_thread(draw) if other_draws else draw()
        notes.undo(undo.Exit())
        assert np.array_equal(first, draw()) != other_draws


JOB = """
stop = False
class Job:
    cancelled, flags = False, dict(stop=False)
    tensor, inbox = paddle.zeros([], "bool"), []
    def is_done(self):
        return self.cancelled
    def check(self):
        if self.cancelled:
            raise InterruptedError
    def cancel(self):
        global stop
        stop = self.cancelled = self.flags["stop"] = True
        self.tensor.fill_(True), self.inbox.append("stop")
    def run(self, x, limit):
        rounds, done = 0, False
        {prelude}
        while {test}:
            {statement}
            x = {operation}(x) + 0.5
            rounds += 1
        return rounds
"""
FLAGS = {
    "attribute": ("not self.cancelled and rounds < limit", "pass"),
    "global": ("rounds < limit", "if stop: break"),
    "item": ("rounds < limit", "if self.flags['stop'] is True: return rounds"),
    "method": ("rounds < limit", "if self.is_done() or rounds < 0: break"),
    "local": ("rounds < limit and not done", "done = self.cancelled"),
    "branch": ("rounds < limit and not done", "if self.cancelled: done = True"),
    "tensor": ("rounds < limit", "if self.tensor: break"),
    "container": ("rounds < limit and not self.inbox", "pass"),
}


def cancelled_run(test, statement, operation="paddle.sin", by_signal=False, x=X, prelude="pass"):
    job = load(JOB.format(test=test, statement=statement, operation=operation, prelude=prelude))["Job"]()
    run = astjit.compile(job.run, full_graph=True)
    limit = paddle.to_tensor(5)
    for _ in range(5):
        assert run(x, limit) == 5
    assert native_calls(run) or operation != "paddle.sin"
    previous = signal.signal(signal.SIGALRM, lambda *_: job.cancel())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2) if by_signal else threading.Timer(0.2, job.cancel).start()
        return run(x, limit + 10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("by_signal", [False, True])
@pytest.mark.parametrize("name", FLAGS)
def test_a_loop_stops_at_a_flag_and_keeps_its_progress(name, by_signal):
    assert 0 < cancelled_run(*FLAGS[name], by_signal=by_signal) < 10**9


def test_a_flag_that_only_has_a_say_is_seen_when_there_are_threads():
    assert 20 < cancelled_run("rounds < limit", "if self.cancelled and rounds > 5: break") < 10**9


@pytest.mark.parametrize("by_signal", [False, True])
@pytest.mark.parametrize("statement", ["self.check()", "if self.cancelled: raise InterruptedError"])
@pytest.mark.parametrize("cleared", ["0", "False"])
def test_a_loop_sees_a_flag_that_was_reset_before_it(cleared, statement, by_signal):
    with pytest.raises(InterruptedError):
        cancelled_run("rounds < limit", statement, by_signal=by_signal, prelude=f"self.cancelled = {cleared}")


@pytest.mark.parametrize("operation", ["paddle.sin", "paddle.msort", "paddle.sin with gradients"])
def test_a_loop_notices_a_flag_that_a_callee_reads(operation):
    x = X.clone()
    x.stop_gradient = "gradients" not in operation
    with pytest.raises(InterruptedError):
        cancelled_run("rounds < limit", "self.check()", operation.split()[0], x=x[:2])


SETTING = """
gain = 2.0
def make():
    cell, net, items = 2.0, paddle.nn.Tanh(), [2.0]
    net.gain = 2.0
    def run(x):
        first = {read}
        y = paddle.exp(x)
        return y * first + {read}
    def change(value):
        global gain
        nonlocal cell
        gain = cell = net.gain = items[0] = value
    return run, change
"""


@pytest.mark.parametrize("read", ["gain", "cell", "net.gain", "sum(items)"])
def test_a_recording_that_another_thread_disturbed_is_not_kept(read, monkeypatch):
    run, change = load(SETTING.format(read=read))["make"]()
    compiled, finish = astjit.compile(run, full_graph=True), Operation.finish
    with monkeypatch.context() as patch:
        patch.setattr(Operation, "finish", lambda *args: (on_another_thread(change, 3.0), finish(*args))[1])
        compiled(X)
    change(2.0)
    assert_same([X.exp() * 2 + 2] * 3, [compiled(X) for _ in range(3)])
    assert variants(compiled)[0].executable


def test_one_thread_records_at_a_time(monkeypatch):
    net, finish, results = astjit.compile(nn.Sequential(nn.Linear(32, 32), nn.Tanh())), Operation.finish, []
    monkeypatch.setattr(Operation, "finish", lambda *args: results.append(on_another_thread(net, X)) or finish(*args))
    assert_same([net(X)] * max(len(results), 1), results)
    assert recordings(net) == 1


@pytest.mark.filterwarnings("ignore:When training")
def test_a_setting_that_the_first_call_makes_divides_nothing():
    net = astjit.compile(nn.Sequential(nn.Tanh(), nn.BatchNorm1D(32), nn.Tanh()))  # it respells its data format
    with company():
        for _ in range(4):
            net(X)
    assert {variant.operations for variant in variants(net)} == {3}


def test_a_child_forked_during_a_job_can_compile():
    started = threading.Event()
    thread = threading.Thread(target=worker.run, args=[lambda: (started.set(), time.sleep(0.3))])
    thread.start(), started.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
        status = 1
        try:
            compiled = astjit.compile(lambda x: paddle.tanh(x) * 7 + 3, full_graph=True)
            compiled(X), compiled(X)
            status = int(not native_calls(compiled))
        finally:
            os._exit(status)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
