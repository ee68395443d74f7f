"""Holds off the cyclic garbage collector while astjit works.

Compiling makes many objects and little garbage, and each full collection walks all of Paddle for 0.1 s.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
