"""Convolutions on planes too small to fill vectors, as one product over the whole batch.

The source is unfolded into a row for each position of each image, so that vectors run along the channels instead.
"""

import math

import numpy as np

from astjit.ir.graph import Node, TensorType, Value
from astjit.ir.sizes import Extent
from astjit.targets.cpu.routines.editor import Editor

_MOST_POSITIONS = 16
_FILTERS_PER_POSITION = 8  # with fewer, unfolding costs more than the idle lanes do


def operands(convolution: Node) -> tuple[Value, Value, Value]:
    """The source, the weight and the result of the forward convolution, or their gradients."""
    first, second, result = *convolution.args[:2], convolution.result
    if convolution.op == "conv_weight_grad":
        return first, result, second
    return (first, second, result) if convolution.op == "conv" else (result, second, first)


def suits(node: Node) -> bool:
    """Whether a convolution's planes are so small that unfolding is faster."""
    x, weight, y = (value.tensor for value in operands(node))
    if node.kwargs["groups"] != 1 or not all(isinstance(size, int) and size for size in x.shape[1:] + y.shape[1:]):
        return False
    positions = math.prod(y.example_shape[2:])
    return positions <= min(_MOST_POSITIONS, weight.example_shape[0] // _FILTERS_PER_POSITION)


def rewrite(editor: Editor, node: Node) -> None:
    """Add the primitives that compute a convolution, or one of its gradients, as one product."""
    x, weight, y = operands(node)
    filters, *window = weight.tensor.example_shape
    images, positions = editor.shape(x)[0], math.prod(y.tensor.example_shape[2:])
    rows, depth = images * positions, math.prod(window)
    folding = _Folding(editor, node, images)

    def regrouped(value: Value, before: tuple[int, int], after: tuple[object, ...]) -> Value:
        """With the two axes after the images exchanged."""
        return editor.reshaped(editor.swapped(editor.reshaped(value, (images, *before))), after)

    if node.op == "conv":
        matrix = editor.swapped(editor.reshaped(weight, (filters, depth)))
        product = editor.product(editor.reshaped(folding.unfolded(x), (rows, depth)), matrix)
        regrouped(product, (positions, filters), y.tensor.shape)
        return
    gradient = regrouped(y, (filters, positions), (rows, filters))
    if node.op == "conv_weight_grad":
        product = editor.product(editor.swapped(gradient), editor.reshaped(folding.unfolded(x), (rows, depth)))
        editor.reshaped(product, weight.tensor.shape)
    else:
        product = editor.product(gradient, editor.reshaped(weight, (filters, depth)))
        editor.reshaped(folding.folded(product), x.tensor.shape)


class _Folding:
    """Turns images into their windows and back. Padding is an extra element after the last of an image."""

    def __init__(self, editor: Editor, node: Node, images: Extent) -> None:
        x, weight, y = (value.tensor.example_shape for value in operands(node))
        self._editor = editor
        self._images = images
        self._size = math.prod(x[1:])
        down, across, channel, *taps = np.indices((*y[2:], *weight[1:]), sparse=True)
        axes = zip((down, across), taps, node.kwargs["strides"], node.kwargs["dilations"], node.kwargs["padding"])
        line, column = (position * stride + tap * dilation - margin for position, tap, stride, dilation, margin in axes)
        is_inside = (line >= 0) & (line < x[2]) & (column >= 0) & (column < x[3])
        self._index = np.where(is_inside, (channel * x[2] + line) * x[3] + column, self._size).reshape(1, -1)
        self._is_identity = np.array_equal(self._index[0], np.arange(self._size))

    def unfolded(self, x: Value) -> Value:
        if self._is_identity:
            return x
        editor, images = self._editor, self._images
        parts = editor.reshaped(x, (images, self._size)), editor.add("full", x, (images, 1), 0.0)
        padded = editor.add("concat", x, (images, self._size + 1), *parts, axis=1)
        return editor.add("gather", x, (images, self._index.size), padded, self._indices(), axis=1)

    def folded(self, windows: Value) -> Value:
        if self._is_identity:
            return windows
        editor, images = self._editor, self._images
        zeros = editor.add("full", windows, (images, self._size + 1), 0.0)
        updates = editor.reshaped(windows, (images, self._index.size))
        padded = editor.add("scatter_add", zeros, zeros.tensor.shape, zeros, self._indices(), updates, axis=1)
        return editor.add("slice", padded, (images, self._size), padded, starts=(0, 0), steps=(1, 1))

    def _indices(self) -> Value:
        row = Value(TensorType("int64", self._index.shape))
        self._editor.append(Node("constant", (self._index.astype(np.int64),), result=row))
        return self._editor.add("broadcast", row, (self._images, self._index.size), row)
