"""A sliding window as tables of taps, and the sizes that the routines which slide one take.

The source is split into *phases* of the stride, so that each tap reads one phase at a constant shift. The gradient with
respect to the source is the same thing turned round: the *result* is split, and each phase has the taps that reach it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from astjit.ir.graph import Node, Value


class Axis(NamedTuple):
    """One axis of a window. For each tap, position `j` of a result reads `first + (j + shift) * stride + phase`."""

    first: int
    stride: int
    taps: list[list[tuple[int, int, int]]]  # for each result phase: (index in the window, phase, shift)

    @classmethod
    def of(cls, size: int, stride: int, dilation: int, padding: int, backward: bool) -> "Axis":
        reaches = [(index, index * dilation - padding) for index in range(size)]
        offsets = [reaches]
        if backward:
            offsets = [
                [(index, (phase - reach) // stride) for index, reach in reaches if (phase - reach) % stride == 0]
                for phase in range(stride)
            ]
            stride = 1
        first = min(offset for phase in offsets for _, offset in phase)
        taps = [[(index, *divmod(offset - first, stride)[::-1]) for index, offset in phase] for phase in offsets]
        return cls(first, stride, taps)

    @property
    def phases(self) -> int:
        return 1 + max(phase for taps in self.taps for _, phase, _ in taps)

    @property
    def halo(self) -> int:
        return max(shift for taps in self.taps for _, _, shift in taps)


class Slide(NamedTuple):
    """The sizes of a windowed routine. `channels` of the source and `rows` of the result are counted per group."""

    images: Any
    groups: Any
    channels: Any
    height: Any
    width: Any
    rows: Any
    result_height: Any
    result_width: Any
    weight_row: Any
    weight_channel: Any
    tap_count: Any
    top: Any
    left: Any
    halo_y: Any
    halo_x: Any
    stride_y: Any
    stride_x: Any
    phases_y: Any
    phases_x: Any
    result_phases_y: Any
    result_phases_x: Any


@dataclass(frozen=True)
class Window:
    """The window of a convolution or a pooling, or with `backward` of its gradient with respect to the source."""

    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    padding: tuple[int, int]  # top and left; the shapes imply the rest
    backward: bool = False

    @cached_property
    def axes(self) -> list[Axis]:
        return [Axis.of(*axis, self.backward) for axis in zip(self.size, self.strides, self.dilations, self.padding)]

    @property
    def tap_count(self) -> int:
        return self.size[0] * self.size[1]

    def geometry(self) -> tuple[int, ...]:
        """The last fields of a `Slide`."""
        y, x = self.axes
        phases = y.phases, x.phases, len(y.taps), len(x.taps)
        return self.tap_count, y.first, x.first, y.halo, x.halo, y.stride, x.stride, *phases

    def tables(self) -> list[np.ndarray]:
        """Where each result phase's taps begin, and for each tap its index, staged plane, and shift down and across."""
        y, x = self.axes
        starts, taps = [0], []
        for vertical in y.taps:
            for horizontal in x.taps:
                taps += [
                    (row * self.size[1] + column, phase_y * x.phases + phase_x, down, right)
                    for row, phase_y, down in vertical
                    for column, phase_x, right in horizontal
                ]
                starts.append(len(taps))
        return [np.array(starts, np.int64), np.array(taps, np.int64)]


def operands(convolution: Node) -> tuple[Value, Value, Value]:
    """The source, the weight and the result of the forward convolution, or their gradients."""
    first, second, result = *convolution.args[:2], convolution.result
    if convolution.op == "conv_weight_grad":
        return first, result, second
    return (first, second, result) if convolution.op == "conv" else (result, second, first)
