"""What astjit needs of `paddle.profiler`: to know when one is on, and to add entries to its table of operators."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.profiler import utils

from astjit.bridge.paddle_internals import in_profiler_mode


def watch(notify: Callable[[bool], None]) -> None:
    """Tell `notify` whether a profiler is on: at once, and whenever one starts or stops."""

    def notifying(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def switch(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                notify(in_profiler_mode())

        return switch

    for name in ("start", "stop"):
        setattr(paddle.profiler.Profiler, name, notifying(getattr(paddle.profiler.Profiler, name)))
    notify(in_profiler_mode())


def begin_operator(name: str) -> Any:
    """Open an event, which lasts until its `end()`. The public `RecordEvent` refuses this type."""
    return utils._RecordEvent(name, utils.TracerEventType.Operator)
