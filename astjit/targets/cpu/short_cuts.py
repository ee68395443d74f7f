"""Native fronts for the hooks of eager statements, which answer the usual cases without starting a Python frame.

NumPy code may meet a hook at every call and subscript, and nearly always the hook gives back what it was given.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from astjit import worker
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.objects import class_of, item, keywords_of, length
from astjit.targets.cpu.llvm.registers import Register, is_null, required, word

Hook = Callable[[Any], Any]

_METH_O = 8
_METH_FASTCALL_KEYWORDS = 0x82
_COPIED = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__")  # from a function to its twin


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
    codes: dict[int, Answer] | None = None,
) -> Hook:
    """A function that is equal to `hook`, provided that the hook does this whenever the set `unless` is empty.

    It gives back an instance of exactly one of the `classes`, and a builtin method of exactly one of the `owners`. For
    a function whose id is in `answers` it gives that answer, bound if the function was. For one without attributes,
    the id of whose code is in `codes`, it gives a twin with that answer for its code. The set and the dicts may go on
    changing.
    """
    if not (code := _load()):
        return hook
    tables = ({} if table is None else table for table in (answers, codes))
    owned = hook, unless, tuple(classes), tuple(owners), *tables
    kinds = BuiltinFunctionType, MethodType, FunctionType
    return jit.builtin(hook.__name__, code.address("front"), code, *owned, *kinds, _COPIED, flags=_METH_O)


def with_bypass(
    wrapper: Callable[..., Any], function: Callable[..., Any], most_positional: int, most_keywords: int
) -> Callable[..., Any]:
    """A function that is equal to `wrapper`, provided that it only passes on so few arguments with no array."""
    if not (code := _load()):
        return wrapper
    owned = wrapper, function, most_positional, most_keywords, np.ndarray, list, tuple, ()
    return jit.builtin(wrapper.__name__, code.address("bypass"), code, *owned, flags=_METH_FASTCALL_KEYWORDS)


def _give_if_among(thing: Register, cls: Register, classes: Register) -> None:
    """Classes are compared by identity, since hashing one may run its metaclass's code."""
    code = thing.code
    for position in code.loop(0, length(classes)):
        with code.when(item(classes, position).compare("eq", cls)):
            code.ret(_new_reference(thing))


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


def _new_reference(thing: Register) -> Register:
    thing.code.call("void", "Py_IncRef", thing)
    return thing


def _has_no_attributes(function: Register) -> Register:
    code = function.code
    attributes = required(code.call("ptr", "PyObject_GenericGetDict", function, code.null))
    count = code.call("int64", "PyDict_Size", attributes)
    code.call("void", "Py_DecRef", attributes)
    return count.compare("eq", 0)


def _answer(answers: Register, subject: Register, use: Callable[[Register], Register] = _new_reference) -> None:
    """If the subject has an answer that holds, return the new reference that `use` makes of its value."""
    code = subject.code
    key = required(code.call("ptr", "PyLong_FromVoidPtr", subject))
    answer = code.call("ptr", "PyDict_GetItem", answers, key)
    code.call("void", "Py_DecRef", key)
    with code.when(~is_null(answer)):
        code.call("void", "Py_IncRef", answer)  # reading an attribute may start a collection, and so another thread
        with code.when(code.call("int64", "use", answer) > 0):
            value = use(item(answer, 0))
            code.call("void", "Py_DecRef", answer)
            code.ret(value)
        code.call("void", "Py_DecRef", answer)
        code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")))


def _write_twin(code: Module, function: Register, new_code: Register, copied: Register) -> Register:
    with code.when(code.call("ptr", "PyFunction_GetCode", function).compare("eq", new_code)):
        code.ret(_new_reference(function))
    twin = required(code.call("ptr", "PyFunction_New", new_code, code.call("ptr", "PyFunction_GetGlobals", function)))
    with code.when(~is_null(closure := code.call("ptr", "PyFunction_GetClosure", function))):
        code.call("int32", "PyFunction_SetClosure", twin, closure)
    for position in code.loop(0, length(copied)):
        value = required(code.call("ptr", "PyObject_GetAttr", function, name := item(copied, position)))
        status = code.call("int32", "PyObject_SetAttr", twin, name, value)
        code.call("void", "Py_DecRef", value)
        code.exit_if(status < 0)
    return twin


