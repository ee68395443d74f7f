"""Which values are computed once into memory; every other is recomputed inside whatever reads it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain

from astjit.ir.graph import Block, Node, TensorType, Value
from astjit.ir.primitives import ELEMENTWISE, VIEWS
from astjit.ir.sizes import Extents, estimate
from astjit.targets.cpu.llvm.elementwise import COSTS

_FREE = VIEWS | {"full", "iota"}

_DEEPEST = 48  # bounds both the recursion that builds a stage and the size of one
_MOST_PATHS = 16

# A cheap value takes at most so many instructions, from operands that broadcasting has grown so many times or more.
_MOST_CHEAP_COST, _LEAST_GROWTH = 6, 4
_MOST_REPEATS = 3


def may_exit(node: Node) -> bool:
    """Whether a node checks its operands. It is computed in full even if nothing reads it, as eager would raise."""
    divides_integers = node.op in ("floordiv", "mod") and node.result.tensor.dtype.is_int
    return divides_integers or node.op in ("gather", "scatter_add", "checked")


def stored_values(nodes: dict[Block, list[Node]], exported: set[Value], extents: Extents) -> set[Value]:
    """The values to keep in memory: those whose readers together would compute more elements than they have.

    Readers that come by the same path of views from the same stored value ask for the same element at the same time,
    so they count once. `exported` values are those that something other than a kernel needs in memory.
    """
    requests: defaultdict[Value, dict[Hashable, float]] = defaultdict(dict)
    readers: defaultdict[Value, set[Block]] = defaultdict(set)
    depths: defaultdict[Value, int] = defaultdict(int)
    cheap = _cheap_values(chain.from_iterable(nodes.values()), extents)
    stored = set()
    for block in reversed(nodes):
        for node in reversed(nodes[block]):
            if node.op == "routine" or node.result is None or not isinstance(node.result.type, TensorType):
                continue
            value = node.result
            paths, blocks = requests.pop(value, {}), readers.pop(value, set())
            if not (paths or value in exported or may_exit(node)):
                continue
            count = estimate(extents.count(value))
            if node.op in _FREE:
                is_stored = False
            elif node.op in ELEMENTWISE and not may_exit(node):
                allowed = count * (_MOST_REPEATS if value in cheap else 1)
                is_repeated = sum(paths.values()) > allowed or len(paths) > _MOST_PATHS
                is_stored = is_repeated or value in exported or blocks != {block}
            else:
                is_stored = True
            if is_stored or depths[value] > _DEEPEST:
                stored.add(value)
                paths, blocks, depths[value] = {value: count}, {block}, 0
            elif value in exported:
                paths, blocks = {**paths, value: count}, blocks | {block}
            if node.op in VIEWS:
                paths = {value: sum(paths.values())}
            for place, operand in enumerate(node.args):
                if isinstance(operand, Value) and isinstance(operand.type, TensorType):
                    requests[operand].update(_operand_paths(node, place, paths, extents))
                    readers[operand] |= blocks
                    depths[operand] = max(depths[operand], depths[value] + 1)
    return stored


def _cheap_values(nodes: Iterable[Node], extents: Extents) -> set[Value]:
    """The values that are quicker to compute again than to store, such as all differences between two vectors."""
    costs: dict[Value, int] = {}
    for node in nodes:
        if node.op == "broadcast":
            if estimate(extents.count(node.result)) >= _LEAST_GROWTH * estimate(extents.count(node.args[0])):
                costs[node.result] = 0
        elif node.op == "full":
            costs[node.result] = 0
        elif (node.op in ELEMENTWISE or node.op in VIEWS) and all(operand in costs for operand in node.args):
            costs[node.result] = sum(map(costs.__getitem__, set(node.args))) + COSTS.get(node.op, node.op not in VIEWS)
    return {value for value, cost in costs.items() if cost <= _MOST_CHEAP_COST}


def _operand_paths(node: Node, place: int, paths: dict[Hashable, float], extents: Extents) -> dict[Hashable, float]:
    if node.op in ELEMENTWISE or node.op in VIEWS:
        return paths
    if node.op == "gather" and place == 0:
        return {(node, place): float("inf")}  # only memory can be indexed by data
    return {(node, place): estimate(extents.count(node.args[place]))}
