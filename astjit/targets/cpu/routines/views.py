"""Strided views: what a chain of transposes, reshapes, slices and broadcasts amounts to, with run-time sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from astjit.ir.graph import Value
from astjit.ir.sizes import Extent, Shape, dense_strides, quotient


@dataclass(frozen=True)
class View:
    """Element `index` is at `offset + index . strides` in dense `base`. Axes of size 1 have stride 0."""

    base: Value
    shape: Shape
    strides: Shape
    offset: Extent = 0

    @classmethod
    def dense(cls, base: Value, shape: Shape) -> "View":
        return cls(base, shape, tuple(0 if size == 1 else step for size, step in zip(shape, dense_strides(shape))))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return View(self.base, shape, strides, self.offset)

    def sliced(self, starts: Iterable[Extent], steps: Iterable[Extent], shape: Shape) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides))
        strides = tuple(0 if size == 1 else stride * step for size, stride, step in zip(shape, self.strides, steps))
        return View(self.base, shape, strides, offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if that takes a copy."""
        runs = self._runs()
        strides: list[Extent] = []
        for size in reversed(shape):
            if size == 1 or not runs:
                strides.append(0)
                continue
            length, stride = runs.pop()
            strides.append(stride)
            rest = quotient(length, size)
            if rest is None and runs:
                return None
            # The last run holds all that is left, however its length is spelt.
            if rest != 1 or not runs:
                runs.append((1 if rest is None else rest, stride * size))
        return replace(self, shape=shape, strides=tuple(strides[::-1]))

    def _runs(self) -> list[tuple[Extent, Extent]]:
        """The axes as (length, stride), with neighbours that step evenly merged."""
        runs: list[tuple[Extent, Extent]] = []
        for size, stride in zip(self.shape, self.strides):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        return runs
