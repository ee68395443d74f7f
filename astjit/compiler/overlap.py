"""The run-time test that the inputs which native code writes are contiguous, and overlap none that it reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import compress
from operator import add
from typing import Any

from paddle import Tensor

from astjit.ir.graph import Graph
from astjit.ir.rewrite import count_elements, is_tensor
from astjit.ops.effects import NATIVE
from astjit.passes.aliases import Aliases


def overlap_test(graph: Graph) -> Callable[[Sequence[Any]], bool]:
    """A function that tells whether the graph's native calls may write into these inputs."""
    memory = Aliases(graph, inputs_apart=True).class_of
    calls = [node for node in graph.nodes() if node.op == NATIVE and node.writes]
    read = {memory(value) for call in calls for value in call.operands}
    written = {memory(value) for call in calls for value in call.writes}
    is_read = [is_tensor(value) and value.tensor.device == "cpu" and memory(value) in read for value in graph.inputs]
    values = list(compress(graph.inputs, is_read))
    targets = [at for at, value in enumerate(values) if memory(value) in written]
    varying = [at for at, value in enumerate(values) if not value.tensor.is_static]
    lengths = [count_elements([value]) * value.tensor.dtype.bytes for value in values]

    def may_write(inputs: Sequence[Any]) -> bool:
        tensors = list(compress(inputs, is_read))
        starts, are_dense = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.is_contiguous, tensors))
        if None in starts or not all(map(are_dense.__getitem__, targets)):
            return False
        ends = list(map(add, starts, lengths))
        for at in varying if all(are_dense) else range(len(tensors)):
            starts[at], ends[at] = _span(tensors[at])
        firsts, lasts = sorted(starts), sorted(ends)
        # Those that start before a target ends, less those that end before it starts, are the ones that it meets.
        return all(bisect_left(firsts, ends[at]) - bisect_right(lasts, starts[at]) == 1 for at in targets)

    return may_write


def _span(tensor: Tensor) -> tuple[int, int]:
    """The lowest address of a tensor's bytes, and the one after the highest."""
    start, width = tensor.data_ptr(), tensor.element_size()
    reaches = [(size - 1) * stride * width for size, stride in zip(tensor.shape, tensor.strides)]
    return start + sum(min(reach, 0) for reach in reaches), start + sum(max(reach, 0) for reach in reaches) + width
