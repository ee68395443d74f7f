"""Restates products, convolutions and pooling in the forms that routines compute."""

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.primitives import POOLINGS
from astjit.ir.sizes import product
from astjit.targets.cpu.routines.channels_first import pooling, unfolding
from astjit.targets.cpu.routines.channels_first.winograd import costs as winograd_costs
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.packing import Frozen
from astjit.targets.cpu.routines.products import idle_rows
from astjit.targets.cpu.routines.products.forms import add_product


def rewrite(editor: Editor, node: Node, frozen: Frozen) -> list[Node]:
    """The nodes to put in a contraction's place.

    Some are calls of routines already. A third operand is the weight in a narrow format.
    """
    if node.op == "matmul" and (narrow := frozen.narrowed(editor.view(node.args[1]))):
        editor.add(node.op, node.result, node.result.tensor.shape, *node.args, narrow)
    elif idle_rows.suits(node):
        editor.add(node.op, node.result, node.result.tensor.shape, *node.args, **node.kwargs)
    elif node.op == "matmul":
        add_product(editor, *node.args)
    elif node.op in POOLINGS:
        pooling.rewrite(editor, node)
    elif unfolding.has_few_positions(node):
        unfolding.rewrite(editor, node, node.args[1] in frozen and not frozen.is_large)
    elif _is_pointwise(node):
        _pointwise(editor, node)
    elif unfolding.is_faster(node) and not winograd_costs.is_faster(node):
        unfolding.rewrite(editor, node, node.args[1] in frozen and not frozen.is_large)
    else:
        if node.op == "conv_input_grad":
            require_finite(editor, node.args[1], frozen)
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
    result = add_product(editor, weight, editor.reshaped(images, (count, channels, product(plane))))
    editor.reshaped(result, node.result.tensor.shape)


def require_finite(editor: Editor, weight: Value, frozen: Frozen) -> None:
    """Exit unless the weight is finite. The routine pads with zeros, by which eager never multiplies a weight."""
    if weight in frozen:
        summed = frozen.packed(weight, (1,), Layout("finite"))
    else:
        zeros = editor.add("sub", weight, weight.tensor.shape, weight, weight)
        summed = editor.add("reduce_sum", weight, (1,) * 4, zeros, axes=(0, 1, 2, 3))
    total = Value(ScalarType(float))
    editor.append(Node("item", (summed,), {}, total))
    editor.append(Node("expect", (total, 0.0), {}, None))
