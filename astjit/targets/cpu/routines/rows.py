"""The routine that stores a row of a scan's result. Buffers: a row, and the rows. Sizes: its number and its bytes."""

from astjit.targets.cpu.routines.code import Code, Pointer, compiled


@compiled
def routine(code: Code, context: Pointer, buffers: Pointer, sizes: Pointer) -> None:
    code.copy((buffers.follow(1, "int8") + sizes[0] * sizes[1]).address, buffers[0], sizes[1])
