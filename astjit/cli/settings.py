"""The settings of `astjit check`, from `[tool.astjit]` in pyproject.toml."""

import os
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from astjit.cli.terminal import UsageError, shown
from astjit.diagnostics.rules import RULES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Settings:
    root: Path = field(default_factory=Path.cwd)  # patterns and the baseline are relative to it
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    per_file_ignores: dict[str, tuple[str, ...]] = field(default_factory=dict)
    strict: bool = False
    baseline: Path | None = None
    entry_points: tuple[tuple[str, str], ...] = ()  # patterns of a file and of a function
    is_from_a_file: bool = False

    def excludes(self, path: str) -> bool:
        return any(self.matches(path, pattern) for pattern in self.exclude)

    def ignores(self, path: str, code: str) -> bool:
        patterns = (pattern for pattern, codes in self.per_file_ignores.items() if code in codes)
        return code in self.ignore or any(self.matches(path, pattern) for pattern in patterns)

    def matches(self, path: str, pattern: str) -> bool:
        """Whether a pattern matches the file or a folder above it, by its path from the root or by its name alone."""
        relative = Path(os.path.relpath(path, self.root))
        pattern = pattern.removeprefix("./").rstrip("/")
        parts = (part for part in (relative, *relative.parents) if part.name not in ("", ".."))
        return any(fnmatchcase(text, pattern) for part in parts for text in (part.as_posix(), part.name))


def find(paths: list[str], config: Path | None) -> Settings:
    """The settings in `config`, or else in the nearest pyproject.toml above the paths that has any."""
    if config:
        return _parsed(config, _table(config) or {})
    common = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))
    for folder in (common, *common.parents):
        file = folder / "pyproject.toml"
        if os.path.isfile(file) and (table := _table(file)) is not None:
            return _parsed(file, table)
    return Settings()


def known_codes(codes: list[str], source: str) -> tuple[str, ...]:
    """The codes in upper case. One that names no rule raises a UsageError, which blames `source`."""
    cleaned = tuple(code.strip().upper() for code in codes)
    for code in cleaned:
        if code not in RULES:
            raise UsageError(f"{source}: there is no rule {code}; `astjit rule` lists them")
    return cleaned


def _table(file: Path) -> Any:
    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise UsageError(f"{shown(str(file))}: {getattr(error, 'strerror', error)}") from None
    return tools.get("astjit") if isinstance(tools, dict) else None


def _parsed(file: Path, table: Any) -> Settings:
    source = f"{shown(str(file))}: [tool.astjit]"
    if not isinstance(table, dict):
        raise UsageError(f"{source} must be a table")
    remaining = dict(table)

    def take(key: str, default: Any, wanted: str) -> Any:
        value = remaining.pop(key, default)
        if type(value) is not type(default):
            raise UsageError(f"{source} {key} must be {wanted}")
        return value

    def strings(value: Any, key: str) -> list[str]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise UsageError(f"{source} {key} must be a list of strings")
        return value

    def entry_point(text: str) -> tuple[str, str]:
        pattern, _, function = text.rpartition(":")
        if not pattern or not function:
            raise UsageError(f'{source} entry-points: {text!r} is not FILE:FUNCTION, as in "assigner.py:*.assign"')
        return pattern, function

    root, baseline = Path(os.path.abspath(file)).parent, take("baseline", "", "a path")
    per_file = take("per-file-ignores", {}, "a table")
    settings = Settings(
        root,
        exclude=tuple(strings(remaining.pop("exclude", []), "exclude")),
        ignore=known_codes(strings(remaining.pop("ignore", []), "ignore"), source),
        per_file_ignores={pattern: known_codes(strings(codes, pattern), source) for pattern, codes in per_file.items()},
        strict=take("strict", False, "true or false"),
        baseline=root / baseline if baseline else None,
        entry_points=tuple(map(entry_point, strings(remaining.pop("entry-points", []), "entry-points"))),
        is_from_a_file=True,
    )
    for key in remaining:
        known = "baseline, entry-points, exclude, ignore, per-file-ignores and strict"
        raise UsageError(f"{source} has no setting {key!r}; it takes {known}")
    return settings
