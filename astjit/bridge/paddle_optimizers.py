"""Reading an optimizer's settings and state. Whatever a fused update would not do exactly raises `Refusal`."""

from typing import Any, NamedTuple

import paddle
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from paddle.optimizer import SGD, AdamW, Momentum
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from astjit.bridge import paddle_setup
from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.bridge.paddle_internals import HAS_DEVICES
from astjit.ops.builder import check

# What Paddle's step calls, and the fused one does not.
_BYPASSED = (
    *("step", "_apply_optimize", "_create_optimization_pass", "_append_optimize_op", "_finish_update"),
    *("_create_param_lr", "append_regularization_ops", "_create_regularization_of_grad"),
)
_NUMBERS = frozenset({int, float})
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")  # the accumulators that are one number


class Rule(NamedTuple):
    """Adam if it has `betas`, Momentum if it has a `momentum`, and otherwise plain descent."""

    accumulators: tuple[str, ...] = ()
    momentum: float | None = None
    is_nesterov: bool = False
    betas: tuple[float, ...] = ()
    epsilon: float = 0.0

    def shapes(self, shape: Any) -> list[Any]:
        """The shapes of the inputs of a member that has this one."""
        return [shape, shape, *[[1] if name in _POWERS else shape for name in self.accumulators]]


class Member(NamedTuple):
    """One parameter. Its inputs are itself, its gradient and its accumulators."""

    shape: tuple[int, ...]
    rate_factor: float
    is_clipped: bool
    l1: float
    l2: float
    decay: float  # AdamW's, which bypasses the moments


class Group(NamedTuple):
    rule: Rule
    clip: tuple[Any, ...]  # (), ("value", least, most), ("norm", most) or ("global norm", most)
    members: tuple[Member, ...]


def has_stepped() -> bool:
    """Whether any optimizer of this process has made a step, the first of which names a tensor for its rate."""
    return "learning_rate" in paddle.base.unique_name.generator.ids


def read_rate(optimizer: Any) -> float:
    stored = optimizer._global_learning_rate()
    check(stored.dtype == paddle.float32)
    schedule = optimizer._learning_rate
    if not isinstance(schedule, LRScheduler):
        return float(stored.item())
    check(type(schedule).__call__ is LRScheduler.__call__)  # Paddle calls it once for each group
    return float(schedule())


def store_rate(optimizer: Any, rate: float) -> None:
    """Put a schedule's rate where the optimizer keeps it, as Paddle's step does first."""
    if isinstance(optimizer._learning_rate, LRScheduler):
        optimizer._global_learning_rate().fill_(rate)


def read_groups(optimizer: Any, tensors: list[paddle.Tensor]) -> tuple[Group, ...]:
    """The optimizer's groups of parameters. Each member's inputs are appended to `tensors`."""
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


def _read_group(optimizer: Any, parameters: Any, clipper: Any, tensors: list[paddle.Tensor]) -> Group:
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
        check(0 not in shape and all(map(_is_plain, own, rule.shapes(shape))))
        tensors += own
        factor = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        numbers = _read_decays(optimizer, parameter)
        check(_NUMBERS.issuperset(map(type, (factor, *numbers))))
        is_clipped = bool(clip) and getattr(parameter, "need_clip", True) is not False
        members.append(Member(tuple(shape), factor, is_clipped, *numbers))
    return Group(rule, clip, tuple(members))


def _is_plain(tensor: paddle.Tensor, shape: list[int]) -> bool:
    is_on_host = tensor.is_dense() and (not HAS_DEVICES or tensor.place.is_cpu_place())
    is_single = tensor.dtype is paddle.float32 or tensor.dtype == paddle.float32  # `is` is quicker, where it works
    return is_on_host and is_single and tensor.is_contiguous() and tensor.shape == shape


def _read_rule(optimizer: Any) -> Rule:
    if type(optimizer) is SGD:
        return Rule()
    if type(optimizer) is Momentum:
        check(type(optimizer._momentum) in _NUMBERS and optimizer._rescale_grad == 1)
        return Rule(("velocity",), optimizer._momentum, bool(optimizer._use_nesterov))
    numbers = optimizer._beta1, optimizer._beta2, optimizer._epsilon
    check(_NUMBERS.issuperset(map(type, numbers)) and getattr(optimizer, "_lr_ratio", None) is None)
    names = *_POWERS, "moment1", "moment2", "moment2_max"
    return Rule(names if optimizer._amsgrad else names[:-1], betas=numbers[:2], epsilon=numbers[2])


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
