"""`astjit check`: from paths to findings, output and an exit status."""

import functools
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import astjit
from astjit.analysis.files import Unreadable
from astjit.cli.baseline import Baseline
from astjit.cli.comments import IgnoreComments
from astjit.cli.findings import Checker
from astjit.cli.settings import Settings
from astjit.cli.terminal import UsageError, shown, wants_colour, with_progress
from astjit.diagnostics import formats, render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import counted

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def check(paths: list[Path], settings: Settings, output_format: str, write_baseline: bool) -> int:
    """Check the files at and below the paths, print the findings, and give the exit status."""
    if write_baseline and not settings.baseline:
        raise UsageError("--write-baseline needs --baseline FILE, or `baseline` in [tool.astjit]")
    checker = Checker()
    sources = checker.project.sources

    def line_at(location: Location) -> str:
        source = sources.get(os.path.abspath(location.path))
        return source.lines[location.line - 1] if source else ""

    files = list(dict.fromkeys(shown(file) for path in paths for file in _files(str(path), settings)))
    failures = [failure for file in with_progress(files, "Checking") if (failure := _attempt(checker, file))]
    comments = functools.cache(lambda path: IgnoreComments(sources[os.path.abspath(path)].text))
    findings = [
        finding
        for finding in sorted(checker.findings(), key=_place)
        if not settings.excludes(finding.location.path)
        and not settings.ignores(finding.location.path, finding.code)
        and not comments(finding.location.path).ignores(finding.location.line, finding.code)
    ]
    accepted = len(findings)
    if settings.baseline:
        baseline = Baseline(settings.baseline, line_at)
        if write_baseline:
            baseline.write(findings, [file for file in files if os.path.abspath(file) in sources])
        findings = baseline.new_among(findings)
    accepted -= len(findings)

    diagnostics = sorted([*failures, *findings], key=_place)
    if output_format == "text":
        for diagnostic in diagnostics:
            line = line_at(diagnostic.location) or (None if diagnostic.code == "AJ002" else "")
            print(render.text(diagnostic, colour=wants_colour(sys.stdout), line=line), end="\n\n")
        print(_summary(diagnostics, len(files), accepted))
    elif output_format == "sarif":
        print(formats.as_sarif(diagnostics, astjit.__version__))
    elif output := (formats.as_json if output_format == "json" else formats.as_github)(diagnostics):
        print(output)
    return 2 if failures else int(any(settings.strict or finding.severity == "error" for finding in findings))


def _files(path: str, settings: Settings) -> Iterator[str]:
    if not os.path.isdir(path):
        yield from () if settings.excludes(path) else (path,)
        return
    unlisted: list[OSError] = []
    for folder, folders, names in os.walk(path, onerror=unlisted.append):
        folders[:] = sorted(name for name in folders if not _is_skipped(os.path.join(folder, name), settings))
        sources = sorted(name for name in names if name.lower().endswith(".py") and not name.startswith("."))
        yield from itertools.filterfalse(settings.excludes, (os.path.join(folder, name) for name in sources))
    yield from (error.filename for error in unlisted)


def _is_skipped(folder: str, settings: Settings) -> bool:
    name = os.path.basename(folder)
    is_environment = os.path.exists(os.path.join(folder, "pyvenv.cfg"))
    return name.startswith(".") or name in _SKIPPED_FOLDERS or is_environment or settings.excludes(folder)


def _attempt(checker: Checker, file: str) -> Diagnostic | None:
    """Check one file, and give what stopped that, if anything did."""
    try:
        checker.check(file)
        return None
    except Unreadable as error:
        return error.diagnostic
    except RecursionError:
        code, message = "AJ302", "the file and its imports are nested too deeply"
    except Exception as error:
        code, message = "AJ901", f"astjit failed on this file: {error!r}"
    return Diagnostic(code, message, Location(file, 1), severity="error")


def _place(diagnostic: Diagnostic) -> tuple[str, int, int, str]:
    return diagnostic.location.path, diagnostic.location.line, diagnostic.location.column, diagnostic.code


def _summary(diagnostics: list[Diagnostic], files: int, accepted: int) -> str:
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    found = f"{counted(errors, 'error')}, {counted(len(diagnostics) - errors, 'warning')}"
    return f"Checked {counted(files, 'file')}: {found}" + (f" ({accepted} more in the baseline)." if accepted else ".")
