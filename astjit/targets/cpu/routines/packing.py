"""Lays out as panels, once, the weights that several products read: until they change if frozen, else in each run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from astjit.compiler.frozen import Frozen
from astjit.ir.graph import Block, Graph, Jump, Node, Value
from astjit.targets.cpu.routines import tiles
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, ceil_div
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.views import View

_LEAST_USES = 4
_MOST_LIVE_ELEMENTS = 1 << 20  # a larger weight waits on memory however it is laid out


class _Matrix(NamedTuple):
    base: Value
    offset: int
    depth: int
    columns: int
    strides: tuple[int, int]

    @classmethod
    def of(cls, view: View) -> "_Matrix | None":
        """If the view is one matrix for the whole batch, of known sizes."""
        numbers = [*view.shape[-2:], *view.strides[-2:], *view.offset]
        if any(number.symbols for number in numbers) or any(stride != 0 for stride in view.strides[:-2]):
            return None
        depth, columns, step, column, *offset = (number.factor for number in numbers)
        return cls(view.base, sum(offset), depth, columns, (step, column)) if depth * columns else None

    @property
    def is_whole(self) -> bool:
        shapes = {(self.columns, 1): (self.depth, self.columns), (1, self.depth): (self.columns, self.depth)}
        return self.base.tensor.shape == shapes.get(self.strides)


def pack_weights(graph: Graph, frozen: Frozen) -> None:
    """A product whose right operand is packed gains the panels as a third operand."""
    editor = Editor(graph)
    inputs = set(graph.inputs)
    readers: defaultdict[_Matrix, list[Node]] = defaultdict(list)
    for nodes in editor.stretches():
        for node in nodes:
            if node.op == "matmul" and node.result.tensor.dtype.startswith("float"):
                matrix = _Matrix.of(editor.view(node.args[1]))
                if matrix and matrix.base in inputs:
                    readers[matrix].append(node)

    repeated = {node for block in _repeated_blocks(graph) for node in block.nodes}
    has_writes = any(node.writes for node in graph.nodes())
    for matrix, nodes in readers.items():
        is_reused = len(nodes) >= _LEAST_USES or not repeated.isdisjoint(nodes)
        if matrix.base in frozen:
            panels = _frozen_panels(frozen, matrix)
        elif is_reused and not has_writes and matrix.is_whole and matrix.depth * matrix.columns <= _MOST_LIVE_ELEMENTS:
            panels = _live_panels(editor, matrix)
        else:
            continue
        for node in nodes:
            node.args = (*node.args, panels)
    graph.body.nodes[:0] = editor.added()


def _repeated_blocks(graph: Graph) -> set[Block]:
    """Those in a loop's body that lead back to its start."""
    blocks = list(graph.blocks())
    parents = {child: block for block in blocks for child in block.children}
    repeated = set()
    for block in blocks:
        if isinstance(jump := block.end, Jump):
            while block.end is not jump.loop:
                repeated.add(block)
                block = parents[block]
    return repeated


def _frozen_panels(frozen: Frozen, matrix: _Matrix) -> Value:
    panel = tiles.panel_width(Code(matrix.base.tensor.dtype))
    shape = ceil_div(matrix.columns, panel), matrix.depth, panel
    return frozen.packed(matrix.base, shape, _as_panels, panel, *matrix[1:])


def _as_panels(base: np.ndarray, panel: int, offset: int, depth: int, columns: int, steps: Iterable[int]) -> np.ndarray:
    flat = np.ascontiguousarray(base).reshape(-1)[offset:]
    values = np.lib.stride_tricks.as_strided(flat, (depth, columns), [step * base.itemsize for step in steps])
    panels = np.pad(values, ((0, 0), (0, -columns % panel))).reshape(depth, -1, panel).swapaxes(0, 1)
    memory = np.empty(panels.size + LINE_BYTES, base.dtype)
    aligned = memory[-memory.ctypes.data % LINE_BYTES // base.itemsize :][: panels.size].reshape(panels.shape)
    aligned[:] = panels
    return aligned


def _live_panels(editor: Editor, matrix: _Matrix) -> Value:
    panel = tiles.panel_width(Code(matrix.base.tensor.dtype))
    depth, count = matrix.depth, ceil_div(matrix.columns, panel)
    values = matrix.base if matrix.strides == (matrix.columns, 1) else editor.swapped(matrix.base)
    if spare := count * panel - matrix.columns:
        zeros = editor.add("full", values, (depth, spare), 0.0)
        values = editor.add("concat", values, (depth, count * panel), values, zeros, axis=1)
    values = editor.reshaped(values, (depth, count, panel))
    return editor.add("transpose", values, (count, depth, panel), values, perm=(1, 0, 2))
