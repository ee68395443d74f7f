"""Which convolutions are worth computing in tiles."""

import math

from astjit.ir.graph import Node
from astjit.targets.cpu.routines.channels_first.windows import operands
from astjit.targets.cpu.routines.code import Code, ceil_div, round_up

_LEAST_CHANNELS = 16
_LEAST_WORK = 1 << 24  # multiply-adds, for which the routines are worth compiling
_LEAST_GAIN = 1.2

# Rough costs in cycles, for a vector of channels.
_TILE = 160  # of spreading or gathering one
_WINDOW = 240  # of going between its taps and its points


def is_faster(node: Node) -> bool:
    """Whether tiles take clearly fewer cycles than sliding, at the sizes that were recorded."""
    x, (filters, channels, *window), y = (value.tensor.example_shape for value in operands(node))
    is_plain = {*node.kwargs["strides"], *node.kwargs["dilations"], node.kwargs["groups"]} == {1} and window == [3, 3]
    if not is_plain or node.result.tensor.dtype != "float32" or min(filters, channels) < _LEAST_CHANNELS:
        return False
    images, _, *plane = x if node.op == "conv_input_grad" else y
    work, lanes = images * math.prod(plane) * filters * channels * 9, Code("float32").lanes
    tiles = images * math.prod(ceil_div(size, 4) for size in plane)
    filters, channels = round_up(filters, lanes), round_up(channels, lanes)
    cycles = tiles * (filters + channels) * _TILE + filters * channels * (tiles * 36 / 2 + _WINDOW)
    return work >= _LEAST_WORK and cycles * _LEAST_GAIN < work / 2
