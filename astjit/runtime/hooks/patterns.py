"""The hooks for unpacking and for `match`."""

import functools
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.hooks.frames import observing, unconverted
from astjit.runtime.models import iteration
from astjit.runtime.models.dispatch import call, plain
from astjit.runtime.models.iteration import iterable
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


@observing
def shared(recorder: Recorder, thing: Any) -> None:
    """Guard a value that is both unpacked and kept whole, and so cannot be replaced."""
    if not kinds.is_a(thing, list | tuple):
        raise HostWork("AJ102", f"a `{type(thing).__name__}` is unpacked into one of several targets")
    _expand_deeply(recorder, thing, ())


sharing = functools.partial(unconverted, "`with` that unpacks its target")


def mapping(source: Any) -> Any:
    """Make a value safe for Python to unpack with `**`."""
    if current.recorder is None or not hasattr(type(source), "keys"):
        return source
    return dict(iteration.pairs(source))


@observing
def subject(recorder: Recorder, thing: Any, named: tuple[str, ...], compares: bool, values: Any = ()) -> None:
    """Guard the subject of a `match`, whose patterns read the attributes `named` and compare with dotted `values`."""
    for root, path in values:
        plain(recorder, [functools.reduce(functools.partial(call, getattr), path.split("."), root())], "matches")
    for leaf in _expand_deeply(recorder, thing, named):
        if compares and not (kinds.is_constant(leaf) or type(leaf).__eq__ is object.__eq__):
            raise HostWork("AJ205", f"a pattern may compare a `{type(leaf).__name__}` with a value")
        plain(recorder, [leaf] if compares and kinds.is_number(leaf) else [])


def _expand_deeply(recorder: Recorder, thing: Any, named: tuple[str, ...]) -> list[Any]:
    leaves, pending, seen = [], [thing], set()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if type(part) in (list, dict) or kinds.is_a(part, tuple) or type(part).__name__ in ("Size", "OrderedDict"):
            recorder.outside.expand(part)
            pending += part.values() if isinstance(part, dict) else part
        elif kinds.is_constant(part) or (kinds.is_tensor(part) and not named):
            leaves.append(part)
        elif kinds.is_tensor_or_array(part) or hasattr(type(part), "__getitem__") or hasattr(type(part), "__getattr__"):
            raise HostWork("AJ203", f"a pattern looks into a `{type(part).__name__}`")
        else:
            labels = [*named, *getattr(type(part), "__match_args__", ())]
            if any(type(kinds.lookup(type(part), label)) is property for label in labels):
                raise HostWork("AJ203", f"a pattern may run a property of `{type(part).__name__}`")
            pending += [call(getattr, part, label, None) for label in labels]
    return leaves
