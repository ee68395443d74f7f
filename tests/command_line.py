"""Running the `astjit` command in this process."""

import json
import textwrap
from pathlib import Path

from typer.testing import CliRunner

from astjit.cli.commands import app
from astjit.diagnostics.rules import PRELUDE


def astjit(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(PRELUDE + textwrap.dedent(source), "utf-8")
    return name


def findings(*arguments):
    return json.loads(astjit("check", "--format", "json", *arguments).stdout)


def codes(*arguments):
    return [finding["code"] for finding in findings(*arguments)]
