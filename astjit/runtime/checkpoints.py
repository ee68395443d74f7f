"""Activation checkpointing. `recompute` calls its function from a `PyLayer`, where no rewritten code leads."""

import functools
from collections.abc import Callable
from typing import Any

from paddle.distributed import fleet
from paddle.distributed.fleet.recompute import recompute as _recompute
from paddle.nn import Layer

from astjit.runtime import kinds

RECOMPUTES = (fleet.utils.recompute, _recompute)


def compiling(recompute: Callable[..., Any], callee: Callable[[Any], Any]) -> Callable[..., Any]:
    """`recompute`, with both runs of its function going through `callee`."""

    def stand_in(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("use_reentrant", True):  # under `saved_tensors_hooks`, graphs run as Paddle calls anyway
            return recompute(function, *args, **kwargs)

        def compiled(*args: Any, **kwargs: Any) -> Any:
            return callee(function)(*args, **kwargs)

        # `recompute` binds the arguments by this signature.
        compiled.__wrapped__ = function.forward if kinds.is_a(function, Layer) else function  # type: ignore[attr-defined]
        return recompute(compiled, *args, **kwargs)

    return functools.update_wrapper(stand_in, recompute)
