"""Reading Python's objects from machine code."""

import ctypes

from astjit.targets.cpu.llvm.registers import Index, Register, Variable, is_null, required, word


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


def keywords_of(values: Register, names: Register) -> Register:
    """A vectorcall's keyword arguments as a new dict, or null if it has no names. It exits if that fails."""
    code, keywords = values.code, Variable(values.code.null)
    with code.when(~is_null(names), keywords):
        keywords.value = required(code.call("ptr", "PyDict_New"))
        for at in code.loop(0, length(names)):
            value = code.load(word(values, at), "ptr")
            code.exit_if(code.call("int32", "PyDict_SetItem", keywords.value, item(names, at), value) < 0)
    return keywords.value


def length(container: Register) -> Register:
    """The number of items of a tuple or a list."""
    code = container.code
    return code.load(code.advance(container, "int8", object.__basicsize__), "int64")
