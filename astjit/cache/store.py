"""Bytes kept between processes, each under a hash. Nothing that goes wrong here costs more than a compilation."""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32
_ENTRY_BYTES = 4096  # the least that a file takes on disk
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(object|\w+\.partial)")
_SAVES_PER_TRIM = 32
_LARGE_BYTES = 1 << 20  # an entry that always trims


def load(key: str) -> bytes | None:
    """The entry with this key, or None if it is missing or corrupt."""
    try:
        path = _private_folder() / f"{key}.object"
        entry = _read_own_file(path)
    except (OSError, RuntimeError):
        return None
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, contents):
        return None
    with suppress(OSError):
        os.utime(path)  # trimming drops the entries that were used longest ago
    return contents


def _read_own_file(path: Path) -> bytes:
    """Check the file that was opened, as whoever owns a folder above it could swap ours for another."""
    # Opening a pipe in the usual way would block.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        is_entry = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES
        return file.read() if is_entry and _is_private(status) else b""


def save(key: str, contents: bytes) -> None:
    """Keep an entry under a SHA-256 in hexadecimal, unless it would push out most of the others."""
    if len(contents) > MAX_BYTES // 2:
        return
    with suppress(OSError, RuntimeError):
        folder = _private_folder()
        descriptor, partial = tempfile.mkstemp(prefix=f"{key}.", suffix=".partial", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, contents) + contents)
            os.replace(partial, folder / f"{key}.object")
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise
        # Keys are hashes, so this samples the saves of all processes without counting them anywhere.
        if int(key[:8], 16) % _SAVES_PER_TRIM == 0 or len(contents) > _LARGE_BYTES:
            trim(MAX_BYTES)


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def location() -> Path:
    """The folder of the entries, which may not exist yet."""
    root = os.environ.get("ASTJIT_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "astjit")
    return Path(root, "objects")


def _private_folder() -> Path:
    if os.name != "posix":
        raise PermissionError("who may write to the folder cannot be told")
    folder = location()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"another user could have put code in {folder}")
    return folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def entries() -> list[tuple[int, str]]:
    """The size and the path of each entry, the one used last first. There may be tens of thousands."""
    found = []
    with suppress(FileNotFoundError), os.scandir(location()) as listing:
        for entry in listing:
            with suppress(FileNotFoundError):  # another process may trim meanwhile
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    found.append((status.st_mtime, status.st_size, entry.path))
    return [(size, path) for _, size, path in sorted(found, reverse=True)]


def trim(most_bytes: int) -> None:
    """Drop the entries used longest ago."""
    total = 0
    for size, path in entries():
        total += max(size, _ENTRY_BYTES)
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)
