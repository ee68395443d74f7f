"""Puts a model's files in place only once they are whole and have been tried."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (".json", ".pdiparams")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[str]:
    """Give a prefix to write to, whose files replace those of `path` only if the block ends normally."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # On the same disk, so that moves are atomic.
    with tempfile.TemporaryDirectory(prefix=".astjit-export-", dir=path.parent, ignore_cleanup_errors=True) as folder:
        yield os.path.join(folder, "new")
        _move_in(folder, path)


def _move_in(folder: str, path: Path) -> None:
    for suffix in SUFFIXES:
        if os.path.isdir(f"{path}{suffix}"):
            raise IsADirectoryError(f"{path}{suffix} is a directory")
        with open(os.path.join(folder, f"new{suffix}"), "rb+") as file:
            os.fsync(file.fileno())
    # Both old files go before a new one comes, so that no reader pairs a program with another's parameters.
    moves = [(f"{path}{s}", os.path.join(folder, f"old{s}")) for s in SUFFIXES if os.path.lexists(f"{path}{s}")]
    moves += [(os.path.join(folder, f"new{suffix}"), f"{path}{suffix}") for suffix in reversed(SUFFIXES)]
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)
        undo.pop_all()
