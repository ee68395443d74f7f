"""The hooks for unpacking."""

import functools
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.hooks.frames import unconverted
from astjit.runtime.models.dispatch import attempt
from astjit.runtime.models.iteration import as_dict, iterable
from astjit.runtime.recording.context import HostWork, current
from astjit.runtime.recording.recorder import Recorder


def each(things: Any, pattern: Any) -> Any:
    return map(functools.partial(unpacked, pattern=pattern), iterable(things)) if current.recorder else things


def unpacked(thing: Any, pattern: Any) -> Any:
    """Make a value safe for Python to unpack into a nested target."""
    if not isinstance(pattern, tuple) or current.recorder is None:
        return thing
    source = iterable(thing)
    is_iterable = hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")
    if not any(isinstance(part, tuple) for part in pattern) or not is_iterable:
        return source
    if ... in pattern:
        source, star = list(source), pattern.index(...)
        pattern = (*pattern[:star], *[None] * (len(source) - len(pattern) + 1), *pattern[star + 1 :])
    return (unpacked(part, pattern[index] if index < len(pattern) else None) for index, part in enumerate(source))


def shared(thing: Any) -> Any:
    """Guard a value that is both unpacked and kept whole, and so cannot be replaced."""
    if recorder := current.recorder:
        attempt(recorder, _expand_deeply, recorder, thing)
    return thing


sharing = functools.partial(unconverted, "`with` that unpacks its target")


def mapping(source: Any) -> Any:
    """Make a value safe for Python to unpack with `**`."""
    if current.recorder is None or not hasattr(type(source), "keys"):
        return source
    return as_dict(source)


def _expand_deeply(recorder: Recorder, thing: Any) -> None:
    if not kinds.is_a(thing, list | tuple):
        raise HostWork("AJ102", f"a `{type(thing).__name__}` is unpacked into one of several targets")
    pending, seen = [thing], set()
    while pending:
        part = pending.pop()
        if id(part) in seen or kinds.is_constant(part) or kinds.is_tensor(part):
            continue
        seen.add(id(part))
        if type(part) in (list, dict) or kinds.is_a(part, tuple) or type(part).__name__ in ("Size", "OrderedDict"):
            recorder.outside.expand(part)
            pending += part.values() if isinstance(part, dict) else part
        elif hasattr(type(part), "__getitem__") or kinds.is_python(kinds.lookup(type(part), "__iter__")):
            raise HostWork("AJ203", f"a `{type(part).__name__}` may be unpacked into one of several targets")
