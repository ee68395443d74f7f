"""The register tiles of narrow products: a few rows by a few panels, over the whole depth."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from astjit.ir.dtypes import dtype_named
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, type_of
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div
from astjit.targets.cpu.routines.products.narrow.formats import (
    BLOCK,
    BLOCK_STEPS,
    BLOCK_WORDS,
    SCALE,
    START,
    Format,
    Kind,
)

# The bands of a tile, by its rows. A flat one waits on memory, and a core fetches several streams faster than one.
# So it takes a panel from each of a few bands of the strip, and leaves fetching ahead to the CPU.
# Three rows by two panels would not fit AVX2's registers.
_BANDS = {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
MOST_ROWS = max(_BANDS)
_LEAST_TWIN_ROWS = MOST_ROWS - 1  # which all the strips of many rows have
_GROUPS_IN_CACHE = 4  # this one, the next, and room for the rows
_LEAD_BYTES = 8 << 10  # by which a group's only strip fetches ahead of itself


class Strip(NamedTuple):
    """`C[rows, panels] = A[rows] @ B[panels]`, in float32 with room for whole panels."""

    rows: Any
    panels: Any
    depth: Any
    a: Any
    starts: Any  # each row's offset into A
    taps: Any  # each tap's further offset
    tap_count: Any
    b: Any
    c: Any
    c_row: Any
    ahead: Any  # what to fetch meanwhile
    ahead_step: Any  # how many bytes further at each step


class Operands(NamedTuple):
    """The fields of a `Strip` that do not come from the weight."""

    rows: Register
    a: Pointer
    starts: Pointer
    taps: Pointer
    c: Pointer
    c_row: Register


class Weight(NamedTuple):
    """A packed weight."""

    form: Format
    words: Pointer
    depth: Register
    columns: Register
    tap_count: Index = 1

    def panels(self) -> Any:
        return ceil_div(self.columns, self.form.panel)

    def panel_words(self) -> Any:
        return self.form.panel_words(self.depth, self.tap_count)

    def cached_panels(self, code: Code) -> Any:
        """The most in a group."""
        return code.cpu.l2_bytes // _GROUPS_IN_CACHE // code.itemsize // self.panel_words()

    def group(self, code: Code, first: Register, most: Register) -> "Group":
        """The group from this panel on. The first follows the last, for the next rows."""
        origin, left = self.words + self.form.header_words(self.depth), self.panels() - first
        start = origin + first * self.panel_words()
        return Group(self, start, code.min(most, left), origin.unless(left > most, start + most * self.panel_words()))


class Group(NamedTuple):
    """Some panels that stay in the second-level cache, while strips pass over them and fetch the group that follows."""

    weight: Weight
    start: Pointer
    panels: Register
    following: Pointer

    def multiply(self, code: Code, operands: Operands, number: Register, strips: Register) -> None:
        """Compute one of so many strips."""
        form, _, depth, _, tap_count = self.weight
        step = ceil_div(form.step_words * code.itemsize, strips)
        ahead = self.following.to("int8") + number * self.panels * tap_count * form.steps(depth) * step
        ahead = ahead.unless(strips <= 1, self.start.to("int8") + _LEAD_BYTES)
        own = {"panels": self.panels, "depth": depth, "tap_count": tap_count, "b": self.start}
        code.subroutine(_writer(form), *Strip(**operands._asdict(), **own, ahead=ahead, ahead_step=step))


def bands(code: Code, form: Format, rows: int) -> int:
    """The streams that a tile of so many rows reads."""
    return 1 if form.kind is Kind.HALVES and rows == 1 and code.cpu.prefers_one_stream else _BANDS[rows]


def panels_together(code: Code, form: Format) -> int:
    """Those of a tall tile. A dot product of bfloat16 takes so long that one panel's sums cannot keep the CPU busy."""
    return 2 if form.kind is Kind.PAIRS and code.cpu.vector_registers >= 32 else 1


@cache
def _writer(form: Format) -> Callable[..., None]:
    def write(code: Code, *fields: Any) -> None:
        strip = Strip(*fields)
        for height in _BANDS:
            panels = bands(code, form, height)
            with code.when(strip.rows.compare("eq", height)):
                done = code.constant(0)
                if height >= _LEAST_TWIN_ROWS and panels_together(code, form) == 2:
                    for first in code.loop(0, done := strip.panels & -2, 2):
                        _Tile(code, form, strip, height, [first, first + 1]).emit()
                band = ceil_div(strip.panels, panels)
                for first in code.loop(done, band):  # a band that has run out of panels repeats the last
                    others = (code.min(first + band * number, strip.panels - 1) for number in range(1, panels))
                    _Tile(code, form, strip, height, [first, *others]).emit()

    return write


def widened(code: Code, words: Pointer) -> list[Register]:
    """A step of a panel of `Kind.HALVES`, as two vectors of float32."""
    both = words.to("int32").load(code.lanes)
    return [both.apply("shl", 16).reinterpret(), (both & -0x10000).reinterpret()]


def recast(vector: Register, dtype: str) -> Register:
    """The same bits, as elements of another width."""
    lanes = vector.lanes * vector.dtype.bytes // dtype_named(dtype).bytes
    return vector.code.emit(dtype, lanes, f"bitcast {vector} to {type_of(dtype, lanes)}")


