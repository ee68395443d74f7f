"""One native loop that runs any table of `checks`.

Common loads and tests have short cuts in machine code. Whatever a short cut is unsure of goes to the row's function.

Most rows ask a dict for a name. Such a row remembers its answer with the dict's version, which no other state of any
dict has. After a large model has run, the tables of its dicts are in no cache, and so they need not be read.
"""

import operator
import os
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from astjit import worker
from astjit.bridge import paddle_layout, paddle_setup
from astjit.targets import checks
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.objects import class_of, item, items
from astjit.targets.cpu.llvm.registers import Index, Register, is_null, required

Checker = Callable[..., Sequence[Any] | None]

_METH_VARARGS = 1
_EQUAL = 2  # for `PyObject_RichCompareBool`
_TEST = -1  # in place of the position that a row loads to
_BANK_BITS = 2
_ROW_BYTES = 16  # in the table, and of what a row remembers
_TRUSTS_VERSIONS = sys.version_info < (3, 13)  # which may store an attribute and leave the version of `__dict__` alone
_OBJECTS = {"none": None, "dict": dict, "ordered": OrderedDict, "tensor": paddle.Tensor}


def compile_checker(rows: Sequence[checks.Row], constants: Sequence[Any]) -> Checker:
    """A function that runs the rows on its arguments. It gives the loaded values, or None if a test fails.

    What a row raises comes out as it is, for the caller to tell a missing value from a signal handler's exception.
    """
    if os.name != "posix":
        return partial(_interpret, rows, constants)
    code, address, opcodes = _load()
    table, places, loaded = array("i"), array("i"), 0
    for call, is_test in rows:
        function, (bank, last) = constants[call[0][1]], call[-1]
        if _TRUSTS_VERSIONS and bank == checks.CONSTANTS and type(constants[last]) is str and len(call) == 3:
            function = _BY_NAME.get((id(function), is_test), function)
        opcode = opcodes.get((id(function), len(call) - 1, is_test), 0)
        table.extend((opcode, _TEST if is_test else loaded, len(places), len(call)))
        places.extend([position << _BANK_BITS | bank for bank, position in call])
        loaded += not is_test
    owned = table.tobytes(), places.tobytes(), tuple(constants), loaded, bytearray(_ROW_BYTES * len(rows))
    return jit.builtin("check", address, code, *owned, flags=_METH_VARARGS)


def _interpret(rows: Sequence[checks.Row], constants: Sequence[Any], *arguments: Any) -> list[Any] | None:
    loaded: list[Any] = []
    return None if next(checks.failures(rows, (arguments, loaded, constants)), None) else loaded


def _object(code: Module, name: str) -> Register:
    return code.constant(f"@checker_{name}", "ptr")


def _word(words: Register, position: Index, dtype: str = "ptr") -> Register:
    return words.code.load(words.code.advance(words, dtype, position), dtype)


def _require(condition: Register) -> None:
    """Go on with the short cut if the condition holds, and otherwise call the row's function."""
    onward = condition.code.new_name("sure")
    condition.code.branch(condition, onward, "call")
    condition.code.label(onward)


def _require_instance(thing: Register, cls: str) -> None:
    _require(thing.code.call("int32", "PyType_IsSubtype", class_of(thing), _object(thing.code, cls)) > 0)


def _identical(code: Module, first: Register, second: Register) -> None:
    _require(first.compare("eq", second))


def _has_class(code: Module, value: Register, cls: Register) -> None:
    _identical(code, class_of(value), cls)


def _equals(code: Module, value: Register, expected: Register) -> None:
    _has_class(code, value, class_of(expected))
    equality = code.call("int32", "PyObject_RichCompareBool", value, expected, code.constant(_EQUAL, "int32"))
    code.exit_if(equality < 0)
    _require(equality > 0)


def _lacks(code: Module, mapping: Register, key: Register) -> None:
    _require_instance(mapping, "dict")
    code.exit_if(code.call("int32", "PyDict_Contains", mapping, key).compare("ne", 0))


def _version(mapping: Register) -> Register:
    return mapping.code.load(mapping.code.advance(mapping, "int8", paddle_setup.DICT_VERSION), "int64")


def _lacks_name(code: Module, memo: Register, mapping: Register, name: Register) -> None:
    _require_instance(mapping, "dict")
    with code.when((version := _version(mapping)).compare("ne", _word(memo, 0, "int64"))):
        _lacks(code, mapping, name)
        code.store(memo, version)


