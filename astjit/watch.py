"""Letting a graph's loop notice that the Python state which it was started for has changed.

A graph reads such state once, so a loop that waits for another thread or a signal handler would never end.
"""

from contextvars import ContextVar
from time import monotonic
from typing import Any

_INTERVAL = 0.05  # seconds between two looks, which take a millisecond for a large model

# While a graph with loops runs: the time of the next look or None, a function that looks, and its arguments.
WATCH: ContextVar[list[Any] | None] = ContextVar("watch", default=None)


def is_outdated() -> bool:
    """Whether the state that the running graph has read has changed, so that its loop must exit."""
    watch = WATCH.get()
    if watch is None or (watch[0] and monotonic() < watch[0]):
        return False
    (due, has_changed, *arguments), watch[0] = watch, monotonic() + _INTERVAL
    return bool(due and has_changed(*arguments))
