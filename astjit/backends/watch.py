"""Letting a graph's loop notice that the Python state which it was started for has changed.

A graph reads such state once, so a loop that waits for another thread or a signal handler would never end.
"""

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any

_INTERVAL = 0.05  # seconds between two looks, which take a millisecond for a large model

_watch: ContextVar[list[Any] | None] = ContextVar("watch", default=None)


def watched(has_changed: Callable[[], bool], run: Callable[..., Any], *inputs: Any) -> Any:
    """`run(*inputs)`, whose loops exit once `has_changed()`."""
    token = _watch.set([has_changed, monotonic() + _INTERVAL])
    try:
        return run(*inputs)
    finally:
        _watch.reset(token)


def is_outdated() -> bool:
    """Whether the loop that asks must exit."""
    watch = _watch.get()
    if watch is None or monotonic() < watch[1]:
        return False
    watch[1] = monotonic() + _INTERVAL
    return bool(watch[0]())
