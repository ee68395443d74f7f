"""Operators, on whatever their operands turn out to be."""

import builtins
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from astjit.ir.graph import Node, Value
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models import dispatch, iteration, tensors
from astjit.runtime.models.containers import SEQUENCES, is_equal
from astjit.runtime.models.dispatch import Action, by_special, call, given, later, model, operate, plain, pure, truth
from astjit.runtime.recording import layouts, lists, scalars
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.operations import Operation, op_named
from astjit.runtime.recording.recorder import Recorder

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor".split()
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
IN_PLACE = {getattr(operator, "i" + name.rstrip("_")): getattr(operator, name) for name in _ARITHMETIC}
_FAMILIES = ((int, float, complex), (set, frozenset), (bytes, bytearray), str, dict, *SEQUENCES)


def _dunder(function: Any, prefix: str = "") -> str:
    return f"__{prefix}{function.__name__.rstrip('_')}__"


@model(*(getattr(operator, name) for name in (*_ARITHMETIC, *_MIRRORED)))
def binary(recorder: Recorder, function: Any, left: Any, right: Any, /) -> Action:
    name = function.__name__
    reflected = f"__{_MIRRORED[name]}__" if name in _MIRRORED else _dunder(function, "r")
    forward, backward = recorder.classes.overload(left, _dunder(function)), recorder.classes.overload(right, reflected)
    if forward or backward:
        return _overloaded(function, left, right, forward, backward, reflected)
    if kinds.is_tensor_or_array(left) or kinds.is_tensor_or_array(right):
        for side in (left, right):
            tensors.require_own(recorder, side, _dunder(function), reflected)
        return operate(op_named(f"operator.{name}"), recorder, function, left, right)
    if name in ("eq", "ne") and not (kinds.is_constant(left) and kinds.is_constant(right)):
        return _equality(recorder, function, left, right)
    if name in ("add", "mul") and (kinds.is_a(left, SEQUENCES) or kinds.is_a(right, SEQUENCES)):
        return _join(recorder, function, left, right)
    if name == "or_" and type(left) is type(right) is dict:
        recorder.outside.expand(left)
        recorder.outside.expand(right)
        return None
    if name in ("eq", "ne") and _is_numeric(left) != _is_numeric(right):
        return None  # a number differs from anything that is none, whatever its value
    return pure(recorder, function, left, right)


def _is_numeric(thing: Any) -> bool:
    return kinds.is_a(thing, int | float | complex | np.generic)


def _overloaded(function: Any, left: Any, right: Any, forward: Any, backward: Any, reflected: str) -> Action:
    """Python's protocol for two operands, of which at least one has its method in Python."""
    is_comparison, is_alike = function.__name__ in _MIRRORED, type(left) is type(right)
    is_subclass = not is_alike and kinds.is_a(right, type(left))
    formats = function is operator.mod and kinds.is_a(left, str | bytes)
    if backward and (is_subclass or (not forward and (formats or _may_accept(left, right)))):
        raise HostWork("AJ203", f"two classes compete for `{function.__name__}`")

    def action() -> Any:
        result = call(forward, left, right) if forward else NotImplemented
        other = kinds.lookup(type(right), reflected)
        if result is NotImplemented and other is not MISSING and (is_comparison or not is_alike):
            result = call(other, right, left) if backward or _may_accept(right, left) else NotImplemented
        if result is not NotImplemented:
            return result
        if function in (operator.eq, operator.ne):
            return call(operator.is_, left, right) == (function is operator.eq)
        raise TypeError(f"unsupported operand types for `{function.__name__}`: {type(left)} and {type(right)}")

    return action


def _may_accept(owner: Any, other: Any) -> bool:
    """Whether the owner's methods, written in C, may answer for an object of the user's class."""
    if kinds.is_tensor_or_array(owner) or kinds.is_a(owner, np.generic):
        return True
    return any(kinds.is_a(owner, family) and kinds.is_a(other, family) for family in _FAMILIES)


def _equality(recorder: Recorder, function: Any, left: Any, right: Any) -> Action:
    wanted = function is operator.eq
    if not wanted and (recorder.classes.overload(left, "__eq__") or recorder.classes.overload(right, "__eq__")):
        return lambda: not truth(call(operator.eq, left, right))
    if all(kinds.is_a(side, list) for side in (left, right)) or all(kinds.is_a(side, tuple) for side in (left, right)):
        recorder.outside.expand(left)
        recorder.outside.expand(right)
        matches = map(is_equal, left, right)
        return lambda: wanted == (len(left) == len(right) and all(matches))
    if any(side is None or type(side).__eq__ is object.__eq__ for side in (left, right)):
        return identity(recorder, function, left, right)
    return pure(recorder, function, left, right)


