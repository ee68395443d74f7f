"""What the run time reports: to listeners, to the log that `ASTJIT_LOG` selects, and as warnings."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import FallbackWarning


@dataclass(frozen=True)
class Event:
    """One thing that the run time reports. `topic` is one of:

    - "variants": a region was recorded, and `variant` is the result;
    - "graphs": that variant was reused and has been compiled; the log shows its source;
    - "breaks": a statement was found to need Python, for the reason in `diagnostic`;
    - "recompiles": no variant fitted, and `message` says which guard failed;
    - "fallbacks": a limit or a fault, in `diagnostic`, keeps code eager.
    """

    topic: str
    location: Location
    message: str
    diagnostic: Diagnostic | None = None
    variant: Any = None


_TOPICS = frozenset({"variants", "graphs", "breaks", "recompiles", "fallbacks"})
_listeners: list[Callable[[Event], None]] = []


@contextlib.contextmanager
def listen(callback: Callable[[Event], None]) -> Iterator[None]:
    """Within the block, every thread's events go to the callback."""
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)


def emit(event: Event) -> None:
    for listener in tuple(_listeners):
        listener(event)
    if event.topic in _topics_in(os.environ.get("ASTJIT_LOG", "")):
        text = render.text(event.diagnostic) if event.diagnostic else f"{event.location}: {event.message}"
        if event.topic == "graphs":
            text += f"\n{event.variant.source}"
        _log(f"astjit [{event.topic}] {text}")


def _log(text: str) -> None:
    print(f"{text}\n", end="", file=sys.stderr)  # in one write, or another thread's could come before the newline


@functools.cache
def _topics_in(setting: str) -> frozenset[str]:
    named = frozenset(setting.replace(",", " ").split())
    for unknown in sorted(named - _TOPICS - {"all"}):
        _log(f"astjit: ASTJIT_LOG has no topic {unknown!r}; try {', '.join(sorted(_TOPICS))} or all")
    return _TOPICS if "all" in named else named


def report(topic: str, diagnostic: Diagnostic) -> None:
    emit(Event(topic, diagnostic.location, diagnostic.message, diagnostic))


def warn(diagnostic: Diagnostic) -> None:
    report("fallbacks", diagnostic)
    place = diagnostic.location
    warnings.warn_explicit(render.text(diagnostic), FallbackWarning, place.path, place.line)
