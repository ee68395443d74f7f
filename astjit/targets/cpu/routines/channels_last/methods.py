"""The ways to compute a window over channels-last images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from astjit.ir.graph import Node, Value
from astjit.ir.sizes import Shape, product
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.routines.channels_last import centring, direct, narrow, sparse, winograd
from astjit.targets.cpu.routines.channels_last.channelwise import Strip
from astjit.targets.cpu.routines.channels_last.panels import HEIGHT, LEAST_HEIGHT, Panels
from astjit.targets.cpu.routines.channels_last.problems import STREAMED_BYTES, Method, Packed, Problem, axes_of
from astjit.targets.cpu.routines.choices import Call
from astjit.targets.cpu.routines.code import ceil_div, round_up
from astjit.targets.cpu.routines.editor import Editor, View
from astjit.targets.cpu.routines.packing import Frozen
from astjit.targets.cpu.routines.products import linear, matmul
from astjit.targets.cpu.routines.products.narrow.formats import Format, Kind
from astjit.targets.cpu.routines.products.narrow.rows import Rows, add_rounding
from astjit.targets.cpu.routines.winograd.schemes import HEADER, SCHEMES, factors_of

_MOST_PLANES = 4
_CENTRED_PIXELS = 128
_MOST_TAPS = 31  # along a line, for which `channelwise` writes an instruction each
_LEAST_CHANNELS = 16  # for Winograd
_SPARSE_VECTORS = {32: 12, 64: 8}  # by their bytes. With narrower ones, loads cannot keep up with multiply-adds.
_SPARSE_PIXELS = 200  # in a pass, which has to bring its weights into the first-level cache
_SPARSE_RUN_TICKS = 45  # for finding the zeros of a run, and for the end of its loop
_LATENCY = 4  # of a multiply-add, in clock ticks
_MASKED_STORE = 10  # cycles
_PAIRED_STEP = 0.41  # cycles for a vector, in place of a half
_STRIP_PIXELS = range(10, 6, -1)  # enough to hide the latency of a multiply-add, and few enough for the registers


class Direct(Method):
    """By `direct`, whose sizes the methods below take too."""

    name = "conv"

    @cached_property
    def panels(self) -> Panels:
        """A few filters would leave most lanes idle, so their vectors run along the channels."""
        problem, code = self.problem, self.problem.code
        is_thin = problem.filters <= code.lanes // 2 and problem.channels % code.lanes == 0 and not self.is_planar
        return Panels.of(code, problem.groups, problem.filters, 1 if is_thin else code.lanes, code.panel // code.lanes)

    def packed(self) -> Packed:
        problem, panels = self.problem, self.panels
        size = problem.groups * panels.padded() * problem.channels * problem.taps
        return Packed(size, "panels", (panels, problem.is_flipped, self.is_planar, problem.code.lanes // panels.unit))

    def arithmetic(self) -> float:
        problem = self.problem
        staging = (problem.taps > 1) * problem.vectors(problem.channels) * math.prod(problem.strides)
        storing = _MASKED_STORE if problem.filters < problem.code.lanes else 0
        return problem.pixels * problem.groups * (self.product(problem.channels * problem.taps) + staging + storing)

    def product(self, depth: int) -> float:
        """The cycles for one pixel of one group. A tile that is one vector wide waits on the latency."""
        problem, panels = self.problem, self.panels
        if panels.unit == 1:
            return problem.filters * (problem.vectors(depth) * 0.6 + 4)
        return (depth + 2) * max(problem.vectors(problem.filters) / 2, _LATENCY / problem.cycle / HEIGHT)

    def call(self, editor: Editor, node: Node) -> Call:
        source, result = self.source(editor, node), editor.shape(node.result)
        buffers, code = [source.base, *node.args[1:]], self.symbol("direct")
        return Call(self.name, code, buffers, self.sizes(source, result), axes_of(result), self.links())

    def links(self) -> tuple[Symbol | None, ...]:
        tiles = (self.symbol("panels", width, self.panels.unit, function="multiply") for width in self.panels.widths())
        return direct.Links(None, *tiles)[1:]

    def sizes(self, source: View, result: Shape, marked_lines: int = 0) -> list[Any]:
        problem = self.problem
        images, height, width, channels = source.shape
        is_staged = self.is_planar or problem.taps > 1 or any(problem.padding)
        planes, plane_step = (problem.channels, source.strides[1]) if self.is_planar else (1, 0)
        flat = source.reshaped((images, product([height, width]), 1, channels))
        if self.is_planar:
            source = replace(source.transposed((0, 2, 3, 1)), shape=(images, *source.shape[2:], 1))
        elif flat and not is_staged and problem.strides == (1, 1):  # a band may then end at any pixel
            source, result = flat, flat.shape
        pixel = problem.groups * problem.channels // planes
        taps, length, tap_step = problem.window[1], pixel // problem.groups, pixel * problem.gaps[1]
        if length == tap_step:
            taps, length = 1, length * taps
        run = self.run(length)
        segments = planes, plane_step, taps, tap_step, length // run, run
        depth = direct.Depth(*segments, *self.passes(run), int(is_staged), marked_lines)
        return [*self.geometry(source, result), *self.panels, *depth]

    def run(self, length: int) -> int:
        """The length of the segments into which so many contiguous elements are cut."""
        while length > self._most_depth() and length % (2 * self.problem.code.lanes) == 0:
            length //= 2
        return length

    def passes(self, run: int) -> tuple[int, int]:
        """The most segments and pixels in a pass. Its sums stay in the first-level cache."""
        code = self.problem.code
        pixels = code.cpu.l1_bytes // 2 // code.itemsize // round_up(self.panels.part, code.lanes)
        return max(self._most_depth() // run, 1), max(pixels // HEIGHT, 1) * HEIGHT

    def _most_depth(self) -> int:
        code = self.problem.code
        return code.cpu.l2_bytes // 8 // code.itemsize // self.panels.panel


@dataclass(frozen=True)
class Sparse(Direct):
    """The direct routine with the tile of `sparse`."""

    name = "sparse_conv"
    density: float = 1.0

    @property
    def needs_finite_weight(self) -> bool:
        return True

    @cached_property
    def panels(self) -> Panels:
        problem, code = self.problem, self.problem.code
        return Panels.of(code, problem.groups, problem.filters, code.lanes, _SPARSE_VECTORS[code.cpu.vector_bytes])

    def product(self, depth: int) -> float:
        """A step takes as long as its loads, and no less than a multiply-add's latency."""
        panels, width = self.panels.padded() // self.panels.panel, self.panels.panel // self.panels.unit
        steps = depth * self.density * max((width + 1) / 2, _LATENCY / self.problem.cycle)
        runs = depth / self.run(self.problem.channels)
        return panels * (steps + runs * (width + _SPARSE_RUN_TICKS / self.problem.cycle))

    def links(self) -> tuple[Symbol | None, ...]:
        run = self.run(self.problem.channels)
        tiles = (self.symbol("sparse", width, run, function="multiply") for width in self.panels.widths())
        return direct.Links(None, *tiles)[1:]

    def run(self, length: int) -> int:
        """The longest that divides the channels, and for which a panel stays in the first-level cache."""
        code = self.problem.code
        most = min(code.cpu.l1_bytes * 3 // 4 // code.itemsize // self.panels.panel, sparse.LONGEST_RUN)
        return max(run for run in range(sparse.BYTE, most + 1, sparse.BYTE) if self.problem.channels % run == 0)

    def passes(self, run: int) -> tuple[int, int]:
        return 1, _SPARSE_PIXELS


class Paired(Direct):
    """A 1 x 1 convolution by `pointwise`."""

    @cached_property
    def panels(self) -> Panels:
        """Those of a product's weight, which all have the full width."""
        code, filters = self.problem.code, self.problem.filters
        whole = Panels.of(code, 1, round_up(filters, code.panel), code.lanes, code.panel // code.lanes)
        return whole._replace(filters=filters)

    @staticmethod
    def suits(problem: Problem) -> bool:
        is_plain = {*problem.window, *problem.strides, problem.groups} == {1} and not any(problem.padding)
        has_pairs = problem.code.cpu.has_spare_adders and problem.dtype == "float32"
        return is_plain and has_pairs and not problem.is_flipped and linear.suits(problem.channels, problem.filters)

    def product(self, depth: int) -> float:
        return self.problem.vectors(self.problem.filters) * (depth * _PAIRED_STEP + 4) + self.problem.vectors(depth) * 4

    def operands(self, weight: Value, frozen: Frozen) -> list[Value]:
        depth = self.problem.channels
        return [frozen.panels(View(weight, (depth, self.problem.filters), (1, depth)))]

    def call(self, editor: Editor, node: Node) -> Call:
        (x, panels), depth, columns = node.args, self.problem.channels, self.problem.filters
        rows = product(editor.shape(x)[:3])
        a = self.source(editor, node).reshaped((rows, depth)) or View.dense(x, (rows, depth))
        steps = a.offset, 0, 0, *a.strides, 0, 0, 0, self.problem.code.panel, depth
        shape, pixels = matmul.Product._make([1, 1, rows, depth, columns, *steps]), (1, rows, 1)
        source = View(a.base, (*pixels, depth), (0, a.strides[0], 0, 1), a.offset)
        sizes, code = [*shape, *self.sizes(source, (*pixels, columns))], self.symbol("pointwise")
        context = *self.links(), self.symbol("direct"), Symbol("products.linear", ("float32", True))
        return Call("paired_conv", code, [a.base, panels], sizes, (1, 1, rows, 1, columns), context)


@dataclass(frozen=True)
class Winograd(Direct):
    """By `winograd`, which also takes what `direct` needs to stand in for it."""

    scheme: str = ""

    def packed(self) -> Packed:
        size = HEADER + super().packed().size // 9 * len(factors_of(self.scheme)[0])
        return Packed(size, "factors", (self.panels, self.problem.is_flipped, self.scheme))

    def arithmetic(self) -> float:
        problem, scheme = self.problem, SCHEMES[self.scheme]
        tiles = problem.images * math.prod(ceil_div(size, scheme.results) for size in problem.result_plane)
        transforms = 3 * problem.vectors(problem.channels) + 2 * problem.vectors(problem.filters)
        products = max(tiles, LEAST_HEIGHT) * self.product(problem.channels)
        return problem.groups * scheme.points**2 * (products + tiles * transforms)

    def operands(self, weight: Value, frozen: Frozen) -> list[Value]:
        return [*super().operands(weight, frozen), weight]

    def call(self, editor: Editor, node: Node) -> Call:
        problem, (_, factors, weight) = self.problem, node.args
        source, result = self.source(editor, node), editor.shape(node.result)
        steps = (9, 9 * problem.filters, -1, 8) if problem.is_flipped else (9 * problem.channels, 9, 1, 0)
        tiling = winograd.Tiling(self._block(), 9 * problem.channels * problem.filters, *steps)
        sizes = [*tiling, *self.sizes(source, result, SCHEMES[self.scheme].results)]
        context = *self.links(), self.symbol("direct"), factors_of(self.scheme)[1]
        code = self.symbol("winograd", self.scheme)
        return Call(f"winograd_{self.scheme}", code, [weight, source.base, factors], sizes, axes_of(result), context)

    def _block(self) -> int:
        """The tiles in a task: as many as stay in the cache, but enough to repay factors that do not."""
        problem, code = self.problem, self.problem.code
        tile = SCHEMES[self.scheme].points ** 2 * (problem.groups * problem.channels + self.panels.part) * code.itemsize
        least = 2 if self.bytes <= code.cpu.l2_bytes // 2 else 4 if self.bytes <= code.cpu.l3_bytes // 8 else 6
        return HEIGHT * max(code.cpu.l2_bytes // 2 // tile // HEIGHT, least)


@dataclass(frozen=True)
class Channelwise(Method):
    """A depthwise convolution, or a pooling of another `kind`, by `channelwise`."""

    kind: str = "weighted"

    def packed(self) -> Packed:
        problem, line = self.problem, self.problem.code.line
        return Packed(round_up(problem.groups, line) * problem.taps, "lines", (line, problem.is_flipped))

    def arithmetic(self) -> float:
        problem = self.problem
        return problem.pixels * problem.vectors(problem.groups) * (problem.taps / 2 + 1 + math.prod(problem.strides))

    def call(self, editor: Editor, node: Node) -> Call:
        problem, width = self.problem, self.problem.result_plane[1]
        source, result = self.source(editor, node), editor.shape(node.result)
        pixels = min(_STRIP_PIXELS, key=lambda count: ceil_div(width, count) * (max(count, 8) + 1))
        strip = Strip(pixels, problem.window[1], problem.strides[1], problem.gaps[1])
        code = self.symbol("channelwise", self.kind)
        fold = self.symbol("channelwise", self.kind, strip, function="fold")
        name, sizes = "conv" if self.kind == "weighted" else "pool", [*self.geometry(source, result), pixels]
        return Call(name, code, [source.base, *node.args[1:]], sizes, axes_of(result), [fold])


@dataclass(frozen=True, kw_only=True)
class Narrow(Method):
    form: Format

    @staticmethod
    def suits(problem: Problem, form: Format) -> bool:
        """It takes dot products: a convolution seldom waits on its weights, so widening them would gain nothing."""
        splits_evenly = form.kind is Kind.PAIRS and problem.channels % 2 == problem.filters % form.panel == 0
        is_plain = problem.dtype == "float32" and (problem.groups == 1 or splits_evenly) and not problem.is_flipped
        return is_plain and bool(form.instruction) and form.suits(problem.channels, problem.filters, problem.taps)

    @property
    def is_centred(self) -> bool:
        """In bfloat16 only without groups, and where there are pixels enough to hide reading the original weight."""
        has_pixels = math.prod(self.problem.result_plane) >= _CENTRED_PIXELS
        return self.form.kind is Kind.BYTES or (self.problem.groups == 1 and has_pixels)

    def packed(self) -> Packed:
        problem, form = self.problem, self.form
        size = form.weight_words(problem.channels, problem.groups * problem.filters, problem.taps)
        return Packed(size, form.precision, (form,))

    def arithmetic(self) -> float:
        problem, form = self.problem, self.form
        steps = problem.taps * form.steps(problem.channels) * (0.8 if form.widening else 0.53) + 1
        rounded = problem.vectors(problem.channels) * (math.prod(problem.strides) if problem.taps > 1 else 1)
        pixel = steps * problem.vectors(round_up(problem.filters, form.panel)) + rounded * (
            8 if form.kind is Kind.BYTES else 3
        )
        original = problem.filters * problem.channels * problem.taps * problem.code.itemsize
        return problem.pixels * problem.groups * pixel + self.is_centred * original / STREAMED_BYTES

    def operands(self, weight: Value, frozen: Frozen) -> list[Value]:
        return [*super().operands(weight, frozen), weight]

    def call(self, editor: Editor, node: Node) -> Call:
        problem, form, (_, weight, original), strides = self.problem, self.form, node.args, self.problem.strides
        source, result = self.source(editor, node), editor.shape(node.result)
        if problem.taps == 1 and not any(problem.padding):  # only the pixels that are read need rounding
            source, strides = source.sliced((0,) * 4, (1, *strides, 1), (*result[:3], source.shape[3])), (1, 1)
        rows, centres = self._rows(source, result, strides), []
        if self.is_centred:
            routine = Routine("centres", self.symbol("centring", form))
            shape = rows.images, centring.length(form, problem.channels, problem.filters)
            centres.append(editor.call(routine, shape, [source.base, original], [*rows, problem.filters, problem.taps]))
        buffers = [add_rounding(editor, rows, form, source.base, weight, *centres), weight, *centres]
        pitch = form.row_words(rows.depth)
        line = rows.padded_width * pitch
        steps = (count * step for counts in (strides, problem.gaps) for count, step in zip(counts, (line, pitch)))
        window = problem.filters, problem.channels, *problem.window
        sizes = narrow.Windows._make([*result, *window, rows.padded_height * line, *steps])
        return Call(
            f"{form.precision}_conv", self.symbol("narrow", form, self.is_centred), buffers, sizes, axes_of(result)
        )

    def _rows(self, source: View, result: Shape, strides: tuple[int, int]) -> Rows:
        """The source, padded or cut to just what the windows reach."""
        problem, (images, *plane, channels) = self.problem, source.shape
        sizes = [channels, source.offset]
        for axis in range(2):
            reach = (result[1 + axis] - 1) * strides[axis] + (problem.window[axis] - 1) * problem.gaps[axis] + 1
            sizes += plane[axis], source.strides[1 + axis], reach, problem.padding[axis]
        return Rows._make([*sizes, images, source.strides[0]])


def has_short_window(problem: Problem) -> bool:
    return max(problem.window[1], problem.strides[1]) <= _MOST_TAPS


def methods_for(problem: Problem, has_planes: bool, zeros: float, form: Format | None) -> Iterator[Method]:
    """Those that can compute a convolution, given whether its source is NCHW, and the share of zeros in that."""
    if problem.channels == problem.filters == 1 and problem.groups > 1:
        yield from [Channelwise(problem)] if has_short_window(problem) else []
        return
    yield Direct(problem, has_planes and problem.groups == 1 and problem.channels <= _MOST_PLANES)
    if form and Narrow.suits(problem, form):
        yield Narrow(problem, form=form)
    if zeros and problem.channels % sparse.BYTE == 0 and problem.code.cpu.vector_bytes in _SPARSE_VECTORS:
        yield Sparse(problem, density=1 - zeros)
    if Paired.suits(problem):
        yield Paired(problem)
    if (
        problem.window == (3, 3)
        and problem.gaps == (1, 1)
        and min(problem.channels, problem.filters) >= _LEAST_CHANNELS
    ):
        for name, scheme in SCHEMES.items():
            if problem.strides == (scheme.stride, scheme.stride):
                yield Winograd(problem, scheme=name)
