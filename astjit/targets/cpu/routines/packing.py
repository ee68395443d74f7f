"""The pass that chooses layouts for weights, and how to pack a weight into each.

A weight that several products read is laid out as panels once: until it changes if it is frozen, else in each run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from astjit.ir.dtypes import HALVES, Layout
from astjit.ir.graph import Graph, Node, TensorType, Value
from astjit.ir.rewrite import blocks_leading_to, count_elements
from astjit.ir.sizes import atoms_of
from astjit.ir.verify import verified
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.code import Code, ceil_div
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.pages import fresh_zeros
from astjit.targets.cpu.routines.products import linear, pairing
from astjit.targets.cpu.routines.products.narrow import weights
from astjit.targets.cpu.routines.products.narrow.formats import Format, Kind, format_for

_LARGE_BYTES = 256 << 20
_LEAST_USES = 4
_MOST_LIVE_ELEMENTS = 1 << 20  # a larger weight waits on memory however it is laid out


def bytes_of(weight: Value) -> int:
    return count_elements([weight]) * weight.tensor.dtype.bytes


class Frozen:
    """The inputs of a graph that are frozen, and a further input for each packed form of one that is asked for."""

    def __init__(self, weights: Collection[Value], precision: str, halves: bool = False) -> None:
        self.weights = weights
        self.format = format_for(target.current(), precision)  # if products may be narrow
        self.halves = Format(Kind.HALVES, target.current().vector_bytes // 2) if halves else None  # for coarse weights
        self.forms: dict[tuple[Value, Layout], Value] = {}

    @cached_property
    def is_large(self) -> bool:
        """Whether the weights are most of the process's memory, so that they should not all be kept twice."""
        return sum(map(bytes_of, filter(self.__contains__, self.weights))) > _LARGE_BYTES

    def __contains__(self, value: Value) -> bool:
        return value in self.weights and value.tensor.is_static

    def packed(self, weight: Value, shape: tuple[int, ...], layout: Layout) -> Value:
        return self.forms.setdefault((weight, layout), Value(TensorType(weight.tensor.dtype, shape, layout=layout)))

    def panels(self, view: View) -> Value:
        """The panels of a weight that is seen as one matrix. They suit any number of rows, so variants share them."""
        matrix = _Matrix.of(view)
        assert matrix is not None
        panel, pairs = Code(matrix.base.tensor.dtype).panel, _takes_pairs(matrix)
        shape = _shape_of_panels(panel, matrix.depth, matrix.columns, pairs)
        return self.packed(matrix.base, shape, Layout("surveyed_panels" if pairs else "panels", (panel, *matrix[1:])))

    def narrowed(self, view: View) -> Value | None:
        """The right operand of a product in the narrow format, if there is one and it suits this operand."""
        form = self.format or (self.halves if view.base.is_coarse else None)
        matrix = form and view.base in self and view.base.tensor.dtype == "float32" and _Matrix.of(view)
        if not (form and matrix and form.suits(matrix.depth, matrix.columns)):
            return None
        is_surveyed = form.kind is Kind.HALVES and _takes_pairs(matrix)
        panel = Code("float32").panel
        survey = (ceil_div(matrix.columns, panel) + 1) * panel * is_surveyed  # in words
        shape = (form.weight_words(matrix.depth, matrix.columns) + survey,)
        return self.packed(
            matrix.base, shape, Layout(form.precision if self.format else HALVES, (form, survey, *matrix[1:]))
        )


class _Matrix(NamedTuple):
    base: Value
    offset: int
    depth: int
    columns: int
    strides: tuple[int, int]

    @classmethod
    def of(cls, view: View) -> "_Matrix | None":
        """The view as one matrix, if it is the same for the whole batch and of known sizes."""
        numbers: list[Any] = [*view.shape[-2:], *view.strides[-2:], view.offset]
        if atoms_of(*numbers) or any(view.strides[:-2]):
            return None
        depth, columns, step, column, offset = numbers
        return cls(view.base, offset, depth, columns, (step, column)) if depth * columns else None

    @property
    def is_whole(self) -> bool:
        shapes = {(self.columns, 1): (self.depth, self.columns), (1, self.depth): (self.columns, self.depth)}
        return self.base.tensor.shape == shapes.get(self.strides)


