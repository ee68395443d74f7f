"""Large kernels on the pool of threads, and compiled functions on several of Python's."""

import ctypes
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from native_graphs import Sketch, check, launches, run

import astjit
from astjit import cores, worker
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.threads import install
from astjit.targets.cpu.loading import compile_native

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture
def two_threads(threads):
    threads(2)


def thread_count():
    return ctypes.CFUNCTYPE(ctypes.c_int64)(install().address("astjit_thread_count"))()


def parallel_for(task, count):
    loop = ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64)(install().address("astjit_parallel_for"))
    loop(TASK(lambda _, begin, end: task(begin, end)), None, count)


def meet(count):
    """Run a loop that ends well only if this many threads are in it at once."""
    together, met = threading.Barrier(count, timeout=30), []
    parallel_for(lambda *_: met.append(together.wait()), count)
    assert sorted(met) == list(range(count))


def mixed_graph(*shape):
    sketch = Sketch()
    sizes = sketch.scalar(), sketch.scalar()
    x = sketch.tensor(*(shape or sizes))
    results = sketch.tanh(x), sketch.softmax(x, 1), sketch.transpose(x, 1, 0), sketch.reduce("reduce_max", x, 0)
    return sketch.returns(*results, sketch.reduce("argmax", x, 1), sketch.reduce("reduce_sum", sketch.abs(x), 0, 1))


def arguments(*shape):
    return [*shape, np.random.default_rng(shape).standard_normal(shape).astype("float32")]


@pytest.mark.parametrize("count", [2, 11, 1000])
def test_the_parallel_loop_runs_each_step_once_and_relieves_a_slow_thread(two_threads, count):
    steps, others_are_done = [], threading.Event()

    def task(begin, end):
        if begin == 0:
            others_are_done.wait(30)
        steps.extend(range(begin, end))
        if len(steps) >= count - max(1, count // 16):
            others_are_done.set()

    parallel_for(task, count)
    assert sorted(steps) == list(range(count))
    assert steps.index(0) == count - max(1, count // 16)


def test_helpers_are_added_and_woken(threads):
    for count in (2, 5, 3):
        threads(count)
        meet(count)
        time.sleep(0.05)  # in which they fall asleep


def test_loops_of_any_length_from_several_callers_and_inside_tasks_miss_no_step(threads):
    def steps_of(count):
        steps = []
        parallel_for(
            lambda begin, end: parallel_for(lambda *part: steps.extend(range(begin, end)[slice(*part)]), end - begin),
            count,
        )
        return sorted(steps)

    threads(7)
    with ThreadPoolExecutor(3) as pool:
        for count, steps in enumerate(pool.map(steps_of, range(150))):
            assert steps == list(range(count))


def test_the_count_is_ours_or_else_the_environments_or_else_paddles(threads, monkeypatch):
    before = thread_count()
    paddle.base.core.set_num_threads(3)
    try:
        assert thread_count() == 3
    finally:
        paddle.base.core.set_num_threads(before)
    for text, count in ((" 5\n", 5), ("all", len(os.sched_getaffinity(0))), ("100000", cores.MOST), ("", before)):
        cores.chosen.value = 0
        monkeypatch.setenv("ASTJIT_NUM_THREADS", text)
        astjit.compile(abs)
        assert thread_count() == count
    monkeypatch.setenv("ASTJIT_NUM_THREADS", "5")
    threads(np.int64(4))
    astjit.compile(abs)
    assert thread_count() == 4


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", True])
def test_a_wrong_count_is_refused(threads, count):
    with pytest.raises((TypeError, ValueError), match="None for every core"):
        threads(count)


@pytest.mark.parametrize("text", ["0", "two", "1.5"])
def test_a_wrong_count_in_the_environment_is_named(threads, monkeypatch, text):
    monkeypatch.setenv("ASTJIT_NUM_THREADS", text)
    with pytest.raises(ValueError, match=f"ASTJIT_NUM_THREADS .* not '{text}'"):
        astjit.compile(abs)


def test_each_further_caller_takes_the_place_of_a_helper(threads):
    function, inputs, counts, stop = compile_native(mixed_graph(515, 1031)), arguments(515, 1031), set(), []
    count_caller = ctypes.CFUNCTYPE(None, ctypes.c_int64)(install().address("astjit_count_caller"))

    def serve():
        while not stop:
            run(function, *inputs)

    threads(3)
    count_caller(2)
    try:
        assert thread_count() == 2
        with ThreadPoolExecutor(1) as pool:
            pool.submit(serve)
            deadline = time.monotonic() + 30
            while 1 not in counts and time.monotonic() < deadline:
                counts.add(thread_count())
            stop.append(True)
    finally:
        count_caller(-2)
    assert 1 in counts and thread_count() == 3


@pytest.mark.parametrize("shape", [(515, 1031), ()])
def test_split_kernels_match_and_exit_from_any_thread(two_threads, shape):
    graph, inputs = mixed_graph(*shape), arguments(515, 1031)
    assert sum(launch.kernel.splits for launch in launches(graph)) >= 4
    with_nan = inputs[2].copy()
    with_nan[-1, -1] = np.nan
    assert check(graph, inputs, [515, 1031, with_nan]) is None


def test_a_forked_child_runs_large_kernels(two_threads):
    function, inputs = compile_native(mixed_graph()), arguments(515, 1031)
    expected = run(function, *inputs)[2]

    def work():
        meet(2)
        np.testing.assert_array_equal(run(function, *inputs)[2], expected)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_threads_that_start_together_load_shared_code_once():
    loads, together = [], threading.Barrier(4)

    @worker.once
    def load():
        loads.append(jit.MachineCode("define void @nothing() { ret void }"))
        return loads[-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: (together.wait(), load())[1], range(4))) == loads * 4


def test_concurrent_calls_do_not_share_an_arena():
    sketch = Sketch()
    rows, columns = sketch.scalar(), sketch.scalar()
    x = sketch.tensor(rows, columns)
    for _ in range(3):
        x = sketch.transpose(sketch.softmax(sketch.mul(x, 50), 1), 1, 0)
    function = compile_native(sketch.returns(x))
    calls = [arguments(200 + number, 150) for number in range(4)]
    expected = [run(function, *inputs)[1] for inputs in calls]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(lambda inputs: run(function, *inputs)[1], calls * 20), expected * 20):
            np.testing.assert_array_equal(actual, wanted)
