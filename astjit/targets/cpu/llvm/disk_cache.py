"""Object files kept between processes. Nothing that goes wrong here costs more than a compilation."""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32
_ENTRY_BYTES = 4096  # the least that a file takes on disk
_STORES_PER_TRIM = 32


def load(key: str) -> bytes | None:
    """The object file with this key, or None if it is missing or corrupt."""
    try:
        path = _folder() / f"{key}.object"
        entry = path.read_bytes()
    except (OSError, RuntimeError):
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, code):
        return None
    with suppress(OSError):
        os.utime(path)  # trimming drops the entries that were used longest ago
    return code


def store(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):
        folder = _folder()
        descriptor, partial = tempfile.mkstemp(suffix=".object", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(partial, folder / f"{key}.object")
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise
        # Keys are hashes, so this samples the stores of all processes without counting them anywhere.
        if int(key[:8], 16) % _STORES_PER_TRIM == 0:
            _trim(folder)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _folder() -> Path:
    root = os.environ.get("ASTJIT_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "astjit")
    folder = Path(root, "objects")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"another user could have put code in {folder}")
    return folder


def _trim(folder: Path) -> None:
    """Drop the entries used longest ago. A full cache has tens of thousands, so little is read of each."""
    with os.scandir(folder) as listing:
        statuses = ((entry.stat(), entry.name) for entry in listing if entry.name.endswith(".object"))
        entries = sorted(((status.st_mtime, status.st_size, name) for status, name in statuses), reverse=True)
    total = 0
    for _, size, name in entries:
        total += max(size, _ENTRY_BYTES)
        if total > MAX_BYTES:
            (folder / name).unlink(missing_ok=True)