def _item_named(code: Module, memo: Register, mapping: Register, name: Register) -> Register:
    """The memo only borrows the item, which the dict holds for as long as it has that version."""
    cls = class_of(mapping)
    _require(cls.compare("eq", _object(code, "dict")) | cls.compare("eq", _object(code, "ordered")))
    with code.when((version := _version(mapping)).compare("ne", _word(memo, 0, "int64"))):
        found = code.call("ptr", "PyDict_GetItemWithError", mapping, name)
        code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")))
        _require(~is_null(found))
        code.store(memo, version)
        code.store(code.advance(memo, "ptr", 1), found)
    code.call("void", "Py_IncRef", found := _word(memo, 1))
    return found


def _has_length(code: Module, container: Register, length: Register) -> None:
    expected = code.call("int64", "PyLong_AsSsize_t", length)
    code.exit_if(code.call("int64", "PyObject_Size", container).compare("ne", expected))


def _is_current(code: Module, setup: Register) -> None:
    watch, count = _object(code, "watch"), paddle_setup.WORDS
    _identical(code, _word(watch, 0), setup)
    for at in code.loop(1, count + 1):
        _identical(code, code.load(_word(watch, at), "int64"), _word(watch, at + count, "int64"))


def _is_dense(code: Module, thing: Register) -> Register:
    """Require a dense tensor, and give its C++ object."""
    _require_instance(thing, "tensor")
    tensor = code.advance(thing, "int8", paddle_layout.TENSOR_OFFSET)
    _require(code.call("bool", "tensor_defined", tensor))
    _require(code.call("bool", "tensor_is_dense_tensor", tensor))
    return tensor


def _has_dtype(code: Module, thing: Register, number: Register) -> None:
    actual = code.call("int32", "tensor_dtype", _is_dense(code, thing))
    _identical(code, actual.convert("sext", "int64"), code.call("int64", "PyLong_AsSsize_t", number))


def _has_shape(code: Module, thing: Register, pattern: Register) -> None:
    sizes = code.call("ptr", "tensor_dims", _is_dense(code, thing))
    rank = code.load(code.advance(sizes, "int8", paddle_layout.RANK_OFFSET), "int32").convert("sext", "int64")
    _identical(code, rank, code.call("int64", "PyTuple_Size", pattern))
    for axis in code.loop(0, rank):
        size = _word(sizes, axis, "int64")
        wanted = code.call("int64", "PyLong_AsSsize_t", item(pattern, axis))
        _require(wanted.compare("eq", checks.ANY_SIZE).select(size > 0, size.compare("eq", wanted)))


def _all_have(code: Module, things: Register, name: Register, expected: Register) -> None:
    for at in code.loop(0, code.call("int64", "PyTuple_Size", things)):
        found = required(code.call("ptr", "PyObject_GetAttr", item(things, at), name))
        is_alike = class_of(found).compare("eq", class_of(expected))
        equality = code.call("int32", "PyObject_RichCompareBool", found, expected, code.constant(_EQUAL, "int32"))
        code.call("void", "Py_DecRef", found)
        code.exit_if(equality < 0)
        _require(is_alike & (equality > 0))


def _all_have_shape(code: Module, things: Register, cls: Register, pattern: Register) -> None:
    for at in code.loop(0, code.call("int64", "PyTuple_Size", things)):
        _has_class(code, thing := item(things, at), cls)
        _has_shape(code, thing, pattern)


_LOADS = {operator.getitem: "PyObject_GetItem", getattr: "PyObject_GetAttr"}
_BY_NAME = {(id(operator.getitem), False): _item_named, (id(checks.lacks), True): _lacks_name}
_TESTS: dict[Any, Callable[..., Any]] = {
    operator.is_: _identical,
    checks.has_class: _has_class,
    checks.equals: _equals,
    checks.lacks: _lacks,
    checks.has_length: _has_length,
    checks.all_have: _all_have,
    paddle_setup.is_current: _is_current,
}
_TESTS_OF_TENSORS: dict[Any, Callable[..., Any]] = {
    checks.is_dense: _is_dense,
    checks.has_dtype: _has_dtype,
    checks.has_shape: _has_shape,
    checks.all_have_shape: _all_have_shape,
}


