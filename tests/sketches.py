"""Graphs recorded by hand, for testing the passes and back ends without the front end."""

import operator

import paddle

from astjit.bridge.callees import name_of
from astjit.bridge.paddle_api import callable_named
from astjit.ir.graph import (
    Block,
    Graph,
    Jump,
    Loop,
    Node,
    Return,
    ScalarType,
    Switch,
    TensorType,
    Value,
    Varying,
    map_values,
)
from astjit.ops import OPS

TARGETS = {
    "item": lambda x: x.item(),
    "size": lambda x, axis: x.shape[axis],
    "scalar.bool": bool,
    "paddle.grad": paddle.grad,
    "Tensor.T": lambda x: x.T,
    "Tensor.set_stop_gradient": lambda x, flag: setattr(x, "stop_gradient", flag),
}


def target_of(op):
    namespace, _, name = op.partition(".")
    if op in TARGETS:
        return TARGETS[op]
    return getattr(operator, name) if namespace in ("operator", "scalar") else callable_named(op)


class Sketch:
    """`sketch("paddle.exp", x)` runs the call on the examples and appends its node to the current block."""

    def __init__(self, *examples, varying=()):
        """`varying` lists, for each input, the axes whose sizes are known only at run time."""
        self.examples = {}
        self.graph = Graph(list(map(self.value_of, examples, varying or [()] * len(examples))))
        self.inputs = self.graph.inputs
        self.block = self.graph.body
        self.returns = 0

    def value_of(self, example, varying=()):
        if isinstance(example, tuple | list):
            return [self.value_of(item, varying) for item in example]
        if example is None:
            return None
        if isinstance(example, paddle.Tensor):
            shape = tuple(Varying(size) if axis in varying else size for axis, size in enumerate(example.shape))
            value = Value(TensorType(str(example.dtype).removeprefix("paddle."), shape, not example.stop_gradient))
        else:
            value = Value(ScalarType(type(example)), example)
        self.examples[value] = example
        return value

    def __call__(self, op, *args, **kwargs):
        target, name = target_of(op), op if op in OPS else op.replace("Tensor.", "paddle.")
        node = Node(name, args, kwargs, callee=name_of(target, op), grad_enabled=paddle.is_grad_enabled())
        result = target(*map_values(self.examples.get, args), **map_values(self.examples.get, kwargs))
        if writes := OPS[name].writes:
            node.writes = tuple(writes(args, kwargs))
        if not any(result is self.examples[value] for value in node.writes):
            is_static = all(isinstance(v.type, TensorType) and v.type.is_static for v in node.operands)
            node.result = self.value_of(result, () if is_static and not OPS[name].sized_by_values else range(9))
        self.block.nodes.append(node)
        return node.result

    def truth(self, tensor):
        return self("scalar.bool", self("item", tensor))

    def expect(self, scalar, constant):
        self.block.nodes.append(Node("expect", (scalar, constant)))

    def branch(self, subject, keys=(True, False)):
        """Yields each key, with that arm as the current block."""
        switch = self.block.end = Switch(subject, {key: Block() for key in keys})
        for key, self.block in switch.arms.items():
            yield key

    def loop(self, *initial):
        params = tuple(Value(value.type, value.example) for value in initial)
        self.examples.update({param: self.examples[value] for param, value in zip(params, initial)})
        loop = self.block.end = Loop(params, initial, Block())
        self.block = loop.body
        return loop

    def jump(self, loop, *values):
        self.block.end = Jump(loop, values)

    def finish(self, *values):
        self.block.end = Return(self.returns, values)
        self.returns += 1
        return self.graph
