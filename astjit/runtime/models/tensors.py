"""What Python reads from tensors and arrays, and the calls on them that are no operations."""

import operator
from functools import partial
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_setup
from astjit.bridge.callees import read_item
from astjit.bridge.paddle_api import is_replacement, layers_of, own_methods
from astjit.ir.graph import Value
from astjit.ops import CALLS, OPS
from astjit.ops.effects import GRAD
from astjit.runtime import checkpoints, kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.models.dispatch import (
    Action,
    call,
    given,
    later,
    model,
    modelled,
    operate,
    resolver,
    then,
    unseen,
    watched,
)
from astjit.runtime.recording import lists, scalars
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.operations import Operation, op_named
from astjit.runtime.recording.recorder import Recorder

# These follow from the type of a Value, which is guarded.
_METADATA = frozenset(
    {"dtype", "ndim", "stop_gradient", "requires_grad", "place", "itemsize", "is_cuda", "device", "type"}
)
_FLAGS = frozenset({"trainable", "persistable", "is_leaf", "name"})  # guarded if read, on a tensor from outside
_VIEWS = {name: operator.attrgetter(name) for name in ("T", "mT")}
_COPY, _SET_VALUE = layers_of(paddle.Tensor.copy_)[-1], layers_of(paddle.Tensor.set_value)[-1]
_MODELLED = frozenset({"shape", "size", "data", *_METADATA, *_FLAGS, *_VIEWS})


def require_own(recorder: Recorder, tensor: Any, *names: str) -> None:
    """Raise HostWork unless a tensor's class holds Paddle's own under these names, not a library's or a subclass's."""
    if not kinds.is_tensor(tensor):
        return
    cls, replaced = type(tensor), paddle_setup.current().replaced
    bases = [base for base in cls.__mro__ if base in paddle_setup.TENSOR_CLASSES]
    own = bases[0]
    for name in names:
        is_overridden = cls is not own and recorder.classes.attribute(cls, name) is not kinds.lookup(own, name)
        if is_overridden or any(f"{base.__name__}.{name}" in replaced for base in bases):
            raise HostWork("AJ203", f"`{cls.__name__}.{name}` is not Paddle's own, so the graph is split here")


def attribute(recorder: Recorder, tensor: Any, name: str) -> Action:
    if name == "__class__":
        return None
    require_own(recorder, tensor, "__getattribute__", *_MODELLED & {name})
    if name == "shape":
        return given(scalars.shape(recorder, tensor))
    if name == "size":
        return given(_size(recorder, tensor))
    if name in _METADATA:
        recorder.value_of(tensor)
        return None
    if name in _VIEWS:
        owner = "ndarray" if kinds.is_array(tensor) else "Tensor"
        return operate(op_named(f"{owner}.{name}"), recorder, _VIEWS[name], tensor)
    if name == "data" and kinds.is_tensor(tensor):
        return later(call, own_methods.detach, tensor)
    entry = recorder.outside.entry(tensor)
    if name in _FLAGS and entry and not (entry.written or recorder.outside.is_replaced(tensor)):
        return given(recorder.outside.attribute(entry, name, f"{entry.slot.label}.{name}"))
    found = recorder.classes.attribute(type(tensor), name)
    if found is MISSING:
        require_own(recorder, tensor, "__getattr__")
    elif not callable(found):
        raise HostWork("AJ206" if "grad" in name else "AJ203", f"`{name}` of a tensor is not modelled")
    if kinds.is_tensor(tensor) and entry:  # what is set on the object hides a method too
        label = f"{entry.slot.label}.{name}"
        recorder.outside.adopt_namespace(vars(tensor), recorder.guards.attribute(entry.slot, "__dict__", label))
        recorder.outside.read_key(vars(tensor), name, label)
    return None


def _size(recorder: Recorder, tensor: Any) -> Any:
    count = scalars.product(recorder, scalars.shape(recorder, tensor))
    size = tensor.size
    if type(size) is int:
        return count
    recorder.made.note(size, tensor)
    if scalars.is_symbolic(recorder, count):
        recorder.values.bind(size, scalars.operand(recorder, count))
    return size


