"""A call that catches every exception, which no Python function can: a signal handler may run before its `try`."""

from collections.abc import Callable
from typing import Any

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Register, Variable, is_null, word


def _call(function: Register, argument: Register) -> Register:
    """Call a Python function on the one object that is stored at `argument`."""
    return function.code.call("ptr", "PyObject_VectorcallDict", function, argument, 1, function.code.null)


def _report(code: Module, listener: Register) -> list[Register]:
    """Pass the pending exception to the listener. Gives owned references to its class, itself and its traceback."""
    places = [code.stack(8) for _ in range(3)]
    code.call("void", "PyErr_Fetch", *places)
    code.call("void", "PyErr_NormalizeException", *places)
    kind, error, traceback = (code.load(place, "ptr") for place in places)
    with code.when(~is_null(traceback)):
        code.call("int32", "PyException_SetTraceback", error, traceback)
    code.call("void", "Py_DecRef", _call(listener, places[1]))
    return [kind, error, traceback]


def _retry(code: Module, owner: Register, args: Register, count: Register) -> Register:
    listener, function = (code.load(word(args, number), "ptr") for number in range(2))
    result = Variable(_call(function, word(args, 2)))
    with code.when(is_null(result.value), result):
        for part in _report(code, listener):
            code.call("void", "Py_DecRef", part)
        result.value = _call(function, word(args, 2))
    with code.when(is_null(result.value)):
        code.call("void", "PyErr_Restore", *_report(code, listener))
    return result.value


def retrying() -> Callable[[Callable[[BaseException], None], Callable[[Any], Any], Any], Any]:
    """A builtin of `(listener, function, argument)` that calls the function, and once more if that raises.

    The listener is given each exception, and must be a builtin too. Only the second exception is raised.
    """
    module = Module()
    module.define("retry", _retry, "ptr", "ptr", "ptr", "int64")
    code = jit.MachineCode(module.text, target.host(), effort=0)
    return jit.builtin("retry", code.address("retry"), code)
