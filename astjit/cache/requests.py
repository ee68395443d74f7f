"""The results of pure work, kept under a hash of all that they depend on. Use them only on the worker."""

import hashlib
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from astjit.cache import encoding, store
from astjit.cache.fingerprint import Fingerprint, NotPlainError

T = TypeVar("T")

is_enabled = True  # tests turn it off, since they replace parts of the compiler

_PACKAGE = Path(__file__).parents[1]
_LOADED_AT = time.time()


class Request:
    """A place for one result, which is found by plain data. With other data, nothing is found and nothing is kept."""

    def __init__(self, *data: Any) -> None:
        self.key: str | None = None
        self.form: str | None = None  # the same for requests that differ only in the examples of what varies
        with suppress(NotPlainError):
            if is_enabled and (version := _version()):
                self._fingerprint = Fingerprint((version, data))
                examples = self._fingerprint.examples
                self.key = Fingerprint((self._fingerprint.form, examples)).form
                self.form = self._fingerprint.form if any(each is not None for each in examples) else None

    def load(self, key: str | None = None) -> Any:
        """The result, or None. Given the `key` of another request of this form, it is that one's."""
        if self.key and (encoded := store.load(key or self.key)):
            with suppress(Exception):
                form, result = encoding.decode(encoded, self._fingerprint.outsiders)
                return result if form == self._fingerprint.form else None
        return None

    def save(self, result: Any) -> None:
        if self.key:
            with suppress(NotPlainError, RecursionError):
                store.save(self.key, encoding.encode((self._fingerprint.form, result), self._fingerprint.places))

    def answer(self, make: Callable[..., T], *arguments: Any) -> T:
        """The result that was kept, or else `make(*arguments)`, which is kept."""
        result = self.load()
        if result is None:
            self.save(result := make(*arguments))
        return result


@cache
def _version() -> str | None:
    """A hash of astjit's source, and of Python's and NumPy's versions. None if the source is not what was loaded."""
    digest, paths = hashlib.sha256(f"{sys.version}{np.__version__}".encode()), sorted(_PACKAGE.rglob("*.py"))
    try:
        for path in paths:
            digest.update(path.read_bytes() + b"\0")
            if _LOADED_AT < path.stat().st_mtime < time.time():
                return None
    except OSError:
        return None
    return digest.hexdigest() if paths else None