@resolver
def _called_size(recorder: Recorder, size: Any) -> Any:
    if type(size) is not kinds.TensorSize or size not in recorder.made:
        return None
    (tensor,) = recorder.made.parts(size)

    def sizes(dim: int | None = None) -> Any:
        shape = call(getattr, tensor, "shape")
        return shape if dim is None else call(operator.getitem, shape, dim)

    return sizes


def set_attribute(recorder: Recorder, tensor: Any, name: str, value: Any = MISSING) -> Action:
    if not kinds.is_tensor(tensor) or name not in ("stop_gradient", "requires_grad") or type(value) is not bool:
        raise HostWork("AJ208", f"a change of a tensor's `{name}` cannot be made later")
    require_own(recorder, tensor, "__setattr__", name)
    stops = value == (name == "stop_gradient")
    if recorder.value_of(tensor).tensor.requires_grad != stops:
        return None  # it is so already
    return operate(op_named("Tensor.set_stop_gradient"), recorder, set_stop_gradient, tensor, stops)


def set_stop_gradient(tensor: Any, stops: bool) -> None:
    tensor.stop_gradient = stops


def convert(recorder: Recorder, function: Any, tensor: Any) -> Action:
    """`bool`, `int`, `float` or `item` of a tensor or an array that has one element."""

    def finish(result: Any) -> Any:
        value = scalars.item(recorder, tensor)
        element = read_item(tensor)
        if type(result) is bool and type(element) is not bool:  # to Paddle a negative number is false, and so is NaN
            value = scalars.node(recorder, "scalar.gt" if kinds.is_tensor(tensor) else "scalar.ne", (value, 0), result)
        elif type(result) is not type(element):
            value = scalars.node(recorder, f"scalar.{type(result).__name__}", (value,), result)
        return scalars.deliver(recorder, value, result)

    require_own(recorder, tensor, *[f"__{function.__name__}__"] * (function in (bool, int, float, operator.index)))
    recorder.value_of(tensor)
    return watched(recorder, function, lambda: function(tensor), finish)


@model(paddle.Tensor.item, np.ndarray.item)
def item(recorder: Recorder, function: Any, tensor: Any, /, *position: Any) -> Action:
    if not position:
        return convert(recorder, function, tensor)
    if len(position) not in (1, tensor.ndim) or not all(type(index) is int for index in position):
        raise HostWork("AJ205", "Python reads one element of a tensor")

    def action() -> Any:
        unseen(recorder, function, tensor, *position)  # it has errors of its own
        whole = tensor if len(position) > 1 else call(call(getattr, tensor, "flatten"))
        return call(function, call(operator.getitem, whole, position))

    return action


