"""Windows that stay within one channel: depthwise convolution, pooling, and their gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from astjit.targets.cpu.llvm.registers import Register, Variable
from astjit.targets.cpu.routines.code import Code, Pointer, larger
from astjit.targets.cpu.routines.tiles import offsets_of

MOST_UNROLLED = 25
OVERRUN = 4  # the vectors that a stencil may read and write at the end of a plane

# Eager's maximum forgets a NaN at the next element, so no number can stand for padding. A NaN that no arithmetic
# produces does.
_PADDING_BITS = {"float32": 0x7FD5A3C9, "float64": 0x7FFAB4792D5A3C96}


class Tap(NamedTuple):
    number: Register  # in the window, as a vector of floats
    offset: Register
    weight: Any


class Stencil:
    """Writes the stencil of one channel. `table` holds a `tiles.entry` for each tap: its index and its offset."""

    def __init__(
        self, code: Code, planes: list[Pointer], weights: Pointer | None, table: Pointer, count: int | Register
    ) -> None:
        self.code = code
        self._planes = planes
        self._weights = weights
        self._table = table
        self._count = count
        self._unrolled = [self._tap(position) for position in range(count)] if isinstance(count, int) else None
        self._positions: list[Register] = []

    def emit(self, kind: str, result: Pointer, length: Register) -> None:
        code = self.code
        vectors = 1 if self._unrolled else OVERRUN
        for start in code.loop(0, length, vectors * code.lanes):
            self._positions = [start + index * code.lanes for index in range(vectors)]
            for position, values in zip(self._positions, KINDS[kind](self)):
                (result + position).store(values)

    def fold(self, initial: float, combine: Callable[..., Register], *extras: list[Register]) -> list[Register]:
        """Fold the taps in order, by `combine(state, tap, *what it reads of each plane, *extras)`."""
        code = self.code
        states = [Variable(code.filled(initial)) for _ in self._positions]
        for tap in self._unrolled or map(self._tap, code.loop(0, self._count, carried=states)):
            for state, position, *own in zip(states, self._positions, *extras):
                read = [(plane + tap.offset + position).load(code.lanes) for plane in self._planes]
                state.value = combine(state.value, tap, *read, *own)
        return [state.value for state in states]

    def _tap(self, position: Any) -> Tap:
        code = self.code
        index, offset = offsets_of(self._table[position])
        weight = None if self._weights is None else self._weights[index].spread(code.lanes)
        return Tap(index.convert("sitofp", code.dtype).spread(code.lanes), offset, weight)


def padding_bits(code: Code, kind: str) -> int:
    return _PADDING_BITS[code.dtype] if kind in ("max", "argmax") else 0


def padding(code: Code, kind: str) -> Register:
    """A vector of what a kind of stencil reads outside the image."""
    bits = padding_bits(code, kind)
    return code.constant(bits, f"int{8 * code.itemsize}", code.lanes).reinterpret() if bits else code.filled(0.0)


def _maximum(best: Register, x: Register, weight: None) -> Register:
    return x.reinterpret().compare("eq", _PADDING_BITS[x.dtype]).select(best, larger(best, x))


class Fold(NamedTuple):
    """A stencil that takes one pass over the taps of one plane: `combine(state, element, weight)`."""

    initial: float
    combine: Callable[[Register, Register, Any], Register]

    def over(self, stencil: Stencil) -> list[Register]:
        return stencil.fold(self.initial, lambda state, tap, x: self.combine(state, x, tap.weight))


FOLDS = {
    "weighted": Fold(0.0, lambda total, x, weight: x.intrinsic("fmuladd", weight, total)),
    "sum": Fold(0.0, lambda total, x, weight: total + x),
    "max": Fold(float(np.finfo(np.float32).min), _maximum),  # eager starts there in float64 too
}


def _argmax(stencil: Stencil) -> list[Register]:
    """The first tap that equals the maximum, or -1."""

    def combine(found: Register, tap: Tap, x: Register, best: Register) -> Register:
        return ((found < 0) & x.compare("eq", best)).select(tap.number, found)

    return stencil.fold(-1.0, combine, FOLDS["max"].over(stencil))


def _route(stencil: Stencil) -> list[Register]:
    """The gradients of the windows whose `argmax` is here."""

    def combine(total: Register, tap: Tap, gradient: Register, found: Register) -> Register:
        return total + found.compare("eq", tap.number).select(gradient, 0.0)

    return stencil.fold(0.0, combine)


KINDS = {kind: fold.over for kind, fold in FOLDS.items()} | {"argmax": _argmax, "route": _route}
