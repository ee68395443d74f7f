"""A safe `grid_sample` and `prelu`. Their backward kernels store the first operand's gradient even if it has no place.

Autograd makes that place only for a gradient that it wants. So the first operand is made to depend on the second.
"""

from collections.abc import Callable
from typing import Any

from paddle import Tensor, is_grad_enabled

from astjit.bridge.paddle_api import own_functional as F
from astjit.bridge.paddle_api import own_paddle as paddle


def _tied(first: Tensor, second: Tensor) -> Tensor:
    """The elements of `first`, whose gradient is wanted whenever that of `second` is. It adds only zeros to that."""
    total = paddle.cast(paddle.sum(second), first.dtype)
    return first - paddle.where(paddle.zeros([], "bool"), total, paddle.zeros_like(total))


def _tying(function: Callable[..., Any], second_name: str, only_if_frozen: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        name = "input" if "input" in kwargs else "x"
        first, second = args[0] if args else kwargs.get(name), args[1] if len(args) > 1 else kwargs.get(second_name)
        may_crash = isinstance(first, Tensor) and (first.stop_gradient or not only_if_frozen)
        if may_crash and isinstance(second, Tensor) and not second.stop_gradient and is_grad_enabled():
            tied = _tied(first, second)
            return function(tied, *args[1:], **kwargs) if args else function(**kwargs | {name: tied})
        return function(*args, **kwargs)

    return call


# `paddle.grad` also drops the gradients that it was not asked for. Tying costs too much to spare every `prelu` that.
grid_sample = _tying(F.grid_sample, "grid", only_if_frozen=False)
prelu = _tying(F.prelu, "weight", only_if_frozen=True)
