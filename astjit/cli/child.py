"""The process in which `astjit run` runs a script. It writes each event out at once, because it may be killed."""

import builtins
import contextlib
import json
import os
import sys
from dataclasses import asdict, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from astjit.cli.crash import CrashReporter
from astjit.runtime.events import listen

EVENTS, STACK = "events.jsonl", "stack.txt"

_until_exit = contextlib.ExitStack()  # the script's threads and exit handlers outlive its last line


def main(folder: str, script: str, *arguments: str) -> None:
    """Run the script, and leave its events and the stack of any crash in the folder."""
    log = os.open(Path(folder, EVENTS), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(record: dict[str, Any]) -> None:
        os.write(log, f"{json.dumps(record)}\n".encode())

    _until_exit.enter_context(listen(lambda event: write(asdict(replace(event, variant=None)))))
    CrashReporter(Path(folder, STACK), write).install()
    _execute(script, arguments)


def _execute(script: str, arguments: tuple[str, ...]) -> None:
    """Run a script as `python SCRIPT` would."""
    path = os.path.abspath(script)
    loader = SourceFileLoader("__main__", path)
    module = ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        traceback = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