def _join(recorder: Recorder, function: Any, left: Any, right: Any) -> Action:
    are_lists = function is operator.add and type(left) is type(right) is list
    if are_lists and (lists.followed(recorder, left) or lists.followed(recorder, right)):
        return lambda: call(list.__iadd__, call(list, left), right)
    for side in (left, right):
        if kinds.is_a(side, SEQUENCES):
            recorder.outside.expand(side)
        else:
            plain(recorder, [side])
    if kinds.Size not in (type(left), type(right)) or type(function(left, right)) is not kinds.Size:
        return None
    # Its own methods would copy the numbers, and with that lose those that are symbolic.
    sides = (list(side) if kinds.is_a(side, SEQUENCES) else side for side in (left, right))
    return given(scalars.as_size(function(*sides)))


@model(*IN_PLACE)
def in_place(recorder: Recorder, function: Any, left: Any, right: Any, /) -> Action:
    method = MISSING if kinds.is_constant(left) else recorder.classes.special(left, _dunder(function))
    if method is MISSING:  # as for a tensor, which is rebound
        return binary(recorder, IN_PLACE[function], left, right) or later(function, left, right)
    if kinds.is_array(left):
        return _change_array(recorder, function, left, right)
    if is_python(method):
        return lambda: _or_else(call(method, left, right), IN_PLACE[function], left, right)
    return later(call, method, left, right)


def _or_else(result: Any, function: Any, *operands: Any) -> Any:
    return call(function, *operands) if result is NotImplemented else result


@model(operator.neg, operator.pos, operator.invert, operator.abs, abs)
def unary(recorder: Recorder, function: Any, operand: Any, /) -> Action:
    if kinds.is_tensor_or_array(operand):
        tensors.require_own(recorder, operand, _dunder(function))
        return operate(op_named(f"operator.{function.__name__}"), recorder, function, operand)
    if method := recorder.classes.overload(operand, _dunder(function)):
        return later(call, method, operand)
    return pure(recorder, function, operand)


