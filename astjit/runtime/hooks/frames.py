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


def observing(action: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that gives back its first argument, and lets the recorder, if there is one, look at all of them."""

    @functools.wraps(action)
    def hook(thing: Any, *more: Any) -> Any:
        if recorder := current.recorder:
            attempt(recorder, action, recorder, thing, *more)
        return thing

    return hook


def local(name: str) -> Any:
    return locals_of(sys._getframe(1)).get(name, UNBOUND)


def leave(kind: str, value: Any = None) -> Any:
    if recorder := current.recorder:
        recorder.exit = kind, value, recorder.stack()
    return value


def unconverted(construct: str, thing: Any = None) -> Any:
    if recorder := current.recorder:
        recorder.abandon(HostWork("AJ102", f"{construct} runs as Python"))
    return thing


def reads(*names: str) -> None:
    if recorder := current.recorder:
        attempt(recorder, _read_globals, recorder, sys._getframe(1), names)


def _read_globals(recorder: Recorder, frame: Any, names: tuple[str, ...]) -> None:
    for name in names:
        for namespace in (frame.f_globals, frame.f_builtins):
            if recorder.outside.read_global(namespace, name) is not MISSING:
                break


def annotates(*paths: str) -> None:
    """The annotations of an inner function are about to read these dotted names, unless they are postponed."""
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


def writes(*names: str) -> None:
    if recorder := current.recorder:
        namespace = sys._getframe(1).f_globals
        recorder.mutated.append(None)
        for name in names:
            recorder.outside.will_write(namespace, name)
            written = namespace, namespace.get(name, MISSING), recorder.stack()
            recorder.globals_written.setdefault((id(namespace), name), written)


def imports(*modules: str) -> None:
    if recorder := current.recorder:
        attempt(recorder, _read_modules, recorder, sys._getframe(1), modules)


def _read_modules(recorder: Recorder, frame: Any, modules: tuple[str, ...]) -> None:
    recorder.outside.root(sys.modules, "sys.modules")
    for module in modules:
        with contextlib.suppress(ImportError):  # the statement itself is about to raise it
            recorder.outside.read_key(sys.modules, _absolute(module, frame))


def _absolute(module: str, frame: Any) -> str:
    return importlib.util.resolve_name(module, frame.f_globals.get("__package__"))


def imported(module: str, name: str) -> Any:
    absolute = _absolute(module, sys._getframe(1))
    found = call(getattr, sys.modules[absolute], name, MISSING)
    return sys.modules[f"{absolute}.{name}"] if found is MISSING else found
