"""The register tiles of narrow products: a few rows by a few panels, over the whole depth."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from astjit.ir.dtypes import dtype_named
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, type_of
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, ceil_div
from astjit.targets.cpu.routines.narrow_formats import BLOCK, BLOCK_STEPS, BLOCK_WORDS, SCALE, START, Format, Kind

# The panels of a tile, by its rows. A flat one waits on memory, and a core fetches several streams faster than one.
# So it takes a panel from each of a few bands of the strip, and leaves fetching ahead to the CPU.
PANELS = {1: 4, 2: 2, 3: 2, 4: 1, 5: 1, 6: 1}
MOST_ROWS = max(PANELS)


class Strip(NamedTuple):
    """`C[rows, panels] = A[rows] @ B[panels]`, in float32 with room for whole panels."""

    rows: Any
    panels: Any
    depth: Any
    a: Any
    a_row: Any
    b: Any
    c: Any
    c_row: Any
    ahead: Any  # what to fetch meanwhile
    ahead_step: Any  # how many bytes further at each step


def multiply(code: Code, strip: Strip, form: Format) -> None:
    """Write a call that computes a strip, and the functions for it: one for each height."""
    for height in PANELS:
        dtypes = ["ptr" if isinstance(field, Pointer) else "int64" for field in strip]
        with code.function(f"strip{height}", "int32", *dtypes) as parameters:
            own = Strip(*(Pointer(p, f.dtype) if isinstance(f, Pointer) else p for f, p in zip(strip, parameters)))
            for first in code.loop(0, ceil_div(own.panels, PANELS[height])):
                _Tile(code, form, own, height, first).emit()
        with code.when(strip.rows.compare("eq", height)):
            code.invoke(f"strip{height}", *strip)


def recast(vector: Register, dtype: str) -> Register:
    """The same bits, as elements of another width."""
    lanes = vector.lanes * vector.dtype.bytes // dtype_named(dtype).bytes
    return vector.code.emit(dtype, lanes, f"bitcast {vector} to {type_of(dtype, lanes)}")


class _Tile:
    """Writes one tile. Where a band has run out of panels, it repeats the last."""

    def __init__(self, code: Code, form: Format, strip: Strip, height: int, first: Register) -> None:
        self.code, self.form, self.strip = code, form, strip
        band = ceil_div(strip.panels, PANELS[height])
        numbers = [first, *(code.min(first + band * number, strip.panels - 1) for number in range(1, PANELS[height]))]
        self.steps = form.steps(strip.depth)
        self.rows = [strip.a + strip.a_row * row for row in range(height)]
        self.panels = [strip.b + number * form.panel_words(strip.depth) for number in numbers]
        self.ahead = strip.ahead + first * self.steps * strip.ahead_step if len(numbers) == 1 else None
        self.columns = [number * form.panel + lane for number in numbers for lane in (0, code.lanes)]

    def emit(self) -> None:
        results = self._scaled_sums() if self.form.kind is Kind.BYTES else self._float_sums()
        places = (self.strip.c + self.strip.c_row * row + at for row in range(len(self.rows)) for at in self.columns)
        for result, place in zip(results, places):
            place.store(result)

    def _float_sums(self) -> Iterator[Register]:
        sums = self.code.sums(len(self.rows) * len(self.columns))
        for step in self.code.loop(0, self.steps, carried=sums):
            self._add_step(sums, step, step)
        return (total.value for total in sums)

    def _scaled_sums(self) -> Iterator[Register]:
        """Integers fill the registers, so the sums of the blocks so far are kept in memory."""
        code, lanes, width = self.code, self.code.lanes, len(self.columns)
        memory = Pointer(code.stack(len(self.rows) * width * code.cpu.vector_bytes, LINE_BYTES), code.dtype)
        cells = [memory + number * lanes for number in range(len(self.rows) * width)]
        for cell in cells:
            cell.store(code.filled(0.0))
        blocks = ceil_div(self.strip.depth, BLOCK)
        for block in code.loop(0, blocks):
            at = block * BLOCK_WORDS
            starts = (self._first_sums(row + (at + START)) for row in self.rows)
            sums = [Variable(start) for start in starts for _ in self.columns]
            for word in code.loop(at, at + BLOCK_STEPS, carried=sums):
                self._add_step(sums, word - block * (BLOCK_WORDS - BLOCK_STEPS), word)
            scales = (row[at + SCALE].spread(lanes) for row in self.rows)
            for scale, total, cell in zip((scale for scale in scales for _ in self.columns), sums, cells):
                cell.store(self._as_floats(total.value).intrinsic("fmuladd", scale, cell.load(lanes)))
        ends = [panel + (self.steps * self.form.panel + lane) for panel in self.panels for lane in (0, lanes)]
        for number, row in enumerate(self.rows):
            along = row[blocks * BLOCK_WORDS].spread(lanes)
            for end, cell in zip(ends, cells[number * width :]):
                yield cell.load(lanes).intrinsic(
                    "fmuladd", end.load(lanes), (end + self.form.panel).load(lanes) * along
                )

    def _first_sums(self, start: Pointer) -> Register:
        words = start.to("int32").load().spread(self.code.lanes)
        return recast(words, "int16") if self.form.instruction and self.form.instruction.widening else words

    def _as_floats(self, sums: Register) -> Register:
        code, instruction = self.code, self.form.instruction
        if instruction and instruction.widening:
            ones = code.constant(1, sums.dtype, sums.lanes)
            sums = code.call("int32", f"llvm.{instruction.widening}", sums, ones, lanes=code.lanes)
        return sums.convert("sitofp", code.dtype)

    def _add_step(self, sums: list[Variable], step: Register, word: Index) -> None:
        code, form = self.code, self.form
        if self.ahead:
            for line in range(0, form.step_words * code.itemsize, LINE_BYTES):
                (self.ahead + step * self.strip.ahead_step + line).prefetch()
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
        if self.form.kind is not Kind.HALVES:
            return [words.load(lanes), (words + lanes).load(lanes)]
        both = words.to("int32").load(lanes)
        return [both.apply("shl", 16).reinterpret(), (both & -0x10000).reinterpret()]

    def _multiply_add(self, sums: Register, weights: Register, factor: Register) -> Register:
        instruction = self.form.instruction
        if instruction is None:
            return weights.intrinsic("fmuladd", factor, sums)
        name, operands = f"llvm.{instruction.name}", [recast(x, instruction.operands) for x in (weights, factor)]
        if instruction.widening:  # these sums may wrap around, since the last is in range
            return sums + self.code.call(sums.dtype, name, *operands, lanes=sums.lanes)
        return self.code.call(sums.dtype, name, sums, *operands, lanes=sums.lanes)
