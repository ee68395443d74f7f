"""Keep the aliasing of a segment's results as eager has it, although native code gives only fresh tensors."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Return, ScalarType, Target, Value
from astjit.ir.rewrite import end_operands, is_tensor, reachable
from astjit.ir.verify import verified
from astjit.ops.effects import CHOOSE, MEMBER, base_of
from astjit.passes.outline import Segment

_NEW = -1


class _Sharing:
    """Which tensors each one may be, as a parameter, or may be a view of."""

    def __init__(self, graph: Graph) -> None:
        self.parents: dict[Value, list[Value]] = defaultdict(list)
        self.makers: dict[Value, Node | Target] = {}
        self.members = {node.result: node for node in graph.nodes() if node.op == MEMBER}
        for block in graph.blocks():
            for node in block.nodes:
                if base := base_of(node):
                    for result in node.results:
                        self.parents[result].append(base)
                        self.makers[result] = node
            for param, value in block.bindings:
                if block.target and is_tensor(param):
                    self.parents[param].append(value)
                    self.makers[param] = block.target

    def ancestry(self, values: Iterable[Value]) -> set[Value]:
        return reachable(values, lambda value: self.parents.get(value, ()))


def sharing_culprits(segment: Segment) -> set[Node | Target]:
    """The views, loops and joins through which an output shares memory with an input or with another output."""
    sharing, inputs = _Sharing(segment.graph), set(segment.graph.inputs)
    culprits: set[Node | Target] = set()
    for end in segment.returns:
        lines = [sharing.ancestry([value]) for value in end_operands(end) if is_tensor(value)]
        descendants = Counter(value for line in lines for value in line - inputs)
        for line in lines:
            culprits.update(sharing.members[value] for value in line if value in sharing.members)
            makers = {sharing.makers[value] for value in line if value in sharing.makers}
            views = {maker for maker in makers if isinstance(maker, Node)}
            if any(descendants[value] > 1 for value in line):
                culprits |= views or makers
            elif not inputs.isdisjoint(line):
                culprits |= views
    return culprits


@verified
def keep_carried_inputs(segment: Segment) -> None:
    """Make a loop or a branch that does not replace a tensor give back the very one that it was given.

    Each parameter that may be an input is paired with an int that says which, and the caller picks by it.
    """
    sharing, inputs = _Sharing(segment.graph), segment.graph.inputs
    index, *slots = segment.call.result
    carried = [slot for slot in slots if not sharing.ancestry([slot]).isdisjoint(inputs)]
    origins = {value: Value(ScalarType(int), _NEW) for value in sharing.ancestry(carried) if value in sharing.makers}
    params = {each: [param for param in each.params if param in origins] for each in segment.graph.targets()}

    def origin_of(value: Value, block: Block) -> Value:
        if value in origins:
            return origins[value]
        number = inputs.index(value) if value in inputs else _NEW
        block.nodes.append(Node("scalar.constant", (number,), result=Value(ScalarType(int), number)))
        return block.nodes[-1].result

    for block in segment.graph.blocks():
        end = block.end
        if isinstance(end, Return):
            end.values += tuple(origins[slot] if slot in end.values else None for slot in carried)
        elif block.target:
            given = dict(block.bindings)
            extra = tuple(origin_of(given[param], block) for param in params[block.target])
            if isinstance(end, Jump):
                end.values += extra
            elif isinstance(end, Loop):
                end.initial += extra
    for target, paired in params.items():
        target.params += tuple(map(origins.__getitem__, paired))

    copies = {slot: replace(slot) for slot in carried}
    segment.call.result = (index, *(copies.get(slot, slot) for slot in slots), *map(origins.get, carried))
    for end in segment.returns:
        for slot in filter(end.values.__contains__, carried):
            candidates = {at: value for at, value in enumerate(inputs) if value in sharing.ancestry([slot])}
            choice = Node(CHOOSE, (copies[slot], origins[slot], candidates), result=slot)
            segment.onward[end.index].nodes.insert(0, choice)


@verified
def separate_outputs(graph: Graph) -> None:
    """Give each output a tensor of its own, as simplifying may have made it equal to an input or to another."""
    for block in graph.blocks():
        if isinstance(block.end, Return):
            taken = set(graph.inputs)
            values = []
            for value in block.end.values:
                if value is not None and is_tensor(value):
                    if value in taken:
                        block.nodes.append(Node("reshape", (value,), result=Value(value.type)))
                        value = block.nodes[-1].result
                    taken.add(value)
                values.append(value)
            block.end.values = tuple(values)
