"""Part dropout into a draw, which Paddle makes from its own stream, and arithmetic that can run natively."""

from dataclasses import replace
from typing import Any

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ops.effects import DROPOUT_MASK
from astjit.ops.registry import argument


def without_draw(node: Node) -> list[Node]:
    """A dropout as a draw of its mask and a product. Empty for any call whose draw needs more than a shape."""
    if node.op not in ("F.dropout", "F.dropout2d", "F.dropout3d") or node.writes or not 0 < len(node.args) <= 4:
        return []
    x, p, (axes, training) = node.args[0], argument(node.args, node.kwargs, 1, "p", 0.5), _options(node)
    if training is not True or node.kwargs.get("mode", "upscale_in_train") != "upscale_in_train":
        return []
    if type(p) is not float or not 0 < p < 1 or x.tensor.device != "cpu" or not all(type(n) is int for n in axes or ()):
        return []
    drawn = [size if axes is None or axis in axes else 1 for axis, size in enumerate(x.tensor.shape)]
    sizes = {
        axis: Node("size", (x, axis), result=Value(ScalarType(int), size.example))
        for axis, size in enumerate(drawn)
        if not isinstance(size, int)
    }
    shape = [sizes[axis].result if axis in sizes else size for axis, size in enumerate(drawn)]
    mask = Value(replace(x.tensor, shape=tuple(drawn), requires_grad=False))
    draw = replace(node, op=DROPOUT_MASK, args=(shape, x.tensor.dtype, p, axes), kwargs={}, result=mask, callee="")
    op = "pure.F.dropout" if axes is None else "operator.mul"
    return [*sizes.values(), draw, replace(node, op=op, args=(x, mask), kwargs={}, callee="")]


def _options(node: Node) -> tuple[list[Any] | None, Any]:
    """The axes along which the mask varies, if not all; and whether the call is in training mode."""
    if node.op == "F.dropout":
        axis = argument(node.args, node.kwargs, 2, "axis")
        axes = None if axis is None else list(axis) if isinstance(axis, tuple | list) else [axis]
        return axes, argument(node.args, node.kwargs, 3, "training", True)
    is_channel_last = argument(node.args, node.kwargs, 3, "data_format", "").endswith("C")
    channel = len(node.result.tensor.shape) - 1 if is_channel_last else 1
    return [0, channel], argument(node.args, node.kwargs, 2, "training", True)
