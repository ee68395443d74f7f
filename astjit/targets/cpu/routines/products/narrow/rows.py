"""Rounds the rows of a narrow product, or the pixels of a convolution, to int8 or bfloat16, once for all tiles."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from astjit.ir.graph import Value
from astjit.targets.cpu.abi import Routine, Symbol
from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, as_int32, ceil_div, compiled, larger, round_up
from astjit.targets.cpu.routines.editor import Editor
from astjit.targets.cpu.routines.products.narrow.formats import (
    BLOCK,
    BLOCK_STEPS,
    BLOCK_WORDS,
    LARGEST,
    ROW_LENGTH,
    SCALE,
    START,
    Format,
    Kind,
)

_TASK_ELEMENTS = 1 << 12
_ELEMENT_COST = 32  # in multiply-adds of a matrix product
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits
_LEAST_SQUARED = 1e-15  # the squares of smaller numbers may underflow
_LEAST_SCALE = 1e-36  # whose reciprocal is finite


class Rows(NamedTuple):
    """The routine's sizes: a grid of contiguous rows, and the zeros that are to surround each image of them.

    A matrix is one image, with a row on each line.
    """

    depth: Any
    offset: Any
    height: Any
    line_step: Any
    padded_height: Any
    top: Any = 0
    width: Any = 1
    row_step: Any = 0
    padded_width: Any = 1
    left: Any = 0
    images: Any = 1
    image_step: Any = 0


def add_rounding(editor: Editor, shape: Rows, form: Format, source: Value, weight: Value, *centres: Value) -> Value:
    """Add a call of the routine, whose result has the axes image, line, row and word.

    `centres` may give a matrix with a row for each image. Its beginning is taken from all that image's rows.
    """
    rounding = Routine(
        f"to_{form.precision}", Symbol("products.narrow.rows", (source.tensor.dtype, form, bool(centres)))
    )
    words = shape.images, shape.padded_height, shape.padded_width, form.row_words(shape.depth)
    return editor.call(
        rounding, words, [source, weight, *centres], [*shape, *(editor.shape(each)[1] for each in centres)]
    )


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer, form: Format, has_centres: bool) -> None:
    """In int8 it exits at a row or a weight that is not finite."""
    shape = sizes.read(Rows)
    source, weight, result = (buffers.follow(index, code.dtype) for index in (0, 1, 2 + has_centres))
    length, pitch = shape.padded_width * shape.depth, form.row_words(shape.depth)
    lines = code.even_part(shape.padded_height, _TASK_ELEMENTS // code.max(length, 1))
    workers = code.thread_count(shape.images * shape.padded_height * length * _ELEMENT_COST)
    unit, failed = BLOCK if form.kind is Kind.BYTES else code.lanes, code.variable(0)
    grid = shape.images, ceil_div(shape.padded_height, lines)
    for (image, band), (zeros,) in code.tasks(grid, workers, shape.depth + unit):
        with code.once():
            code.clear(zeros.address, (shape.depth + unit) * code.itemsize)
        centre = buffers.follow(2, code.dtype) + image * sizes[len(shape)] if has_centres else None
        for number in code.loop(band * lines, code.min((band + 1) * lines, shape.padded_height)):
            y, words = number - shape.top, result + (image * shape.padded_height + number) * shape.padded_width * pitch
            start = source + (shape.offset + image * shape.image_step + y * shape.line_step)
            width = y.compare("ult", shape.height).select(shape.width, 0)
            line = _Line(shape, start, width, _Row(zeros, shape.depth, zeros + shape.depth, unit, centre), words, pitch)
            if form.kind is Kind.PAIRS:
                for row, place in line.rows(code):
                    _round_to_pairs(code, row, place)
                continue
            # In two passes, since the CPU overlaps the rounds of a loop only if they are short.
            for row, place in line.rows(code):
                with code.when(~_find_scales(code, row, weight, place), is_rare=True):
                    failed.store(1)
            for row, place in line.rows(code):
                _round_to_bytes(code, row, weight, place, form)
    code.ret(as_int32(failed.load()))


class _Row(NamedTuple):
    """A row that can be read in whole units, since what is left over has a copy among zeros."""

    start: Pointer
    depth: Register
    tail: Pointer
    unit: int
    centre: Pointer | None

    def at(self, k: Register) -> Pointer:
        return (self.start + k).unless(k + self.unit > self.depth, self.tail)


class _Line(NamedTuple):
    shape: Rows
    start: Pointer
    width: Register  # none, above and below the image
    padding: _Row
    words: Pointer
    pitch: Register

    def rows(self, code: Code) -> Iterator[tuple[_Row, Pointer]]:
        """Loop over the rows, padding included, each with the place of its words."""
        shape, padding = self.shape, self.padding
        left = shape.depth & padding.unit - 1
        for number in code.loop(0, shape.padded_width):
            x = number - shape.left
            start = padding.start.unless(x.compare("ult", self.width), self.start + x * shape.row_step)
            with code.when(left > 0):
                code.copy(padding.tail.address, (start + (shape.depth - left)).address, left * code.itemsize)
            yield padding._replace(start=start), self.words + number * self.pitch


def _round_to_pairs(code: Code, row: _Row, words: Pointer) -> None:
    for k in code.loop(0, row.depth, code.lanes):
        values = row.at(k).load(code.lanes)
        if row.centre:
            values -= (row.centre + k).load(code.lanes)
        bits = values.reinterpret()
        rounded = (bits + 0x7FFF + (bits.apply("lshr", 16) & 1)).apply("lshr", 16)
        rounded = values.compare("uno", values).select(-1, rounded)
        (words.to("int16") + k).store(rounded.convert("trunc", "int16"))


def _quarters(block: Pointer) -> list[Register]:
    """A block as four vectors, one for each byte of its words."""
    return [(block + start).load(BLOCK_STEPS) for start in range(0, BLOCK, BLOCK_STEPS)]


def _terms(row: _Row, factors: Pointer, block: Register) -> list[Register]:
    terms = _quarters(row.at(block * BLOCK))
    if row.centre:
        terms = list(map(operator.sub, terms, _quarters(row.centre + block * BLOCK)))
    return list(map(operator.mul, terms, _quarters(factors + block * BLOCK)))


def _find_scales(code: Code, row: _Row, weight: Pointer, words: Pointer) -> Register:
    """Write each block's scale and the row's product with the weight's mean. Tell whether all of it is finite."""
    blocks, mean = ceil_div(row.depth, BLOCK), weight + round_up(row.depth, BLOCK)
    along, scales = Variable(code.constant(0.0, code.dtype, BLOCK_STEPS)), Variable(code.constant(0.0, code.dtype))
    for block in code.loop(0, blocks, carried=[along, scales]):
        terms = _terms(row, weight, block)
        along.value += _dot(terms, _quarters(mean + block * BLOCK))
        halves = terms[:2], terms[2:]
        largest = larger(*(abs(first) + abs(second) for first, second in halves)).fold(larger)
        length = larger(*(_dot(half, half).fold() for half in halves)).intrinsic("sqrt")
        length = (largest < _LEAST_SQUARED).select(largest * BLOCK_STEPS**0.5, length)
        scale = larger(larger(largest * (1 / LARGEST), length * (1 / ROW_LENGTH)), _LEAST_SCALE)
        (words + (block * BLOCK_WORDS + SCALE)).store(scale)
        scales.value += scale
    total = along.value.fold()
    (words + blocks * BLOCK_WORDS).store(total)
    return abs(total) + scales.value < float("inf")