@verified
def pack_weights(graph: Graph, frozen: Frozen) -> None:
    """Give each product whose right operand is worth packing that operand's panels as a third.

    It also learns whether they stay in the cache from one product to the next, as a recurrent cell's do.
    """
    editor = Editor(graph)
    inputs = set(graph.inputs)
    readers: defaultdict[_Matrix, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        if node.op == "matmul" and len(node.args) == 2 and node.result.tensor.dtype.is_float:
            matrix = _Matrix.of(editor.view(node.args[1]))
            if matrix and matrix.base in inputs:
                readers[matrix].append(node)

    repeated = {node for loop in graph.loops() for block in blocks_leading_to(loop) for node in block.nodes}
    are_few = sum(matrix.depth * matrix.columns for matrix in readers) <= _MOST_LIVE_ELEMENTS
    for matrix, nodes in readers.items():
        is_reused = len(nodes) >= _LEAST_USES or not repeated.isdisjoint(nodes)
        if matrix.base in frozen:
            panels = frozen.panels(editor.view(nodes[0].args[1]))
        elif is_reused and matrix.is_whole and matrix.depth * matrix.columns <= _MOST_LIVE_ELEMENTS:
            panels = _live_panels(editor, matrix)
        else:
            continue
        for node in nodes:
            node.args, node.kwargs = (*node.args, panels), {**node.kwargs, "is_cached": is_reused and are_few}
    graph.body.nodes[:0] = editor.added()
    graph.inputs = [*graph.inputs, *(form for form in frozen.forms.values() if form not in inputs)]


def _takes_pairs(matrix: _Matrix) -> bool:
    is_float32 = matrix.base.tensor.dtype == "float32"
    return target.current().has_spare_adders and is_float32 and linear.suits(matrix.depth, matrix.columns)


def _shape_of_panels(panel: int, depth: int, columns: int, is_surveyed: bool) -> tuple[int, int]:
    """As lines of a panel's width. A survey follows the panels: a line of surpluses for each, and one for the size."""
    count = ceil_div(columns, panel)
    return count * depth + (count + 1) * is_surveyed, panel


def _matrix_in(base: np.ndarray, offset: int, depth: int, columns: int, steps: Iterable[int]) -> np.ndarray:
    flat = np.ascontiguousarray(base).reshape(-1)[offset:]
    return np.lib.stride_tricks.as_strided(flat, (depth, columns), [step * base.itemsize for step in steps])


def _as_narrow(base: np.ndarray, form: Format, survey: int, *place: Any, is_exact: bool = False) -> np.ndarray | None:
    values = _matrix_in(base, *place)
    words = (weights.packed_exactly if is_exact else weights.packed)(values[None], form, survey)
    if survey and words is not None:
        usual, surpluses = pairing.survey(values) if is_exact else pairing.survey(values, weights.in_bfloat16)
        words[-survey:] = usual
        words[-survey:][: len(surpluses)] = surpluses
    return words


def _as_panels(base: np.ndarray, panel: int, *place: Any, is_surveyed: bool = False) -> np.ndarray:
    values = _matrix_in(base, *place)
    depth, columns = values.shape
    whole, rest = divmod(columns, panel)
    lines = fresh_zeros(_shape_of_panels(panel, depth, columns, is_surveyed), base.dtype)
    end = ceil_div(columns, panel) * depth
    panels = lines[:end].reshape(-1, depth, panel)
    source, target = values[:, : whole * panel].reshape(depth, whole, panel), panels[:whole]
    if source.strides[-1] == base.itemsize:  # NumPy moves a panel's row faster as one element
        source, target = (array.view(f"V{panel * base.itemsize}") for array in (source, target))
    target[:] = source.swapaxes(0, 1)
    panels[whole:, :, :rest] = values[:, whole * panel :]
    if is_surveyed:
        lines[-1], lines[end:].reshape(-1)[:columns] = pairing.survey(values)
    return lines


def _live_panels(editor: Editor, matrix: _Matrix) -> Value:
    panel = Code(matrix.base.tensor.dtype).panel
    depth, count = matrix.depth, ceil_div(matrix.columns, panel)
    values = matrix.base if matrix.strides == (matrix.columns, 1) else editor.swapped(matrix.base)
    if spare := count * panel - matrix.columns:
        zeros = editor.add("full", values, (depth, spare), 0.0)
        values = editor.add("concat", values, (depth, count * panel), values, zeros, axis=1)
    values = editor.reshaped(values, (depth, count, panel))
    return editor.add("transpose", values, (count, depth, panel), values, perm=(1, 0, 2))


def _zero_if_finite(weight: np.ndarray) -> np.ndarray:
    return np.full(1, 0 if np.isfinite(weight).all() else np.nan, weight.dtype)


# Each takes a weight and its layout's parameters, and gives the packed array.
PACKERS: dict[str, Callable[..., Any]] = {"panels": _as_panels, "finite": _zero_if_finite}
PACKERS |= {
    "surveyed_panels": partial(_as_panels, is_surveyed=True),
    "int8": _as_narrow,
    "bfloat16": _as_narrow,
    HALVES: partial(_as_narrow, is_exact=True),
}
