"""Writing a kernel as LLVM IR. Each instruction is placed in the outermost loop where its inputs are known."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from astjit.ir.dtypes import DType
from astjit.ir.rewrite import reachable
from astjit.ir.sizes import Extent, evaluate, quotient
from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.kernels.kernel import MOST_COPIES, Kernel
from astjit.targets.cpu.kernels.stages import Affine, Instruction
from astjit.targets.cpu.kernels.vectorization import loops_of
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.elementwise import cast, compute, exit_where, least
from astjit.targets.cpu.llvm.lanes import Lanes
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, required, word

_RUN = 32  # how many elements a lane adds up before its partial sum is flushed
SHORT_ROW = _RUN**2  # vectors, up to which the total of a row keeps its dtype
_MOST_STACK_BYTES = 32 << 10
_LIGHT, _HEAVY = 100, 800  # weights up to which a loop body is copied four times, and twice


class _Span(NamedTuple):
    """Some of a loop's steps, taken `copies` vectors at a time. If it is `ragged`, a vector may stick out of it."""

    start: Index
    stop: Index
    step: int
    copies: int = 1
    is_ragged: bool = False


class _Accumulator:
    """The running result of a reduction or a scan.

    Elements go into a `partial` result, which is `flush`ed into the `total` after a short run. Float sums so stay as
    accurate as pairwise ones: the runs are short, and the total of a long float32 sum is a float64.
    """

    def __init__(self, code: Module, op: str, dtype: DType, lanes: int, is_long: bool) -> None:
        self._is_scan = op == "cumsum"
        self._combiner = "add" if self._is_scan else COMBINERS[op]
        self.is_float_sum = op == "reduce_sum" and dtype.is_float
        identity = _identity(self._combiner, dtype)
        self._identity = code.constant(identity, dtype, lanes)
        self.partial = Variable(self._identity)
        self.total = Variable(code.constant(identity, "float64" if is_long and self.is_float_sum else dtype, lanes))

    def begin(self) -> None:
        self.partial.value = self.total.value if self._is_scan else self._identity

    def add(self, element: Register, active: Register | None) -> Register:
        element = element.spread(self._identity.lanes)
        if active:
            element = active.select(element, self._identity)
        self.partial.value = self._combine(self.partial.value, element)
        return self.partial.value

    def flush(self, copies: int | None) -> None:
        """Add the partial result to the total: so many `copies` of it to one, or if None each to its own."""
        parts = [self.partial.value.copy(number) for number in range(copies)] if copies else [self.partial.value]
        while len(parts) > 1:
            parts = [*parts[2:], self._combine(parts[0], parts[1])]
        part = cast(parts[0], self.total.value.dtype)
        self.total.value = part if self._is_scan else self._combine(self.total.value, part)

    def result(self, across_lanes: bool) -> Register:
        total = self.total.value.fold(self._combine) if across_lanes else self.total.value
        return cast(total, self._identity.dtype)

    def _combine(self, a: Register, b: Register) -> Register:
        return b if a is self._identity else compute(self._combiner, a.dtype, a, b)


def _identity(combiner: str, dtype: DType) -> float:
    if combiner in ("add", "mul") or dtype == "bool":
        return int(combiner in ("mul", "minimum"))
    if dtype.is_float:
        return -math.inf if combiner == "maximum" else math.inf
    return least(dtype) if combiner == "maximum" else ~least(dtype)


def write_kernel(code: Module, name: str, kernel: Kernel) -> None:
    """Add a kernel to a module, as the function `name`."""
    with code.function(name, "void", "ptr", "int64", "int64") as parameters:
        _Writer(code, kernel, *parameters).write()


