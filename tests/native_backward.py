"""Seeing that gradients came from compiled code."""

import contextlib
from unittest import mock

from astjit.autograd import join, tape
from astjit.compiler import linking


@contextlib.contextmanager
def counting_native_backwards():
    """Gives a function that counts the native backward runs of all that is compiled within the block."""
    made = []

    def remember(*args, **kwargs):
        made.append(join.Differentiated(*args, **kwargs))
        return made[-1]

    with mock.patch.object(linking, "Differentiated", remember), mock.patch.object(tape, "Differentiated", remember):
        yield lambda: sum(segment.native_backward_runs for segment in made)
