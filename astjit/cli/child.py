"""The process in which `astjit run` runs a script. It writes each event out at once, because it may be killed."""

import builtins
import contextlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from astjit.cli.crash import CrashReporter
from astjit.cli.terminal import UsageError
from astjit.runtime.events import listen

EVENTS, STACK = "events.jsonl", "stack.txt"
COMPILE, MODULE = "compile", "module"  # the switches

_until_exit = contextlib.ExitStack()  # the script's threads and exit handlers outlive its last line


class _AfterPaddle:
    """A finder that calls a function once Paddle is imported. We cannot import it first: the script may set it up."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "paddle" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self._callback()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def main(folder: str, switches: str, target: str, *arguments: str) -> None:
    """Run the script or the module, and leave its events and the stack of any crash in the folder."""
    log = os.open(Path(folder, EVENTS), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(record: dict[str, Any]) -> None:
        os.write(log, f"{json.dumps(record)}\n".encode())

    def take_over() -> None:
        reporter.arm()  # Paddle's import takes the fatal signals
        if COMPILE in switches.split():
            import_module("astjit.runtime.interception").install()

    _until_exit.enter_context(listen(lambda event: write(asdict(replace(event, variant=None)))))
    reporter = CrashReporter(Path(folder, STACK), write)
    reporter.arm()
    sys.meta_path.insert(0, _AfterPaddle(take_over))
    _execute(_load_module if MODULE in switches.split() else _load_script, target, arguments, write)


def _execute(
    load: Callable[[str, ModuleType], CodeType], target: str, arguments: Sequence[str], write: Callable[..., None]
) -> None:
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.argv = [target, *arguments]
    try:
        exec(load(target, module), vars(module))
    except UsageError as error:
        write({"topic": "usage", "message": str(error)})
        sys.exit(2)
    except Exception as error:
        traceback = _without_own_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


def _load_script(script: str, module: ModuleType) -> CodeType:
    """Set `__main__` and `sys.path` up as `python SCRIPT` does, and give the code to run."""
    path = os.path.abspath(script)
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _load_module(name: str, module: ModuleType) -> CodeType:
    """As `_load_script`, for `python -m NAME`. This process was started by `-m` too, so `sys.path` is right.

    `runpy.run_module` would take `__main__` and `sys.argv` away again while the module's threads still run.
    """
    sys.argv[0] = "-m"  # while the packages around it are imported
    _, spec, code = runpy._get_module_details(name, UsageError)  # type: ignore[attr-defined]
    vars(module).update(__file__=spec.origin, __loader__=spec.loader, __cached__=spec.cached)
    vars(module).update(__package__=spec.parent, __spec__=spec)
    sys.argv[0] = spec.origin
    return code


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


if __name__ == "__main__":
    main(*sys.argv[1:])
