"""Numbers that are values of the graph.

A symbolic number is a real `int` or `float`, known by its identity, so the user's code cannot tell it from any other.
Arithmetic on it becomes a node; any use that is not modelled *pins* it, and the graph exits if it is ever different.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import _core

from astjit.bridge.callees import name_of, read_item
from astjit.ir.graph import Node, Value
from astjit.ir.primitives import ARITHMETIC, SCALAR_CALL
from astjit.runtime import kinds
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.values import type_of

_NAMED = {function: name for name, function in ARITHMETIC.items()}

_quiet_settings: Any = None


def operand(recorder: Recorder, number: Any) -> Any:
    """The Value that a number stands for, or the number if it is constant on this path."""
    value = recorder.values.get(number)
    if value is None or value in recorder.trace.known:
        return int(number) if type(number) is kinds.TensorSize else number
    return value


def is_symbolic(recorder: Recorder, thing: Any) -> bool:
    return kinds.is_number(thing) and isinstance(operand(recorder, thing), Value)


def pin(recorder: Recorder, number: Any) -> None:
    """Make a symbolic number a constant on this path."""
    if not is_symbolic(recorder, number):
        return
    value = operand(recorder, number)
    if sites := recorder.lineage.sites_of(value):
        recorder.unroll(sites)  # the program needs as a constant what a loop or a join carries
    if not isinstance(number, int | np.integer) and (number == 0 or number != number):  # `==` misjudges -0.0 and NaN
        recorder.expect(node(recorder, SCALAR_CALL, (value, number), True, kinds.same), True)
    else:
        recorder.expect(value, type_of(number).kind(number))  # type: ignore[union-attr]


def node(recorder: Recorder, op: str, operands: Sequence[Any], result: Any, function: Any = None) -> Value:
    """Add a node that gave this number. Only a `SCALAR_CALL` needs its function."""
    callee = name_of(function, op) if op == SCALAR_CALL else ""
    made = recorder.add(Node(op, tuple(operands), {}, Value(type_of(result), result), callee))
    recorder.lineage.note_derived(made.result, made.operands, reads_data=op == "item")
    return made.result


def deliver(recorder: Recorder, value: Value, result: Any) -> Any:
    """Hand a computed scalar to the user's code: as a number that is followed, or a constant that is checked."""
    if not kinds.is_number(result):
        return recorder.decide(value, result)
    copy = kinds.distinct_copy(result)
    if copy is result and type(result) is not kinds.TensorSize:
        raise HostWork("AJ207", "this Python shares its small numbers, so none can be followed")
    recorder.values.bind(copy, value)
    return copy


def applied(recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any:
    """Record that a pure function of numbers gave `result`."""
    if function is operator.pow:
        _keep_power_real(recorder, *args)
    operands = [operand(recorder, argument) for argument in args]
    if not any(isinstance(item, Value) for item in operands):
        # It may be a pinned operand, handed back; as a constant it must not be taken for that.
        return kinds.distinct_copy(result) if recorder.values.get(result) else result
    if not (kinds.is_number(result) or type(result).__name__ == "bool"):
        for argument in args:
            pin(recorder, argument)
        return result
    is_python = all(type(item) in (int, float, bool, kinds.TensorSize) for item in (*args, result))
    if not is_python:
        require_quiet_underflow(recorder)
    is_named = is_python and function in _NAMED and len(args) <= 2
    op = f"scalar.{_NAMED[function]}" if is_named else SCALAR_CALL
    return deliver(recorder, node(recorder, op, operands, result, function), result)


def require_quiet_underflow(recorder: Recorder) -> None:
    """Guard that NumPy ignores underflow, which neither a kernel nor a replay reports."""
    if not _ignores_underflow():
        raise HostWork("AJ201", "NumPy is set to report underflow, so its calls run on the host")
    recorder.guard_query("NumPy's handling of underflow", _ignores_underflow)


def _ignores_underflow() -> bool:
    """NumPy keeps its settings in an immutable object, which is much quicker to compare than to read."""
    global _quiet_settings
    if (settings := _core.umath._extobj_contextvar.get()) is not _quiet_settings:
        if np.geterr()["under"] != "ignore":
            return False
        _quiet_settings = settings
    return True


def _keep_power_real(recorder: Recorder, base: Any, exponent: Any) -> None:
    """Guard the signs of a power's operands, on which its class depends."""
    if isinstance(base, int) and isinstance(exponent, int):
        applied(recorder, operator.ge, (exponent, 0), exponent >= 0)
    elif not isinstance(exponent, int):
        applied(recorder, operator.ge, (base, 0), base >= 0)


def is_free_index(recorder: Recorder, index: Any) -> bool:
    """Whether it is symbolic, and no loop's counter: such a loop does better unrolled."""
    is_int = type(index) is int and is_symbolic(recorder, index)
    return is_int and not recorder.lineage.sites_of(operand(recorder, index))


def looked_up(recorder: Recorder, table: tuple[Any, ...], index: int, item: Any) -> Any:
    """Record that a constant table holds `item` at a symbolic index."""
    value = node(recorder, SCALAR_CALL, (table, operand(recorder, index)), item, operator.getitem)
    return deliver(recorder, value, item)


def size(recorder: Recorder, tensor: Any, axis: int) -> int:
    """The length of an axis, which is symbolic if it varies."""
    value, length = recorder.value_of(tensor), tensor.shape[axis]
    if isinstance(value.tensor.shape[axis], int):
        return length
    return deliver(recorder, node(recorder, "size", (value, axis), length), length)


def shape(recorder: Recorder, tensor: Any) -> Any:
    sizes = [size(recorder, tensor, axis) for axis in range(len(recorder.value_of(tensor).tensor.shape))]
    return tuple(sizes) if kinds.is_array(tensor) else as_size(sizes)


def as_size(sizes: Sequence[int]) -> Any:
    """A shape, of Paddle's class for it, that holds these very objects."""
    result = kinds.Shape([])
    list.extend(result, sizes)
    return result


def product(recorder: Recorder, numbers: Sequence[Any]) -> Any:
    total = 1
    for number in numbers:
        total = applied(recorder, operator.mul, (total, number), total * number)
    return total


def item(recorder: Recorder, tensor: Any) -> Value:
    """The one element of a tensor or an array."""
    count = product(recorder, shape(recorder, tensor))
    applied(recorder, operator.eq, (count, 1), count == 1)
    value = recorder.value_of(tensor)
    if isinstance(element := read_item(tensor), complex):
        raise HostWork("AJ205", "Python reads a complex number from a tensor")
    return node(recorder, "item", (value,), element)