@model(builtins.pow)
def power(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    is_operator = len(args) == 2 and not kwargs
    return later(call, operator.pow, *args) if is_operator else pure(recorder, function, *args, **kwargs)


@model(operator.is_, operator.is_not)
def identity(recorder: Recorder, function: Any, left: Any, right: Any, /) -> Action:
    if type(left) is not type(right):
        return None
    if kinds.is_number(left) and (recorder.values.get(left) or recorder.values.get(right)) and left is not right:
        plain(recorder, [left, right])  # a symbolic number is a copy; the original may have been shared
        return given((left == right) == (function is operator.is_))
    recorder.lineage.claim(recorder.values.get(left), recorder.values.get(right))
    if left is not right:
        recorder.outside.guard_distinct([left, right])
    elif entry := recorder.outside.entry(left):
        for slot in entry.twins:
            recorder.guards.test_identity(slot, entry.slot)
    return None


@model(operator.truth, bool)
def true(recorder: Recorder, function: Any, thing: Any = False, /) -> Action:
    if kinds.is_tensor_or_array(thing):
        return tensors.convert(recorder, bool, thing)
    if method := recorder.classes.overload(thing, "__bool__"):
        return by_special(bool, method, thing)
    if method := recorder.classes.overload(thing, "__len__"):
        return lambda: truth(call(len, thing))
    if kinds.is_constant(thing):
        return pure(recorder, bool, thing)
    if id(thing) in recorder.gathering.lists:  # which is never empty
        return None
    if kinds.is_a(thing, kinds.CONTAINERS):
        recorder.outside.read_length(thing, only_emptiness=True)
        return None
    may_be_false = hasattr(type(thing), "__bool__") or hasattr(type(thing), "__len__")
    if may_be_false and recorder.outside.entry(thing) and not kinds.is_a(thing, tuple):
        raise HostWork("AJ203", f"the truth of a `{type(thing).__name__}` cannot be guarded")
    return None


@model(operator.not_)
def false(recorder: Recorder, _: Any, thing: Any, /) -> Action:
    return lambda: not truth(thing)


@model(operator.getitem, operator.setitem, operator.delitem)
def subscript(recorder: Recorder, function: Any, owner: Any, /, *args: Any) -> Action:
    if kinds.is_array(owner) and function is operator.setitem and not recorder.folds_arrays:
        return _change_array(recorder, function, owner, *args)
    if kinds.is_tensor_or_array(owner):
        tensors.require_own(recorder, owner, _dunder(function))
        return operate(op_named(f"operator.{function.__name__}"), recorder, function, owner, *args)
    if kinds.is_a(owner, type) and type(kinds.lookup(owner, "__class_getitem__")) is classmethod:
        raise HostWork("AJ203", f"`{owner.__name__}[...]` is not modelled")
    if kinds.is_constant(owner) and not recorder.classes.overload(owner, _dunder(function)):
        return pure(recorder, function, owner, *args)
    method = recorder.classes.special(owner, _dunder(function))
    return None if method is MISSING else later(call, method, owner, *args)


@model(len)
def length(recorder: Recorder, function: Any, thing: Any, /) -> Action:
    if kinds.is_tensor_or_array(thing):
        return tensors.length(recorder, thing)
    if kinds.is_constant(thing) and not recorder.classes.overload(thing, "__len__"):
        return pure(recorder, function, thing)
    method = recorder.classes.special(thing, "__len__")
    if is_python(method):
        return by_special(len, method, thing)
    is_view = type(thing).__name__.startswith(("dict_", "odict_")) and not recorder.outside.entry(thing)
    return None if method is MISSING or is_view else later(call, method, thing)


@model(operator.contains)
def contains(recorder: Recorder, function: Any, container: Any, member: Any, /) -> Action:
    is_overloaded = any(recorder.classes.overload(container, name) for name in ("__contains__", "__iter__"))
    if (kinds.is_constant(container) and not is_overloaded) or kinds.is_tensor_or_array(container):
        return pure(recorder, function, container, member)
    if type(container).__name__ in ("dict_keys", "odict_keys") and not recorder.outside.entry(container):
        iteration.key(recorder, member)
        return None
    if (method := recorder.classes.special(container, "__contains__")) is not MISSING:
        return lambda: truth(call(method, container, member))
    return lambda: any(is_equal(item, member) for item in iteration.iterable(container))


@dataclass(eq=False, slots=True)
class Tested:
    """A value whose truth Python is about to ask for, in `and`, `or`, a chain of comparisons or a sort."""

    value: Any

    def __bool__(self) -> bool:
        return bool(truth(self.value))


@dataclass(eq=False, slots=True)
class Link:
    """A value that Python is about to compare with another."""

    value: Any

    def __contains__(self, member: "Link") -> bool:
        return bool(call(operator.contains, self.value, member.value))


def _comparison(function: Any) -> Any:
    return lambda left, right: Tested(call(function, left.value, right.value))


for _name in _MIRRORED:
    setattr(Link, f"__{_name}__", _comparison(getattr(operator, _name)))


def _change_array(recorder: Recorder, function: Any, array: Any, /, *args: Any) -> Action:
    """The model of `array[index] = x` and of `array += x`. The graph gets a call that does the same to a copy."""
    arrays = recorder.arrays
    scalars.require_quiet_underflow(recorder)
    memory = arrays.memory_to_write(array)
    node = Operation(recorder, op_named(f"changed.{function.__name__}"), function, (array, *args), {}).node
    if node.op == "changed.setitem" and isinstance(node.args[2], Value):
        source = arrays.subscripts.get(node.args[2])
        if source and source[0] is memory and memory.owner() is array and kinds.same(source[1], node.args[1]):
            return lambda: function(array, *args)  # the end of `array[index] += x`, which stores what is there

    def add(op: str, operands: tuple[Any, ...], like: Value) -> Value:
        value: Value = recorder.add(Node(op, operands, {}, Value(like.type))).result
        value.is_strided = like.is_strided or not layouts.is_contiguous(memory.owner())
        recorder.lineage.note_derived(value, [like])
        return value

    def finish(result: Any) -> Any:
        recorder.changes.note()
        before, owner = node.args[0], memory.owner()
        after = add(node.op, node.args, before)
        if owner is array:
            arrays.rebind(memory, after)
            return result
        whole, index = recorder.value_of(owner), arrays.subscripts[before][1]
        whole = add("changed.setitem", (whole, index, after), whole)
        arrays.rebind(memory, whole)
        view = add("operator.getitem", (whole, index), before)
        recorder.values.bind(array, view)
        arrays.note_view(array, view, {memory}, index)
        return result

    return dispatch.then(recorder, lambda: function(array, *args), finish)
