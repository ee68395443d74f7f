"""`Step`: one thing that a plan does, as `explain` lists it; and the observers to which native code reports it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from astjit.diagnostics.diagnostic import Location


class Step(NamedTuple):
    # A call is one of Paddle or NumPy. An entry takes a native call's inputs, and "python" prepares such a call.
    kind: Literal["kernel", "routine", "call", "branch", "loop", "entry", "python"]
    label: str
    location: Location | None  # the user's line; of a kernel, the last line whose work it does
    reason: str = ""  # why a call is not native


Observer = Callable[[Step | None], None]

# A native call looks here once. If there is any, it reports each step as that begins, and None at its end.
observers: list[Observer] = []


def report(step: Step | None) -> None:
    for observer in tuple(observers):
        observer(step)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within the block, every thread's native steps are reported to the observer."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
