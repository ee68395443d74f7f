"""An exception from a signal handler reaches whoever would catch it in eager, wherever it comes."""

import contextlib
import functools
import inspect
import itertools
import signal
import subprocess
import sys
import time
import traceback
import weakref

import paddle
import pytest
from agreement import assert_same, native_calls, variants
from paddle import nn

import astjit
from astjit import worker
from astjit.signals import is_interruption

X = paddle.linspace(-2, 2, 512 * 32).reshape([512, 32])  # enough to repay joining autograd


class Deadline(Exception):
    pass


def too_late(*_):
    raise Deadline


@contextlib.contextmanager
def handling(handler, seconds=0):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def drops_exceptions(frame):
    """In any program, Python loses what is raised in a finalizer, a collector's callback or a generator that closes."""
    codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
    names = {"__del__" if code.co_filename == weakref.__file__ else code.co_name for code in codes}
    return frame.f_code.co_flags & inspect.CO_GENERATOR or not names.isdisjoint({"__del__", "gc_callback"})


def signalled_at(moment, function, *args):
    """Call with a signal at the start of the nth Python call, where CPython does look for one. Tell if it came."""
    calls = itertools.count()

    def trace(frame, event, _):
        if not drops_exceptions(frame) and next(calls) == moment:
            signal.raise_signal(signal.SIGALRM)

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(None)
    return next(calls) > moment


def sweep(prepare, step):
    """Interrupt one call after another, each a little later, until one gets through."""
    for moment in itertools.count(0, step):
        compiled, check = prepare()
        try:
            with handling(too_late):
                was_signalled = signalled_at(moment, compiled, X)
        except Deadline:
            check()
        else:
            assert not was_signalled, f"the signal at call {moment} was lost"
            return moment // step


class Callable:
    def __call__(self, number, frame):
        del number, frame
        raise ValueError


def leaves_first(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise ValueError


@pytest.mark.parametrize("handler", [Callable(), Callable().__call__, functools.partial(Callable()), leaves_first])
def test_a_handlers_exception_is_known_whatever_its_class(handler):
    with handling(handler), pytest.raises(ValueError):
        try:
            signal.raise_signal(signal.SIGALRM)
        except ValueError as error:
            assert is_interruption(error)
            raise
    with pytest.raises(ValueError) as caught:
        paddle.matmul(X, X)
    assert not is_interruption(caught.value)


def seeded(function):
    paddle.seed(0)
    return function(X)


@pytest.mark.parametrize(("earlier_calls", "step"), [(0, 97), (1, 3), (3, 1)], ids=["recording", "compiling", "warm"])
def test_no_signal_is_lost_and_later_calls_are_right(earlier_calls, step):
    net = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.25), nn.Tanh())
    want = seeded(net)

    def prepare():
        compiled = astjit.compile(lambda x: net(x).msort() * 2 / 2, full_graph=True)
        for _ in range(earlier_calls):
            compiled(X)

        def check():
            assert_same([want.msort()] * 3, [seeded(compiled) for _ in range(3)])
            assert native_calls(compiled) and paddle.is_grad_enabled()

        return compiled, check

    assert sweep(prepare, step) > 5


def test_a_caller_leaves_a_job_that_then_serves_the_next():
    made = []
    slowly = worker.once(lambda: time.sleep(0.3) or made.append(1) or "made")
    with handling(too_late, 0.02), pytest.raises(Deadline):
        slowly()
    assert not made
    assert (slowly(), made) == ("made", [1])


def test_the_main_thread_never_holds_llvms_lock(tmp_path):
    """An exception there could leave it held, and then the next compilation would hang."""
    (script := tmp_path / "script.py").write_text("""
import gc, threading, llvmlite.binding.ffi as ffi, paddle, astjit
from astjit.targets.cpu.llvm import jit

def step(net, x):
    print(end="")
    net(x).tanh().mean().backward()
    return paddle.nn.functional.dropout(x)

holders, engines = set(), []
ffi.register_lock_callback(lambda: holders.add(threading.get_ident()), lambda: None)
for _ in range(3):
    net, compiled = paddle.nn.Linear(64, 64), astjit.compile(step)
    for _ in range(3):
        compiled(net, paddle.ones([512, 64]))
    del net, compiled
    astjit.reset()
    gc.collect()
    engines.append(len(jit._engines))
assert holders and threading.get_ident() not in holders
assert engines[1] == engines[2], engines
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def relax(x, rounds):
    for _ in range(rounds):
        x = paddle.sin(x) + 0.5
    return x


@contextlib.contextmanager
def patiently():
    try:  # noqa: SIM105
        yield
    except Deadline:
        pass


class Patient:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is Deadline


class Server:
    def by_generator(self, x, rounds):
        with patiently():
            return relax(x, rounds)
        return "late"

    def by_decorator(self, x, rounds, relax=patiently()(relax)):  # noqa: B008
        result = relax(x, rounds)
        return "late" if result is None else result

    def by_stack(self, x, rounds):
        with contextlib.ExitStack() as stack:
            stack.enter_context(Patient())
            return relax(x, rounds)
        return "late"

    def by_class(self, x, rounds):
        with Patient():
            return relax(x, rounds)
        return "late"

    def catching(self, x, rounds):
        try:
            return relax(x, rounds)
        except Deadline:
            return "late"

    def suppressing(self, x, rounds):
        with contextlib.suppress(Deadline):
            return relax(x, rounds)
        return "late"

    def finishing(self, x, rounds):
        self.state = "busy"
        with contextlib.suppress(Deadline):
            self.finish(x, rounds)
        return self.state

    def finish(self, x, rounds):
        try:
            self.result = relax(x, rounds)
        finally:
            self.state = "late" if rounds > 1000 else "done"


@pytest.mark.parametrize(
    "name", ["catching", "suppressing", "finishing", "by_generator", "by_decorator", "by_class", "by_stack"]
)
def test_a_handler_inside_compiled_code_gets_the_deadline(name):
    method = getattr(Server(), name)
    compiled = astjit.compile(lambda x, rounds: method(x, rounds), full_graph=True)
    for rounds in range(70, 80):
        assert_same(method(X, rounds), compiled(X, rounds))
    assert native_calls(compiled)
    with handling(too_late, 0.1):
        assert compiled(X, 10**12) == "late"


def test_a_path_that_a_signal_chose_is_not_kept():
    def run(x):
        try:
            scale = len(str(2**10))
        except Deadline:
            scale = 0
        return paddle.tanh(x) * scale + 1

    for moment in range(0, 600, 7):
        compiled = astjit.compile(run)
        with handling(too_late), contextlib.suppress(Deadline):
            signalled_at(moment, compiled, X)
        assert_same([run(X)] * 2, [compiled(X), compiled(X)])
        assert variants(compiled)


def test_what_cannot_catch_a_deadline_stays_in_the_graph():
    @contextlib.contextmanager
    def tidily():
        try:
            yield
        finally:
            pass

    def run(x):
        try:
            with tidily(), paddle.no_grad(), contextlib.nullcontext():
                y = paddle.tanh(x) * 2
        except (KeyError, ValueError):
            y = x
        return y + 1

    compiled = astjit.compile(run)
    assert_same([run(X)] * 3, [compiled(X) for _ in range(3)])
    assert [variant.operations for variant in variants(compiled)] == [3]


def test_an_interrupted_recording_leaves_the_grad_mode_as_it_was():
    def run(x):
        with paddle.no_grad():
            return paddle.tanh(x) * 2

    def check():
        assert paddle.is_grad_enabled()

    astjit.compile(run)(X)
    assert sweep(lambda: (astjit.compile(run), check), 23) > 5
