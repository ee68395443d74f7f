"""Findings that a project has accepted. They are known by their text, so they survive when lines move."""

import json
import operator
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from astjit.cli.terminal import UsageError, shown
from astjit.diagnostics.diagnostic import Diagnostic, Location

VERSION = 1
_FIELDS = ("path", "function", "code", "severity", "source")

Key = tuple[str, ...]


class Unused(NamedTuple):
    """An entry that accepted nothing, and the note that it draws if its file was checked."""

    path: str
    code: str
    note: Diagnostic


class Baseline:
    def __init__(self, file: Path, line_at: Callable[[Location], str]) -> None:
        self._file = file
        self._line_at = line_at

    def compare(self, findings: list[Diagnostic]) -> tuple[list[Diagnostic], list[Unused]]:
        """The findings that the baseline does not accept, and its entries that accept more than was found."""
        accepted, new = self.read(), []
        for finding in findings:
            key = self._key(finding)
            accepted[key] -= 1
            if accepted[key] < 0:
                new.append(finding)
        return new, [self._unused(key, count) for key, count in accepted.items() if count > 0]

    def _unused(self, key: Key, count: int) -> Unused:
        path, function, code, _, source = key
        path, times = shown(str(self._file.parent / path)), f", {count} times" if count > 1 else ""
        message = f"stale baseline entry{times}: {code} is not found at `{source}` in {function} of {path}"
        return Unused(path, code, Diagnostic("AJ004", message, Location(shown(str(self._file)), 1), severity="note"))

    def read(self) -> Counter[Key]:
        try:
            document = json.loads(self._file.read_text("utf-8-sig"))
            if (version := document["version"]) != VERSION:
                raise UsageError(f"{self._file}: baseline version {version!r} is not {VERSION}; upgrade astjit")
            key_of = operator.itemgetter(*_FIELDS)
            return Counter({tuple(map(str, key_of(entry))): int(entry["count"]) for entry in document["findings"]})
        except OSError as error:
            raise UsageError(f"{self._file}: {error.strerror}; --write-baseline makes a baseline") from None
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{self._file}: this is not a baseline that astjit wrote") from None

    def write(self, findings: list[Diagnostic], checked: list[str]) -> None:
        """Replace the entries of the checked files, and keep those of other files that still exist."""
        counts = Counter(map(self._key, findings))
        replaced = {*map(self._relative, checked)}
        for key, count in self.read().items() if self._file.exists() and self._file.stat().st_size else ():
            if key[0] not in replaced and (self._file.parent / key[0]).exists():
                counts[key] = max(counts[key], count)
        entries = [dict(zip(_FIELDS, key), count=count) for key, count in sorted(counts.items())]
        temporary = self._file.with_name(f".{self._file.name}.{os.getpid()}")
        try:
            with temporary.open("w", encoding="utf-8") as file:
                file.write(json.dumps({"version": VERSION, "findings": entries}, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._file)
        except OSError as error:
            raise UsageError(f"{self._file}: {error.strerror}") from None
        finally:
            if os.path.exists(temporary):
                temporary.unlink()

    def _key(self, finding: Diagnostic) -> Key:
        location = finding.location
        source = " ".join(self._line_at(location).split())
        return self._relative(location.path), location.function, finding.code, finding.severity, source

    def _relative(self, path: str) -> str:
        return Path(os.path.relpath(path, self._file.parent)).as_posix()
