"""Diagnostics as programs read them: JSON, GitHub's workflow commands and SARIF."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from astjit.diagnostics.diagnostic import Diagnostic
from astjit.diagnostics.render import advice, printable
from astjit.diagnostics.rules import RULES


def as_json(diagnostics: Sequence[Diagnostic]) -> str:
    entries = [
        {
            "code": diagnostic.code,
            "severity": diagnostic.severity,
            "path": diagnostic.location.path,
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
        location = diagnostic.location
        fields = {"file": location.path, "line": location.line, "col": location.column or 1, "title": diagnostic.code}
        properties = ",".join(f"{name}={escaped(value, ':,')}" for name, value in fields.items())
        message = f"{diagnostic.message}\nhelp: {advice(diagnostic)}"
        return f"::{diagnostic.severity} {properties}::{escaped(message)}"

    return "\n".join(map(command, diagnostics))


def as_sarif(diagnostics: Sequence[Diagnostic], version: str) -> str:
    rules = [
        {
            "id": rule.code,
            "shortDescription": {"text": rule.title},
            "fullDescription": {"text": rule.reason},
            "help": {"text": rule.advice},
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
    location, path = diagnostic.location, Path(diagnostic.location.path)
    region = {"startLine": location.line, "startColumn": location.column or 1}
    if location.end_column > location.column:
        region["endColumn"] = location.end_column
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    return {
        "ruleId": diagnostic.code,
        "level": diagnostic.severity,
        "message": {"text": f"{diagnostic.message}\nhelp: {advice(diagnostic)}"},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }
