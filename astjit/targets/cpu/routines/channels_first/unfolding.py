"""Convolutions as one product over the whole batch, where `sliding` would compute much that it throws away.

The source is unfolded into a row for each position of each image. That suits planes too small to fill vectors, since
vectors then run along the channels, and windows that are large beside their planes or far apart.
"""

import math
from typing import Any

from astjit.ir.graph import Node, Value
from astjit.ir.rewrite import count_elements
from astjit.ir.sizes import product
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines.channels_first import folding
from astjit.targets.cpu.routines.channels_first.staging import LEAST_POSITIONS, staging_cycles
from astjit.targets.cpu.routines.channels_first.windows import operands
from astjit.targets.cpu.routines.code import Code, ceil_div, round_up
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.products import matvec
from astjit.targets.cpu.routines.products.forms import add_product
from astjit.targets.cpu.routines.tiles import STRIP_ROWS

_MOST_POSITIONS = 16
_FILTERS_PER_POSITION = 8  # with fewer, unfolding costs more than the idle lanes do
_STREAMED = 1 << 18  # elements of a weight, which then outgrows the second-level cache
_FEW_WINDOWS = 64  # more would repay laying it out in each call

# Rough costs in cycles.
_RUN = 6  # of starting to copy one
_VECTOR = 3  # of copying one to memory
_TRANSPOSED_ELEMENT = 0.5
_STORED_WEIGHT = 3  # of clearing the sum of its gradient, and moving that into place
_STRIP = 500  # of starting to multiply one, whose weights lie far apart

_ACCUMULATING = 4  # the steps of a tile that take as long as adding its sums to memory
_LEAST_GAIN = 1.25  # for `sliding` needs less memory, and has an epilogue


def has_few_positions(node: Node) -> bool:
    """Whether a convolution's planes are so small that unfolding is faster."""
    x, weight, y = (value.tensor for value in operands(node))
    if node.kwargs["groups"] != 1 or not all(isinstance(size, int) and size for size in x.shape[1:] + y.shape[1:]):
        return False
    positions = math.prod(y.example_shape[2:])
    return positions <= min(_MOST_POSITIONS, weight.example_shape[0] // _FILTERS_PER_POSITION)


def is_faster(node: Node) -> bool:
    """Whether unfolding takes clearly fewer cycles than sliding, at the sizes that were recorded."""
    x, weight, y = (value.tensor.example_shape for value in operands(node))
    if node.kwargs["groups"] != 1 or 0 in (*x, *y):
        return False
    filters, depth, positions = weight[0], math.prod(weight[1:]), math.prod(y[2:])
    copying = positions * depth * min(_copying_cycles(node))
    transposing = (positions * filters + depth * filters / x[0]) * _TRANSPOSED_ELEMENT
    return (_tile_cycles(node, filters, depth, positions) + copying + transposing) * _LEAST_GAIN < sliding_cycles(node)


def _lanes(node: Node) -> int:
    return Code(node.result.tensor.dtype).lanes


def _tile_cycles(node: Node, rows: int, depth: int, columns: int) -> float:
    return max(rows, 2) * depth * columns / (2 * _lanes(node))


def _copying_cycles(node: Node) -> list[float]:
    """For each element of the matrix, as it is and transposed."""
    _, weight, y = (value.tensor.example_shape for value in operands(node))
    cycles = []
    for length, step in (weight[3], node.kwargs["dilations"][1]), (y[3], node.kwargs["strides"][1]):
        vectors, rest = divmod(length, _lanes(node))
        moves = vectors * _VECTOR + sum(divmod(rest, folding.NARROW_VECTOR)) if step == 1 else length
        cycles.append((_RUN + moves) / max(length, 1))
    return cycles


def sliding_cycles(node: Node) -> float:
    """For each image. The gradient of the source has every tap at every position, also where few of them reach it."""
    x, (filters, channels, *window), y = (value.tensor.example_shape for value in operands(node))
    strides, lanes, taps = node.kwargs["strides"], _lanes(node), math.prod(window)
    halos = [(size - 1) * gap // stride for size, gap, stride in zip(window, node.kwargs["dilations"], strides)]
    lines, columns = map(ceil_div, x[2:], strides) if node.op == "conv_input_grad" else y[2:]
    staged = (lines + halos[0]) * (columns + halos[1])
    pitch = columns + halos[1] - min(node.kwargs["padding"][1], halos[1], lanes) * (strides[1] == 1)
    computed = round_up(lines * min(round_up(columns, lanes), pitch), lanes)
    if node.op == "conv_input_grad":
        merging = math.prod(x[1:]) * staging_cycles(strides[1])
        strips = math.prod(strides) * ceil_div(channels, STRIP_ROWS) * _STRIP
        return (
            _tile_cycles(node, channels, filters * taps, computed)
            + filters * staged * staging_cycles(1)
            + merging
            + strips
        )
    staging = channels * math.prod(map(min, window, strides)) * staged * staging_cycles(strides[1])
    if node.op == "conv":
        return _tile_cycles(node, filters, channels * taps, computed) + staging
    blocks = ceil_div(lines, max(LEAST_POSITIONS // pitch, 1))  # each loads and stores all the sums
    storing = filters * channels * taps * _STORED_WEIGHT / x[0]
    return _tile_cycles(node, filters, channels * taps, lines * columns + blocks * _ACCUMULATING) + staging + storing


def rewrite(editor: Editor, node: Node, may_pack: bool) -> None:
    """Add what computes a convolution, or one of its gradients, as one product.

    The weight is its right operand. But if that is large and may not be packed, a few windows pass by it where it lies.
    """
    x, weight, y = operands(node)
    count = count_elements([y]) // max(weight.tensor.example_shape[0], 1)
    is_streamed = node.op == "conv" and not may_pack and count_elements([weight]) >= _STREAMED and count <= _FEW_WINDOWS
    has_dots = is_streamed and y.tensor.is_static and 1 < count <= matvec.MOST_VECTORS
    matrix = _Matrix(editor, node, is_streamed and count > matvec.MOST_VECTORS)
    filters, (rows, depth) = weight.tensor.shape[0], matrix.shape
    images, _, *plane = editor.shape(y)

    def regrouped(value: Value, before: tuple[Any, Any], after: tuple[Any, ...]) -> Value:
        """With the two axes after the images exchanged."""
        return editor.reshaped(editor.swapped(editor.reshaped(value, (images, *before))), after)

    if node.op == "conv":
        weights = editor.reshaped(weight, (filters, depth))
        if matrix.is_transposed:
            sums = editor.reshaped(add_product(editor, weights, matrix.unfolded(x)), (filters, images, *plane))
            editor.add("transpose", x, y.tensor.shape, sums, perm=(1, 0, 2, 3))
        elif has_dots:
            routine = Routine("matvec", Symbol("products.matvec", (x.tensor.dtype, count)))
            sums = editor.call(
                routine, (rows, filters), [weight, matrix.unfolded(x)], matvec.Matrix(filters, depth, 0, depth)
            )
            regrouped(sums, (product(plane), filters), y.tensor.shape)
        else:
            sums = add_product(editor, matrix.unfolded(x), editor.swapped(weights))
            regrouped(sums, (product(plane), filters), y.tensor.shape)
        return
    gradient = regrouped(y, (filters, product(plane)), (rows, filters))
    if node.op == "conv_weight_grad":
        windows = editor.swapped(matrix.unfolded(x)) if matrix.is_transposed else matrix.unfolded(x)
        editor.reshaped(add_product(editor, editor.swapped(gradient), windows), weight.tensor.shape)
    else:
        factors = [gradient, editor.reshaped(weight, (filters, depth))]
        matrix.fold(add_product(editor, *(map(editor.swapped, factors[::-1]) if matrix.is_transposed else factors)))


class _Matrix:
    """Turns images into their windows and back."""

    def __init__(self, editor: Editor, node: Node, is_right_operand: bool) -> None:
        self._editor = editor
        self._images, weight, y = map(editor.shape, operands(node))
        settings = (node.kwargs[name] for name in ("strides", "dilations", "padding"))
        self._axes = list(map(folding.Axis, self._images[2:], y[2:], weight[2:], *settings))
        self._is_identity = all(axis.size == axis.taps and axis.positions == 1 for axis in self._axes)
        self._is_identity &= not any(node.kwargs["padding"])
        plain, transposed = _copying_cycles(node)
        is_cheaper = transposed < plain and not has_few_positions(node)
        self.is_transposed = (is_cheaper or is_right_operand) and not self._is_identity
        self.shape = product([y[0], *y[2:]]), product(weight[1:])

    def unfolded(self, x: Value) -> Value:
        return self._convert("unfold", x, self.shape[::-1] if self.is_transposed else self.shape)

    def fold(self, windows: Value) -> None:
        self._convert("fold", windows, self._images)

    def _convert(self, name: str, value: Value, shape: tuple[Any, ...]) -> Value:
        if self._is_identity:
            return self._editor.reshaped(value, shape)
        routine = Routine(
            name, Symbol("channels_first.folding", (value.tensor.dtype, name == "fold", self.is_transposed))
        )
        return self._editor.call(routine, shape, [value], [*self._images[:2], *self._axes[0], *self._axes[1]])
