"""Graphs of primitives written by hand, and their comparison with the reference evaluator."""

import sys
from types import SimpleNamespace

import numpy as np
import paddle
from primitive_reference import evaluate

from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, ScalarType, Switch, TensorType, Value
from astjit.ir.primitives import COMPARISONS
from astjit.targets.cpu import supports
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.kernels.kernel import Launch
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.loading import compile_native
from astjit.targets.cpu.schedule import schedule


class Wide(target.Target):
    """The schedules of AVX-512 on whatever the host has: LLVM cuts each vector up."""

    vector_bytes = 64


AVX2 = target.Target(target.BASELINE.triple, "x86-64-v3", frozenset({"sse4.2", "avx", "avx2", "fma"}))
AVX512 = target.Target(AVX2.triple, "x86-64-v4", AVX2.features | {"avx512f", "avx512vl", "avx512bw", "avx512dq"})
AARCH64 = target.Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
CPUS = {"baseline": target.BASELINE, "avx2": AVX2, "avx512": AVX512, "wide": Wide(**vars(target.host()))}


def can_run(cpu):
    host = target.host()
    return cpu.triple.split("-")[0] == host.triple.split("-")[0] and cpu.features <= host.features


class Sketch:
    """Appends nodes to `block`. Any primitive that keeps its operands' shape is a method: `sketch.add(x, 1)`."""

    def __init__(self):
        self.graph = Graph()
        self.block = self.graph.body

    def tensor(self, *shape, dtype="float32"):
        self.graph.inputs.append(Value(TensorType(dtype, shape)))
        return self.graph.inputs[-1]

    def scalar(self, kind=int):
        self.graph.inputs.append(Value(ScalarType(kind)))
        return self.graph.inputs[-1]

    def node(self, op, dtype, shape, *args, **kwargs):
        self.block.nodes.append(Node(op, args, kwargs, Value(TensorType(dtype, tuple(shape)))))
        return self.block.nodes[-1].result

    def number(self, op, kind, *args):
        self.block.nodes.append(Node(op, args, {}, Value(ScalarType(kind)) if kind else None))
        return self.block.nodes[-1].result

    def __getattr__(self, op):
        def elementwise(*operands):
            like = [x for x in operands if isinstance(x, Value)][-1].type
            args = [x if isinstance(x, Value) else self.node("full", like.dtype, like.shape, x) for x in operands]
            return self.node(op, "bool" if op in COMPARISONS else like.dtype, like.shape, *args)

        return elementwise

    def cast(self, x, dtype):
        return self.node("cast", dtype, x.type.shape, x)

    def view(self, op, x, shape, **kwargs):
        return self.node(op, x.type.dtype, shape, x, **kwargs)

    def transpose(self, x, *perm):
        return self.view("transpose", x, [x.type.shape[axis] for axis in perm], perm=perm)

    def slice(self, x, axis, start, size, step=1):
        def along(value, others):
            return tuple(value if each == axis else other for each, other in enumerate(others))

        rank = len(x.type.shape)
        return self.view(
            "slice", x, along(size, x.type.shape), starts=along(start, [0] * rank), steps=along(step, [1] * rank)
        )

    def reduce(self, op, x, *axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.type.shape)]
        return self.node(op, "int64" if op.startswith("arg") else x.type.dtype, shape, x, axes=axes)

    def spread(self, op, x, *axes):
        return self.view("broadcast", self.reduce(op, x, *axes), x.type.shape)

    def softmax(self, x, axis):
        grown = self.exp(self.sub(x, self.spread("reduce_max", x, axis)))
        return self.div(grown, self.spread("reduce_sum", grown, axis))

    def returns(self, *values, index=0):
        self.block.end = Return(index, values)
        return self.graph

    def loop(self, *initial):
        self.block.end = loop = Loop(tuple(Value(value.type) for value in initial), initial, Block())
        self.block = loop.body
        return loop

    def switch(self, subject, *constants):
        self.block.end = Switch(subject, {constant: Block() for constant in constants})
        return list(self.block.end.arms.values())

    def jump(self, loop, *values):
        self.block.end = Jump(loop, values)


def launches(graph):
    return [step for steps in schedule(graph).steps.values() for step in steps if isinstance(step, Launch)]


def run(function, *inputs):
    result = function(*(paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))
    return result and tuple(x.numpy() if isinstance(x, paddle.Tensor) else x for x in result)


def check(graph, *calls, tolerance=1e-5):
    """Each call is a list of inputs. Gives the results of the last."""
    assert all(map(supports, graph.nodes()))
    function = compile_native(graph)
    for inputs in calls:
        actual, expected = run(function, *inputs), evaluate(graph, *inputs)
        assert (actual is None) == (expected is None)
        for got, wanted in zip(actual or (), expected or (), strict=True):
            assert type(got) is type(wanted)
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
    return actual


def as_routine(name, code, monkeypatch):
    """The function `name` of this machine code, as a routine that programs can call."""
    module = SimpleNamespace(**{name: lambda cpu: code})
    monkeypatch.setitem(sys.modules, f"astjit.targets.cpu.routines.{name}", module)
    return Routine(name, Symbol(name, function=name))
