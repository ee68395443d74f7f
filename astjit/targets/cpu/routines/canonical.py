"""Restates products, convolutions and pooling in the forms that routines compute."""

from typing import Any

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.sizes import product
from astjit.targets.cpu.routines import unfolding, winograd
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.packing import Frozen


def rewrite(editor: Editor, node: Node, frozen: Frozen) -> list[Node]:
    """The nodes to put in a contraction's place.

    Pooling comes out as the kinds of `stencils`, and a convolution may gain Winograd's factors as a third operand.
    """
    if node.op == "matmul":
        editor.product(*node.args)
    elif node.op in ("pool", "pool_grad"):
        _pool(editor, node)
    elif unfolding.suits(node):
        unfolding.rewrite(editor, node)
    elif _is_pointwise(node):
        _pointwise(editor, node)
    elif factors := _winograd_factors(node, frozen):
        editor.add(node.op, node.result, node.result.tensor.shape, *node.args, factors, **node.kwargs)
    else:
        if node.op == "conv_input_grad":
            _require_finite(editor, node.args[1], frozen)
        editor.add(node.op, node.result, node.result.tensor.shape, *node.args, **node.kwargs)
    return editor.take(node)


def _is_pointwise(node: Node) -> bool:
    """Whether it is a plain 1 x 1 convolution. The weight's gradient is not, for it also sums over the images."""
    is_plain = {*node.kwargs["strides"], node.kwargs["groups"]} == {1} and not any(node.kwargs["padding"])
    return is_plain and node.op != "conv_weight_grad" and node.args[1].tensor.shape[2:] == (1, 1)


def _pointwise(editor: Editor, node: Node) -> None:
    images, weight = node.args
    count, channels, *plane = editor.shape(images)
    weight = editor.reshaped(weight, (1, *weight.tensor.shape[:2]))
    weight = weight if node.op == "conv" else editor.swapped(weight)
    weight = editor.add("broadcast", weight, (count, *weight.tensor.shape[1:]), weight)
    result = editor.product(weight, editor.reshaped(images, (count, channels, product(plane))))
    editor.reshaped(result, node.result.tensor.shape)


def _winograd_factors(node: Node, frozen: Frozen) -> Value | None:
    """The weight's transformed form, if it is frozen and Winograd's method is faster for its shape."""
    weight, groups, backward = node.args[1], node.kwargs["groups"], node.op == "conv_input_grad"
    if node.op == "conv_weight_grad" or weight not in frozen or weight.tensor.shape[2:] != (3, 3):
        return None
    outputs, inputs, _, _ = weight.tensor.example_shape
    images, _, height, width = node.result.tensor.example_shape
    is_plain = {*node.kwargs["strides"], *node.kwargs["dilations"]} == {1}
    if not (is_plain and winograd.is_faster(images, inputs, outputs // groups, height, width)):
        return None
    return frozen.packed(weight, (16, outputs * inputs), Layout("winograd", (groups, backward)))


def _require_finite(editor: Editor, weight: Value, frozen: Frozen) -> None:
    """Exit unless the weight is finite. The routine pads with zeros, by which eager never multiplies a weight."""
    if weight in frozen:
        summed = frozen.packed(weight, (1,), Layout("finite"))
    else:
        zeros = editor.add("sub", weight, weight.tensor.shape, weight, weight)
        summed = editor.add("reduce_sum", weight, (1,) * 4, zeros, axes=(0, 1, 2, 3))
    total = Value(ScalarType(float))
    editor.append(Node("item", (summed,), {}, total))
    editor.append(Node("expect", (total, 0.0), {}, None))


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
