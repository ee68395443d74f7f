"""How long arenas and machine code live, and what fresh memory holds in tests."""

import ctypes
import gc
import resource
import sys
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from native_graphs import Sketch, as_routine, run

from astjit.ir.graph import Node, TensorType, Value
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.loading import compile_native

LARGE = 25_000_000  # elements: 100 MB
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident():
    ctypes.CDLL(None).malloc_trim(0)  # a request may be served from a gap that earlier tests left in the heap
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture
def request_of():
    """Runs a graph that keeps so many floats in its arena. No large request is recent."""
    sketch = Sketch()
    ones = sketch.node("full", "float32", [sketch.scalar()], 1.0)
    running = sketch.view("cumsum", ones, ones.type.shape, axis=0)
    function = compile_native(sketch.returns(sketch.reduce("reduce_max", running, 0)))
    for _ in range(400):
        function(5)
    return function


@on_linux
def test_the_arena_of_one_large_request_is_freed_at_once(request_of):
    before = resident()
    assert request_of(LARGE) is not None
    assert resident() - before < LARGE


@on_linux
def test_a_large_arena_stays_just_as_long_as_large_requests_keep_coming(request_of):
    before = resident()
    request_of(LARGE)
    for _ in range(4):
        for size in (LARGE, *[5] * 100):
            request_of(size)
        assert resident() - before > 3 * LARGE
    for _ in range(300):
        request_of(5)
    assert resident() - before < LARGE


def test_code_and_method_outlive_a_builtin_that_is_garbage_in_a_cycle(monkeypatch):
    methods, seen = [], []

    class Watched(jit.Method):
        def __init__(self, *fields):
            super().__init__(*fields)
            methods.append(weakref.ref(self))

    class Cycle:
        def __del__(self):
            seen.append(methods[0]() is not None and run(self.function, np.ones(3, "float32"))[1].tolist())

    monkeypatch.setattr(jit, "Method", Watched)
    sketch = Sketch()
    function = compile_native(sketch.returns(sketch.add(sketch.tensor(3), 41.0)))
    cycle = Cycle()
    cycle.function, cycle.itself = function, cycle
    del cycle, function
    gc.collect()
    assert seen == [[42.0] * 3]
    gc.collect()
    assert methods[0]() is None


@pytest.mark.parametrize("is_static", [True, False])
def test_memory_that_nothing_wrote_is_nan_in_tests(is_static, monkeypatch):
    sketch = Sketch()
    size = sketch.scalar()
    routine = as_routine("idle", jit.MachineCode("define i32 @idle() {\nret i32 0\n}"), monkeypatch)
    returned, inner = (Value(TensorType("float32", (5 if is_static else size,))) for _ in range(2))
    sketch.block.nodes += [Node("routine", (), {"routine": routine}, value) for value in (returned, inner)]
    graph = sketch.returns(returned, sketch.neg(inner))
    assert all(paddle.isnan(result).all() for result in compile_native(graph)(5)[1:])


def test_only_tests_pay_for_poison():
    assert target.current().poisons
    assert not target.host().poisons
