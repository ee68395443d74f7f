"""How many threads native code may use."""

import ctypes
import numbers
import os

MOST = 256

chosen = ctypes.c_int64(0)  # which native code reads; 0 leaves the count to Paddle


def set_num_threads(count: int | None) -> None:
    """Let compiled code use this many threads, in the whole process. None is every core that the process may use.

    Until this is called, the count is `ASTJIT_NUM_THREADS`, or else Paddle's. Results do not depend on it.
    """
    if count is None:
        count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"astjit.set_num_threads takes a whole number, or None for every core, not {count!r}")
    if count < 1:
        raise ValueError(f"astjit.set_num_threads needs at least 1 thread, or None for every core, not {count}")
    chosen.value = min(count, MOST)


def follow_environment() -> None:
    """Take the count from `ASTJIT_NUM_THREADS`, unless one has been chosen."""
    if chosen.value or not (text := os.environ.get("ASTJIT_NUM_THREADS", "").strip()):
        return
    try:
        set_num_threads(None if text.lower() == "all" else int(text))
    except ValueError:
        raise ValueError(f"ASTJIT_NUM_THREADS must be a whole number from 1 up, or `all`, not {text!r}") from None
