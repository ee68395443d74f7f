"""How a result is cut into Winograd's tiles."""

from collections.abc import Iterator
from typing import NamedTuple

from astjit.targets.cpu.llvm.registers import Index, Register, Variable
from astjit.targets.cpu.routines.code import Code, ceil_div


class Run(NamedTuple):
    """Some tiles side by side, of which the `first` is numbered within its block, and has its corner at `y` and `x`."""

    first: Register
    tiles: Register
    band: Register  # its line of tiles, counted through all the images
    image: Register
    y: Register
    x: Register


class Grid:
    """The tiles of a result, which are squares of this side, and are numbered through all the images."""

    def __init__(self, code: Code, side: int, images: Register, height: Register, width: Register) -> None:
        self.code, self.side = code, side
        self.down, self.across = ceil_div(height, side), ceil_div(width, side)
        self.count = images * self.down * self.across

    def runs(self, first: Register, count: Register, most: Index) -> Iterator[Run]:
        """Loop over a block of tiles, at `most` so many at a time."""
        code, length = self.code, Variable(self.code.constant(0))
        for index in code.loop(0, count, length):
            band = (first + index).apply("udiv", self.across)
            image, column = band.apply("udiv", self.down), first + index - band * self.across
            length.value = code.min(code.min(most, count - index), self.across - column)
            yield Run(index, length.value, band, image, (band - image * self.down) * self.side, column * self.side)
