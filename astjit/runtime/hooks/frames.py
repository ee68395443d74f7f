"""The hooks about the running frame: its locals, its globals, and how it leaves a region."""

import __future__

import contextlib
import functools
import importlib.util
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, UNBOUND
from astjit.runtime.models.dispatch import attempt, call, plain
from astjit.runtime.recording.context import HostWork, current, locals_of
from astjit.runtime.recording.recorder import Recorder


def local(name: str) -> Any:
    return locals_of(sys._getframe(1)).get(name, UNBOUND)


def leave(kind: str) -> None:
    """Note how the region is left: by "break", by "continue", or for the "next" statement."""
    if recorder := current.recorder:
        recorder.changes.leave(kind, None)


def result(value: Any) -> Any:
    """Note that the region is left by returning this value."""
    if recorder := current.recorder:
        recorder.changes.leave("return", value)
    return value


def unconverted(construct: str, thing: Any = None) -> Any:
    if recorder := current.recorder:
        recorder.abandon(HostWork("AJ102", f"{construct} runs as Python"))
    return thing


def _on_names(bookkeeping: Callable[[Recorder, types.FrameType, str], None]) -> Callable[..., None]:
    """A hook that takes names, and lets the recorder, if there is one, look at each in the caller's frame."""

    @functools.wraps(bookkeeping)
    def hook(*names: str) -> None:
        for name in names:
            if recorder := current.recorder:
                attempt(recorder, bookkeeping, recorder, sys._getframe(1), name)

    return hook


@_on_names
def reads(recorder: Recorder, frame: types.FrameType, name: str) -> None:
    """Guard a global or a builtin that Python is about to read."""
    if recorder.outside.read_global(frame.f_globals, name) is MISSING:
        recorder.outside.read_global(frame.f_builtins, name)


@_on_names
def writes(recorder: Recorder, frame: types.FrameType, name: str) -> None:
    recorder.changes.will_bind_global(frame.f_globals, name)


def annotates(*paths: str) -> None:
    """Guard the dotted names that an inner function's annotations are about to read, unless they are postponed."""
    frame = sys._getframe(1)
    if not (recorder := current.recorder) or frame.f_code.co_flags & __future__.annotations.compiler_flag:
        return
    variables = ChainMap(locals_of(frame), frame.f_globals, frame.f_builtins)
    for first, *attributes in (path.split(".") for path in paths):
        thing = variables.get(first)
        while attributes and kinds.is_a(thing, types.ModuleType | type):
            thing = call(getattr, thing, attributes.pop(0), None)
        if current.recorder and type(thing).__module__ not in ("typing", "typing_extensions", "types"):
            attempt(recorder, plain, recorder, [thing])


@_on_names
def imports(recorder: Recorder, frame: types.FrameType, module: str) -> None:
    """Guard what `sys.modules` holds for a module that is about to be imported."""
    recorder.outside.root(sys.modules, "sys.modules")
    with contextlib.suppress(ImportError):  # the statement itself is about to raise it
        recorder.outside.read_key(sys.modules, _absolute(module, frame))


def _absolute(module: str, frame: Any) -> str:
    return importlib.util.resolve_name(module, frame.f_globals.get("__package__"))


def imported(module: str, name: str) -> Any:
    absolute = _absolute(module, sys._getframe(1))
    found = call(getattr, sys.modules[absolute], name, MISSING)
    return sys.modules[f"{absolute}.{name}"] if found is MISSING else found
