"""The pass that computes only those rows of a product which are read, as in `logits[:, -1]` after a prompt."""

from itertools import pairwise
from typing import NamedTuple

from astjit.ir.graph import Graph, Node, Value
from astjit.ir.primitives import ELEMENTWISE
from astjit.ir.rewrite import count_uses
from astjit.ir.sizes import Extent, product
from astjit.ir.verify import verified
from astjit.passes.simplify import remove_dead_code
from astjit.targets.cpu.routines.editor import Editor

_REACH = 6  # nodes from the product to the slice, enough for a bias and a temperature


class _Rows(NamedTuple):
    """Of `outer` by `size` by `inner` rows, those from `start` to `start + length` on the middle axis."""

    outer: Extent
    size: Extent
    inner: Extent
    start: int | Value
    length: Extent

    def of(self, editor: Editor, value: Value, width: Extent) -> Value:
        """These rows of a value, as a matrix."""
        whole = editor.reshaped(value, (self.outer, self.size, self.inner, width))
        place = {"starts": (0, self.start, 0, 0), "steps": (1, 1, 1, 1)}
        part = editor.add("slice", value, (self.outer, self.length, self.inner, width), whole, **place)
        return editor.reshaped(part, (self.outer * self.length * self.inner, width))


@verified
def pick_rows(graph: Graph) -> None:
    """Move each slice of rows ahead of the product that only it reads, and of the elementwise work between them."""
    chains: dict[Node, list[Node]] = {}
    for block in graph.blocks():
        makers = {node.result: node for node in block.nodes}
        for node in filter(_may_pick_rows, block.nodes):
            if chain := _chain_to(makers.get(node.args[0]), makers, _REACH):
                chains[node] = chain
    if not chains:
        return
    editor, uses = Editor(graph), count_uses(graph)
    chains = {node: chain for node, chain in chains.items() if all(uses[link.result] == 1 for link in chain)}
    picked = {node: nodes for node, chain in chains.items() if (nodes := _picked(editor, node, chain))}
    for block in graph.blocks():
        block.nodes = [new for node in block.nodes for new in picked.get(node, [node])]
    if picked:
        remove_dead_code(graph)


def _may_pick_rows(node: Node) -> bool:
    is_run = node.op == "slice" and all(step == 1 for step in node.kwargs["steps"])
    return is_run and node.result.tensor.shape[-1:] == node.args[0].tensor.shape[-1:]


def _chain_to(node: Node | None, makers: dict[Value, Node], reach: int) -> list[Node]:
    """The nodes from a product of two matrices to this one, if there is such a way."""
    if node is None or node.op == "matmul":
        return [node] if node and len(node.result.tensor.shape) == 2 else []
    follows = reach and (node.op == "reshape" or node.op in ELEMENTWISE) and node.result.tensor.dtype.is_float
    chains = (_chain_to(makers.get(operand), makers, reach - 1) for operand in (node.args if follows else ()))
    return next(([*chain, node] for chain in chains if chain), [])


def _picked(editor: Editor, node: Node, chain: list[Node]) -> list[Node]:
    """The nodes to put in the place of a slice, or none unless it cuts one axis and leaves the product's rows whole."""
    (a, b), whole, part = chain[0].args, editor.shape(node.args[0]), editor.shape(node.result)
    (depth, columns), cut = editor.shape(b), [axis for axis, size in enumerate(whole) if size != part[axis]]
    if len(cut) != 1 or whole[-1] != columns:
        return []
    (axis,) = cut
    rows = _Rows(
        product(whole[:axis]), whole[axis], product(whole[axis + 1 : -1]), node.kwargs["starts"][axis], part[axis]
    )
    shape = rows.outer * rows.length * rows.inner, columns
    result = editor.add("matmul", a, shape, rows.of(editor, a, depth), b)
    for before, link in pairwise(chain):
        if link.op != "reshape":
            operands = [result if value is before.result else rows.of(editor, value, columns) for value in link.args]
            result = editor.add(link.op, link.result, shape, *operands, **link.kwargs)
    editor.reshaped(result, part)
    nodes = editor.take(node)
    for new in nodes:
        new.location = chain[0].location  # the product is most of the work
    return nodes
