"""A window to slide over images, and what any method for it has to tell: its costs, its packed weight and its call."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Node, Value
from astjit.ir.sizes import Shape, product
from astjit.targets.cpu.abi import Symbol
from astjit.targets.cpu.routines.channels_last.geometry import Geometry
from astjit.targets.cpu.routines.choices import Call
from astjit.targets.cpu.routines.code import Code, ceil_div
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.packing import Frozen

SLIDE = "slide"  # (x, *weights, method=): a node of this target's own, whose result has its channels last

STREAMED_BYTES = 4  # of weights in a clock tick


@dataclass(frozen=True)
class Problem:
    """A convolution or a pooling, at the sizes that were recorded. Channels and filters are those of one group."""

    dtype: str
    images: int
    result_plane: tuple[int, ...]
    groups: int
    channels: int
    filters: int
    window: tuple[int, ...]
    strides: tuple[int, int]
    gaps: tuple[int, int]
    padding: tuple[int, ...]
    is_flipped: bool = False  # a transposed convolution of stride 1, which is a plain one with its weight turned round

    @classmethod
    def of(cls, node: Node) -> "Problem":
        result, settings = node.result.tensor, node.kwargs
        images, filters, *plane = result.example_shape
        is_flipped, padding = node.op == "conv_input_grad", settings["padding"]
        window = settings["window"] if node.op == "pool" else node.args[1].tensor.shape[2:]
        groups, gaps = settings.get("groups", filters), settings.get("dilations", (1, 1))
        if is_flipped:
            padding = tuple((size - 1) * gap - margin for size, gap, margin in zip(window * 2, gaps * 2, padding))
        counts = groups, node.args[0].tensor.example_shape[1] // groups, filters // groups
        return cls(result.dtype, images, tuple(plane), *counts, window, settings["strides"], gaps, padding, is_flipped)

    @cached_property
    def code(self) -> Code:
        return Code(self.dtype)

    @property
    def cycle(self) -> int:
        """The clock ticks in a *cycle*, the unit of costs, which is the time of two multiply-adds of vectors."""
        return 2 if self.code.cpu.cpu == "znver4" and self.code.cpu.vector_bytes == 64 else 1  # it takes them in halves

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.result_plane)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    def vectors(self, channels: int) -> int:
        return ceil_div(channels, self.code.lanes)


class Packed(NamedTuple):
    """A form of the weight."""

    size: int
    packer: str
    parameters: tuple[Any, ...]


@dataclass(frozen=True)
class Method(ABC):
    """One way to compute a problem. `layout` compares its cycles and bytes with those of the others."""

    problem: Problem
    is_planar: bool = False  # whether it takes its source as NCHW

    @abstractmethod
    def packed(self) -> Packed: ...

    @abstractmethod
    def arithmetic(self) -> float:
        """The cycles that it takes if its weights are at hand."""

    @abstractmethod
    def call(self, editor: Editor, node: Node) -> Call:
        """The call for a `SLIDE` node."""

    @property
    def needs_finite_weight(self) -> bool:
        """Whether it multiplies the weight by other zeros than eager does."""
        return self.problem.is_flipped

    @cached_property
    def bytes(self) -> int:
        return self.packed().size * self.problem.code.itemsize

    @cached_property
    def cycles(self) -> float:
        return max(self.arithmetic(), self.bytes / STREAMED_BYTES / self.problem.cycle)

    def operands(self, weight: Value, frozen: Frozen) -> list[Value]:
        """What its node takes after the source."""
        size, packer, parameters = self.packed()
        return [frozen.packed(weight, (size,), Layout(f"channels_last.filters.{packer}", parameters))]

    def source(self, editor: Editor, node: Node) -> View:
        """The source, where it lies if its last axis is contiguous there."""
        view = editor.view(node.args[0])
        return view if view.is_contiguous_along(-1) else editor.dense(node.args[0])

    def geometry(self, source: View, result: Shape) -> Geometry:
        problem = self.problem
        window = *problem.padding[:2], *problem.window, *problem.strides, *problem.gaps
        return Geometry._make([*source.shape, source.offset, *source.strides[:3], *result[1:3], *window])

    def symbol(self, module: str, *arguments: Any, function: str = "routine") -> Symbol:
        return Symbol(f"channels_last.{module}", (self.problem.dtype, *arguments), function)


def axes_of(result: Shape) -> Shape:
    """As `finishing` sees a result."""
    images, height, width, channels = result
    return images, 1, product([height, width]), 1, channels