def _write_may_bypass(code: Module, owned: Register, arguments: Register, count: Register, names: Register) -> Register:
    """Gives 1 if the arguments are few enough and hold no array, and else 0. Nested lists are not searched."""
    most_positional, most_keywords = (code.call("int64", "PyLong_AsSsize_t", item(owned, at)) for at in (2, 3))
    array, lists, tuples, no_names = (item(owned, position) for position in range(4, 8))
    keywords = length(is_null(names).select(no_names, names))
    code.exit_if((count > most_positional) | (keywords > most_keywords))
    for position in code.loop(0, count + keywords):
        argument = code.load(code.advance(arguments, "ptr", position), "ptr")
        code.exit_if(class_of(argument).compare("eq", array))
        for sequence, api in ((lists, "PyList_GetItem"), (tuples, "PyTuple_GetItem")):
            with code.when(class_of(argument).compare("eq", sequence)):
                for index in code.loop(0, length(argument)):
                    cls = class_of(code.call("ptr", api, argument, index))
                    code.exit_if(cls.compare("eq", array) | cls.compare("eq", lists) | cls.compare("eq", tuples))
    return code.constant(1)


def _write_bypass(code: Module, owned: Register, arguments: Register, count: Register, names: Register) -> Register:
    chosen = item(owned, code.call("int64", "may_bypass", owned, arguments, count, names))
    if sys.version_info >= (3, 11):  # before which it is only in the headers
        return code.call("ptr", "PyObject_Vectorcall", chosen, arguments, count, names)
    keywords = keywords_of(word(arguments, count), names)
    result = code.call("ptr", "PyObject_VectorcallDict", chosen, arguments, count, keywords)
    code.call("void", "Py_DecRef", keywords)
    return result


def _write_front(code: Module, owned: Register, thing: Register) -> Register:
    hook, unless, classes, owners, answers, codes, builtin, method, function, copied = (
        item(owned, position) for position in range(10)
    )
    with code.when(code.call("int64", "PySet_Size", unless).compare("eq", 0)):
        _give_if_among(thing, class_of(thing), classes)
        with code.when(class_of(thing).compare("eq", builtin)):
            owner = code.call("ptr", "PyCFunction_GetSelf", thing)
            with code.when(~is_null(owner)):
                _give_if_among(thing, class_of(owner), owners)
        with code.when(class_of(thing).compare("eq", method)):
            unbound, owner = (code.call("ptr", f"PyMethod_{part}", thing) for part in ("Function", "Self"))
            _answer(answers, unbound, lambda value: code.call("ptr", "PyMethod_New", value, owner))
        _answer(answers, thing)
        with code.when(class_of(thing).compare("eq", function)), code.when(_has_no_attributes(thing)):
            original = code.call("ptr", "PyFunction_GetCode", thing)
            _answer(codes, original, lambda new_code: code.call("ptr", "twin", thing, new_code, copied))
    code.store(vector := code.stack(8), thing)
    return code.call("ptr", "PyObject_VectorcallDict", hook, vector, 1, code.null)


@worker.once
def _load() -> jit.MachineCode | None:
    """None where there can be no machine code."""
    if os.name != "posix":
        return None
    module = Module()
    module.define("use", _write_use, "int64", "ptr")
    module.define("twin", _write_twin, "ptr", "ptr", "ptr", "ptr")
    module.define("may_bypass", _write_may_bypass, "int64", "ptr", "ptr", "int64", "ptr")
    module.define("bypass", _write_bypass, "ptr", "ptr", "ptr", "int64", "ptr")
    module.define("front", _write_front, "ptr", "ptr", "ptr")
    try:
        return jit.MachineCode(module.text)
    except Exception:  # the hooks work without it, and the first graph that meets this fault reports it
        return None