@model(*(getattr(np, op.attribute) for op in CALLS.values() if op.takes_tensor))
def through_array(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    """A call such as `np.array(x)`, for which NumPy asks the tensor's `__array__`, and that its `numpy`."""
    if not (args and kinds.is_tensor(args[0])) or "copy" in kwargs:
        return operate(op_named(f"numpy.{function.__name__}"), recorder, function, *args, **kwargs)
    require_own(recorder, args[0], "__array__", "__array_function__", "__array_interface__")
    return lambda: call(function, call(call(getattr, args[0], "numpy")), *args[1:], **kwargs)


@model(paddle.Tensor.contiguous)
def contiguous(recorder: Recorder, function: Any, tensor: Any, /) -> Action:
    """The model of `contiguous`, which gives the tensor itself, first cut from its base if that is needed."""
    value = recorder.value_of(tensor)
    if recorder.outside.entry(tensor) and not recorder.outside.is_replaced(tensor):
        is_contiguous(recorder, own_methods.is_contiguous, tensor)
        is_certain = True
    else:
        is_certain = value.tensor.is_static and not recorder.lineage.shares_input(value)

    def finish(result: Any) -> Any:
        recorder.rebind(tensor, "Tensor.contiguous", Value(value.type))
        return result

    return None if is_certain and tensor.is_contiguous() else then(recorder, lambda: function(tensor), finish)


@model(paddle.Tensor.is_contiguous)
def is_contiguous(recorder: Recorder, function: Any, tensor: Any, /) -> None:
    entry = recorder.outside.entry(tensor)
    if entry is None or recorder.outside.is_replaced(tensor):
        raise HostWork("AJ203", "the strides of a tensor made in the graph are not eager's")
    answer = recorder.guards.load(entry.slot.label, function, entry.slot)
    recorder.guards.test_same(answer, function(tensor), "the strides of")


@resolver
def _copy_in_place(recorder: Recorder, function: Any) -> Any:
    """`copy_` has no lasting identity to register a model under, since it is wrapped once a weight is frozen."""
    is_copy = layers_of(function)[-1] is _COPY and not is_replacement(function)
    return modelled(copy_into, function) if is_copy else None


def copy_into(recorder: Recorder, function: Any, tensor: Any, source: Any, /, *flags: Any, **options: Any) -> Action:
    """The model of `copy_`. Between like tensors it is `set_value`, which raises at the sizes where they differ."""
    is_alike = kinds.is_tensor(source) and tensor.shape == source.shape and tensor.dtype == source.dtype
    if not is_alike or any(type(flag) is not bool for flag in (*flags, *options.values())):
        raise HostWork("AJ208", "`copy_` is given something other than a tensor of the same shape and dtype")
    operation = Operation(recorder, OPS["Tensor.set_value"], _SET_VALUE, (tensor, source), {})

    def finish(twin: Any) -> Any:
        operation.finish(None)
        return twin  # a second object for the tensor, which the graph does not know: a statement that uses it is eager

    return then(recorder, partial(function, tensor, source, *flags, **options), finish)


@model(paddle.Tensor.tolist, paddle.tolist, np.ndarray.tolist)
def to_list(recorder: Recorder, _: Any, /, x: Any) -> Action:
    if recorder.lineage.is_constant(recorder.values.get(x)):
        return later(unseen, recorder, x.tolist)
    raise HostWork("AJ205", "`tolist` hands a tensor's values to Python, so the graph is split here")


@model(paddle.Tensor.dim, paddle.Tensor.ndimension, paddle.Tensor.element_size, paddle.Tensor.is_dense)
@model(paddle.Tensor.is_sparse, paddle.Tensor.is_dist, paddle.is_floating_point, paddle.is_complex, paddle.is_integer)
def describe(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> None:
    for tensor in filter(kinds.is_tensor, (*args, *kwargs.values())):
        recorder.value_of(tensor)


@model(paddle.Tensor.backward, paddle.autograd.backward, paddle.Tensor.register_hook)
@model(paddle.Tensor.clear_grad, paddle.Tensor.clear_gradient, paddle.Tensor.retain_grads, *checkpoints.RECOMPUTES)
def barrier(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    raise HostWork("AJ206", f"`{function.__name__}` works on autograd's own graph, so ours is split here")


@model(paddle.grad)
def gradient(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    action = operate(OPS[GRAD], recorder, function, *args, **kwargs)
    # The history of a tensor from outside is no part of the graph, and may lead to another input.
    lists.refuse_given(recorder)
    inputs = [tensor for tensor in recorder.outside.inputs.values() if kinds.is_tensor(tensor)]
    tracked = [tensor for tensor in inputs if not tensor.stop_gradient]
    for tensor in tracked:
        if not tensor.is_leaf:
            return barrier(recorder, function)
        recorder.outside.test_attribute(recorder.outside.entries[id(tensor)], "is_leaf", "the history of")
    recorder.outside.guard_distinct(tracked)
    return action


@resolver
def _py_layer(recorder: Recorder, function: Any) -> Any:
    if getattr(getattr(function, "__objclass__", None), "__name__", "") == "PyLayer":
        raise HostWork("AJ206", "a `PyLayer` brings its own backward, so the graph is split here")


def length(recorder: Recorder, tensor: Any) -> Action:
    require_own(recorder, tensor, "__len__")
    return given(scalars.size(recorder, tensor, 0)) if recorder.value_of(tensor).tensor.shape else None


def require_rows(recorder: Recorder, tensor: Any) -> None:
    require_own(recorder, tensor, "__iter__", "__len__")
    if not recorder.value_of(tensor).tensor.shape:
        raise HostWork("AJ205", "a tensor with no axes is iterated")
