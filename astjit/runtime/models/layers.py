"""The models of Layers, and of the calls that read or change Paddle's own state."""

import collections
import contextlib
import operator
from typing import Any

import paddle
from paddle.nn import Layer

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_internals import HOOK_OPTIONS, LAYER_BUILD, LAYER_HOOKS, LAYER_REGISTERS
from astjit.runtime import kinds
from astjit.runtime.interception import LAYER_CALL, call_layer
from astjit.runtime.kinds import MISSING
from astjit.runtime.models.attributes import get_generically, namespace_of, own_attribute
from astjit.runtime.models.dispatch import (
    Action,
    call,
    deferred,
    given,
    inline,
    later,
    model,
    plain,
    resolve,
    resolver,
    unseen,
)
from astjit.runtime.recording.context import HostWork, frames, key_of, locals_of
from astjit.runtime.recording.recorder import Recorder

_HOOK_RUNNERS = frozenset(map(key_of, paddle_internals.HOOK_RUNNERS))
_CELLS = (paddle.nn.SimpleRNNCell, paddle.nn.GRUCell, paddle.nn.LSTMCell)


@model(LAYER_CALL)
def run_layer(recorder: Recorder, function: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Action:
    hooks = [own_attribute(recorder, layer, name) for name in LAYER_HOOKS]
    for table in hooks:
        recorder.outside.read_length(table, only_emptiness=True)
    builds = recorder.classes.attribute(type(layer), LAYER_BUILD) is not getattr(Layer, LAYER_BUILD)
    in_full = inline(recorder, function) if any(hooks) or builds or MISSING in hooks else None
    position, entry = recorder.position, recorder.outside.entry(layer)
    label = entry.slot.label if entry else position.layer

    def action() -> Any:
        outer, position.layer = position.layer, label
        try:
            return (
                in_full(layer, *args, **kwargs) if in_full else call(call(getattr, layer, "forward"), *args, **kwargs)
            )
        finally:
            position.layer = outer

    return action


@model(collections.OrderedDict.items)
def read_items(recorder: Recorder, _: Any, table: Any, /) -> None:
    """Guard a table's items, but not the keys of a Layer's hooks, which are new each time that one is registered."""
    frame = next(frames())
    layer = locals_of(frame).get("self") if key_of(frame.f_code) in _HOOK_RUNNERS else None
    # Paddle uses a hook's key only to look up its options.
    options = [own_attribute(recorder, layer, name) for name in HOOK_OPTIONS] if layer is not None else []
    options = [each for each in options if each is not MISSING]
    for each in options:
        recorder.outside.read_length(each, only_emptiness=True)
    (recorder.outside.expand if layer is None or any(options) else recorder.outside.read_values)(table)


@resolver
def _skip_interception(recorder: Recorder, function: Any) -> Any:
    return resolve(recorder, LAYER_CALL) if function is call_layer else None


@model(Layer.__getattr__)
def registered(recorder: Recorder, _: Any, layer: Any, name: str, /) -> Action:
    for register in LAYER_REGISTERS:
        table = own_attribute(recorder, layer, register)
        if table is not MISSING and (found := own_attribute(recorder, layer, name, table)) is not MISSING:
            return given(found)
    return get_generically(recorder, None, layer, name)


@model(Layer.__setattr__)
def register(recorder: Recorder, function: Any, layer: Any, name: str, value: Any, /) -> Action:
    tables = [own_attribute(recorder, layer, register) for register in LAYER_REGISTERS]
    if any(table is MISSING for table in tables) or type(recorder.classes.attribute(type(layer), name)) is property:
        return later(inline(recorder, function), layer, name, value)
    present = [recorder.outside.read_key(table, name) is not MISSING for table in tables]
    for table in tables:
        recorder.sharing.forget(table)
    if not any(present) and not kinds.is_a(value, (paddle.Tensor, Layer)):
        return later(call, object.__setattr__, layer, name, value)
    if not recorder.outside.entry(layer):
        recorder.changes.note(layer)
        return later(unseen, recorder, function, layer, name, value)
    for table in (namespace_of(recorder, layer), *tables):
        recorder.outside.will_write(table, name)
    return deferred(recorder, function, layer, name, value)


@model(Layer.__init__)
def initialise(recorder: Recorder, function: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Make a Layer, as a `forward` may for its loss. All that remains of it is the name that it used up."""
    if recorder.outside.entry(layer):
        raise HostWork("AJ208", "a Layer from outside is initialised again")
    plain(recorder, [*args, *kwargs.values()])

    def action() -> None:
        unseen(recorder, function, layer, *args, **kwargs)
        recorder.changes.defer(paddle_internals.unique_name, layer.full_name().rpartition("_")[0])

    return action


@model(paddle_internals.LayerHelper.__init__)
def make_helper(recorder: Recorder, function: Any, helper: Any, kind: str, /, **arguments: Any) -> Action:
    """Make the `LayerHelper` that older operators create before they look at the mode, and then never use."""
    plain(recorder, [kind, arguments.get("name")])

    def action() -> None:
        unseen(recorder, function, helper, kind, **arguments)
        recorder.made.forget(helper)  # its name changes with every call, so any use of it is host work
        recorder.changes.defer(paddle_internals.LayerHelper, kind)

    return None if arguments.get("name") else action


@model(Layer.create_parameter, paddle.create_parameter, paddle.seed, paddle.set_default_dtype, paddle.set_device)
def change_paddle(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    raise HostWork("AJ208", f"`{function.__name__}` changes Paddle's own state, so the graph is split here")


@model(paddle_internals.has_grad, paddle_internals.set_has_grad, *paddle_internals.MODE_QUERIES)
def mode(recorder: Recorder, _: Any, /, *args: Any) -> None:
    """Let a mode be read or set. The grad mode is guarded on entry, and each node knows its own."""
    plain(recorder, args)


@model(paddle.get_default_dtype, paddle.get_device, paddle.get_flags, paddle_internals.in_profiler_mode)
@model(paddle_internals.get_all_custom_device_type, paddle.device.get_all_custom_device_type)
@model(paddle.distributed.get_world_size, paddle.distributed.get_rank, paddle.distributed.is_initialized)
@model(*(getattr(paddle, name) for name in dir(paddle) if name.startswith("is_compiled_with")))
def query(recorder: Recorder, function: Any, /, *args: Any) -> Action:
    plain(recorder, args)
    recorder.guard_query(f"{function.__name__}()", function, *args)
    return later(unseen, recorder, function, *args)


class Idle(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """Stands for Paddle's context managers that do nothing here. Like them, it may decorate a function."""


@model(paddle.amp.auto_cast)
def precision(recorder: Recorder, function: Any, /, enable: bool = True, *args: Any, **kwargs: Any) -> Action:
    if enable is not False or paddle_internals.HAS_DEVICES:
        raise HostWork("AJ208", "`auto_cast` changes Paddle's own state, so the graph is split here")
    return later(call, Idle)  # on the CPU it is never on


@model(paddle.nn.RNNCellBase.get_initial_states)
def initial_states(
    recorder: Recorder,
    function: Any,
    cell: Any,
    /,
    batch_ref: Any,
    shape: Any = None,
    dtype: Any = None,
    init_value: Any = 0.0,
    batch_dim_idx: int = 0,
) -> Action:
    """Make a cell's first states without Paddle's own method, which defines a class on every call."""
    is_usual = shape is None and kinds.is_tensor(batch_ref) and not kinds.is_a(dtype, list | tuple)
    if not is_usual or type(cell) not in _CELLS:
        raise HostWork("AJ102", "`get_initial_states` is modelled only for Paddle's own cells")

    def state(sizes: Any) -> Any:
        batch = call(operator.getitem, call(getattr, batch_ref, "shape"), batch_dim_idx)
        return call(paddle.full, [batch, *sizes], init_value, dtype or call(paddle.get_default_dtype))

    def action() -> Any:
        shapes = call(getattr, cell, "state_shape")
        return tuple(map(state, shapes)) if type(shapes[0]) is tuple else state(shapes)

    return action


@model(paddle_internals.name_struct)
def name_scope(recorder: Recorder, _: Any, /, *args: Any) -> Action:
    """Skip `name_struct`, which only names static operations."""
    return later(call, Idle)
