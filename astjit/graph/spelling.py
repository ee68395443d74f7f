"""Give calls another spelling that does the same: one that later passes know, or one that replays faster."""

import paddle

from astjit.graph.ir import Graph, Node, Value
from astjit.graph.paddle_tensors import tensor_from_numpy
from astjit.graph.rewrite import end_operands, is_tensor


def respell(graph: Graph) -> None:
    kernel_calls = [node for node in graph.nodes() if node.op in _KERNELS and not node.kwargs]
    if kernel_calls:
        used = {value for node in graph.nodes() for value in node.operands}
        used.update(value for block in graph.blocks() for value in end_operands(block.end))
        for node in kernel_calls:
            _KERNELS[node.op](node, used)
    for node in graph.nodes():
        if node.op == "paddle.to_tensor" and _only_copies_an_array(node):
            node.args, node.kwargs, node.target = node.args[:1], {}, tensor_from_numpy


def _only_copies_an_array(node: Node) -> bool:
    array = node.args[0] if 0 < len(node.args) <= 2 and node.kwargs.keys() <= {"dtype"} else None
    if not isinstance(array, Value) or not is_tensor(array) or array.tensor.device != "numpy":
        return False
    return node.result.tensor.device == "cpu" and node.result.tensor.dtype == array.tensor.dtype


def _respell_batch_norm(node: Node, used: set[Value]) -> None:
    """`nn.BatchNorm` calls its kernel itself, and drops all that it gives but the first result."""
    *tensors, is_test, momentum, epsilon, layout, use_global_stats, trainable_statistics = node.args
    is_plain = all(type(flag) is bool for flag in (is_test, use_global_stats)) and trainable_statistics is False
    if is_plain and layout in ("NCHW", "NHWC") and used.isdisjoint(node.results[1:]):
        node.op, node.target, node.result = "F.batch_norm", paddle.nn.functional.batch_norm, node.results[0]
        node.args = (*tensors, not (is_test or use_global_stats), momentum, epsilon, layout)


def _respell_rnn(node: Node, used: set[Value]) -> None:
    """The state of its dropout is a tensor of bytes, which no kernel could take, and which on a CPU it never reads."""
    output, dropout_state, states = node.result
    if output.tensor.device == "cpu" and dropout_state not in used:
        node.args = (*node.args[:4], paddle.Tensor(), *node.args[5:])
        node.result = output, None, states


_KERNELS = {"_C_ops.batch_norm": _respell_batch_norm, "_C_ops.rnn": _respell_rnn}
