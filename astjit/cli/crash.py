"""Describing a native crash from inside the dying process.

Nothing is paid until the signal comes. Then `faulthandler` writes the Python stack, which is always safe, and passes
the signal to a handler that runs Python on the frames that are still alive. That may fail on a corrupt heap, so the
parent falls back on the stack alone.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import astjit
from astjit.cli.call_frames import describe_frame

_FATAL = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_SIGNAL_STACK_BYTES = 8 << 20  # faulthandler's own is too small to run Python on


class _SignalStack(ctypes.Structure):
    _size_and_flags = [("size", ctypes.c_size_t), ("flags", ctypes.c_int)]  # noqa: RUF012
    _fields_ = [("base", ctypes.c_void_p), *(_size_and_flags[::-1] if sys.platform == "linux" else _size_and_flags)]


class CrashReporter:
    def __init__(self, stack_file: Path, write: Callable[[dict[str, Any]], None]) -> None:
        self._stack_file = os.open(stack_file, os.O_WRONLY | os.O_CREAT)
        self._write = write
        self._process = os.getpid()
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._on_signal)
        self._memory = ctypes.create_string_buffer(_SIGNAL_STACK_BYTES)
        if os.name == "posix":
            os.register_at_fork(after_in_child=faulthandler.disable)

    def arm(self) -> None:
        """Take the fatal signals, from whoever has them."""
        faulthandler.disable()
        for name in _FATAL if os.name == "posix" else ():
            ctypes.CDLL(None).signal(getattr(signal, name), self._handler)
        faulthandler.enable(self._stack_file, all_threads=False)
        if os.name == "posix":
            stack = _SignalStack(base=ctypes.addressof(self._memory), size=_SIGNAL_STACK_BYTES)
            ctypes.CDLL(None).sigaltstack(ctypes.byref(stack), None)

    def _on_signal(self, number: int) -> None:
        with contextlib.suppress(SystemError):  # the native code may have left an exception set
            faulthandler.disable()
        for name in _FATAL:
            ctypes.CDLL(None).signal(getattr(signal, name), None)
        with contextlib.suppress(BaseException):
            if os.getpid() == self._process and (frame := sys._getframe().f_back):
                for recompute in (False, True):  # the second try calls into libraries, and may not come back
                    places = [describe_frame(one, recompute) for one in _frames(frame)]
                    self._write({"topic": "crash", "places": places})
                    sys.stdout.flush()
        os.kill(os.getpid(), number)


def users_place(paths: Sequence[str]) -> int:
    """Of a stack's files, innermost first, the first that is the user's own, or else the first that is not astjit's."""
    ours = os.path.join(os.path.dirname(astjit.__file__), "")
    installed = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))
    files = [(index, path) for index, path in enumerate(paths) if not path.startswith((ours, "<"))]
    return next((index for index, path in files if not path.startswith(installed)), files[0][0] if files else 0)


def _frames(innermost: FrameType) -> list[FrameType]:
    """The user's frame, and the innermost one where that is another."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    return list(dict.fromkeys([frames[users_place([frame.f_code.co_filename for frame in frames])], innermost]))
