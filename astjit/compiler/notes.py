"""What the earlier runs of a script noted about the sizes that change, so that this one need not find it out again.

A note decides which calls run as recordings and which routines serve the others, and so how results are rounded.
Training must give the same bits whatever the cache holds, and is fed by calls without gradients too, such as a
teacher's. So a script that is seen to train has no notes, in this run or any later one.
"""

import atexit
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from astjit import worker
from astjit.bridge.paddle_optimizers import has_stepped
from astjit.cache.requests import Request

MAX_NOTES = 4096
_TRAINS = "the script trains"  # in place of its notes


class Notes:
    """One script's notes. A run reads them as they were at its start, so its own do not change its course."""

    def __init__(self, *script: Any) -> None:
        self._request = Request("notes", *script)
        found = self._request.load()
        self._trains = found == _TRAINS
        self._earlier: dict[Any, Any] = found if type(found) is dict else {}

    def recall(self, key: Any) -> Any:
        return None if self._trains or has_stepped() else self._earlier.get(key)

    def add(self, key: Any, note: Any) -> None:
        """Keep a note for later runs. It is written at once, since servers end by being killed."""
        if has_stepped():
            self.close()
        elif not self._trains and note != self._earlier.get(key):
            worker.run(self._write, key, note)

    def _write(self, key: Any, note: Any) -> None:
        notes = self._request.load() or {}  # other processes of the script may have added theirs
        if type(notes) is dict:
            notes.pop(key, None)
            self._request.save(dict([*notes.items(), (key, note)][-MAX_NOTES:]))

    def close(self) -> None:
        """Take note that the script trains."""
        if not self._trains:
            worker.run(self._request.save, _TRAINS)
            self._trains = True

    def close_if_stepped(self) -> None:
        if has_stepped() and not self._trains:
            self._request.save(_TRAINS)


@worker.once
def of_script() -> Notes:
    """The notes of the running script, which is known by its place and its text."""
    name = sys.argv[0] if sys.argv else ""
    script: tuple[Any, ...] = (name, *sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1])  # as after `-c`
    with suppress(OSError, ValueError):
        if (path := Path(name).resolve()).is_file():
            script = str(path), path.read_bytes()
    notes = Notes(*script)
    atexit.register(notes.close_if_stepped)
    return notes
