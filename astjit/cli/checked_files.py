"""The files that `astjit check` is given, and the projects that they belong to."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from astjit.analysis.codebase import Codebase
from astjit.cli.settings import Settings

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def files_in(top: str, settings: Settings, *, only_packages: bool = False) -> Iterator[str]:
    """The Python files and notebooks below a folder, and then the folders that cannot be listed."""
    unlisted: list[OSError] = []
    for folder, folders, names in os.walk(top, onerror=unlisted.append):
        kept = (name for name in folders if not only_packages or _is_package(Path(folder, name)))
        folders[:] = sorted(name for name in kept if not _is_skipped(os.path.join(folder, name), settings))
        sources = sorted(name for name in names if name.lower().endswith((".py", ".ipynb")) and name[0] != ".")
        yield from (path for name in sources if not settings.excludes(path := os.path.join(folder, name)))
    yield from (error.filename for error in unlisted)


def codebase_around(paths: list[str], files: list[str], settings: Settings) -> Codebase:
    """The files, with all others of the projects that the paths are in."""
    folders = dict.fromkeys(Path(os.path.abspath(path if os.path.isdir(path) else Path(path).parent)) for path in paths)
    roots = list(dict.fromkeys(_root(folder, settings) for folder in folders))
    roots += [settings.root] if settings.entry_points and settings.root not in roots else []

    def listing() -> Iterator[str]:
        yield from files
        for root in roots:
            yield from files_in(str(root), settings, only_packages=_is_shared(root))

    return Codebase(listing(), [folder for root in roots for folder in (root, root / "src")])


def _root(folder: Path, settings: Settings) -> Path:
    """The top folder of the project that holds a folder."""
    upwards = [folder, *folder.parents]
    if installed := next((one for one in upwards if one.parent.name.endswith("-packages")), None):
        return installed
    if settings.is_from_a_file and settings.root in upwards:
        return settings.root
    own = [one for one in upwards if not _is_shared(one)]
    marked = (one for one in own if any(os.path.exists(one / mark) for mark in _PROJECT_MARKS))
    above_packages = next((one for one in upwards if not _is_package(one)), folder)
    return next(marked, None) or (Path.cwd() if Path.cwd() in own and not _is_package(Path.cwd()) else above_packages)


def _is_shared(folder: Path) -> bool:
    """Whether a folder holds all kinds of things, and so is no project."""
    return folder == Path(tempfile.gettempdir()) or Path(os.path.expanduser("~")).is_relative_to(folder)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _is_skipped(folder: str, settings: Settings) -> bool:
    name = os.path.basename(folder)
    is_environment = any(os.path.exists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)
    return name.startswith(".") or name in _SKIPPED_FOLDERS or is_environment or settings.excludes(folder)
