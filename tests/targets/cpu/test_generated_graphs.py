"""Random graphs of primitives against the reference evaluator.

Elements are small whole numbers, so that every order of summing gives the same result and comparisons never sit on a
rounding error.
"""

import ctypes
import math
import mmap
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from native_graphs import AARCH64, AVX512, CPUS, Sketch, can_run, check, launches
from primitive_reference import evaluate

from astjit.ir.graph import Value
from astjit.ir.primitives import COMPARISONS, DTYPES
from astjit.targets.cpu import program, support
from astjit.targets.cpu.entry import write_entry
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.loading import compile_native
from astjit.targets.cpu.schedule import schedule

SIZES = [1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 33, 40, 67]
MOST_ELEMENTS = 30_000


class Generator:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.sketch = Sketch()
        self.inputs = []
        self.examples = {}
        self.loops_left = self.pick([0, 0, 1, 2])
        self.symbols = [self.scalar_input(self.pick(SIZES)) for _ in range(self.pick([0, 0, 1, 2]))]
        shape = [self.size() for _ in range(self.pick([0, 1, 2, 2, 3, 3, 4]))]
        while self.count(shape) > MOST_ELEMENTS:
            shape.pop()
        self.values = [self.tensor_input(shape, self.pick(["float32", "float32", *sorted(DTYPES)]))]

    def graph(self, length):
        self.grow(length)
        return self.sketch.returns(self.values[-1], *(self.pick(self.values) for _ in range(self.pick([0, 0, 1, 3]))))

    def grow(self, length):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_binary, self.move_normalise, self.move_reshape, self.move_loop, self.move_update]
        for _ in range(length):
            result = self.pick(moves)(self.pick(self.values[-3:] if self.pick(range(5)) else self.values))
            if result is not None and self.count(result.type.shape) <= MOST_ELEMENTS:
                self.values.append(result)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def size(self):
        return self.pick(self.symbols) if self.symbols and self.pick([0, 1]) else self.pick(SIZES)

    def example(self, size):
        return self.examples.get(size, size)

    def count(self, shape):
        return math.prod(map(self.example, shape))

    def axis(self, x):
        return self.pick(range(len(x.type.shape))) if x.type.shape else None

    def combined(self, name, a, b):
        example = self.example(a) * self.example(b) if name == "mul" else self.example(a) + self.example(b)
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return example
        size = self.sketch.number(f"scalar.{name}", int, a, b)
        self.examples[size] = example
        return size

    def scalar_input(self, number):
        scalar = self.sketch.scalar()
        self.inputs.append(number)
        self.examples[scalar] = number
        return scalar

    def tensor_input(self, shape, dtype, low=-3, high=4):
        self.inputs.append(np.array(self.random.integers(low, high, tuple(map(self.example, shape)))).astype(dtype))
        return self.sketch.tensor(*shape, dtype=dtype)

    def partner(self, x):
        dtype, shape = x.type.dtype, x.type.shape
        way = self.pick(["earlier", "earlier", "broadcast", "input", "full", "iota", "constant"])
        if way == "earlier":
            return self.sketch.cast(self.pick([y for y in self.values if y.type.shape == shape]), dtype)
        if way == "full":
            return self.sketch.node("full", dtype, shape, self.pick([2, -1, *self.symbols]))
        if way == "iota" and shape:
            return self.sketch.node("iota", dtype, shape, axis=self.axis(x))
        if way == "constant" and x.type.is_static:
            return self.sketch.node("constant", dtype, shape, np.array(self.random.integers(3, size=shape), dtype))
        if way == "broadcast":
            small = self.tensor_input([self.pick([1, size]) for size in shape], dtype)
            return self.sketch.view("broadcast", small, shape)
        return self.tensor_input(shape, dtype)

    def bounded(self, x):
        return x if x.type.dtype == "bool" else self.sketch.minimum(self.sketch.maximum(x, -9), 9)

    def move_binary(self, x):
        ops = ["add", "mul", "maximum", "minimum", *(["and", "or", "xor"] if x.type.dtype[0] != "f" else [])]
        op = self.pick(ops if x.type.dtype == "bool" else [*ops, "sub", "floordiv", "mod"])
        other = self.partner(x)
        if op in ("floordiv", "mod"):
            other = self.sketch.select(self.sketch.eq(other, 0), 3, other)
        return self.bounded(getattr(self.sketch, op)(x, other))

    def move_select(self, x):
        test = getattr(self.sketch, self.pick(sorted(COMPARISONS)))(x, self.partner(x))
        return self.pick([test, self.sketch.select(test, x, self.partner(x))])

    def move_unary(self, x):
        if x.type.dtype != "bool" and self.pick([0, 1]):
            return getattr(self.sketch, self.pick(["neg", "abs", "floor", "round"]))(x)
        return self.sketch.cast(x, self.pick(sorted(DTYPES)))

    def move_transpose(self, x):
        return self.sketch.transpose(x, *map(int, self.random.permutation(len(x.type.shape))))

    def move_reshape(self, x):
        shape, axis = list(x.type.shape), self.axis(x)
        for _ in range(self.pick([1, 2])):
            axis = self.pick(range(len(shape))) if shape else None
            if axis is not None and axis + 1 < len(shape) and self.pick([0, 1]):
                shape[axis : axis + 2] = [self.combined("mul", *shape[axis : axis + 2])]
            elif axis is not None and isinstance(shape[axis], int) and shape[axis] and len(shape) < 5:
                factor = self.pick([k for k in range(1, shape[axis] + 1) if shape[axis] % k == 0])
                shape[axis : axis + 1] = [factor, shape[axis] // factor]
        return self.sketch.view("reshape", x, shape or [1])

    def move_slice(self, x):
        if (axis := self.axis(x)) is None or not (size := self.example(x.type.shape[axis])):
            return None
        start, step = self.pick(range(size)), self.pick([1, 1, 1, 2, -1, 3])
        most = len(range(start, size if step > 0 else -1, step))
        count = self.pick([most, most, most, most, 1, most // 2])
        start, count = (self.scalar_input(n) if self.symbols and self.pick([0, 1]) else n for n in (start, count))
        return self.sketch.slice(x, axis, start, count, step)

    def move_broadcast(self, x):
        shape = [self.size() if size == 1 else size for size in x.type.shape]
        return self.sketch.view("broadcast", x, shape) if self.count(shape) <= MOST_ELEMENTS else None

    def move_concat(self, x):
        if (axis := self.axis(x)) is None:
            return None
        shape = list(x.type.shape)
        shape[axis] = self.combined("add", shape[axis], shape[axis])
        return self.sketch.node("concat", x.type.dtype, shape, x, self.partner(x), axis=axis)

    def move_reduce(self, x):
        axes = [axis for axis in range(len(x.type.shape)) if self.pick([0, 1])]
        ops = ["reduce_sum", "reduce_max", "reduce_min"] if self.count(x.type.shape) else ["reduce_sum"]
        return self.bounded(self.sketch.reduce(self.pick(ops), x, *axes))

    def move_normalise(self, x):
        reduced = self.move_reduce(x)
        return self.bounded(self.sketch.add(x, self.sketch.view("broadcast", reduced, x.type.shape)))

    def move_along_axis(self, x):
        if (axis := self.axis(x)) is None or not self.count(x.type.shape):
            return None
        op = self.pick(["argmax", "argmin", "cumsum", "reduce_prod"])
        if op == "cumsum":
            return self.bounded(self.sketch.view(op, x, x.type.shape, axis=axis))
        return self.bounded(self.sketch.reduce(op, self.sketch.cast(x, "int32") if op == "reduce_prod" else x, axis))

    def move_indexed(self, x):
        if (axis := self.axis(x)) is None or not self.count(x.type.shape):
            return None
        shape = list(x.type.shape)
        size, shape[axis] = self.example(shape[axis]), self.pick([1, 3, 11])
        narrow = [self.pick([1, extent]) for extent in shape]
        index = self.tensor_input(narrow, self.pick(["int32", "int64"]), 0, size + self.pick([0] * 20 + [1]))
        index = self.sketch.view("broadcast", index, shape)
        if self.pick([0, 1]):
            return self.sketch.node("gather", x.type.dtype, shape, x, index, axis=axis)
        updates = self.tensor_input(shape, x.type.dtype)
        return self.sketch.node("scatter_add", x.type.dtype, x.type.shape, x, index, updates, axis=axis)

    def move_update(self, x):
        """Of every other element along one axis, from the last backwards, or of all. The value may come from `x`."""
        if (axis := self.axis(x)) is None or not isinstance(size := x.type.shape[axis], int) or not size:
            return None
        shape, strides = x.type.shape, [1]
        for extent in reversed(shape[1:]):
            strides.insert(0, self.combined("mul", strides[0], extent))
        start, step = self.pick([(0, 1), (size - 1, -2)])
        offset, strides[axis] = (self.combined("mul", strides[axis], number) for number in (start, step))
        value = self.sketch.slice(self.pick([x, self.partner(x)]), axis, 0, len(range(size)[start::step]))
        return self.sketch.node("update", x.type.dtype, shape, x, value, offset=offset, strides=tuple(strides))

    def move_loop(self, x):
        """The test comes before or after the work, and the body may branch, each arm with a jump of its own."""
        sketch = self.sketch
        if not self.loops_left:
            return None
        self.loops_left -= 1
        loop = sketch.loop(sketch.number("scalar.constant", int, 0), x, self.pick(self.values), self.pick(self.values))
        self.values += loop.params[1:]
        count = sketch.number("scalar.add", int, loop.params[0], 1)
        self.grow(self.pick([0, 2]))
        sketch.block, after = sketch.switch(sketch.number("scalar.lt", bool, count, self.pick(range(5))), True, False)
        visible = self.values
        parity = sketch.number("scalar.mod", int, count, 2)
        for arm in sketch.switch(parity, 0, 1) if self.pick([0, 1]) else [sketch.block]:
            sketch.block, self.values = arm, list(visible)
            self.grow(2)
            self.values += [self.move_binary(param) for param in loop.params[1:]]
            sketch.jump(
                loop, count, *(self.pick([y for y in self.values if y.type == param.type]) for param in loop.params[1:])
            )
        sketch.block, self.values = after, visible
        return None


def check_generated(seed):
    generator = Generator(seed)
    check(generator.graph(2 + seed % 11), generator.inputs, tolerance=0)


@pytest.mark.parametrize("batch", range(3))
def test_generated_graphs_match_the_reference(batch):
    given(st.integers(0, 2**30))(lambda seed: check_generated(3 * seed + batch))()


@pytest.mark.parametrize("cpu", CPUS.values(), ids=CPUS)
@given(seed=st.integers(0, 2**30))
def test_generated_graphs_match_with_features_masked(cpu, seed):
    if not can_run(cpu):
        pytest.skip("this CPU lacks the features")
    with target.targeting(cpu):
        check_generated(seed)


@pytest.mark.parametrize(("cpu", "machine"), [(AVX512, 62), (AARCH64, 183)], ids=["avx512", "aarch64"])
@given(seed=st.integers(0, 2**30))
def test_code_is_emitted_for_other_cpus(cpu, machine, seed):
    generator = Generator(seed)
    x = generator.sketch.cast(generator.values[0], generator.pick(["float32", "float64"]))
    function = getattr(generator.sketch, generator.pick(["exp", "log", "tanh", "erf", "sin", "sqrt"]))
    generator.values.append(function(x))
    graph = generator.graph(6)
    with target.targeting(cpu):
        texts = program.kernels_text([launch.kernel for launch in launches(graph)]), write_entry(schedule(graph))[0]
    for text in texts:
        assert int.from_bytes(jit.emit_object(text, cpu)[18:20], "little") == machine  # the ELF header's e_machine


def fenced(shape, dtype, at_end):
    """A tensor that begins or ends at a page which no access survives."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    span = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * mmap.PAGESIZE), "uint8")
    for page in (0, span + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    array = memory[mmap.PAGESIZE + at_end * (span - size) :][:size].view(dtype).reshape(shape)
    return paddle.Tensor(array, paddle.CPUPlace(), False, True), array


@pytest.mark.parametrize("at_end", [True, False])
@given(seed=st.integers(0, 2**30))
def test_kernels_stay_between_guard_pages(at_end, seed):
    generator = Generator(seed)
    generator.grow(6)
    graph = generator.sketch.returns(*generator.values[1:])
    with mock.patch("astjit.targets.cpu.entry._MOST_COPIED_BYTES", 0):
        function, inputs = compile_native(graph), list(generator.inputs)
    for number, value in enumerate(inputs):
        if isinstance(value, np.ndarray):
            inputs[number], array = fenced(value.shape, value.dtype, at_end)
            array[...] = value

    def empty(shape, dtype, place):
        return fenced(shape, dtype.name.lower(), at_end)[0]

    allocator = ctypes.c_void_p.from_address(
        support.install().address("objects") + 8 * [*support._OBJECTS].index("empty")
    )
    original, allocator.value = allocator.value, id(empty)
    try:
        actual = function(*inputs)
    finally:
        allocator.value = original
    for got, wanted in zip(actual or (), evaluate(graph, *generator.inputs) or (), strict=True):
        np.testing.assert_array_equal(np.array(got), wanted)
