"""The lists of a graph: which Values are one list as it grows, and how its items are put together."""

from dataclasses import dataclass, field

from astjit.ir.graph import Block, Graph, Join, Jump, ListType, Node, Return, Value
from astjit.ir.rewrite import end_operands, is_list, touches_list
from astjit.ir.verify import verified
from astjit.ops import effects
from astjit.ops.registry import argument


@dataclass(eq=False)
class Family:
    """One Python list. Unless there is an `obstacle`, one tensor can stand for it, which holds its items in a row."""

    number: int
    nodes: list[Node] = field(default_factory=list)
    axes: set[int | None] = field(default_factory=set)  # along which it is concatenated, and None if it is stacked
    obstacle: str = ""
    is_given: bool = False  # it is an input, whose members are read where they lie

    @property
    def axis(self) -> int | None:
        """The axis of the items along which they lie, or None for a new one."""
        return next(iter(self.axes), None)


def families(graph: Graph) -> dict[Value, Family]:
    """The family of each Value that is a list."""
    found: dict[Value, Family] = {}
    for value in filter(is_list, graph.inputs):
        found[value] = Family(len(found), is_given=True)
    for block in graph.blocks():
        for node in block.nodes:
            if node.op == effects.LIST:
                found[node.result] = family = Family(len(found))
            elif touches_list(node):
                family = found[node.args[0]]
                found.update(dict.fromkeys(filter(is_list, node.results), family))
                _note_reader(family, node)
            else:
                continue
            family.nodes.append(node)
        for param, value in block.bindings:
            if is_list(param) and (family := found.setdefault(param, found[value])) is not found[value]:
                _merge(found, found[value], family)
        for value in filter(is_list, end_operands(block.end) if isinstance(block.end, Return) else ()):
            found[value].obstacle = "its list is needed as a list"
    for family in found.values():
        if len(family.axes) > 1 and not family.is_given:
            family.obstacle = "its list is put together in several ways"
    return found


def _note_reader(family: Family, node: Node) -> None:
    if node.op == "paddle.concat":
        family.axes.add(axis_of(node))
    elif node.op != effects.APPEND:
        family.axes.add(None)


def _merge(found: dict[Value, Family], gone: Family, kept: Family) -> None:
    """Make one family of two, as each arm of a branch may make the list that they meet with."""
    kept.nodes += gone.nodes
    kept.axes |= gone.axes
    kept.obstacle = kept.obstacle or gone.obstacle
    found.update({value: kept for value, family in found.items() if family is gone})


def axis_of(node: Node) -> int:
    """The axis of its result along which a `stack` or a `concat` lays the items of a list."""
    return int(argument(node.args, node.kwargs, 1, "axis", 0)) % len(node.result.tensor.shape)


def rank_of(value: Value, family: Family) -> int:
    """How many axes the tensor has that stands for a list."""
    return len(item_of(value).tensor.shape) + (family.axis is None)


def item_of(value: Value) -> Value:
    """A Value like any item of a list."""
    assert isinstance(value.type, ListType)
    return Value(value.type.item)


@verified
def end_blocks_at_lists(graph: Graph) -> None:
    """End a block where a list has been put together. A segment takes in whole blocks, and must keep its lists."""
    for block in list(graph.blocks()):
        readers = [at for at, node in enumerate(block.nodes[:-1]) if takes_whole_list(node)]
        for at in readers[-1:]:
            join = Join((), Block(), Block(block.nodes[at + 1 :], block.end))
            join.body.end, block.end = Jump(join, ()), join
            del block.nodes[at + 1 :]


def takes_whole_list(node: Node) -> bool:
    return node.op in (*effects.JOINING_LISTS, effects.TOTAL) and touches_list(node)
