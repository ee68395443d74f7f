"""Noticing what Paddle gives no sign of: a draw by another thread, and a write that leaves a tensor's version alone.

Each is noticed by wrapping the calls that do it, from the moment that compiled code first depends on it.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import paddle
from paddle.base import core

_DRAWS = """bernoulli binomial class_center_sample dirichlet dropout dropout_ exponential_ gaussian gaussian_inplace_
    gumbel_softmax multinomial poisson randint random_ randperm rrelu shuffle_batch standard_gamma
    truncated_gaussian_random uniform uniform_inplace_""".split()
# Each writes its first argument, or leaves it sharing memory with a tensor that has another version.
_WRITES = """adadelta_ adagrad_ adam_ adamax_ adamw_ asgd_ assign_value_ exponential_ full_ fused_adam_ lamb_
    lars_momentum_ merged_adam_ merged_momentum_ momentum_ nadam_ radam_ rmsprop_ rprop_ set_ sgd_""".split()

_draws: Counter[int] = Counter()  # by thread, how many have begun plus how many have ended
_write_listeners: list[Callable[[int, int], None]] = []


def wrap(owner: Any, names: list[str], around: Callable[..., Any]) -> None:
    """Send each call of these attributes, where they exist, through `around(original, *args, **kwargs)`."""

    def wrapped(function: Any) -> Any:
        return functools.wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))

    for name in names:
        if hasattr(owner, name):
            setattr(owner, name, wrapped(getattr(owner, name)))


@functools.cache
def watch_draws() -> None:
    """Start counting each thread's uses of the random stream."""
    wrap(paddle._C_ops, _DRAWS, draw)
    wrap(core.Generator, ["manual_seed", "set_state"], draw)


def draw(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that uses the random stream, and count that."""
    thread = threading.get_ident()
    ended = (_draws[thread] | 1) + 1  # even, also if an interruption has left the count odd
    try:
        _draws[thread] = ended - 1
        return function(*args, **kwargs)
    finally:
        _draws[thread] = ended


def draws_so_far() -> dict[int, int]:
    return dict(_draws)


def others_have_drawn(since: dict[int, int]) -> bool:
    """Whether another thread has used the random stream after `draws_so_far` gave this, or is using it now."""
    own = threading.get_ident()
    return any(count % 2 or count != since.get(thread) for thread, count in draws_so_far().items() if thread != own)


@functools.cache
def watch_writes(listener: Callable[[int, int], None]) -> None:
    """Have the listener told of each such write: the first address written, and the one past the last."""
    if not _write_listeners:
        wrap(paddle._C_ops, _WRITES, _write)
        wrap(paddle.Tensor, ["copy_", "set_tensor"], _write)
        # What is given out through DLPack may be written at any time.
        wrap(core.DenseTensor, ["set", "_to_dlpack", "_to_dlpack_versioned"], _write)
    _write_listeners.append(listener)


def _write(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    finally:
        for written in args[:1]:
            report_writes(written)


def operations() -> list[BuiltinFunctionType]:
    """The built-in functions that may be given an `out`."""
    named = (*vars(core.eager.ops).values(), *vars(core.pir.ops).values())
    return [function for function in named if type(function) is BuiltinFunctionType]


def report_writes(written: Any) -> None:
    """Tell the listeners of a write into a tensor, or into each of a list or a tuple."""
    tensors = written if isinstance(written, list | tuple) else [written]
    for listener in _write_listeners:
        for tensor in tensors:
            if isinstance(tensor, core.DenseTensor) and tensor._is_initialized():
                listener(tensor._ptr(), tensor._ptr() + 1)
            elif isinstance(tensor, paddle.Tensor) and tensor.is_dense() and (start := tensor.data_ptr()):
                listener(start, start + tensor.size * tensor.element_size())
