"""Native fronts for the hooks of eager statements, which answer the usual cases without starting a Python frame.

NumPy code may meet a hook at every call and subscript, and nearly always the hook gives back what it was given.
"""

import os
from collections.abc import Callable, Collection, Iterator
from itertools import repeat
from types import BuiltinFunctionType, MethodType
from typing import Any, NamedTuple

from astjit import worker
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.objects import class_of, item, length
from astjit.targets.cpu.llvm.registers import Register, is_null, required

Hook = Callable[[Any], Any]

_METH_O = 8


class Answer(NamedTuple):
    """What a hook has given for a function, and when it would give the same again."""

    value: Any
    conditions: tuple[tuple[Any, str, Any], ...] = ()  # each an owner, its attribute, and the very object that it holds
    uses: Iterator[Any] = repeat(True)  # each use takes an item


def with_short_cuts(
    hook: Hook,
    unless: set[Any],
    classes: Collection[type],
    owners: Collection[type] = (),
    answers: dict[int, Answer] | None = None,
) -> Hook:
    """A function that is equal to `hook`, provided that the hook does this whenever the set `unless` is empty.

    It gives back an instance of exactly one of the `classes`, and a builtin method of exactly one of the `owners`. For
    a function whose id is in `answers` it gives that answer, bound if the function was. The set and the dict may
    go on changing.
    """
    if not (loaded := _load()):
        return hook
    code, address = loaded
    owned = hook, unless, tuple(classes), tuple(owners), {} if answers is None else answers
    kinds = BuiltinFunctionType, MethodType
    return jit.builtin(hook.__name__, address, code, *owned, *kinds, flags=_METH_O)


def _give(thing: Register) -> None:
    thing.code.call("void", "Py_IncRef", thing)
    thing.code.ret(thing)


def _give_if_among(thing: Register, cls: Register, classes: Register) -> None:
    """Classes are compared by identity, since hashing one may run its metaclass's code."""
    code = thing.code
    for position in code.loop(0, length(classes)):
        with code.when(item(classes, position).compare("eq", cls)):
            _give(thing)


def _write_use(code: Module, answer: Register) -> Register:
    """Gives 1 if the answer holds and has a use left, and else 0."""
    conditions = item(answer, 1)
    for position in code.loop(0, length(conditions)):
        owner, name, expected = (item(item(conditions, position), part) for part in range(3))
        found = required(code.call("ptr", "PyObject_GetAttr", owner, name))
        code.call("void", "Py_DecRef", found)
        code.exit_if(found.compare("ne", expected))
    code.call("void", "Py_DecRef", required(code.call("ptr", "PyIter_Next", item(answer, 2))))
    return code.constant(1)


def _answer(answers: Register, function: Register, bound_to: Register | None = None) -> None:
    """Return the function's answer, if it has one that holds."""
    code = function.code
    key = required(code.call("ptr", "PyLong_FromVoidPtr", function))
    answer = code.call("ptr", "PyDict_GetItem", answers, key)
    code.call("void", "Py_DecRef", key)
    with code.when(~is_null(answer)):
        code.call("void", "Py_IncRef", answer)  # reading an attribute may start a collection, and so another thread
        with code.when(code.call("int64", "use", answer) > 0):
            if bound_to is None:
                code.call("void", "Py_IncRef", value := item(answer, 0))
            else:
                value = code.call("ptr", "PyMethod_New", item(answer, 0), bound_to)
            code.call("void", "Py_DecRef", answer)
            code.ret(value)
        code.call("void", "Py_DecRef", answer)
        code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")))


def _write_front(code: Module, owned: Register, thing: Register) -> Register:
    hook, unless, classes, owners, answers, builtin, method = (item(owned, position) for position in range(7))
    with code.when(code.call("int64", "PySet_Size", unless).compare("eq", 0)):
        _give_if_among(thing, class_of(thing), classes)
        with code.when(class_of(thing).compare("eq", builtin)):
            owner = code.call("ptr", "PyCFunction_GetSelf", thing)
            with code.when(~is_null(owner)):
                _give_if_among(thing, class_of(owner), owners)
        with code.when(class_of(thing).compare("eq", method)):
            _answer(answers, code.call("ptr", "PyMethod_Function", thing), code.call("ptr", "PyMethod_Self", thing))
        _answer(answers, thing)
    return code.call("ptr", "PyObject_CallOneArg", hook, thing)


@worker.once
def _load() -> tuple[jit.MachineCode, int] | None:
    """The front's code and address, or None where there can be no machine code."""
    if os.name != "posix":
        return None
    module = Module()
    module.define("use", _write_use, "int64", "ptr")
    module.define("front", _write_front, "ptr", "ptr", "ptr")
    try:
        code = jit.MachineCode(module.text)
    except Exception:  # the hooks work without it, and the first graph that meets this fault reports it
        return None
    return code, code.address("front")