def _dot(first: list[Register], second: list[Register]) -> Register:
    """The sum of the products of these vectors, lane by lane."""
    pairs = zip(first[1:], second[1:])
    return reduce(lambda total, pair: pair[0].intrinsic("fmuladd", pair[1], total), pairs, first[0] * second[0])


def _round_to_bytes(code: Code, row: _Row, weight: Pointer, words: Pointer, form: Format) -> None:
    """Write each block's terms, and the start for its sums that cancels the bias of the weights.

    The rounder's own bits are so high that they drop out of both.
    """
    for block in code.loop(0, ceil_div(row.depth, BLOCK)):
        place = words + block * BLOCK_WORDS
        reciprocal = code.constant(1.0, code.dtype) / place[SCALE]
        terms = [term.intrinsic("fmuladd", reciprocal, _ROUNDER).reinterpret() for term in _terms(row, weight, block)]
        place.store(reduce(operator.or_, ((term & 0xFF) * (1 << 8 * byte) for byte, term in enumerate(terms))))
        low, high = terms[0] + terms[1], terms[2] + terms[3]
        if form.widening:
            start = low.fold() * -form.bias & 0xFFFF | high.fold() * (-form.bias << 16)
        else:
            start = (low + high).fold() * -form.bias
        (place + START).store(start)
