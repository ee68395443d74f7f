"""Diagnostics as programs read them: JSON, GitHub's workflow commands and SARIF."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import advice, printable
from astjit.diagnostics.rules import RULES


def as_json(diagnostics: Sequence[Diagnostic]) -> str:
    entries = [
        {
            "code": diagnostic.code,
            "severity": diagnostic.severity,
            "path": diagnostic.location.path,
            **({"cell": diagnostic.location.cell} if diagnostic.location.cell else {}),
            "line": diagnostic.location.line,
            "column": diagnostic.location.column or 1,
            "message": diagnostic.message,
            "help": advice(diagnostic),
        }
        for diagnostic in diagnostics
    ]
    return json.dumps(entries, indent=2)


def as_github(diagnostics: Sequence[Diagnostic]) -> str:
    def escaped(words: object, special: str = "") -> str:
        return printable("".join(f"%{ord(c):02X}" if c in f"%\r\n{special}" else c for c in str(words)))

    def command(diagnostic: Diagnostic) -> str:
        location, message = _annotation(diagnostic)
        fields = {"file": location.path, "line": location.line, "col": location.column or 1, "title": diagnostic.code}
        properties = ",".join(f"{name}={escaped(value, ':,')}" for name, value in fields.items())
        return f"::{diagnostic.severity.replace('note', 'notice')} {properties}::{escaped(message)}"

    return "\n".join(map(command, diagnostics))


def as_sarif(diagnostics: Sequence[Diagnostic], version: str) -> str:
    rules = [
        {
            "id": rule.code,
            "shortDescription": _sarif_text(rule.title),
            "fullDescription": _sarif_text(rule.reason),
            "help": _sarif_text(rule.advice),
        }
        for rule in RULES.values()
    ]
    run = {
        "tool": {"driver": {"name": "astjit", "version": version, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(diagnostic) for diagnostic in diagnostics],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_result(diagnostic: Diagnostic) -> dict[str, Any]:
    location, message = _annotation(diagnostic)
    path = Path(location.path)
    region = {"startLine": location.line, "startColumn": location.column or 1}
    if location.end_column > location.column:
        region["endColumn"] = location.end_column
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    return {
        "ruleId": diagnostic.code,
        "level": diagnostic.severity,
        "message": _sarif_text(message),
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }


def _sarif_text(words: str) -> dict[str, str]:
    """A message that stays text: to SARIF, `{0}` is a placeholder and `[words](target)` a link."""
    unlinked = re.sub(r"\[(.*?)\](?=\()", r"\\[\1\\]", words)
    return {"text": unlinked.replace("{", "{{").replace("}", "}}")}


def _annotation(diagnostic: Diagnostic) -> tuple[Location, str]:
    """The place and the text of a mark on a file. A line in a cell is no line of the file, so it goes into the text."""
    location, message = diagnostic.location, f"{diagnostic.message}\nhelp: {advice(diagnostic)}"
    if location.cell:
        return Location(location.path, 1), f"{location.line_in_words}: {message}"
    return location, message
