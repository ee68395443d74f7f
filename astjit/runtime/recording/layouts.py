"""How tensors and arrays lie in memory. That decides whether a reshape is a view, and so what a write reaches."""

from typing import Any

from astjit.ir.graph import Node, Value, subscript_items
from astjit.ops.registry import OpDef
from astjit.runtime import kinds
from astjit.runtime.recording.recorder import Recorder


def is_contiguous(thing: Any) -> bool:
    return bool(thing.flags.c_contiguous if kinds.is_array(thing) else thing.is_contiguous())


def may_be_strided(recorder: Recorder, op: OpDef, node: Node, operands: list[Any], result: Any, varies: bool) -> bool:
    """Whether eager's result is not contiguous, at these sizes or at others that the graph serves."""
    if not op.view and (kinds.is_tensor(result) or result.ndim < 2):
        return False
    if not is_contiguous(result):
        return True
    if any(recorder.value_of(operand).is_strided and is_contiguous(operand) for operand in operands):
        return True
    if not varies or not op.view:
        return False
    if op.name == "operator.getitem":
        inner = subscript_items(node.args[1])[1:]
        return any(item != slice(None) if type(item) is slice else type(item) in (int, Value) for item in inner)
    return op.strides == "picked" or (op.strides == "permuted" and min(operands[0].shape, default=2) < 2)


def guard(recorder: Recorder, thing: Any) -> None:
    """Guard the layout of a tensor or an array, if it comes from outside."""
    if (entry := recorder.outside.entry(thing)) is None or recorder.outside.is_replaced(thing):
        return
    guards, slot = recorder.guards, entry.slot
    if not is_contiguous(thing):
        guards.test_same(guards.load(slot.label, _layout, slot), _layout(thing), "the strides of")
    elif kinds.is_array(thing):
        guards.test_same(guards.attribute(guards.attribute(slot, "flags"), "c_contiguous"), True, "the strides of")
    else:
        guards.test_same(guards.load(slot.label, type(thing).is_contiguous, slot), True, "the strides of")


def _layout(thing: Any) -> str:
    """The axes from the innermost outwards, each with its direction and whether it leaves a gap, at any sizes."""
    dense, parts = thing.itemsize if kinds.is_array(thing) else 1, []
    for stride, size, axis in sorted(zip(thing.strides, thing.shape, range(thing.ndim)), key=lambda each: abs(each[0])):
        parts.append(f"{axis}{'-' * (stride < 0)}{'0' * (stride == 0)}{'+' * (abs(stride) != dense)}")
        dense = abs(stride) * size
    return " ".join(parts)
