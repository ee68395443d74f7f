"""The routine that stores a row of a scan's result. Buffers: a row, and the rows. Sizes: its number and its bytes."""

from functools import cache

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.routines.code import Code


@cache
def load(cpu: target.Target) -> jit.MachineCode:
    code = Code("float32")
    with code.routine() as (_, buffers, sizes):
        place, row = buffers.follow(1, "byte") + sizes[0] * sizes[1], buffers[0]
        code.call("void", "llvm.memcpy.p0.p0.i64", place.address, row, sizes[1], code.constant(False, "bool"))
    return code.compile()
