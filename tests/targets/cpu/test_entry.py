"""The function that Python calls: its arguments, results, control flow and exits."""

import copy
import gc
import math
import operator
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from native_graphs import Sketch, as_routine, check, run

from astjit.ir.graph import Node, ScalarType, TensorType, Value, Varying
from astjit.ir.primitives import DTYPES
from astjit.targets.cpu import loading, supports
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.loading import compile_native


def ramp(*shape, dtype="float32"):
    return np.arange(math.prod(shape), dtype=dtype).reshape(shape)


def counting_loop(sketch, steps, *carried):
    """Leaves the sketch in the body. Gives the loop, the next count, and the block that follows the loop."""
    loop = sketch.loop(sketch.number("scalar.constant", int, 0), *carried)
    sketch.block, after = sketch.switch(sketch.number("scalar.lt", bool, loop.params[0], steps), True, False)
    return loop, sketch.number("scalar.add", int, loop.params[0], 1), after


def test_results_keep_their_identity_and_are_otherwise_fresh():
    sketch = Sketch()
    x, rate = sketch.tensor(2, 3), sketch.scalar(float)
    y = sketch.add(x, 1)
    flat, doubled = sketch.view("reshape", y, [6]), sketch.number("scalar.mul", float, rate, 2)
    function = compile_native(sketch.returns(y, None, y, x, flat, doubled, sketch.view("reshape", x, [6]), index=7))
    given = paddle.to_tensor(ramp(2, 3), stop_gradient=False)
    index, first, nothing, second, same, flat, doubled, reshaped = function(given, 1.5)
    assert (index, nothing, doubled) == (7, None, 3.0)
    assert first is second and same is given and first.stop_gradient
    assert len({tensor.data_ptr() for tensor in (first, same, flat, reshaped)}) == 4
    assert flat.tolist() == [1, 2, 3, 4, 5, 6] and reshaped.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 5), (600, 600)])
def test_results_are_ordinary_tensors(shape):
    sketch = Sketch()
    ones = [sketch.node("full", dtype, shape, 1) for dtype in sorted(DTYPES)]
    for dtype, result in zip(sorted(DTYPES), compile_native(sketch.returns(*ones))()[1:], strict=True):
        eager = paddle.ones(shape, dtype)
        for attribute in ("shape", "strides", "dtype", "place", "stop_gradient", "is_leaf", "persistable", "layout"):
            assert repr(getattr(result, attribute)) == repr(getattr(eager, attribute))
        assert type(result) is type(eager) and result.is_contiguous() and result.data_ptr() % 64 == 0
        views = [tensor.reshape([-1]) for tensor in (result, eager)]
        result.zero_()
        eager.zero_()
        del result, eager
        np.testing.assert_array_equal(*copy.deepcopy(views))


def test_results_of_two_calls_share_nothing():
    sketch = Sketch()
    function = compile_native(sketch.returns(sketch.neg(sketch.tensor(2))))
    first, second = (function(paddle.full([2], value))[1] for value in (1.0, 2.0))
    assert (first.tolist(), second.tolist()) == ([-1, -1], [-2, -2])
    assert first.name != second.name


def test_the_memory_of_results_is_given_back():
    sketch = Sketch()
    function = compile_native(sketch.returns(sketch.node("full", "float32", [1 << 16], 1)))
    assert len({function()[1].data_ptr() for _ in range(1000)}) < 200


