"""Finds where a Loop ends and what it writes. Its body also holds whatever follows it, unlike a `while`'s."""

from dataclasses import dataclass

from astjit.ir.graph import Block, Graph, Jump, Loop, Node, Value
from astjit.ops import effects


@dataclass
class Structure:
    exits: list[Block]  # the blocks at which the loop is over
    repeats: bool  # whether any path jumps back to its head
    defined: list[Value]  # its parameters, and the values of its body
    written: set[Value]  # the tensors that it changes in place, and whatever those may be views of

    @classmethod
    def of(cls, loop: Loop) -> "Structure":
        blocks = list(Graph(body=loop.body).blocks())
        inner = [loop, *(block.end for block in blocks if isinstance(block.end, Loop))]
        targets: dict[Block, set[Loop]] = {}  # the enclosing loops that each block may jump to
        for block in reversed(blocks):
            own = {block.end.loop} if isinstance(block.end, Jump) else set()
            targets[block] = own.union(*(targets[child] for child in block.children)) - {block.end}

        exits, pending = [], [loop.body]
        while pending:
            block = pending.pop()
            if targets[block].isdisjoint(inner):
                exits.append(block)
            else:
                pending += block.children
        nodes = [node for block in blocks for node in block.nodes]
        defined = [param for each in inner for param in each.params] + [v for node in nodes for v in node.results]
        return cls(exits, loop in targets[loop.body], defined, _written(nodes))


def _written(nodes: list[Node]) -> set[Value]:
    written: set[Value] = set()
    for node in reversed(nodes):
        written.update(node.writes if node.op != effects.SET_STOP_GRADIENT else ())
        if not written.isdisjoint(node.results) and (base := effects.base_of(node)):
            written.add(base)
    return written
