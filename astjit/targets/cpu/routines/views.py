"""Strided views: what a chain of transposes, reshapes, slices and broadcasts amounts to, with run-time sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from astjit.ir.graph import Value


@dataclass(frozen=True, eq=False)
class Monomial:
    """A size or a stride: an integer times some scalar Values."""

    factor: int
    symbols: tuple[Value, ...] = ()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.factor == other and not (other and self.symbols)
        if not isinstance(other, Monomial) or self.factor != other.factor:
            return False
        return self.factor == 0 or self.symbols == other.symbols or Counter(self.symbols) == Counter(other.symbols)

    def __mul__(self, other: Monomial) -> Monomial:
        factor = self.factor * other.factor
        return Monomial(factor, self.symbols + other.symbols if factor else ())

    def divided_by(self, other: Monomial) -> Monomial | None:
        if other.factor == 0 or self.factor % other.factor:
            return None
        left = list(self.symbols)
        for symbol in other.symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        return Monomial(self.factor // other.factor, tuple(left))


ZERO = Monomial(0)
ONE = Monomial(1)
Shape = Sequence[Monomial]


def product(sizes: Iterable[Monomial]) -> Monomial:
    result = ONE
    for size in sizes:
        result *= size
    return result


@dataclass(frozen=True)
class View:
    """Element `index` is at `sum(offset) + index . strides` in dense `base`. Axes of size 1 have stride 0."""

    base: Value
    shape: Shape
    strides: Shape
    offset: tuple[Monomial, ...] = ()

    @classmethod
    def dense(cls, base: Value, shape: Shape) -> View:
        return cls(base, shape, [ZERO if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape)])

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=[self.shape[axis] for axis in order], strides=[self.strides[axis] for axis in order])

    def broadcast(self, shape: Shape) -> View:
        return replace(self, shape=shape)

    def sliced(self, starts: Shape, steps: Shape, shape: Shape) -> View:
        offset = self.offset + tuple(start * stride for start, stride in zip(starts, self.strides))
        strides = [ZERO if size == 1 else stride * step for size, stride, step in zip(shape, self.strides, steps)]
        return View(self.base, shape, strides, offset)

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        runs = self._runs()
        strides = []
        for size in reversed(shape):
            if size == 1 or not runs:
                strides.append(ZERO)
                continue
            length, stride = runs.pop()
            strides.append(stride)
            rest = length.divided_by(size)
            if rest is None and runs:
                return None
            # The last run holds all that is left, however its length is spelt.
            if rest != 1 or not runs:
                runs.append((rest or ONE, stride * size))
        return replace(self, shape=shape, strides=strides[::-1])

    def _runs(self) -> list[tuple[Monomial, Monomial]]:
        """The axes as (length, stride), with neighbours that step evenly merged."""
        runs: list[tuple[Monomial, Monomial]] = []
        for size, stride in zip(self.shape, self.strides):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return runs
