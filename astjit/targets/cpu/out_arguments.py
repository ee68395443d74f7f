"""Noticing a write through `out=`, which leaves a tensor's version alone.

Nearly every operation takes that keyword, and many of Paddle's public functions are the built-in ones themselves, which
a program may hold under any name. So wrappers in Python would miss some calls and slow all the others. But a built-in
function has a slot for a *vectorcall* (PEP 590), which Python prefers and Paddle leaves empty. One short native
function goes there. It makes the call that Python would have made, and then reports any `out`.
"""

import ctypes
from types import BuiltinFunctionType
from typing import Any

from astjit import worker
from astjit.bridge import paddle_watch
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.objects import class_of, items, keywords_of
from astjit.targets.cpu.llvm.registers import Register, Variable, is_null, required, word

_SLOT = BuiltinFunctionType.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # the last word of `PyCFunctionObject`
_TP_CALL = 50  # for `PyType_GetSlot`
_COUNT_BITS = (1 << 63) - 1  # the top bit of a vectorcall's count is a flag
_OBJECTS = {"keyword": "out", "none": None, "report": paddle_watch.report_writes}


@worker.once
def watch_out_arguments() -> None:
    """From here on, the listeners of `paddle_watch.watch_writes` are also told of each `out`."""
    for name, thing in _OBJECTS.items():
        jit.define_symbol(f"out_{name}", id(thing))
    module = Module(*(f"@out_{name} = external global i8" for name in _OBJECTS))
    module.define("vectorcall", _vectorcall, "ptr", "ptr", "ptr", "int64", "ptr")
    code = jit.MachineCode(module.text)
    address = code.address("vectorcall")
    _keep_for_good((code, *_OBJECTS.values()))
    for operation in paddle_watch.operations():
        slot = ctypes.c_size_t.from_address(id(operation) + _SLOT)
        slot.value = slot.value or address


def _keep_for_good(things: Any) -> None:
    """An operation may be called while the interpreter is being torn down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


def _vectorcall(code: Module, function: Register, arguments: Register, count: Register, names: Register) -> Register:
    count = count & _COUNT_BITS
    positional = required(code.call("ptr", "PyTuple_New", count))
    for at in code.loop(0, count):
        code.call("void", "Py_IncRef", argument := code.load(word(arguments, at), "ptr"))
        code.store(word(items(positional), at), argument)
    keywords = keywords_of(word(arguments, count), names)
    call = code.call("ptr", "PyType_GetSlot", class_of(function), code.constant(_TP_CALL, "int32"))
    result = Variable(code.call("ptr", call, function, positional, keywords))
    with code.when(~is_null(names) & ~is_null(result.value), result):
        _report_out(code, keywords, result)
    for owned in positional, keywords:
        code.call("void", "Py_DecRef", owned)
    return result.value


def _report_out(code: Module, keywords: Register, result: Variable) -> None:
    """If reporting raises, as it may through a signal's handler, the result becomes null."""
    keyword, none, report = (code.constant(f"@out_{name}", "ptr") for name in _OBJECTS)
    out = code.call("ptr", "PyDict_GetItem", keywords, keyword)
    with code.when(~is_null(out) & out.compare("ne", none), result):
        code.store(vector := code.stack(8), out)
        reported = code.call("ptr", "PyObject_VectorcallDict", report, vector, 1, code.null)
        code.call("void", "Py_DecRef", is_null(reported).select(result.value, reported))
        result.value = is_null(reported).select(code.null, result.value)
