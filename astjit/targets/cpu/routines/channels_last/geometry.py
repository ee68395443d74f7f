"""The sizes that all the routines take, and how they share their work among threads."""

from typing import Any, NamedTuple

from astjit.targets.cpu.llvm.registers import Index, Register
from astjit.targets.cpu.routines.code import Code, Pointer, ceil_div

_TASKS = 4  # for each thread


class Geometry(NamedTuple):
    """A source whose pixels are runs of `channels`, and the windows over it. Steps are counted in elements."""

    images: Any
    height: Any
    width: Any
    channels: Any
    offset: Any
    image_step: Any
    line_step: Any
    pixel_step: Any
    result_height: Any
    result_width: Any
    top: Any  # of padding
    left: Any
    window_height: Any
    window_width: Any
    stride_y: Any
    stride_x: Any
    gap_y: Any
    gap_x: Any

    def pixels(self) -> Any:
        """Of the result."""
        return self.images * self.result_height * self.result_width

    def at(self, source: Pointer, image: Index, y: Index, x: Index) -> Pointer:
        return source + (self.offset + image * self.image_step + y * self.line_step + x * self.pixel_step)


def share_out(
    code: Code, workers: Register, copies: Index, size: Register, most: Index, parts: Index
) -> tuple[Register, Register]:
    """Cut `size` into blocks of at most `most`, and `parts` of the channels into shares. Gives the length of each.

    The `copies` of that grid are the tasks. Every share reads its block's source, so there are several only if threads
    would be idle.
    """
    wanted = ceil_div((workers > 1).select(workers * _TASKS, 1), copies)
    shares = (ceil_div(size, code.max(most, 1)) < wanted).select(code.min(parts, workers), 1)
    least_blocks = ceil_div((shares >= workers).select(1, wanted), shares)
    return code.even_part(size, code.min(most, ceil_div(size, least_blocks))), ceil_div(parts, shares)
