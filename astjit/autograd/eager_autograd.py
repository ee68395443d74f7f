"""What eager's autograd does with the calls of a recorded graph, where a program can tell."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable

from astjit.ir.graph import Graph, Jump, Node, Value
from astjit.ir.rewrite import is_scalar_node, is_tensor, requires_grad
from astjit.ops import effects

# Each set names calls by the last part of their path.
_SAVE_OPERANDS = frozenset(
    "abs addmm avg_pool1d avg_pool2d batch_norm bmm clip conv1d conv1d_transpose conv2d conv2d_transpose cos dot erf "
    "gelu group_norm instance_norm layer_norm leaky_relu linear log log1p matmul max max_pool1d max_pool2d maximum min "
    "minimum mm multiply mv pow prelu rnn silu sin softplus square swish".split()
)
_SAVE_TWO_TENSORS = frozenset({"mul", "truediv", "dropout"})  # with a number they only scale
_SELECT = frozenset("embedding gather getitem index_sample index_select slice strided_slice take_along_axis".split())
_TAKE_NONE_FOR_ZEROS = frozenset(
    "add broadcast_to chunk cosine_similarity diff divide expand frac glu linear matmul mm mul multiply normalize "
    "outer rnn split sub subtract tanh truediv unbind var".split()
)
_END_IN_A_BIAS = frozenset({"conv2d", "conv2d_transpose"})
_TAKE_ONE_LIST = frozenset({"add_n", "concat", "einsum", "meshgrid", "stack"})


def _name(node: Node) -> str:
    return node.op.rpartition(".")[2].removesuffix("_")


def _tensor_count(node: Node) -> int:
    return sum(map(is_tensor, node.operands))


def _elements(values: Iterable[Value]) -> int:
    return sum(math.prod(value.tensor.example_shape) for value in values if is_tensor(value))


def _saves_operands(node: Node) -> bool:
    saves = _name(node) in _SAVE_OPERANDS or (_name(node) in _SAVE_TWO_TENSORS and _tensor_count(node) == 2)
    return saves and any(map(requires_grad, node.results))


def free_to_change(graph: Graph, read: Container[int]) -> list[int]:
    """The positions of the inputs that eager may let the caller change before the backward, and that are worth a copy.

    A weight is worth one only if the native backward will `read` it, and no input is if a small part of it is selected.
    """
    origins = {value: value for value in filter(is_tensor, graph.inputs)}
    saved: set[Value] = set()
    touched: dict[Value, int] = defaultdict(int)
    for node in graph.nodes():
        if (base := effects.base_of(node)) in origins:
            origins.update(dict.fromkeys(node.results, origins[base]))
        elif not is_scalar_node(node):
            for value in filter(origins.__contains__, node.operands):
                saved.update([origins[value]] * _saves_operands(node))
                touched[origins[value]] += _elements(node.results if _name(node) in _SELECT else [value])
    return [
        at
        for at, value in enumerate(graph.inputs)
        if is_tensor(value) and value not in saved and (at in read or not value.is_weight)
        if 4 * touched.get(value, math.inf) >= _elements([value])
    ]


def takes_none_for_zeros(graph: Graph, output: Value) -> bool:
    """Whether the call that made the output goes on if a `PyLayer` gives it no gradient. The others raise, or crash."""
    jumps = (block.end for block in graph.blocks() if isinstance(block.end, Jump))
    last = {output, *(dict(zip(jump.loop.params, jump.values)).get(output) for jump in jumps)}
    return any(
        _name(node) in _TAKE_NONE_FOR_ZEROS or (_name(node) in _END_IN_A_BIAS and _tensor_count(node) == 3)
        for node in graph.nodes()
        if not last.isdisjoint(node.results)
    )


def visited_with(graph: Graph, wanted: Iterable[Value]) -> set[Value]:
    """What a `paddle.grad` by these inputs goes into. It leaves out the others, but not among the members of a list."""
    visited = set(wanted)
    leading = set(visited)
    for node in graph.nodes():
        if not leading.isdisjoint(node.operands):
            leading.update(filter(requires_grad, node.results))
    for node in reversed(list(graph.nodes())):
        is_needed = not leading.isdisjoint(node.results)
        if _name(node) in _TAKE_ONE_LIST if is_needed else not visited.isdisjoint(node.results):
            visited.update(filter(requires_grad, node.operands))
    return visited
