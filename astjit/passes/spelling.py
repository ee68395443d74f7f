"""Give calls another spelling that does the same: one that later passes know, or one that replays faster."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from astjit.bridge import paddle_tensors
from astjit.bridge.paddle_api import own_functional
from astjit.ir.graph import Graph, Node, Value
from astjit.ir.liveness import Liveness
from astjit.ir.rewrite import end_operands, is_tensor
from astjit.ops import effects
from astjit.ops.numpy_catalogue import CHANGED
from astjit.passes.aliases import Aliases


def respell(graph: Graph) -> None:
    kernel_calls = [node for node in graph.nodes() if node.op in _KERNELS and not node.kwargs]
    if kernel_calls:
        used = {value for node in graph.nodes() for value in node.operands}
        used.update(value for block in graph.blocks() for value in end_operands(block.end))
        for node in kernel_calls:
            _KERNELS[node.op](node, used)
    for node in graph.nodes():
        if node.op == "paddle.to_tensor" and _only_copies_an_array(node):
            node.args, node.kwargs, node.target = node.args[:1], {}, paddle_tensors.tensor_from_numpy
        elif node.op == "paddle.reshape" and _always_reshapes(node):
            node.target = paddle_tensors.reshape


def write_in_place(graph: Graph) -> None:
    """A write into an array was recorded as a changed copy. Spare the copy where the old contents are not read again.

    The graph is then no longer pure, so this comes last.
    """
    if not any(node.op.startswith(CHANGED) for node in graph.nodes()):
        return
    aliases, liveness = Aliases(graph), Liveness(graph)
    for block in graph.blocks():
        calls = filter(effects.is_call, block.nodes)
        fresh = {value for node in calls if not effects.is_view(node) for value in node.results}
        read_later = set(map(aliases.class_of, liveness.at_end(block)))
        for node in reversed(block.nodes):
            array = node.args[0] if node.op.startswith(CHANGED) else None
            if array in fresh and aliases.class_of(array) not in read_later:
                node.target = partial(_changed, getattr(operator, node.op.removeprefix(CHANGED)))
            read_later.update(map(aliases.class_of, node.operands))


def _changed(write: Callable[..., Any], array: Any, *args: Any) -> Any:
    write(array, *args)
    return array


def _only_copies_an_array(node: Node) -> bool:
    array = node.args[0] if 0 < len(node.args) <= 2 and node.kwargs.keys() <= {"dtype"} else None
    if not isinstance(array, Value) or not is_tensor(array) or array.tensor.device != "numpy":
        return False
    return node.result.tensor.device == "cpu" and node.result.tensor.dtype == array.tensor.dtype


def _always_reshapes(node: Node) -> bool:
    """Whether the operand cannot have the shape already, which is all that Paddle's slow wrapper looks for."""
    match node.args:
        case (Value() as x, [*sizes]) if not node.kwargs and all(type(size) is int for size in sizes):
            return -1 in sizes or len(sizes) != len(x.tensor.shape)
    return False


def _respell_batch_norm(node: Node, used: set[Value]) -> None:
    """`nn.BatchNorm` calls its kernel itself, and drops all that it gives but the first result."""
    *tensors, is_test, momentum, epsilon, layout, use_global_stats, trainable_statistics = node.args
    is_plain = all(type(flag) is bool for flag in (is_test, use_global_stats)) and trainable_statistics is False
    if is_plain and layout in ("NCHW", "NHWC") and used.isdisjoint(node.results[1:]):
        node.op, node.target, node.result = "F.batch_norm", own_functional.batch_norm, node.results[0]
        node.args = (*tensors, not (is_test or use_global_stats), momentum, epsilon, layout)


def _respell_rnn(node: Node, used: set[Value]) -> None:
    """The state of its dropout is a tensor of bytes, which no kernel could take, and which on a CPU it never reads."""
    output, dropout_state, states = node.result
    if output.tensor.device == "cpu" and dropout_state not in used:
        node.args = (*node.args[:4], paddle.Tensor(), *node.args[5:])
        node.result = output, None, states


_KERNELS = {"_C_ops.batch_norm": _respell_batch_norm, "_C_ops.rnn": _respell_rnn}