class _Writer:
    def __init__(self, code: Module, kernel: Kernel, frame: Register, begin: Register, end: Register) -> None:
        self._code = code
        self._kernel = kernel
        self._frame = frame
        self._share = begin, end
        self._arguments = [code.load(word(frame, 1 + number), dtype) for number, dtype in enumerate(kernel.arguments)]
        self._masks = loops_of(kernel.body, (1 << kernel.rows) - 1, (1 << len(kernel.loops)) - 1)
        self._sweeps_lanes = kernel.vector is not None and kernel.vector >= kernel.rows
        self._scratch: list[Register] = []
        self._accumulators: dict[int, _Accumulator] = {}
        # What is known at the point being written:
        self._counters: list[Index] = []
        self._values: dict[int, Register] = {}
        self._lanes = Lanes(code, 1, 1)
        self._copied: int | None = None  # the loop along which copies lie

    def write(self) -> None:
        code = self._code
        heap = self._reserve_scratch()
        self._rows([number for phase in self._kernel.phases for number in phase.once + phase.sweep])
        code.jump("done")
        code.label("exit")
        code.write(f"store atomic i64 1, {self._frame} monotonic, align 8")
        code.jump("done")
        code.label("done")
        if heap:
            code.call("void", "free", heap)

    def _reserve_scratch(self) -> Register | None:
        """Make the scratch rows, each with a vector to spare at its end. Gives the memory to free, if there is any."""
        code, kernel = self._code, self._kernel
        if not kernel.scratch:
            return None
        length: Index = 1 if self._sweeps_lanes or kernel.vector is None else kernel.lanes * MOST_COPIES
        for extent in kernel.loops[kernel.rows :]:
            length = self._size(extent) * length
        row_bytes = (length * max(dtype.bytes for dtype in kernel.scratch) + 191) & -64
        total = row_bytes * len(kernel.scratch)
        if isinstance(total, int) and total <= _MOST_STACK_BYTES:
            heap, start = None, code.stack(total, 64)
        else:
            heap = required(code.call("ptr", "malloc", total + 64))
            start = code.advance(heap, "int8", -heap.convert("ptrtoint", "int64") & 63)
        code.fresh(start, total)
        self._scratch = [code.advance(start, "int8", row_bytes * row) for row in range(len(kernel.scratch))]
        return heap

    def _rows(self, effects: list[int]) -> None:
        loop = len(self._counters)
        if loop < self._kernel.rows:
            self._evaluate(effects)
            for span in self._spans(loop):
                for _ in self._walking(span):
                    self._rows(effects)
            return
        for phase in self._kernel.phases:
            self._evaluate(phase.once)
            if phase.sweep:
                self._accumulate(phase.sweep)

    def _accumulate(self, effects: Sequence[int]) -> None:
        kernel = self._kernel
        length, *others = kernel.loops[kernel.rows :]
        lanes = kernel.lanes if self._sweeps_lanes else 1
        is_short = not others and isinstance(length, int) and length <= SHORT_ROW * lanes
        self._accumulators = {
            number: _Accumulator(self._code, op, dtype, kernel.lanes, not is_short)
            for number, (op, dtype, *_) in enumerate(kernel.body)
            if op == "cumsum" or (op in COMBINERS and number in effects and number not in self._values)
        }
        self._sweep(effects, list(self._accumulators.values()))
        for number, accumulator in self._accumulators.items():
            self._values[number] = accumulator.result(self._sweeps_lanes)

    def _sweep(self, effects: Sequence[int], accumulators: list[_Accumulator]) -> None:
        loop = len(self._counters)
        totals = [accumulator.total for accumulator in accumulators]
        self._evaluate(effects)
        for span in self._spans(loop):
            if loop + 1 < len(self._kernel.loops):
                for _ in self._walking(span, totals):
                    self._sweep(effects, accumulators)
                continue
            for run in self._runs(span, accumulators):
                for accumulator in accumulators:
                    accumulator.begin()
                for _ in self._walking(run, [accumulator.partial for accumulator in accumulators]):
                    self._evaluate(effects)
                for accumulator in accumulators:
                    accumulator.flush(span.copies if self._sweeps_lanes else None)

    def _runs(self, span: _Span, accumulators: list[_Accumulator]) -> Iterator[_Span]:
        """Loop over the short runs of a span, after each of which a float sum is flushed."""
        length = span.step * _RUN
        is_short = isinstance(span.stop, int) and span.stop <= length
        if is_short or span.start != 0 or not any(accumulator.is_float_sum for accumulator in accumulators):
            yield span
            return
        for start in self._code.loop(0, span.stop, length, [accumulator.total for accumulator in accumulators]):
            yield span._replace(start=start, stop=self._code.min(start + length, span.stop))

    def _spans(self, loop: int) -> list[_Span]:
        kernel = self._kernel
        extent = self._size(kernel.loops[loop])
        start: Index = 0
        stop = extent
        if loop == 0 and kernel.splits:
            start, stop = self._share[0] * kernel.grain, self._code.min(self._share[1] * kernel.grain, extent)
        if loop not in (kernel.vector, kernel.tile):
            return [_Span(start, stop, 1)]
        width = kernel.lanes if loop == kernel.vector else 1
        copies = self._copies(loop)
        if isinstance(stop, int):
            whole, main = stop // width, stop // (width * copies) * copies
            spans = [
                _Span(0, main * width, copies * width, copies),
                _Span(main * width, whole * width, (whole - main) * width, whole - main),
                _Span(whole * width, stop, width, is_ragged=True),
            ]
            if loop == kernel.tile:
                spans[1] = spans[1]._replace(step=1, copies=1)
            return [span for span in spans if span.start != span.stop]
        if quotient(kernel.loops[loop], width * copies) is not None:
            return [_Span(start, stop, width * copies, copies)]
        # `start` is a multiple of every step, and steps are powers of two.
        spans = [_Span(start, stop & -(width * copies), width * copies, copies)]
        if copies > 1 and (kernel.weight <= _LIGHT or width == 1):
            spans.append(_Span(spans[0].stop, stop & -width, width))
        return spans if width == 1 else [*spans, _Span(spans[-1].stop, stop, width, is_ragged=True)]

    def _copies(self, loop: int) -> int:
        """How many times to unroll a loop. Independent copies of the body hide each other's latency."""
        kernel = self._kernel
        if kernel.tile is not None:
            return kernel.lanes if loop == kernel.tile else 1
        is_dense = all(each.at.strides[loop] in (0, 1) for each in kernel.body if each.at)
        if not is_dense or kernel.weight > _HEAVY:
            return 1
        return MOST_COPIES if kernel.weight <= _LIGHT else 2

    def _walking(self, span: _Span, carried: Sequence[Variable] = ()) -> Iterator[None]:
        """Loop over a span of the next loop of the nest."""
        code, loop = self._code, len(self._counters)
        outside = self._values, self._lanes, self._copied, code.copies
        if span.copies > 1:
            self._copied, code.copies = loop, span.copies
        start, stop, step = span[:3]
        is_single = isinstance(start, int) and isinstance(stop, int) and stop <= start + step
        for counter in [start] if is_single else code.loop(start, stop, step, carried):
            self._values = dict(self._values)
            if loop == self._kernel.vector:
                width = self._kernel.lanes
                self._lanes = Lanes.first(code, width, stop - counter if span.is_ragged else width)
            self._counters.append(counter)
            yield
            self._counters.pop()
        self._values, self._lanes, self._copied, code.copies = outside

    def _evaluate(self, effects: Sequence[int]) -> None:
        """Compute as much of what `effects` need as the loops entered so far allow."""
        body, entered = self._kernel.body, len(self._counters)
        wanted = reachable(effects, lambda number: () if number in self._values else body[number].args)
        for number in sorted(wanted.difference(self._values)):
            op, _, args, *_ = instruction = body[number]
            if op in COMBINERS or op == "cumsum":
                if entered == len(self._kernel.loops):
                    active = self._lanes.mask if self._sweeps_lanes else None
                    self._values[number] = self._accumulators[number].add(self._values[args[0]], active)
            elif self._masks[number] >> entered == 0:
                self._values[number] = self._execute(instruction, [self._values[arg] for arg in args])

    def _execute(self, instruction: Instruction, operands: list[Register]) -> Register:
        op, dtype, _, detail, at = instruction
        if op == "literal":
            return self._code.constant(detail, dtype)
        if op == "scalar":
            return self._arguments[detail]
        if op == "checked":
            exit_where(operands[0].compare("uge", operands[1]), self._lanes.mask)
            return operands[0]
        if at is None:
            return compute(op, dtype, *operands, active=self._lanes.mask)
        if op == "index":
            stride = self._lane_stride(at)
            steps = 0 if stride == 0 else self._code.vector(range(self._lanes.width), dtype) * stride
            return self._code.constant(self._position(instruction) + steps)
        if op == "load":
            return self._load(instruction, at, *operands)
        pointer, stride = self._pointer(instruction, self._position(instruction)), self._lane_stride(at)
        lanes, value = self._lanes_for(instruction) if stride != 0 else Lanes(self._code, 1, 1), operands[0]
        pointer = self._code.advance(pointer, dtype, operands[1] if op != "store" else 0)
        if op == "scatter":
            value = compute("add", dtype, lanes.load(pointer, dtype, 1), value)
        lanes.store(pointer, value, stride)
        return value

    def _load(self, load: Instruction, at: Affine, distance: Register | None = None) -> Register:
        stride, lanes, tile = self._lane_stride(at), self._lanes_for(load), self._kernel.tile
        runs_along_copies = tile is not None and tile == self._copied and at.strides[tile] == 1
        if runs_along_copies and stride not in (0, 1) and not (distance or lanes.mask):
            return lanes.load_transposed(self._pointer(load, self._position(load, False)), load.dtype, stride)
        position = self._position(load)
        if distance and distance.lanes == 1:
            position, distance = distance + position, None
        if stride == 0 and distance is None:
            return self._code.load(self._pointer(load, position), load.dtype)
        return lanes.load(self._pointer(load, position), load.dtype, stride, distance)

    def _lanes_for(self, access: Instruction) -> Lanes:
        return Lanes(self._code, self._lanes.width, self._lanes.width) if _is_scratch(access) else self._lanes

    def _pointer(self, access: Instruction, position: Index) -> Register:
        base = self._scratch[-1 - access.detail] if _is_scratch(access) else self._arguments[access.detail]
        return self._code.advance(base, access.dtype, position)

    def _position(self, instruction: Instruction, for_each_copy: bool = True) -> Index:
        """The position of the first lane. Every row uses the same scratch."""
        at, first = instruction.at, self._kernel.rows if _is_scratch(instruction) else 0
        assert at is not None
        position = self._size(at.offset)
        for counter, stride in zip(self._counters[first:], at.strides[first:]):
            if stride != 0 and counter != 0:
                position = position + counter * self._size(stride)
        if for_each_copy and self._copied is not None and at.strides[self._copied] != 0:
            width = self._kernel.lanes if self._copied == self._kernel.vector else 1
            position = position + self._code.constant("?") * (self._size(at.strides[self._copied]) * width)
        return position

    def _lane_stride(self, at: Affine) -> Index:
        return 0 if self._kernel.vector is None else self._size(at.strides[self._kernel.vector])

    def _size(self, extent: Extent) -> Index:
        return evaluate(extent, self._arguments.__getitem__)


def _is_scratch(instruction: Instruction) -> bool:
    return instruction.op in ("load", "store") and instruction.detail < 0
