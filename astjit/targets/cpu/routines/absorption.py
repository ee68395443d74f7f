"""Finds the elementwise nodes after a contraction that its routine can do as an epilogue."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from astjit.ir.graph import Node, Value
from astjit.ir.primitives import COMPARISONS
from astjit.ir.sizes import Shape
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.epilogue import MOST_OPERANDS, OPERATIONS, Epilogue, Level, Term

_MOST_TERMS = 32
_DEEPEST_PRODUCER = 5


class Fusion(NamedTuple):
    """A contraction, and the nodes after it that its epilogue stands for."""

    epilogue: Epilogue
    operands: list[View]  # over the routine's five axes
    nodes: list[Node]  # the contraction first; only the last one's result is used by others

    def name(self, routine: str) -> str:
        """As `explain` shows it, such as "matmul+add"."""
        return "+".join([routine, *(node.op for node in self.nodes[1:] if node.op != "reshape")])


def fuse(editor: Editor, contraction: Node, axes: Shape | None, later: Iterable[Node], uses: Counter[Value]) -> Fusion:
    """The longest epilogue for a contraction, from the nodes that follow it and are not part of another."""
    best = Fusion(Epilogue(), [], [contraction])
    if axes is None:
        return best
    chain = _Chain(editor, contraction.result, axes)
    nodes = [contraction]
    unseen = Counter({contraction.result: uses[contraction.result]})
    for node in later:
        if unseen.total() == 0:
            break
        inside = [value for value in node.operands if value in unseen]
        if not inside:
            continue
        if not chain.extend(node):
            break
        nodes.append(node)
        unseen.subtract(inside)
        if unseen.total() == 0 and chain.is_result(node.result):
            best = Fusion(Epilogue(tuple(chain.terms)), list(chain.operands), list(nodes))
        unseen[node.result] = uses[node.result]
    return best


class _Chain:
    """An epilogue under construction. Its methods give the number of a term, or None if it cannot have one."""

    def __init__(self, editor: Editor, product: Value, axes: Shape) -> None:
        self.terms = list(Epilogue().terms)
        self.operands: list[View] = []
        self._editor = editor
        self._dtype = product.tensor.dtype
        self._axes = axes
        self._indices = {product: 0}

    def is_result(self, value: Value) -> bool:
        return value.tensor.dtype == self._dtype and self._indices[value] == len(self.terms) - 1

    def extend(self, node: Node) -> bool:
        if node.op == "reshape":
            index = self._indices.get(node.args[0])
        elif self._can_compute(node):
            index = self._operation(node.op, [self._argument(value) for value in node.args])
        else:
            index = None
        if index is None or len(self.terms) > _MOST_TERMS or len(self.operands) > MOST_OPERANDS:
            return False
        self._indices[node.result] = index
        return True

    def _can_compute(self, node: Node) -> bool:
        return node.op in OPERATIONS and node.args[-1].tensor.dtype == self._dtype

    def _argument(self, value: Value) -> int | None:
        if value in self._indices:
            return self._indices[value]
        view = self._editor.view(value).reshaped(self._axes)
        return None if view is None else self._read(view, _DEEPEST_PRODUCER)

    def _read(self, view: View, depth: int) -> int | None:
        producer = self._editor.definitions.get(view.base)
        number = self._number(view.base)
        if number is not None:
            return self._term("number", number.hex())
        *_, line_stride, column_stride = view.strides
        level = Level.COLUMN if column_stride != 0 else Level.LINE if line_stride != 0 else Level.ROW
        # Work on a vector of channels costs nothing here, and spares a kernel. A comparison spares a mask in memory.
        if producer and depth and self._can_compute(producer) and (level == Level.ROW or producer.op in COMPARISONS):
            arguments = [self._read(replace(view, base=value), depth - 1) for value in producer.args]
            return self._operation(producer.op, arguments)
        if view.base.tensor.dtype != self._dtype or (level == Level.COLUMN and column_stride != 1):
            return None
        if view not in self.operands:
            self.operands.append(view)
        return self._term("operand", self.operands.index(view), level)

    def _number(self, value: Value) -> float | None:
        return self._editor.fill(self._editor.view(value).base) if value.tensor.dtype == self._dtype else None

    def _operation(self, op: str, arguments: list[int | None]) -> int | None:
        return None if None in arguments else self._term(op, *arguments)

    def _term(self, op: str, *arguments: object) -> int:
        term = Term(op, arguments)
        if term not in self.terms:
            self.terms.append(term)
        return self.terms.index(term)
