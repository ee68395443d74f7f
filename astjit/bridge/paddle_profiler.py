"""What astjit needs of `paddle.profiler`: to know when one is on, and to add entries to its table of operators."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.profiler import utils

from astjit.bridge import paddle_watch
from astjit.bridge.paddle_internals import in_profiler_mode


def watch(notify: Callable[[bool], None]) -> None:
    """Tell `notify` whether a profiler is on: at once, and whenever one starts or stops."""

    def switch(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            notify(in_profiler_mode())

    paddle_watch.wrap(paddle.profiler.Profiler, ["start", "stop"], switch)
    notify(in_profiler_mode())


def begin_operator(name: str) -> Any:
    """Open an event, which lasts until its `end()`. The public `RecordEvent` refuses this type."""
    return utils._RecordEvent(name, utils.TracerEventType.Operator)
