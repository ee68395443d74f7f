"""`array += x` and `array[index] = x`. The graph gets a call that does the same to a copy."""

import functools
from collections.abc import Callable
from typing import Any

from astjit.ir.graph import Node, Value
from astjit.runtime import kinds
from astjit.runtime.models.dispatch import Action, then
from astjit.runtime.recording import layouts, scalars
from astjit.runtime.recording.operations import Operation, op_named
from astjit.runtime.recording.recorder import Recorder


def change(recorder: Recorder, function: Callable[..., Any], array: Any, /, *args: Any) -> Action:
    """The model of `operator.setitem`, or of an operator in place, on an array."""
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

    return then(recorder, functools.partial(function, array, *args), finish)