class _Loop:
    """Writes the body of `check(owned, arguments)`, where `owned` is what `compile_checker` packs."""

    def __init__(self, owned: Register, arguments: Register, tests: dict[Any, Callable[..., Any]]) -> None:
        self.code = code = owned.code
        self.opcodes: dict[tuple[int, int, bool], int] = {}  # by a function's id, its arity, and whether it is a test
        table, places, constants, count, memos = (item(owned, part) for part in range(5))
        self.places = code.call("ptr", "PyBytes_AsString", places)
        # A tuple owns what is loaded, and may be released half filled.
        loaded = required(code.call("ptr", "PyTuple_New", code.call("int64", "PyLong_AsSsize_t", count)))
        self.banks = code.stack(8 * 3)
        for number, bank in enumerate((arguments, loaded, constants)):
            code.store(code.advance(self.banks, "ptr", number), items(bank))

        rows, memos = code.call("ptr", "PyBytes_AsString", table), code.call("ptr", "PyByteArray_AsString", memos)
        for offset in code.loop(0, code.call("int64", "PyBytes_Size", table), _ROW_BYTES):
            row, self.memo = (code.advance(start, "int8", offset) for start in (rows, memos))
            opcode, target, self.start, length = (_word(row, n, "int32").convert("sext", "int64") for n in range(4))
            self.target = code.advance(items(loaded), "ptr", target)
            is_test = target.compare("eq", _TEST)
            numbers = range(1, 1 + len(_LOADS) + len(_BY_NAME) + len(tests))
            code.write(f"switch {opcode}, label %call [{' '.join(f'i64 {n}, label %case{n}' for n in numbers)}]")
            self._write_short_cuts(tests)
            self._write_call(length, is_test)
            code.label("next")
        code.ret(loaded)
        code.label("exit")
        code.call("void", "Py_DecRef", loaded)
        with code.when(is_null(code.call("ptr", "PyErr_Occurred"))):
            code.call("void", "Py_IncRef", _object(code, "none"))
            code.ret(_object(code, "none"))

    def _operand(self, number: Index) -> Register:
        place = _word(self.places, self.start + number, "int32").convert("sext", "int64")
        return _word(_word(self.banks, place & (1 << _BANK_BITS) - 1), place.apply("lshr", _BANK_BITS))

    def _case(self, function: Any, arity: int, is_test: bool) -> list[Register]:
        self.opcodes[id(function), arity, is_test] = opcode = len(self.opcodes) + 1
        self.code.label(f"case{opcode}")
        return [self._operand(1 + number) for number in range(arity)]

    def _write_short_cuts(self, tests: dict[Any, Callable[..., Any]]) -> None:
        code = self.code
        for function, name in _LOADS.items():
            code.store(self.target, required(code.call("ptr", name, *self._case(function, 2, is_test=False))))
            code.jump("next")
        code.store(self.target, _item_named(code, self.memo, *self._case(_item_named, 2, is_test=False)))
        code.jump("next")
        _lacks_name(code, self.memo, *self._case(_lacks_name, 2, is_test=True))
        code.jump("next")
        for function, write in tests.items():
            write(code, *self._case(function, write.__code__.co_argcount - 1, is_test=True))
            code.jump("next")

    def _write_call(self, length: Register, is_test: Register) -> None:
        code = self.code
        code.label("call")
        operands = required(code.call("ptr", "PyTuple_New", length - 1))
        for number in code.loop(1, length):
            code.call("void", "Py_IncRef", operand := self._operand(number))
            code.store(code.advance(items(operands), "ptr", number - 1), operand)
        result = code.call("ptr", "PyObject_CallObject", self._operand(0), operands)
        code.call("void", "Py_DecRef", operands)
        code.exit_if(is_null(result))
        with code.when(~is_test):
            code.store(self.target, result)
        with code.when(is_test):
            truth = code.call("int32", "PyObject_IsTrue", result)
            code.call("void", "Py_DecRef", result)
            code.exit_if(truth < 1)
        code.jump("next")


@worker.once
def _load() -> tuple[jit.MachineCode, int, dict[tuple[int, int, bool], int]]:
    accessors = paddle_layout.accessors()
    for name, address in accessors.items():
        jit.define_symbol(f"tensor_{name}", address)
    for name, thing in _OBJECTS.items():
        jit.define_symbol(f"checker_{name}", id(thing))
    jit.define_symbol("checker_watch", paddle_setup.WATCH.buffer_info()[0])
    module = Module(*(f"@checker_{name} = external global i8" for name in (*_OBJECTS, "watch")))
    with module.function("check", "ptr", "ptr", "ptr") as (owned, arguments):
        loop = _Loop(owned, arguments, _TESTS | _TESTS_OF_TENSORS if accessors else _TESTS)
    code = jit.MachineCode(module.text)
    return code, code.address("check"), loop.opcodes
