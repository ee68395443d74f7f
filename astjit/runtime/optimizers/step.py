"""Reading an optimizer afresh at each step, and leaving to Paddle whatever the fused update would not do exactly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from paddle.optimizer import SGD, Adam, AdamW, Momentum
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from astjit import worker
from astjit.bridge import paddle_setup, paddle_watch
from astjit.bridge.paddle_internals import HAS_DEVICES
from astjit.bridge.paddle_tensors import bump_inplace_version
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.ops.builder import Refusal, check
from astjit.runtime import events
from astjit.runtime.optimizers import update
from astjit.runtime.recording.context import PADDLE_FOLDER
from astjit.signals import raise_if_interruption

MAX_UPDATES = 16  # compiled for one optimizer; any further settings run in Paddle

# What Paddle's step calls, and the fused one does not.
_BYPASSED = (
    *("step", "_apply_optimize", "_create_optimization_pass", "_append_optimize_op", "_finish_update"),
    *("_create_param_lr", "append_regularization_ops", "_create_regularization_of_grad"),
)
_NUMBERS = frozenset({int, float})


@dataclass
class _History:
    updates: dict[tuple[update.Group, ...], Callable[..., Any] | None] = field(default_factory=dict)
    fused_steps: int = 0


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def in_place_of(method: Any) -> Any:
    """What an eager statement calls for an optimizer's bound method, if that is a `step` which can be fused."""
    optimizer = method.__self__
    is_known = type(optimizer) in (SGD, Momentum, Adam, AdamW) and method.__func__ is type(optimizer).step
    return functools.partial(_step, method) if is_known else None


def fused_steps(optimizer: Any) -> int:
    return _histories.get(optimizer, _History()).fused_steps


def _step(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs) if args or kwargs or not _step_natively(method.__self__) else None


def _step_natively(optimizer: Any) -> bool:
    tensors: list[paddle.Tensor] = []
    try:
        groups = _read_groups(optimizer, tensors)
        # A parameter that is listed twice is updated twice, and memory that is shared likewise.
        check(tensors and len({tensor.data_ptr() for tensor in tensors}) == len(tensors))
        rate = _read_rate(optimizer)
    except (Refusal, LookupError, AttributeError) as error:  # as for an accumulator that Paddle has yet to create
        raise_if_interruption(error)
        return False
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    function = history.updates.get(groups)
    if not function and groups not in history.updates and len(history.updates) < MAX_UPDATES:
        function = history.updates[groups] = _compile(groups)
    if function and isinstance(optimizer._learning_rate, LRScheduler):
        optimizer._global_learning_rate().fill_(rate)  # as Paddle's step does first
    if not (function and function(rate, *tensors)):
        return False
    paddle_watch.report_writes(tensors)
    for at in update.changed_gradients(groups):
        bump_inplace_version(tensors[at])
    history.fused_steps += 1
    return True


def _compile(groups: tuple[update.Group, ...]) -> Callable[..., Any] | None:
    try:
        return worker.run(update.compile_update, groups)
    except Exception as error:
        raise_if_interruption(error)
        events.warn(Diagnostic("AJ901", f"internal fault while compiling an update: {error!r}", Location(__file__, 1)))
        return None


def _read_rate(optimizer: Any) -> float:
    stored = optimizer._global_learning_rate()
    check(stored.dtype == paddle.float32)
    schedule = optimizer._learning_rate
    if not isinstance(schedule, LRScheduler):
        return float(stored.item())
    check(type(schedule).__call__ is LRScheduler.__call__)  # Paddle calls it once for each group
    return float(schedule())


def _read_groups(optimizer: Any, tensors: list[paddle.Tensor]) -> tuple[update.Group, ...]:
    setup = paddle_setup.current()
    check(not setup.needs_eager and not any(name.startswith("paddle._C_ops.") for name in setup.replaced))
    check(paddle.in_dynamic_mode() and not optimizer._use_multi_tensor and not optimizer._auxiliary_vars)
    check(all(_is_paddles(getattr(optimizer, name).__func__) for name in _BYPASSED))
    listed = optimizer._param_groups
    if not isinstance(listed[0], dict):
        check(listed is optimizer._parameter_list)
        return (_read_group(optimizer, listed, optimizer._grad_clip, tensors),)
    groups = []
    for group in listed:
        optimizer._update_param_group(group)  # as in Paddle's step, this makes its settings the optimizer's
        groups.append(_read_group(optimizer, group["params"], group["grad_clip"], tensors))
    return tuple(groups)


