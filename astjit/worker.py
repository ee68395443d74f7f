"""Running the compiler on a thread of its own, one job at a time, while the caller waits.

Signal handlers run only on the main thread, so none can leave a job half done or have its exception swallowed there.
A caller that is interrupted leaves at once, and the job goes on: what it stores serves the next call. A job also has
a full stack however deep its caller stands, and `fork` waits for it, so that a child inherits no lock that is held.
"""

import _thread
import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from astjit import collector

T = TypeVar("T")

_STACK_BYTES = 16 << 20
_SIGNAL_LATENCY = 0.02  # seconds; a signal that the system gives to another thread does not wake the waiting one

_one_at_a_time = threading.RLock()
_fork_locks = [_one_at_a_time]
_thread_state = threading.local()


def run(job: Callable[..., T], /, *args: Any) -> T:
    """Run `job(*args)` on the worker. It must run no code of the user's, nor read thread state such as grad mode."""
    if getattr(_thread_state, "is_worker", False):
        return job(*args)
    results: list[T] = []
    errors: list[BaseException] = []
    done = _thread.allocate_lock()

    def work() -> None:
        _thread_state.is_worker = True
        try:
            with _one_at_a_time, collector.paused():
                results.append(job(*args))
        except BaseException as error:
            errors.append(error)
        _thread_state.is_worker = False
        done.release()

    start = time.perf_counter()
    done.acquire()
    if not _start(work):
        work()
    while not done.acquire(timeout=_SIGNAL_LATENCY):
        pass
    gc.collect(0)  # the job's garbage may refer to a model, which must not wait for a later collection
    _thread_state.waited = seconds_waited() + time.perf_counter() - start
    if errors:
        raise errors.pop()
    return results.pop()


def seconds_waited() -> float:
    """How long this thread has waited for jobs so far."""
    return getattr(_thread_state, "waited", 0.0)


def once(make: Callable[[], T]) -> Callable[[], T]:
    """A function that gives `make()`, which is run as a job when it is first needed."""
    made: list[T] = []

    def store() -> None:
        if not made:
            made.append(make())

    def get() -> T:
        if not made:
            run(store)
        return made[0]

    return get


def _start(work: Callable[[], None]) -> bool:
    """Start a thread for the work. Gives False if the process may have no more threads, or is ending."""
    if sys.is_finalizing():  # a thread would start, and never run
        return False
    usual_size = _thread.stack_size(_STACK_BYTES)
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's, after the thread had started
            raise
        return False
    finally:
        if usual_size != _STACK_BYTES:  # else another thread is between these same two lines
            _thread.stack_size(usual_size)
    return True


@atexit.register
def _wait_for_job() -> None:
    """Let the job finish at exit, since LLVM must not be at work while the process destroys its static objects."""
    with _one_at_a_time:
        pass


def hold_during_fork(lock: Any) -> None:
    """Make `fork` wait for a lock that jobs take, and that other threads may take too."""
    _fork_locks.append(lock)


def _call_on_fork_locks(method: str) -> None:
    for lock in _fork_locks:
        getattr(lock, method)()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_call_on_fork_locks, "acquire"),
        after_in_parent=partial(_call_on_fork_locks, "release"),
        after_in_child=partial(_call_on_fork_locks, "_at_fork_reinit"),
    )
