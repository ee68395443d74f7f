"""Pass many small tensors out of a native call as one, since making a tensor takes longer than filling a small one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from astjit.ir.graph import Block, Graph, Node, Return, TensorType, Value
from astjit.ir.rewrite import count_elements, end_operands, is_tensor
from astjit.ir.verify import verified

SMALL = 4096  # elements, which take less time to copy a few times than a tensor of their own costs


@verified
def bundle_saved(forward: Graph, backward: Graph, saved: Sequence[Value]) -> None:
    """Join the small tensors among `saved`, which end the forward's results and are inputs of the backward."""
    small: dict[str, list[Value]] = defaultdict(list)
    for value in saved:
        if is_tensor(value) and value.tensor.is_static and 0 < count_elements([value]) <= SMALL:
            small[value.tensor.dtype].append(value)
    results = end_operands(forward.body.end)
    outputs, kept = results[: len(results) - len(saved)], results[len(results) - len(saved) :]
    for parts in small.values():
        if len(parts) > 2:
            flattened = [Node("reshape", (part,), result=Value(_flat_type(part))) for part in parts]
            forward.body.nodes += flattened
            bundle = _joined(forward.body, [node.result for node in flattened])
            backward.body.nodes[:0] = _parted(bundle, parts)
            for values in (kept, backward.inputs):
                values[:] = [bundle if value is parts[0] else value for value in values if value not in parts[1:]]
    forward.body.end = Return(0, (*outputs, *kept))


@verified
def bundle_results(graph: Graph, bundles: Sequence[Sequence[int]]) -> None:
    """Give one result for each bundle of positions: those results, end to end along their first axis."""
    results = end_operands(graph.body.end)
    graph.body.end = Return(0, tuple(_joined(graph.body, [results[at] for at in bundle]) for bundle in bundles))


def _flat_type(value: Value) -> TensorType:
    return TensorType(value.tensor.dtype, (count_elements([value]),))


def _joined(block: Block, parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    kind, length = parts[0].tensor, sum(part.tensor.example_shape[0] for part in parts)
    block.nodes.append(Node("concat", tuple(parts), {"axis": 0}, Value(replace(kind, shape=(length, *kind.shape[1:])))))
    return block.nodes[-1].result


def _parted(bundle: Value, parts: Sequence[Value]) -> list[Node]:
    nodes, start = [], 0
    for part in parts:
        flat = Value(_flat_type(part))
        nodes.append(Node("slice", (bundle,), {"starts": (start,), "steps": (1,)}, flat))
        nodes.append(Node("reshape", (flat,), result=part))
        start += count_elements([part])
    return nodes
