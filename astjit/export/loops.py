"""Finds the structure that a `while` operation needs in a Loop, whose body also holds whatever follows it."""

from collections.abc import Iterator
from dataclasses import dataclass

from astjit.ir.graph import Block, Graph, Jump, Loop, Value
from astjit.ir.rewrite import end_operands
from astjit.ops import effects


@dataclass
class Structure:
    exits: dict[Block, list[Value]]  # the blocks at which the loop is over, and the values that each needs
    jumps: list[Jump]
    written: set[Value]  # the tensors that it changes in place, and whatever those may be views of

    @classmethod
    def of(cls, loop: Loop) -> "Structure":
        blocks = list(_below(loop.body))
        inner = {loop, *(block.end for block in blocks if isinstance(block.end, Loop))}
        targets: dict[Block, set[Loop]] = {}  # the enclosing loops that each block may jump to
        for block in reversed(blocks):
            own = {block.end.loop} if isinstance(block.end, Jump) else set()
            targets[block] = own.union(*(targets[child] for child in block.children)) - {block.end}

        exits, pending = {}, [loop.body]
        while pending:
            block = pending.pop()
            if inner.isdisjoint(targets[block]):
                exits[block] = _needs(block)
            else:
                pending += block.children
        jumps = [block.end for block in blocks if isinstance(block.end, Jump) and block.end.loop is loop]
        return cls(exits, jumps, _written(blocks))


def _below(block: Block) -> Iterator[Block]:
    return Graph(body=block).blocks()


def _needs(start: Block) -> list[Value]:
    used: dict[Value, None] = {}
    defined: set[Value] = set()
    for block in _below(start):
        used.update(dict.fromkeys([value for node in block.nodes for value in node.operands] + end_operands(block.end)))
        defined.update(value for node in block.nodes for value in node.results)
        defined.update(block.end.params if isinstance(block.end, Loop) else ())
    return [value for value in used if value not in defined]


def _written(blocks: list[Block]) -> set[Value]:
    written: set[Value] = set()
    for node in reversed([node for block in blocks for node in block.nodes]):
        written.update(node.writes if node.op != effects.SET_STOP_GRADIENT else ())
        if not written.isdisjoint(node.results) and (base := effects.base_of(node)):
            written.add(base)
    return written