def _is_paddles(function: Any) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return function.__code__.co_filename.startswith(PADDLE_FOLDER) and (inner is None or _is_paddles(inner))


def _read_group(optimizer: Any, parameters: Any, clipper: Any, tensors: list[paddle.Tensor]) -> update.Group:
    rule, clip, members = _read_rule(optimizer), _read_clip(clipper), []
    prefix = "" if optimizer._name is None else f"{optimizer._name}_"
    accumulators = [optimizer._accumulators.get(prefix + name, {}) for name in rule.accumulators]
    for parameter in parameters:
        check(getattr(parameter, "main_grad", None) is None)
        gradient = None if parameter.stop_gradient else parameter._grad_ivar()
        if gradient is None:
            continue
        name, shape = parameter.name, parameter.shape
        own = [parameter, gradient, *[by_name[name] for by_name in accumulators]]
        check(0 not in shape and all(map(_is_plain, own, update.shapes_of(shape, rule.accumulators))))
        tensors += own
        factor = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        numbers = _read_decays(optimizer, parameter)
        check(_NUMBERS.issuperset(map(type, (factor, *numbers))))
        is_clipped = bool(clip) and getattr(parameter, "need_clip", True) is not False
        members.append(update.Member(tuple(shape), factor, is_clipped, *numbers))
    return update.Group(rule, clip, tuple(members))


def _is_plain(tensor: paddle.Tensor, shape: list[int]) -> bool:
    is_on_host = tensor.is_dense() and (not HAS_DEVICES or tensor.place.is_cpu_place())
    is_single = tensor.dtype is paddle.float32 or tensor.dtype == paddle.float32  # `is` is quicker, where it works
    return is_on_host and is_single and tensor.is_contiguous() and tensor.shape == shape


def _read_rule(optimizer: Any) -> update.Descent | update.Momentum | update.Adam:
    if type(optimizer) is SGD:
        return update.Descent()
    if type(optimizer) is Momentum:
        check(type(optimizer._momentum) in _NUMBERS and optimizer._rescale_grad == 1)
        return update.Momentum(optimizer._momentum, bool(optimizer._use_nesterov))
    numbers = optimizer._beta1, optimizer._beta2, optimizer._epsilon
    check(_NUMBERS.issuperset(map(type, numbers)) and getattr(optimizer, "_lr_ratio", None) is None)
    names = "beta1_pow_acc", "beta2_pow_acc", "moment1", "moment2", "moment2_max"
    return update.Adam(*numbers, names if optimizer._amsgrad else names[:-1])


def _read_clip(clipper: Any) -> tuple[Any, ...]:
    if clipper is None:
        return ()
    kind = type(clipper)
    check(kind in (ClipGradByValue, ClipGradByNorm, ClipGradByGlobalNorm))
    check(_is_paddles(clipper._dygraph_clip.__func__) and not getattr(clipper, "should_comm_on_shard_dim", False))
    check(not getattr(clipper, "auto_skip_clip", False))  # whether it writes the gradients depends on their values
    if kind is ClipGradByValue:
        check(type(clipper.min) is type(clipper.max) is float and clipper.min <= clipper.max)
        return "value", clipper.min, clipper.max
    check(type(clipper.clip_norm) in _NUMBERS and 0 < clipper.clip_norm < 1e38)
    return "norm" if kind is ClipGradByNorm else "global norm", float(clipper.clip_norm)


def _read_decays(optimizer: Any, parameter: paddle.Tensor) -> tuple[float, float, float]:
    """The coefficients of L1, L2 and decoupled decay. A parameter's own regulariser overrides the optimizer's."""
    own = getattr(parameter, "regularizer", None)
    regularizer = optimizer.regularization if own is None else own
    check(regularizer is None or type(regularizer) in (L1Decay, L2Decay))
    l1 = regularizer._coeff if type(regularizer) is L1Decay else 0.0
    l2 = regularizer._coeff if type(regularizer) is L2Decay else 0.0
    if type(optimizer) is Momentum and own is None and optimizer._regularization_method == "l2_decay":
        l2 += optimizer._regularization_coeff
    if type(optimizer) is not AdamW:
        return l1, l2, 0.0
    chooser = optimizer._apply_decay_param_fun
    return l1, l2, optimizer._weight_decay if chooser is None or chooser(parameter.name) else 0.0
