"""`astjit check`: from paths to findings, output and an exit status."""

import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import astjit
from astjit.analysis.files import NotPython
from astjit.cli import named_functions
from astjit.cli.baseline import Baseline
from astjit.cli.checked_files import codebase_around, files_in
from astjit.cli.comments import IgnoreComments
from astjit.cli.findings import Checker
from astjit.cli.settings import Settings
from astjit.cli.terminal import UsageError, shown, wants_colour
from astjit.diagnostics import formats, render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import counted

_NOTHING_ANALYSED = """\
No function was analysed, so this says nothing about the code: none is converted, or is a Layer's `forward`.
Name one with `astjit check FILE:FUNCTION`, or with `entry-points = ["assigner.py:*.assign"]` in [tool.astjit]."""


def check(arguments: list[str], settings: Settings, output_format: str, write_baseline: bool) -> int:
    """Check the files, folders and functions, print the findings, and give the exit status."""
    if write_baseline and not settings.baseline:
        raise UsageError("--write-baseline needs --baseline FILE, or `baseline` in [tool.astjit]")
    targets = [(shown(path), function) for path, function in map(named_functions.split, arguments)]
    folders = [path for path, _ in targets if os.path.isdir(path)]
    targets = [target for target in targets if target[0] not in folders and not settings.excludes(target[0])]
    listed = [shown(file) for folder in folders for file in files_in(folder, settings)]
    whole = list(dict.fromkeys([*listed, *(path for path, function in targets if not function)]))
    files = list(dict.fromkeys([*whole, *(path for path, _ in targets)]))

    checker = Checker(codebase_around([*folders, *(path for path, _ in targets)], files, settings), settings)
    checker.check(whole, [target for target in targets if target[1]])
    for file in set(listed).difference(path for path, _ in targets):
        if isinstance(checker.failures.get(file), NotPython):  # a folder may hold notebooks in other languages
            del checker.failures[file]
            files.remove(file)

    report = _Report(checker, settings, [file for file in whole if file in files and file not in checker.failures])
    if settings.baseline:
        report.compare(Baseline(settings.baseline, report.line_at), folders, write_baseline)
    report.show(output_format, len(files))
    fails = any(settings.strict or finding.severity == "error" for finding in report.findings)
    return 2 if checker.failures else int(fails)


class _Report:
    """The findings that are not left out, and notes about what leaves none out. `whole` are the files fully checked."""

    def __init__(self, checker: Checker, settings: Settings, whole: list[str]) -> None:
        self._checker = checker
        self._settings = settings
        self._sources = checker.project.sources
        self._whole = whole
        self._accepted = 0
        comments = functools.cache(lambda path: IgnoreComments(path, self._sources[os.path.abspath(path)].text))
        uncommented = [one for one in checker.findings() if not comments(one.location.path).ignores(one)]
        self.findings = sorted(filter(self._is_wanted, uncommented), key=_place)
        self._notes = [note for file in whole for note in comments(file).unused()]

    def line_at(self, location: Location) -> str:
        source = self._sources.get(os.path.abspath(location.path))
        return source.lines[location.line - 1] if source else ""

    def compare(self, baseline: Baseline, folders: list[str], write: bool) -> None:
        """Leave out what a baseline accepts, and note its stale entries. With `write`, it accepts everything first."""
        if write:
            baseline.write(self.findings, self._whole)
        found, whole = self.findings, set(self._whole)
        self.findings, unused = baseline.compare(found)
        self._accepted = len(found) - len(self.findings)
        checked_folders = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
        for entry in unused:
            is_gone = os.path.abspath(entry.path).startswith(checked_folders) and not os.path.exists(entry.path)
            if (entry.path in whole or is_gone) and not self._settings.ignores(entry.path, entry.code):
                self._notes.append(entry.note)

    def show(self, output_format: str, files: int) -> None:
        """Print the report. A format for programs holds findings alone, so the rest goes to standard error."""
        failures = [(failure.diagnostic, failure.line) for failure in self._checker.failures.values()]
        excerpts = sorted([*failures, *self._excerpts(self.findings)], key=lambda pair: _place(pair[0]))
        notes = list(self._excerpts([note for note in self._notes if self._is_wanted(note)]))
        diagnostics = [diagnostic for diagnostic, _ in excerpts]
        stream = sys.stdout if output_format == "text" else sys.stderr
        if output_format == "json":
            print(formats.as_json(diagnostics))
        elif output_format == "sarif":
            print(formats.as_sarif(diagnostics, astjit.__version__))
        elif output_format == "github" and (diagnostics or notes):
            print(formats.as_github([*diagnostics, *(note for note, _ in notes)]))
        for diagnostic, line in {"text": [*excerpts, *notes], "github": []}.get(output_format, notes):
            print(render.text(diagnostic, colour=wants_colour(stream), line=line), end="\n\n", file=stream)
        if output_format == "text":
            print(self._summary(diagnostics, len(notes), files))
        if not self._checker.analysed and not failures:
            print(_NOTHING_ANALYSED, file=stream)

    def _is_wanted(self, diagnostic: Diagnostic) -> bool:
        path = diagnostic.location.path
        return not self._settings.excludes(path) and not self._settings.ignores(path, diagnostic.code)

    def _excerpts(self, diagnostics: list[Diagnostic]) -> Iterator[tuple[Diagnostic, str]]:
        """Each diagnostic with its place as the user knows it, and with its line."""
        for diagnostic in diagnostics:
            location = diagnostic.location
            source = self._sources.get(os.path.abspath(location.path))
            yield replace(diagnostic, location=source.in_cell(location) if source else location), self.line_at(location)

    def _summary(self, diagnostics: list[Diagnostic], notes: int, files: int) -> str:
        errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
        found = f"{counted(errors, 'error')}, {counted(len(diagnostics) - errors, 'warning')}"
        found += f", {counted(notes, 'note')}" if notes else ""
        found += f" ({self._accepted} more in the baseline)" if self._accepted else ""
        analysed = counted(len(self._checker.analysed), "function")
        return f"Checked {counted(files, 'file')}: {found}. Analysed {analysed}."


def _place(diagnostic: Diagnostic) -> tuple[str, int, int, int, str]:
    location = diagnostic.location
    return location.path, location.cell, location.line, location.column, diagnostic.code
