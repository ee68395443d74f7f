"""Reading Python's objects from machine code."""

import ctypes

from astjit.targets.cpu.llvm.registers import Index, Register


def items(container: Register) -> Register:
    """Where a tuple keeps its items."""
    return container.code.advance(container, "int8", tuple.__basicsize__)


def item(container: Register, position: Index) -> Register:
    """A borrowed item of a tuple."""
    code = container.code
    return code.load(code.advance(items(container), "ptr", position), "ptr")


def class_of(thing: Register) -> Register:
    code = thing.code
    return code.load(code.advance(thing, "int8", object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)), "ptr")


def length(container: Register) -> Register:
    """The number of items of a tuple or a list."""
    code = container.code
    return code.load(code.advance(container, "int8", object.__basicsize__), "int64")
