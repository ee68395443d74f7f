"""The hooks about the running frame: its locals, its globals, and how it leaves a region."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from astjit.runtime.kinds import MISSING, UNBOUND
from astjit.runtime.models.dispatch import attempt, call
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
            recorder.outside.root(namespace, "globals()")
            if recorder.outside.read_key(namespace, name, name) is not MISSING:
                break


def writes(*names: str) -> None:
    if recorder := current.recorder:
        namespace = sys._getframe(1).f_globals
        recorder.mutated.append(None)
        for name in names:
            recorder.outside.will_write(namespace, name)
            recorder.globals_written[id(namespace), name] = namespace, recorder.stack()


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
