"""A call that catches every exception, which no Python function can: a signal handler may run before its `try`."""

from collections.abc import Callable
from typing import Any

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Function, Register, Variable, is_null, routines_text, word

_METH_FASTCALL = 0x80


def _call(function: Register, argument: Register) -> Register:
    """`argument` is where the argument is stored."""
    code = function.code
    return code.call("ptr", "PyObject_VectorcallDict", function, argument, 1, code.constant("null", "ptr"))


def _report(code: Function, listener: Register) -> list[Register]:
    """Gives the pending exception to the listener, and then its class, itself and its traceback, which are owned."""
    places = [code.stack(8) for _ in range(3)]
    code.call("void", "PyErr_Fetch", *places)
    code.call("void", "PyErr_NormalizeException", *places)
    kind, error, traceback = (code.load(place, "ptr") for place in places)
    with code.when(~is_null(traceback)):
        code.call("int32", "PyException_SetTraceback", error, traceback)
    code.call("void", "Py_DecRef", _call(listener, places[1]))
    return [kind, error, traceback]


def _retry(code: Function, owner: Register, args: Register, count: Register) -> Register:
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
    code = jit.MachineCode(routines_text({"retry": (_retry, "ptr", ("ptr", "ptr", "int64"))}), target.host(), effort=0)
    method = jit.Method(b"retry", code.address("retry"), _METH_FASTCALL, None)
    return jit.builtin(method, (jit.untraced(method, code),))
