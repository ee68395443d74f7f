"""Large kernels on Paddle's threads, and compiled functions on several of Python's."""

import ctypes
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from native_graphs import Sketch, check, launches, run

from astjit import worker
from astjit.targets.cpu.llvm import jit, threads
from astjit.targets.cpu.loading import compile_native

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture
def two_threads():
    before = ctypes.CFUNCTYPE(ctypes.c_int64)(threads.install().address("astjit_thread_count"))()
    paddle.base.core.set_num_threads(2)
    yield
    paddle.base.core.set_num_threads(before)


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

    def task(_, begin, end):
        if begin == 0:
            others_are_done.wait(30)
        steps.extend(range(begin, end))
        if len(steps) >= count - max(1, count // 16):
            others_are_done.set()

    address = threads.install().address("astjit_parallel_for")
    ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64)(address)(TASK(task), None, count)
    assert sorted(steps) == list(range(count))
    assert steps.index(0) == count - max(1, count // 16)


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
        paddle.base.core.set_num_threads(2)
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
