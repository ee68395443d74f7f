"""For each contraction: which routine computes it, on which buffers and sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from astjit.ir.dtypes import HALVES
from astjit.ir.graph import Node, Value
from astjit.ir.sizes import Extent, Shape, product
from astjit.targets.cpu.abi import Symbol
from astjit.targets.cpu.routines.channels_first import rolling, sliding, stencils
from astjit.targets.cpu.routines.channels_first.windows import Window, operands
from astjit.targets.cpu.routines.channels_first.winograd import costs as winograd_costs
from astjit.targets.cpu.routines.code import Code
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.epilogue import Epilogue
from astjit.targets.cpu.routines.products import idle_rows, linear, matmul, streaming
from astjit.targets.cpu.routines.products.narrow.formats import Kind
from astjit.targets.cpu.routines.products.narrow.product import WIDENING_ROWS
from astjit.targets.cpu.routines.products.narrow.rows import Rows, add_rounding


@dataclass
class Call:
    """A routine and its arguments, before those of an epilogue are added."""

    name: str
    code: Symbol
    buffers: list[Value]
    sizes: Sequence[Extent]
    axes: Shape | None  # of the result as an epilogue sees it; None if the routine takes no epilogue
    context: Sequence[Symbol | np.ndarray | None] = ()  # after the epilogue


def plan(editor: Editor, node: Node) -> Call:
    """Choose the routine for a contraction in canonical form."""
    if node.op == "matmul" and node.args[-1].tensor.layout.name in ("int8", "bfloat16", HALVES):
        return _narrow_product(editor, *node.args)
    if node.op == "matmul":
        call = _matmul(editor, *node.args, is_cached=node.kwargs.get("is_cached", False))
        return _without_idle_rows(call, node) if "gradient" in node.kwargs and len(node.args) == 2 else call
    if node.op not in ("pool", "pool_grad"):
        call = _convolution(editor, node)
        return _in_tiles(call, node) if winograd_costs.is_faster(node) else call
    window = _window(node.kwargs["window"], node.kwargs, node.op == "pool_grad")
    return _stencil(editor, node, node.kwargs["kind"], window)


def _matmul(editor: Editor, left: Value, right: Value, panels: Value | None = None, *, is_cached: bool) -> Call:
    dtype = left.tensor.dtype
    b = editor.view(right)
    if not (panels or b.is_contiguous_along(-1) or b.is_contiguous_along(-2)):
        b = editor.dense(right)
    a_views, b_views = (editor.view(left), editor.dense(left)), (b, editor.dense(right))
    a, b = next(pair for b in b_views for a in a_views for pair in _on_two_batch_axes(a, b))
    sizes = matmul.Product._make([*a.shape, b.shape[-1], a.offset, *a.strides, b.offset, *b.strides])
    copiers = matmul.Copiers(
        Symbol("transposing", (dtype, "gather_strips"), "subroutine") if a.strides[-2] == 1 else None,
        None if panels or b.is_contiguous_along(-1) else Symbol("transposing", (dtype, "pack_columns"), "subroutine"),
    )
    if panels:
        sizes = sizes._replace(b_offset=0, b_step=Code(dtype).panel, b_column=sizes.depth)
    axes = (*a.shape[:3], 1, b.shape[-1])
    code = (panels and _linear(left, panels, sizes, is_cached)) or Symbol("products.matmul", (dtype,))
    streamed = linear.STREAMED_ROWS if code.module == "products.linear" else streaming.MOST_ROWS
    if panels and not is_cached and streaming.suits(sizes, streamed):
        context = *copiers, None if isinstance(sizes.rows, int) else code
        return Call("matmul", Symbol("products.streaming", (dtype, streamed)), [a.base, panels], sizes, axes, context)
    return Call("matmul", code, [a.base, panels or b.base], sizes, axes, copiers)


def _linear(left: Value, panels: Value, sizes: matmul.Product, is_cached: bool) -> Symbol | None:
    """The routine for contiguous rows times a frozen weight, if that is the product and it is the faster one."""
    layout, rows = panels.tensor.layout.name, math.prod(left.tensor.example_shape[:-1])
    is_plain = layout in ("panels", "surveyed_panels") and sizes.outer == sizes.inner == sizes.a_step == 1
    if not (is_plain and linear.suits(sizes.depth, sizes.columns)):
        return None
    code, pairs = Code(left.tensor.dtype), layout == "surveyed_panels"
    is_faster = linear.is_faster(code, sizes.depth, rows, pairs, not is_cached and streaming.suits(sizes))
    return Symbol("products.linear", (code.dtype, pairs)) if is_faster else None


def _without_idle_rows(blocked: Call, node: Node) -> Call:
    if not (name := idle_rows.routine_for(node, matmul.Product._make(blocked.sizes))):
        return blocked
    dtype = node.result.tensor.dtype
    context = *blocked.context, blocked.code, Symbol("epilogue", (dtype, Epilogue()), "finish")
    return replace(blocked, code=Symbol("products.idle_rows", (dtype, name)), context=context)


def _narrow_product(editor: Editor, left: Value, right: Value, weight: Value) -> Call:
    """The whole batch shares the weight, so it is rows of one product. A call before it rounds them, if it must."""
    dtype, (precision, (form, survey, *_)) = left.tensor.dtype, weight.tensor.layout
    rows, (depth, columns) = product(editor.shape(left)[:-1]), right.tensor.example_shape[-2:]
    a = editor.view(left).reshaped((rows, depth))
    a = a if a and a.is_contiguous_along(-1) else View.dense(left, (rows, depth))
    if form.kind is not Kind.HALVES:
        matrix = Rows(depth, a.offset, height=rows, line_step=a.strides[0], padded_height=rows)
        words = add_rounding(editor, matrix, form, a.base, weight)
        a = View.dense(words, (rows, form.row_words(depth)))
    sizes = matmul.Product(1, 1, rows, depth, columns, a.offset, 0, 0, a.strides[0], 1, 0, 0, 0, 0, 0)
    has_few_rows = isinstance(rows, int) and rows <= WIDENING_ROWS
    widens_ahead = form.kind is Kind.HALVES and linear.suits(depth, columns) and not has_few_rows
    context = [Symbol("products.linear", (dtype, survey > 0, form)) if widens_ahead else None]
    code, axes = Symbol("products.narrow.product", (dtype, form)), (1, 1, rows, 1, columns)
    return Call(f"{precision}_matmul", code, [a.base, weight], sizes, axes, context)


def _convolution(editor: Editor, node: Node) -> Call:
    attributes, weight = node.kwargs, operands(node)[1]
    backward = node.op == "conv_input_grad"
    window = _window(weight.tensor.shape[2:], attributes, backward)
    groups = attributes["groups"]
    outputs, inputs = weight.tensor.example_shape[:2]
    outputs //= groups
    is_depthwise = outputs == inputs == 1
    if is_depthwise and node.op != "conv_weight_grad":
        return _stencil(editor, node, "weighted", window)

    images, _, *plane = editor.shape(node.args[0])
    result_plane = editor.shape(node.args[1] if node.op == "conv_weight_grad" else node.result)[2:]
    counts, weight_strides = (inputs, outputs), (inputs * window.tap_count, window.tap_count)
    channels, rows = counts[::-1] if backward else counts
    weight_strides = weight_strides[::-1] if backward else weight_strides
    sizes = images, groups, channels, *plane, rows, *result_plane, *weight_strides, *window.geometry()
    if node.op == "conv_weight_grad":
        code = Symbol("channels_first.weight_gradient", (weight.tensor.dtype, is_depthwise))
        return Call(node.op, code, list(node.args), sizes, None, window.tables())
    code = Symbol("channels_first.sliding", (weight.tensor.dtype, sliding.DENSE, None))
    axes = images, groups, rows, *result_plane
    return Call(node.op, code, list(node.args), sizes, axes, window.tables())


def _in_tiles(direct: Call, node: Node) -> Call:
    module = "weight_gradient" if node.op == "conv_weight_grad" else "convolution"
    code = Symbol(f"channels_first.winograd.{module}", (node.result.tensor.dtype,))
    return replace(direct, name=f"tiled_{direct.name}", code=code, context=[*direct.context, direct.code])


def _stencil(editor: Editor, node: Node, kind: str, window: Window) -> Call:
    images, channels, *plane = editor.shape(node.args[0])
    result_plane = editor.shape(node.result)[2:]
    dtype = node.result.tensor.dtype
    if rolling.suits(kind, window):
        footprint = rolling.Footprint(*window.size, *window.strides, window.backward)
        planes = rolling.Planes._make([images, channels, *plane, *result_plane, *(axis.first for axis in window.axes)])
        axes = images, 1, channels, 1, product(result_plane)
        return Call(node.op, Symbol("channels_first.rolling", (dtype, kind, footprint)), list(node.args), planes, axes)
    has_one_phase = not window.backward or window.strides == (1, 1)
    unrolled = window.tap_count if has_one_phase and window.tap_count <= stencils.MOST_UNROLLED else None
    code = Symbol("channels_first.sliding", (dtype, kind, unrolled))
    sizes = images, 1, channels, *plane, channels, *result_plane, 0, 0, *window.geometry()
    return Call(node.op, code, list(node.args), sizes, (images, 1, channels, *result_plane), window.tables())


def _window(size: Any, attributes: Mapping[str, Any], backward: bool) -> Window:
    return Window(size, attributes["strides"], attributes.get("dilations", (1, 1)), attributes["padding"][:2], backward)


def _on_two_batch_axes(a: View, b: View) -> Iterator[tuple[View, View]]:
    """The ways to see both operands with two batch axes, best first. Batch axes that share B join A's rows."""
    *batch, rows, depth = a.shape
    shared = len(batch)
    while shared and b.strides[shared - 1] == 0:
        shared -= 1
    for kept in (shared, len(batch)):
        one_b = View(b.base, (*batch[:kept], *b.shape[-2:]), (*b.strides[:kept], *b.strides[-2:]), b.offset)
        for split in range(kept + 1):
            grid = product(batch[:split]), product(batch[split:kept])
            new_a = a.reshaped((*grid, product([*batch[kept:], rows]), depth))
            new_b = one_b.reshaped((*grid, *b.shape[-2:]))
            if new_a and new_b:
                yield new_a, new_b
