"""Runs routines alone: NumPy does the other primitives, and every buffer touches a guard page."""

import ctypes
import mmap
from unittest import mock

import numpy as np
import primitive_reference

from astjit import cores
from astjit.ir.graph import Graph, Node, Return, ScalarType, TensorType, Value, map_values
from astjit.ir.primitives import COMPARISONS, CONTRACTIONS
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.loading import address_of
from astjit.targets.cpu.program import pack
from astjit.targets.cpu.routines.code import Code
from astjit.targets.cpu.routines.selection import select_routines

_ROUTINE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Wide(target.Target):
    """AVX-512's shapes of tile in the host's instructions."""

    vector_bytes = 64
    vector_registers = 32


class Narrow(target.Target):
    """NEON's."""

    vector_bytes = 16
    vector_registers = 32


class _Foreign(target.Target):
    """Equal to no real target, so the stand-ins cached for it reach no other test."""


class Primitives:
    """`graph("add", shape, x, y)` appends a primitive."""

    def __init__(self, dtype="float32"):
        self.dtype = dtype
        self.graph = Graph()
        self.arguments = []
        self.rng = np.random.default_rng(0)

    def size(self, example):
        return self._input(Value(ScalarType(int), example), example)

    def input(self, *shape):
        array = self.rng.standard_normal(TensorType(self.dtype, shape).example_shape).astype(self.dtype)
        return self._input(Value(TensorType(self.dtype, shape)), array)

    def _input(self, value, argument):
        self.graph.inputs.append(value)
        self.arguments.append(argument)
        return value

    def __call__(self, op, shape, *args, dtype=None, **kwargs):
        result = Value(TensorType(dtype or ("bool" if op in COMPARISONS else self.dtype), tuple(shape)))
        self.graph.body.nodes.append(Node(op, args, kwargs, result))
        return result

    def spread(self, vector, shape, axis):
        sizes = [size if index == axis else 1 for index, size in enumerate(shape)]
        return self("broadcast", shape, self("reshape", sizes, vector))

    def select(self, *results, frozen=(), precision="float32"):
        """`self.packed` holds the packed forms of the frozen weights."""
        self.graph.body.end = Return(0, results)
        selected, packed = select_routines(
            self.graph, [self.graph.inputs.index(weight) for weight in frozen], precision
        )
        self.packed = [pack(self.arguments[at], layout) for at, layout in packed]
        forms = selected.inputs[len(self.arguments) :]
        assert [form.shape for form in self.packed] == [value.tensor.shape for value in forms]
        assert not any(node.op in CONTRACTIONS for node in selected.nodes())
        return selected

    def check(self, *results, frozen=()):
        """Compares with the reference, and gives the operations that are left."""
        selected = self.select(*results, frozen=frozen)
        expected = primitive_reference.evaluate(self.graph, *self.arguments)
        alone = run(selected, *self.arguments, *self.packed)
        before, cores.chosen.value = cores.chosen.value, 3
        try:
            shared = run(selected, *self.arguments, *self.packed, at_end=False)
        finally:
            cores.chosen.value = before
        for one, other, wanted in zip(alone, shared, expected[1:], strict=True):
            assert_close(one, wanted)
            np.testing.assert_array_equal(other, one, "the number of threads has changed a result")
        return [node.op for node in selected.nodes() if not node.op.startswith("scalar.")]


def emitted_for(cpu, select):
    """The object files of the routines in the graph that `select` gives, for a CPU that cannot run here."""
    objects = []

    def emit(code):
        objects.append(jit.emit_object(code.text, code.cpu))
        return mock.Mock(address=lambda name: 1, share=lambda: f"shared{len(objects)}")

    foreign = _Foreign(cpu.triple, cpu.cpu, cpu.features)
    with target.targeting(foreign), mock.patch.object(Code, "compile", emit):
        for node in select().nodes():
            if routine := node.kwargs.get("routine"):
                address_of((routine.entry, routine.context), [])
    return objects


def result_plane(plane, window, strides, padding, dilations=(1, 1)):
    return [
        (plane[axis] + padding[axis] + padding[axis + 2] - (window[axis] - 1) * dilations[axis] - 1) // strides[axis]
        + 1
        for axis in (0, 1)
    ]


def assert_close(got, wanted):
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1.0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=scale * np.finfo(wanted.dtype).eps * 50)


def run(graph, *arguments, at_end=True):
    values = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.body.nodes:
        if node.op != "routine":
            primitive_reference._run(node, values)
            continue
        shape = map_values(values.__getitem__, node.result.tensor.shape)
        dtype = node.result.tensor.dtype
        arrays = [*(values[value] for value in node.args), np.full(shape, np.nan if dtype.is_float else -1, dtype)]
        buffers = [_guarded(array, at_end) for array in arrays]
        call(node, buffers, map_values(values.__getitem__, node.kwargs["sizes"]))
        values[node.result] = buffers[-1]
    return [values[value] for value in graph.body.end.values]


def call(node, buffers, sizes):
    addresses = np.array([buffer.ctypes.data for buffer in buffers], np.uintp)
    sizes = np.array(sizes, np.int64)
    routine, kept = node.kwargs["routine"], []
    assert (
        _ROUTINE(address_of(routine.entry, kept))(
            address_of(routine.context, kept), addresses.ctypes.data, sizes.ctypes.data
        )
        == 0
    )


def _guarded(array, at_end):
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
