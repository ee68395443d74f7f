"""Contractions that are better computed as others, and those that take more than one routine."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from astjit.backends.native.library import winograd
from astjit.backends.native.library.editor import Editor
from astjit.backends.native.library.views import product
from astjit.graph.ir import Node, Value


def rewrite(editor: Editor, node: Node, frozen: Mapping[Value, Any]) -> list[Node]:
    """The nodes to put in its place.

    Pooling comes out as the kinds of `stencils`, and a convolution may gain Winograd's factors as a third operand.
    """
    if node.op == "matmul":
        _matmul(editor, *node.args)
    elif node.op in ("pool", "pool_grad"):
        _pool(editor, node)
    elif _is_pointwise(node):
        _pointwise(editor, node)
    elif _suits_winograd(node, weight_of(node) in frozen):
        factors = _winograd_factors(editor, node, frozen)
        editor.add(node.op, node.result, node.result.tensor.shape, *node.args, factors, **node.kwargs)
    else:
        return [node]
    return editor.take(node)


def weight_of(convolution: Node) -> Value:
    weight: Value = convolution.result if convolution.op == "conv_weight_grad" else convolution.args[1]
    return weight


def _matmul(editor: Editor, a: Value, b: Value) -> Value:
    *batch, rows, depth = a.tensor.shape
    shape = (*batch, rows, b.tensor.shape[-1])
    if depth == 1:
        return editor.add("mul", a, shape, *(editor.add("broadcast", a, shape, operand) for operand in (a, b)))
    if shape[-1] != 1:
        return editor.add("matmul", a, shape, a, b)
    # Vectors run along the result's columns, so a single column would leave most lanes idle.
    row = _swapped(editor, b)
    if rows == 1:
        return editor.add("reduce_sum", a, shape, editor.add("mul", a, a.tensor.shape, a, row), axes=(len(shape) - 1,))
    return editor.add("reshape", a, shape, editor.add("matmul", a, (*batch, 1, rows), row, _swapped(editor, a)))


def _swapped(editor: Editor, matrix: Value) -> Value:
    *batch, rows, columns = matrix.tensor.shape
    order = (*range(len(batch)), len(batch) + 1, len(batch))
    return editor.add("transpose", matrix, (*batch, columns, rows), matrix, perm=order)


def _is_pointwise(node: Node) -> bool:
    first, second = node.args[0], node.args[1] if node.op == "conv_weight_grad" else node.result
    return (
        weight_of(node).tensor.shape[2:] == (1, 1)
        and tuple(node.kwargs["strides"]) == (1, 1)
        and not any(node.kwargs["padding"])
        and node.kwargs["groups"] == 1
        # The sum over a batch of images is not a matrix product.
        and (node.op != "conv_weight_grad" or first.tensor.shape[2:] == second.tensor.shape[2:] == (1, 1))
    )


def _pointwise(editor: Editor, node: Node) -> None:
    def matrix(value: Value) -> Value:
        return editor.add("reshape", value, value.tensor.shape[:2], value)

    images, other = node.args[0], matrix(node.args[1])
    count, channels, *plane = editor.shape(images)
    if node.op == "conv_weight_grad":
        result = _matmul(editor, _swapped(editor, other), matrix(images))
    elif product(plane) == 1:
        result = _matmul(editor, matrix(images), _swapped(editor, other) if node.op == "conv" else other)
    else:
        weight = other if node.op == "conv" else _swapped(editor, other)
        weight = editor.add("reshape", weight, (1, *weight.tensor.shape), weight)
        weight = editor.add("broadcast", weight, (count, *weight.tensor.shape[1:]), weight)
        result = _matmul(editor, weight, editor.add("reshape", images, (count, channels, product(plane)), images))
    editor.add("reshape", result, node.result.tensor.shape, result)


def _suits_winograd(node: Node, is_frozen: bool) -> bool:
    outputs, inputs, *window = weight_of(node).tensor.example_shape
    if node.op == "conv_weight_grad" or window != [3, 3] or {*node.kwargs["strides"], *node.kwargs["dilations"]} != {1}:
        return False
    images, _, height, width = node.result.tensor.example_shape
    return winograd.is_faster(images, inputs, outputs // node.kwargs["groups"], height, width, is_frozen)


def _winograd_factors(editor: Editor, node: Node, frozen: Mapping[Value, Any]) -> Value:
    weight = weight_of(node)
    windows = math.prod(weight.tensor.example_shape[:2])
    transform = winograd.weight_transform(weight.tensor.dtype, backward=node.op == "conv_input_grad")
    shape = len(transform), windows
    if weight in frozen:
        with np.errstate(all="ignore"):
            return editor.add("constant", weight, shape, transform @ frozen[weight].numpy().reshape(windows, -1).T)
    columns = _swapped(editor, editor.add("reshape", weight, (windows, transform.shape[1]), weight))
    return editor.add("matmul", weight, shape, editor.add("constant", weight, transform.shape, transform), columns)


def _pool(editor: Editor, node: Node) -> None:
    x = node.args[0]
    pooled = (node.result if node.op == "pool" else node.args[1]).tensor.shape

    def slide(op: str, kind: str, shape: Any, *args: Value) -> Value:
        return editor.add(op, x, shape, *args, **{**node.kwargs, "kind": kind})

    if node.kwargs["kind"] == "max":
        found = slide("pool", "max" if node.op == "pool" else "argmax", pooled, x)
        if node.op == "pool_grad":
            slide("pool_grad", "route", x.tensor.shape, node.args[1], found)
        return
    if node.kwargs["kind"] == "avg" and any(node.kwargs["padding"]):
        ones = editor.add("full", x, (1, 1, *x.tensor.shape[2:]), 1.0)
        counts = editor.add("broadcast", x, pooled, slide("pool", "sum", (1, 1, *pooled[2:]), ones))
    else:
        counts = editor.add("full", x, pooled, float(node.kwargs["window"][0] * node.kwargs["window"][1]))
    if node.op == "pool":
        editor.add("div", x, pooled, slide("pool", "sum", pooled, x), counts)
    else:
        slide("pool_grad", "sum", x.tensor.shape, editor.add("div", x, pooled, node.args[1], counts))
