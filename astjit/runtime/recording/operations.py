"""Recording one call of an operation as a node."""

from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.bridge import paddle_internals, paddle_setup
from astjit.bridge.callees import name_of
from astjit.ir.graph import Node, TensorType, Value, leaves_of, subscript_items, values_in
from astjit.ops import CALLS, effects
from astjit.ops.registry import Kind, OpDef
from astjit.passes.strides import reads_strides
from astjit.runtime import kinds
from astjit.runtime.recording import layouts, lists, retyping, scalars
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.values import type_of


class Operation:
    """One call being recorded. Create it before the call changes its arguments; `finish` adds its node."""

    def __init__(self, recorder: Recorder, op: OpDef, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.recorder = recorder
        self.op = op
        self.tensors: list[Any] = []
        callee = "" if op.python else name_of(function, op.name)
        if whole := op.name in effects.JOINING_LISTS and _list_and_axis(recorder, *args, **kwargs):
            self.node = Node(op.name, whole, {}, callee=callee)
        else:
            self.node = Node(op.name, self._translate(args), self._translate(kwargs), callee=callee)
        self.written = [thing for thing in op.writes(args, kwargs) if thing is not None] if op.writes else []
        self.node.writes = tuple(recorder.value_of(thing) for thing in leaves_of(self.written))
        recorder.lineage.claim(*self.node.writes)
        self._check(kwargs)
        self._guard_layouts()

        operands = self.node.operands
        self.is_sized = op.is_sized(self.node.args, self.node.kwargs, _holds_tensor) and bool(self.tensors)
        self.is_sized |= op.name == "operator.getitem" and _selects_by_value(self.node.args[1])
        self.varies = self.is_sized or any(isinstance(v.type, TensorType) and not v.type.is_static for v in operands)
        # A number that is only an operand of arithmetic decides no size.
        is_arithmetic = op.kind is Kind.OPERATOR and op.name != "operator.getitem"
        self.varies |= not is_arithmetic and any(_may_be_size(op, value) for value in operands)

    def _translate(self, thing: Any) -> Any:
        recorder = self.recorder
        if kinds.is_tensor_or_array(thing):
            self.tensors.append(thing)
            return recorder.value_of(thing)
        if kinds.is_number(thing):
            if self.op.may_do_nothing and self.tensors:
                scalars.pin(recorder, thing)
            return scalars.operand(recorder, thing)
        if type(thing) is range:
            for bound in recorder.made.parts(thing):
                scalars.pin(recorder, bound)
        if kinds.is_constant(thing):
            return thing
        if type(thing) is slice:
            return slice(*map(self._translate, (thing.start, thing.stop, thing.step)))
        if type(thing) in (list, kinds.Size, dict) or kinds.is_a(thing, tuple):
            recorder.outside.expand(thing)
            if type(thing) is dict:
                return {key: self._translate(item) for key, item in thing.items()}
            return (list if isinstance(thing, list) else tuple)(map(self._translate, thing))
        raise HostWork("AJ207", f"a `{kinds.describe(thing)}` is an argument of `{self.op.name}`")

    def _check(self, kwargs: Any) -> None:
        name = self.op.name
        has_array, has_tensor = any(map(kinds.is_array, self.tensors)), any(map(kinds.is_tensor, self.tensors))
        if self.op.kind is Kind.NUMPY:
            if has_tensor:
                raise HostWork("AJ201", f"`{name}` is given a tensor, so it runs on the host")
        elif has_array and (has_tensor or self.op.kind is not Kind.OPERATOR) and not self._converts_array():
            raise HostWork("AJ202", "a NumPy array is an operand of a Paddle operation, so the statement runs eagerly")
        outside = self.recorder.lineage.shares_input(*self.node.writes)
        is_folded = self.recorder.folds_arrays and not outside
        if kwargs.get("out") is not None or (any(map(kinds.is_array, self.written)) and not is_folded):
            raise HostWork("AJ208", f"`{name}` writes into an array or an `out` argument")
        is_value = not self.op.keeps_statistics and name != effects.SET_STOP_GRADIENT  # what it writes, to the graph
        if has_tensor and self.written and is_value and not paddle_setup.current().has_strides:
            raise HostWork("AJ208", "without stride kernels, Paddle decides which tensors a write in place reaches")
        # Running statistics are written behind autograd's back; only the first operand gains a history.
        gains_history = outside and self.written[0] is self.tensors[0] and not self.op.untracked
        if gains_history and paddle_internals.has_grad() and not all(tensor.stop_gradient for tensor in self.tensors):
            raise HostWork("AJ208", "a tensor from outside is changed in place while autograd records it")
        if outside and self.recorder.options.verify:
            self.recorder.outside.keep_originals()

    def _guard_layouts(self) -> None:
        """Guard the operands' strides where they matter: to every call of NumPy, and to a few of Paddle."""
        recorder = self.recorder
        for array in filter(kinds.is_array, self.tensors):
            layouts.guard(recorder, array)
        if reads_strides(self.node) and recorder.lineage.shares_input(self.node.operands[0]):
            base = next(each for each in self.tensors if recorder.value_of(each) is self.node.operands[0])
            if not recorder.outside.entry(base):
                lists.require_contiguous(recorder)
            for tensor in [base] if recorder.outside.entry(base) else list(recorder.outside.inputs.values()):
                if kinds.is_tensor(tensor):
                    layouts.guard(recorder, tensor)

    def _converts_array(self) -> bool:
        if self.recorder.folds_arrays and self.op.kind is Kind.OPERATOR:
            return True
        return self.op.takes_array and len(self.tensors) == 1

    def finish(self, result: Any) -> Any:
        """Add the node, and give what the user's code goes on with: the result, or a copy if that is a number."""
        recorder, node = self.recorder, self.node
        if self.op.kind is Kind.NUMPY or any(map(effects.is_numpy, node.operands)):
            scalars.require_quiet_underflow(recorder)
        if kinds.is_constant(result) and result is not None:
            return self._finish_scalar(result)
        leaves = leaves_of(result)
        if not all(leaf is None or kinds.is_tensor_or_array(leaf) for leaf in leaves):
            raise HostWork("AJ205", f"`{self.op.name}` gives Python values")
        known = [leaf for leaf in leaves if leaf is not None and recorder.values.get(leaf) is not None]
        if known and known[0] is result and not node.writes and not self._may_copy():
            return result
        node.result = self._mirror(result)
        node = recorder.add(node)
        from_data = self.is_sized or any(map(recorder.lineage.is_from_data, node.operands))
        for leaf, value in zip(leaves, leaves_of(node.result)):
            if value is None:
                continue
            value.is_strided |= layouts.may_be_strided(recorder, self.op, node, self.tensors, leaf, self.varies)
            recorder.lineage.note_result(value, self.op, node)
            if from_data and self.varies:
                recorder.lineage.note_derived(value, (), reads_data=True)
            if any(leaf is tensor for tensor in known):
                self._expect_same_shape(leaf, value)
            else:
                recorder.values.bind(leaf, value)
                if kinds.is_array(leaf):
                    recorder.arrays.note(node, leaf, value)
        recorder.lineage.note_writes(node)
        for tensor in leaves_of(self.written):
            self._retype(tensor)
        return result

    def _finish_scalar(self, result: Any) -> Any:
        is_number = kinds.is_number(result) or type(result) is np.bool_
        if not self.node.operands and (not is_number or np.isfinite(result)):
            return result  # NumPy arithmetic on constants, which gave no warning
        if type(result) is bool and self.op.kind is Kind.OPERATOR:
            return result  # a comparison with something that is no number
        if not is_number:
            raise HostWork("AJ205", f"`{self.op.name}` gives a Python value")
        self.node.result = Value(type_of(result), result)
        value = self.recorder.add(self.node).result
        self.recorder.lineage.note_derived(value, self.node.operands, reads_data=bool(self.tensors))
        return scalars.deliver(self.recorder, value, result)

    def _mirror(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            if hasattr(result, "_fields"):  # a named tuple, which may have to be built again
                self.recorder.made.note(result)
            return (list if isinstance(result, list) else tuple)(map(self._mirror, result))
        if result is None or any(result is thing for thing in self.written):
            return None
        return Value(type_of(result, range(len(result.shape)) if self.varies else ()))

    def _may_copy(self) -> bool:
        """Whether a call that gave back its own operand might not on another run."""
        numbers = [thing for thing in self.node.operands if not isinstance(thing.type, TensorType)]
        if numbers and not self.op.view:
            raise HostWork("AJ207", f"`{self.op.name}` does nothing for this value of a changing number")
        if self._is_contiguous_by_chance():
            raise HostWork("AJ207", f"`{self.op.name}` makes a copy only at other sizes")
        return self.varies and self.op.view and not self.op.converts

    def _is_contiguous_by_chance(self) -> bool:
        """Whether the call asks for a layout, which the array may have only at some values of a changing size."""
        node = self.node
        if not kinds.is_array(self.tensors[0]):
            return False
        asks = node.op == "numpy.ascontiguousarray" or "order" in node.kwargs or len(node.args) > 2
        value = self.recorder.value_of(self.tensors[0])
        sizes = zip(value.tensor.shape, self.tensors[0].shape)
        return asks and (value.is_strided or any(length == 1 and not isinstance(size, int) for size, length in sizes))

    def _expect_same_shape(self, tensor: Any, result: Value) -> None:
        recorder = self.recorder
        for axis in range(len(tensor.shape)) if self.varies else ():
            old = scalars.operand(recorder, length := scalars.size(recorder, tensor, axis))
            new = scalars.node(recorder, "size", (result, axis), length)
            recorder.expect(scalars.node(recorder, "scalar.eq", (old, new), True), True)

    def _retype(self, tensor: Any) -> None:
        """Give a tensor a new Value if a write has changed its type, since a Value has only one."""
        recorder = self.recorder
        old = recorder.value_of(tensor)
        varying = range(len(tensor.shape)) if not old.tensor.is_static else ()
        new = type_of(tensor, varying)
        assert isinstance(new, TensorType)
        reshaped = new.dtype != old.tensor.dtype or len(new.shape) != len(old.tensor.shape)
        reshaped |= old.tensor.is_static and new.shape != old.tensor.shape
        if reshaped and recorder.outside.entry(tensor):
            raise HostWork("AJ208", "the shape or dtype of a tensor from outside is changed in place")
        if reshaped or new.requires_grad != old.tensor.requires_grad:
            recorder.outside.will_write(tensor, "stop_gradient")
            if recorder.lineage.shares_input(old):
                recorder.outside.guard_distinct(recorder.outside.inputs.values())
            retyping.require_one_value(recorder, tensor)
            recorder.rebind(tensor, effects.ITSELF, Value(new, is_strided=old.is_strided))


def op_named(name: str) -> OpDef:
    if name not in CALLS:
        raise HostWork("AJ203", f"`{name}` is not an operation that astjit knows")
    return CALLS[name]


def _list_and_axis(recorder: Recorder, /, *args: Any, **kwargs: Any) -> tuple[Value, int] | None:
    """The operands of a `stack` or a `concat`, if it is given a followed list and at most a plain int besides."""
    lists_given = [*args[:1], *(kwargs[name] for name in ("x", "tensors") if name in kwargs)]
    axes = [*args[1:], *(kwargs[name] for name in ("axis", "dim") if name in kwargs)]
    if len(lists_given) != 1 or len(axes) > 1 or len(args) + len(kwargs) > 1 + len(axes):
        return None
    axis = axes[0] if axes else 0
    if type(axis) is not int or not (known := lists.followed(recorder, lists_given[0])):
        return None
    scalars.pin(recorder, axis)
    return known.value, axis


def _holds_tensor(argument: Any) -> bool:
    return any(isinstance(value.type, TensorType) for value in values_in(argument))


def _may_be_size(op: OpDef, value: Value) -> bool:
    if isinstance(value.type, TensorType):
        return False
    return not issubclass(value.type.kind, float | np.floating) or op.sized_by_floats


def _selects_by_value(index: Any) -> bool:
    """Whether an index holds a mask, or a slice with a tensor for a bound."""
    return any(
        isinstance(value.type, TensorType) and (value.type.dtype == "bool" or isinstance(part, slice))
        for part in subscript_items(index)
        for value in values_in(part)
    )