class _Tile:
    """Writes one tile, for the panels of these numbers."""

    def __init__(self, code: Code, form: Format, strip: Strip, height: int, numbers: list[Register]) -> None:
        self.code, self.form, self.strip = code, form, strip
        self.steps = form.steps(strip.depth)
        self.rows = [strip.a + strip.starts[row] for row in range(height)]
        self.panels = [strip.b + number * form.panel_words(strip.depth, strip.tap_count) for number in numbers]
        fetched = numbers if bands(code, form, height) == 1 else []  # a flat tile leaves that to the CPU
        self.ahead = [strip.ahead + number * strip.tap_count * self.steps * strip.ahead_step for number in fetched]
        self.columns = [number * form.panel + lane for number in numbers for lane in (0, code.lanes)]

    def emit(self) -> None:
        results = self._scaled_sums() if self.form.kind is Kind.BYTES else self._float_sums()
        places = (self.strip.c + self.strip.c_row * row + at for row in range(len(self.rows)) for at in self.columns)
        for result, place in zip(results, places):
            place.store(result)

    def _float_sums(self) -> Iterator[Register]:
        code, sums = self.code, self.code.sums(len(self.rows) * len(self.columns))
        for tap in code.loop(0, self.strip.tap_count, carried=sums):
            self._add_steps(sums, tap * self.steps, self.strip.taps[tap], self.steps)
        return (total.value for total in sums)

    def _scaled_sums(self) -> Iterator[Register]:
        """Integers fill the registers, so the sums of the blocks so far are kept in memory."""
        code, lanes, width, panel = self.code, self.code.lanes, len(self.columns), self.form.panel
        memory = code.on_stack(len(self.rows) * width * lanes)
        cells = [memory + number * lanes for number in range(len(self.rows) * width)]
        for cell in cells:
            cell.store(code.filled(0.0))
        blocks = ceil_div(self.strip.depth, BLOCK)
        for tap in code.loop(0, self.strip.tap_count):
            offset = self.strip.taps[tap]
            for block in code.loop(0, blocks):
                self._add_block(cells, (tap * blocks + block) * BLOCK_STEPS, offset + block * BLOCK_WORDS)
        length = self.strip.tap_count * self.steps * panel
        scales = [start + (length + lane) for start in self.panels for lane in (0, lanes)]
        for number, row in enumerate(self.rows):
            along_mean = row[blocks * BLOCK_WORDS].spread(lanes)
            for scale, cell in zip(scales, cells[number * width :]):
                share = (scale + panel).load(lanes)
                yield cell.load(lanes).intrinsic("fmuladd", scale.load(lanes), share * along_mean)

    def _add_block(self, cells: list[Pointer], step: Register, word: Register) -> None:
        lanes = self.code.lanes
        starts = (row.to("int32")[word + START].spread(lanes) for row in self.rows)
        starts = (recast(start, "int16") if self.form.widening else start for start in starts)
        sums = [Variable(start) for start in starts for _ in self.columns]
        self._add_steps(sums, step, word, BLOCK_STEPS)
        scales = (row[word + SCALE].spread(lanes) for row in self.rows)
        for scale, total, cell in zip((scale for scale in scales for _ in self.columns), sums, cells):
            cell.store(self._as_floats(total.value).intrinsic("fmuladd", scale, cell.load(lanes)))

    def _as_floats(self, sums: Register) -> Register:
        code = self.code
        if self.form.widening:
            ones = code.constant(1, sums.dtype, sums.lanes)
            sums = code.call("int32", f"llvm.{self.form.widening}", sums, ones, lanes=code.lanes)
        return sums.convert("sitofp", code.dtype)

    def _add_steps(self, sums: list[Variable], step: Register, word: Register, count: Index) -> None:
        """Add so many steps, from this one of the panels and this word of the rows."""
        for at in self.code.loop(word, word + count, carried=sums):
            self._add_step(sums, step + (at - word), at)

    def _add_step(self, sums: list[Variable], step: Register, word: Register) -> None:
        code, form = self.code, self.form
        for ahead in self.ahead:
            for line in range(0, form.step_words * code.itemsize, LINE_BYTES):
                (ahead + step * self.strip.ahead_step + line).prefetch()
        factors = (row[word].spread(code.lanes) for row in self.rows)
        vectors = (vector for panel in self.panels for vector in self._weights(panel + step * form.step_words))
        # The operands of which there are fewer stay in registers, and the others are loaded as they are needed.
        if len(self.rows) < len(self.columns):
            held = list(factors)
            terms = ((r, c, a, b) for c, b in enumerate(vectors) for r, a in enumerate(held))
        else:
            held = list(vectors)
            terms = ((r, c, a, b) for r, a in enumerate(factors) for c, b in enumerate(held))
        for row, column, factor, vector in terms:
            total = sums[row * len(self.columns) + column]
            total.value = self._multiply_add(total.value, vector, factor)

    def _weights(self, words: Pointer) -> list[Register]:
        """The two vectors of a panel's step."""
        lanes = self.code.lanes
        return (
            widened(self.code, words)
            if self.form.kind is Kind.HALVES
            else [words.load(lanes), (words + lanes).load(lanes)]
        )

    def _multiply_add(self, sums: Register, weights: Register, factor: Register) -> Register:
        instruction = self.form.instruction
        if instruction is None:
            return weights.intrinsic("fmuladd", factor, sums)
        name, operands = f"llvm.{instruction.name}", [recast(x, instruction.operands) for x in (weights, factor)]
        if instruction.widening:  # these sums may wrap around, since the last is in range
            return sums + self.code.call(sums.dtype, name, *operands, lanes=sums.lanes)
        return self.code.call(sums.dtype, name, sums, *operands, lanes=sums.lanes)