FAULTS = """
import resource, paddle
from native_graphs import Sketch
from astjit.targets.cpu import compile_native
sketch = Sketch()
function = compile_native(sketch.returns(sketch.node("full", "float32", [1 << 20], 1)))
counts = [(function(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt)[1] for _ in range(40)]
print(counts[-1] - counts[-11])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
def test_large_results_reuse_their_pages_in_a_new_process():
    tests = Path(__file__).parents[2]
    assert int(subprocess.run([sys.executable, "-c", FAULTS], cwd=tests, capture_output=True, check=True).stdout) < 2000


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_huge_result_asks_for_huge_pages():
    sketch = Sketch()
    result = compile_native(sketch.returns(sketch.node("full", "float32", [sketch.scalar()], 1)))(9 << 20)[1]
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    inside = result.data_ptr() + (1 << 20)
    assert ["hg" in flags for start, stop, flags in regions if int(start, 16) <= inside < int(stop, 16)] == [True]
    assert result.numpy().all()


def test_a_strided_input_is_read_right_and_stays_a_view():
    sketch = Sketch()
    function = compile_native(sketch.returns(sketch.neg(sketch.tensor(3, 2))))
    base = paddle.to_tensor(ramp(2, 3))
    view = base.T
    np.testing.assert_array_equal(function(view)[1], -ramp(2, 3).T)
    assert view.data_ptr() == base.data_ptr()


def test_inputs_that_cannot_be_read_are_exits():
    sketch = Sketch()
    x, number = sketch.tensor(3), sketch.scalar()
    function = compile_native(sketch.returns(sketch.add(x, sketch.node("full", "float32", [3], number))))
    cleared = paddle.ones([3])
    cleared._clear_dataptr()
    for arguments in [(cleared, 1), (paddle.ones([3]), 2**70), (None, 1), ()]:
        assert function(*arguments) is None
    assert function(paddle.ones([3]), 2)[1].tolist() == [3, 3, 3]


def test_sizes_are_read_from_inputs_and_may_be_zero():
    sketch = Sketch()
    size = Value(ScalarType(int))
    x = sketch.tensor(size, 5)
    sketch.block.nodes.append(Node("size", (x, 0), {}, size))
    y = sketch.exp(x)
    graph = sketch.returns(size, y, sketch.reduce("reduce_sum", y, 0), sketch.transpose(y, 1, 0))
    check(graph, *([ramp(n, 5) / 100] for n in (3, 0, 1, 70)))


def test_a_size_may_come_from_a_computed_element():
    sketch = Sketch()
    x = sketch.tensor(12, dtype="int64")
    squares = sketch.mul(x, x)
    count = sketch.number("item", int, sketch.reduce("reduce_max", x, 0))
    steps = sketch.node("iota", "int64", [count], axis=0)
    rows = sketch.number("scalar.floordiv", int, 12, count)
    sketch.number("expect", None, sketch.number("scalar.mul", int, rows, count), 12)
    graph = sketch.returns(sketch.add(steps, steps), sketch.view("reshape", squares, [rows, count]))
    check(graph, *([ramp(12, dtype="int64") % (top + 1)] for top in (3, 0, 5, 6)))


@pytest.mark.parametrize("size", [-1, 2**25, 2**31, 2**40])
def test_impossible_sizes_are_exits(size):
    sketch = Sketch()
    n = sketch.scalar()
    sums = sketch.view("cumsum", sketch.node("full", "float32", [n, n], 1), [n, n], axis=0)
    inner = compile_native(sketch.returns(sketch.reduce("reduce_max", sums, 0, 1)))
    outer = compile_native(sketch.returns(sums))
    assert inner(size) is None and outer(size) is None
    assert inner(5)[1].item() == 5


@pytest.mark.parametrize("is_static", [True, False])
def test_loop_parameters_change_all_at_once(is_static):
    sketch = Sketch()
    steps, size = sketch.scalar(), sketch.scalar()
    shape = 19 if is_static else size
    x, y = sketch.tensor(shape), sketch.tensor(shape)
    invariant = sketch.tanh(y)
    loop, count, after = counting_loop(sketch, steps, x, y, y, x)
    _, a, b, c, d = loop.params
    total = sketch.add(sketch.softmax(a, 0), invariant)
    sketch.jump(loop, count, sketch.add(b, c), total, a, d)
    sketch.block = after
    check(sketch.returns(*loop.params), *([n, 19, ramp(19), -ramp(19)] for n in (0, 1, 2, 7)))


def test_nested_loops_with_several_jumps():
    sketch = Sketch()
    steps, x = sketch.scalar(), sketch.tensor(4, 9)
    outer, next_outer, end = counting_loop(sketch, steps, x)
    halved, flipped = sketch.mul(outer.params[1], 0.5), sketch.slice(outer.params[1], 0, 3, 4, -1)
    inner, next_inner, between = counting_loop(sketch, next_outer, halved)
    sketch.jump(inner, next_inner, sketch.add(inner.params[1], sketch.softmax(halved, 1)))
    sketch.block = between
    even, odd = sketch.switch(sketch.number("scalar.mod", int, next_outer, 3), 0, 1)
    sketch.block = even
    sketch.jump(outer, next_outer, halved)
    sketch.block = odd
    sketch.jump(outer, sketch.number("scalar.add", int, next_outer, 1), sketch.sub(inner.params[1], flipped))
    sketch.block = end
    graph = sketch.returns(outer.params[1], index=1)
    assert check(graph, *([n, ramp(4, 9)] for n in (0, 1, 3, 9))) is not None


def test_a_switch_without_the_arm_is_an_exit():
    sketch = Sketch()
    x = sketch.tensor(1)
    doubled = sketch.add(x, x)
    for index, arm in enumerate(sketch.switch(sketch.number("item", float, doubled), 0, 3.0)):
        sketch.block = arm
        sketch.returns(sketch.sub(doubled, index), index=index)
    assert check(sketch.graph, *([np.array([value], "float32")] for value in (0, 1.5, math.nan, 2))) is None


NUMBERS = [0, 1, -1, 7, -3, 2**53 + 1, -(2**63), 2**62, 0.0, -0.0, 2.5, -7.0, 1e300, math.inf, math.nan, True, False]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
FUNCTIONS = {name: (getattr(operator, name), 2) for name in BINARY} | {"min": (min, 2), "max": (max, 2)}
FUNCTIONS |= {f.__name__: (f, 1) for f in (operator.neg, abs, int, float, bool, math.floor, math.ceil, math.sqrt)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_scalars_give_what_python_gives_or_exit(name):
    function, arity = FUNCTIONS[name]
    compiled = {}
    for operands in [(a, b)[:arity] for a in NUMBERS for b in NUMBERS[: 1 if arity == 1 else None]]:
        kinds = tuple(map(type, operands))
        if kinds not in compiled:
            sketch = Sketch()
            kind = type(function(*(kind(2) for kind in kinds)))
            result = sketch.number(f"scalar.{name}", kind, *map(sketch.scalar, kinds))
            compiled[kinds] = kind, compile_native(sketch.returns(result))
        kind, native = compiled[kinds]
        actual = native(*operands)
        try:
            expected = None if name == "pow" and abs(operands[1]) > 1e9 and actual is None else function(*operands)
        except (ArithmeticError, ValueError):
            expected = None
        is_ordinary = type(expected) is kind and all(abs(number) < 1e9 for number in (*operands, expected))
        if actual is not None or is_ordinary:
            assert repr(actual) == repr((0, expected)), operands


SPLIT = """
define i32 @split(ptr %context, ptr %buffers, ptr %sizes) {
  %all = load [3 x ptr], ptr %buffers
  %source = extractvalue [3 x ptr] %all, 0
  %first = extractvalue [3 x ptr] %all, 1
  %second = extractvalue [3 x ptr] %all, 2
  %halves = load [2 x <2 x float>], ptr %source, align 4
  %low = extractvalue [2 x <2 x float>] %halves, 0
  %high = extractvalue [2 x <2 x float>] %halves, 1
  store <2 x float> %low, ptr %first, align 4
  store <2 x float> %high, ptr %second, align 4
  %status = load i32, ptr %sizes
  ret i32 %status
}
"""


def test_a_routine_gets_dense_buffers_and_may_exit(monkeypatch):
    code = jit.MachineCode(SPLIT)
    sketch = Sketch()
    x, status = sketch.tensor(2, 2), sketch.scalar()
    unread, half = Value(TensorType("float32", (2,))), Value(TensorType("float32", (2,)))
    routine = as_routine("split", code, monkeypatch)
    operands = (sketch.transpose(x, 1, 0),)
    sketch.block.nodes.append(Node("routine", operands, {"routine": routine, "sizes": (status,)}, (unread, half)))
    function = compile_native(sketch.returns(half, sketch.neg(half)))
    monkeypatch.undo()
    del code, routine, sketch
    gc.collect()
    assert [tensor.tolist() for tensor in run(function, ramp(2, 2), 0)[1:]] == [[1, 3], [-1, -3]]
    assert run(function, ramp(2, 2), 1) is None


def test_no_reference_is_leaked_by_a_result_or_an_exit():
    sketch = Sketch()
    x, index = sketch.tensor(2, 2), sketch.tensor(2, 2, dtype="int64")
    function = compile_native(sketch.returns(x, None, sketch.node("gather", "float32", [2, 2], x, index, axis=0)))
    x, good, bad = paddle.ones([2, 2]).T, paddle.ones([2, 2], "int64"), paddle.full([2, 2], 2, "int64")

    def census():
        for _ in range(500):
            assert function(x, good) and function(x, bad) is None
        gc.collect()
        return np.array([sys.getallocatedblocks(), *map(sys.getrefcount, (x, good, bad, None, True, paddle.float32))])

    census()
    assert abs(census() - census()).max() < 100
    result = function(x, good)[3]
    assert sys.getrefcount(result) == sys.getrefcount(other := paddle.ones([1])) and other is not result


def test_code_is_shared_between_graphs_and_freed_with_the_last():
    def compiled():
        sketch = Sketch()
        return compile_native(sketch.returns(sketch.add(sketch.tensor(5), 0.8125)))

    before = set(loading._loaded)
    first = compiled()
    (key,) = set(loading._loaded) - before
    code = weakref.ref(loading._loaded[key].code)
    second = compiled()
    del first
    gc.collect()
    assert code() is loading._loaded[key].code and second(paddle.zeros([5]))[1].tolist() == [0.8125] * 5
    del second
    gc.collect()
    assert code() is None


def test_an_endless_loop_lets_another_thread_run_and_interrupt_it():
    sketch = Sketch()
    loop = sketch.loop(sketch.tensor(8))
    sketch.jump(loop, sketch.add(loop.params[0], 1))
    function, x = compile_native(sketch.graph), paddle.ones([8])
    interrupter = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupter.start()
            function(x)
    finally:
        interrupter.join()
        signal.signal(signal.SIGINT, handler)


def test_supports_refuses_what_has_no_kernel():
    def node(op, dtype, shape=(2,), device="cpu"):
        kind = TensorType(dtype, shape, device=device)
        return Node(op, (Value(kind),), {}, Value(kind))

    assert supports(node("exp", "float64"))
    refused = [node("exp", "int32"), node("neg", "float16"), node("matmul", "int32"), node("paddle.exp", "float32")]
    refused += [node("neg", "float32", (Varying(2),)), node("neg", "float32", device="numpy")]
    refused.append(Node("scalar.neg", (Value(ScalarType(np.float32)),), {}, Value(ScalarType(np.float32))))
    refused.append(Node("scalar.constant", (2**64,), {}, Value(ScalarType(int))))
    assert not any(map(supports, refused))
