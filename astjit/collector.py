"""Holds off the cyclic garbage collector while astjit works.

Compiling makes many objects and little garbage, and each full collection walks all of Paddle for 0.1 s.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial

_RELAXED = 200_000  # new objects between collections, where Python's default is some hundreds


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def relax() -> Callable[[], None]:
    """Make collections rare while the user's own code runs under a recorder. Gives the function that ends this.

    The collector stays on, so that an interruption which skips that function does no harm.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _RELAXED:
        return lambda: None
    gc.set_threshold(_RELAXED)
    return partial(_restore, usual)


def _restore(threshold: int) -> None:
    if gc.get_threshold()[0] == _RELAXED:
        gc.set_threshold(threshold)
