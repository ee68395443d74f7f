"""Running an optimizer's step natively. Its settings are read afresh each time, and choose the compiled update."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle.optimizer import SGD, Adam, AdamW, Momentum

from astjit import worker
from astjit.bridge import paddle_watch
from astjit.bridge.paddle_optimizers import Group, read_groups, read_rate, store_rate
from astjit.bridge.paddle_tensors import bump_inplace_version
from astjit.compiler import profiler
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.ops.builder import Refusal, check
from astjit.runtime import events
from astjit.runtime.optimizers import update
from astjit.signals import raise_if_interruption
from astjit.targets import steps

MAX_UPDATES = 16  # compiled for one optimizer; any further settings run in Paddle
_SETTINGS = steps.Step("python", "optimizer settings", None)
_UPDATE = steps.Step("kernel", "optimizer update", None)


@dataclass
class _History:
    updates: dict[tuple[Group, ...], Callable[..., Any] | None] = field(default_factory=dict)
    fused_steps: int = 0


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def in_place_of(method: Any) -> Any:
    """What an eager statement calls for an optimizer's bound method, if that is a `step` which can be fused."""
    optimizer = method.__self__
    is_known = type(optimizer) in (SGD, Momentum, Adam, AdamW) and method.__func__ is type(optimizer).step
    return functools.partial(_step, method) if is_known else None


def fused_steps(optimizer: Any) -> int:
    """How many of the optimizer's steps have run natively."""
    return _histories.get(optimizer, _History()).fused_steps


def _step(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    natively = _step_observed if steps.observers else _step_natively
    return method(*args, **kwargs) if args or kwargs or not natively(method.__self__) else None


def _step_observed(optimizer: Any) -> bool:
    try:
        steps.report(_SETTINGS)
        return _step_natively(optimizer)
    finally:
        steps.report(None)


def _step_natively(optimizer: Any) -> bool:
    tensors: list[paddle.Tensor] = []
    try:
        groups = read_groups(optimizer, tensors)
        # A parameter that is listed twice is updated twice, and memory that is shared likewise.
        check(tensors and len({tensor.data_ptr() for tensor in tensors}) == len(tensors))
        rate = read_rate(optimizer)
    except (Refusal, LookupError, AttributeError) as error:  # as for an accumulator that Paddle has yet to create
        raise_if_interruption(error)
        return False
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    function = history.updates.get(groups)
    if not function and groups not in history.updates and len(history.updates) < MAX_UPDATES:
        function = history.updates[groups] = _compile(groups)
    if not function:
        return False
    store_rate(optimizer, rate)
    if steps.observers:
        steps.report(_UPDATE)
    if not function(rate, *tensors):
        return False
    paddle_watch.report_writes(tensors)
    for at in update.changed_gradients(groups):
        bump_inplace_version(tensors[at])
    history.fused_steps += 1
    return True


def _compile(groups: tuple[Group, ...]) -> Callable[..., Any] | None:
    profiler.install()
    try:
        return worker.run(update.compile_update, groups)
    except Exception as error:
        raise_if_interruption(error)
        events.warn(Diagnostic("AJ901", f"internal fault while compiling an update: {error!r}", Location(__file__, 1)))
        return None
