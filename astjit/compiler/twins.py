"""Compiling equal segments once. They come of equal Layers in a row, each cut at a call that stays in Paddle.

*Twins* are segments of one block that do the same at the same lines. They differ only in the Layer that each step is
put down to.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

from astjit.compiler.coverage import Refusals, lower_segment
from astjit.compiler.plan import NativeBlock, NativeCall
from astjit.ir.graph import Graph, Node, Value
from astjit.ir.rewrite import copy_graph, is_tensor
from astjit.ir.text import canonical_text
from astjit.passes.outline import Segment
from astjit.targets.steps import Step


@dataclass(eq=False)
class Lowering:
    """A segment's pieces in primitives, which serve its twins too."""

    segment: Segment
    pieces: list[Graph]
    refusals: Refusals

    def refusals_of(self, twin: Segment) -> Refusals:
        if twin is self.segment:
            return self.refusals
        return {own: self.refusals[node] for node, own in _pairs(self.segment, twin) if node in self.refusals}


class Lowerings:
    """Lowers the segments of one graph, in all the rounds of its placement."""

    def __init__(self, frozen: Collection[Value]) -> None:
        self._frozen = frozen
        self._made: dict[Hashable, Lowering] = {}

    def of(self, segment: Segment, is_alone: bool) -> Lowering:
        key = segment if is_alone or segment.graph.body.children else self._likeness(segment.graph)
        if key not in self._made:
            self._made[key] = Lowering(segment, *lower_segment(segment))
        return self._made[key]

    def _likeness(self, graph: Graph) -> Hashable:
        values = [*graph.inputs, *(value for node in graph.nodes() for value in node.results)]
        examples = [value.tensor.example_shape if is_tensor(value) else value.example for value in values]
        frozen = [(value in self._frozen, value.is_coarse, value.packed_as) for value in graph.inputs]
        return canonical_text(graph), repr(examples), *frozen, *(node.location for node in graph.nodes())


def adapted(call: NativeCall, segment: Segment, twin: Segment) -> NativeCall:
    """The compiled form of a twin, given that of the segment."""
    if twin is segment:
        return call
    (block,) = call.blocks.values()
    places = {id(node.location): own.location for node, own in _pairs(segment, twin)}

    def moved(item: Any) -> Any:
        return item._replace(location=places.get(id(item.location))) if isinstance(item, Step) else item

    links, steps = (tuple(map(moved, items)) for items in (block.program.links, block.program.steps))
    program = replace(block.program, name=twin.graph.name, links=links, steps=steps)
    halves = block.halves and block.halves._replace(backward=copy_graph(block.halves.backward))
    for node in halves.backward.nodes() if halves else ():
        node.location = places.get(id(node.location))
    own_block = NativeBlock(twin.graph, block.primitives, program, halves)
    return NativeCall(twin.graph, dict.fromkeys(twin.pieces, own_block), is_taped=False)


def _pairs(segment: Segment, twin: Segment) -> list[tuple[Node, Node]]:
    return list(zip(segment.graph.nodes(), twin.graph.nodes(), strict=True))
