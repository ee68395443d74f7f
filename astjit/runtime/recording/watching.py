"""Watching a call of Paddle or NumPy for what no `OpDef` tells: a warning, or a call of a replaced function."""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from astjit.bridge import paddle_setup
from astjit.bridge.paddle_api import layers_of
from astjit.runtime import kinds
from astjit.runtime.recording.context import OWN_FOLDER, HostWork
from astjit.runtime.recording.recorder import Recorder

_WARN_THROUGH_OTHERS = frozenset({"std"})


class Watched:
    """A call without arguments. It runs under a profile function, but only where there may be something to find."""

    def __init__(self, recorder: Recorder, function: Any, call: Callable[[], Any]) -> None:
        self._recorder = recorder
        self._function = function
        self._call = call
        self._entrances = paddle_setup.entrances() if paddle_setup.current().replaced else {}
        self._replaced = ""
        self._warned = False

    def __call__(self) -> Any:
        may_warn = type(self._function) is types.FunctionType and _may_warn(self._function)
        if not (self._entrances or may_warn):
            return self._call()
        profiler: Any = sys.getprofile()
        if profiler is not None and not callable(profiler) and not hasattr(profiler, "enable"):
            # A profiler in C could not be put back, so the worst is assumed.
            self._replaced, self._warned = next(iter(self._entrances.values()), ""), may_warn
            return self._call()
        try:
            sys.setprofile(self._notice)
            return self._call()
        finally:
            if profiler is None or callable(profiler):
                sys.setprofile(profiler)
            else:
                profiler.enable()

    def _notice(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "call":
            callee, caller = frame.f_code, frame.f_back
        elif event == "c_call":
            caller = frame
        else:
            return
        self._warned |= callee is warnings.warn
        if callee in self._entrances and caller and _names(caller.f_code, self._entrances[callee], callee):
            self._replaced = self._entrances[callee]

    def require_ordinary(self) -> None:
        """Raise HostWork unless a kernel could stand for the call that was made."""
        name = kinds.describe(self._function)
        if self._replaced:
            raise HostWork("AJ203", f"`{name}` calls `{self._replaced}`, which was replaced")
        if self._warned and self._recorder.guard_query("the warning filters", _repeats_warnings):
            raise HostWork("AJ203", f"`{name}` gives a warning on every call")


def _names(caller: types.CodeType, path: str, callee: Any) -> bool:
    """Whether the caller may have reached the callee as a replacement. The operand check's own calls do not count."""
    if caller.co_filename.startswith(OWN_FOLDER):
        return False
    return type(callee) is types.CodeType or path.rpartition(".")[2] in caller.co_names


@functools.cache
def _may_warn(function: types.FunctionType) -> bool:
    layers = (layer for layer in layers_of(function) if type(layer) is types.FunctionType)
    return function.__name__ in _WARN_THROUGH_OTHERS or any("warn" in layer.__code__.co_names for layer in layers)


def _repeats_warnings() -> bool:
    """Whether a warning that the recording has given may be shown again, or raised."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(UserWarning, category) and action in ("error", "always"):
            return True
        if issubclass(UserWarning, category) and not (message or module or line):
            return False
    return False
