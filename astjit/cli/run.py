"""`astjit run`: a script in a child process, then a report of what was compiled and of how it ended."""

import contextlib
import json
import linecache
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from astjit.cli import child
from astjit.cli.crash import users_place
from astjit.cli.terminal import UsageError, shown, wants_colour
from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location, character_column
from astjit.diagnostics.render import counted

_SECONDS_TO_DESCRIBE_A_CRASH = 10
_FRAME = re.compile(r'File "(?P<path>.*)", line (?P<line>\d+) in (?P<function>.*)')

Record = dict[str, Any]


def run(
    target: str, arguments: list[str], is_module: bool, compiles: bool, verify: bool, max_breaks: int | None
) -> int:
    """Run the script or the module, print the report, and give the exit status."""
    if not is_module and not (os.path.isfile(target) and os.access(target, os.R_OK)):
        raise UsageError(f"{target}: there is no such readable file")
    switches = " ".join([child.MODULE] * is_module + [child.COMPILE] * compiles)
    with tempfile.TemporaryDirectory(prefix="astjit-run-") as folder:
        events_file, stack_file = Path(folder, child.EVENTS), Path(folder, child.STACK)
        events_file.touch()
        stack_file.touch()
        command = [sys.executable, "-m", child.__name__, folder, switches, target, *arguments]
        environment = os.environ | ({"ASTJIT_VERIFY": "1"} if verify else {})
        status = _wait(subprocess.Popen(command, env=environment), stack_file)
        *lines, _unfinished = events_file.read_text().split("\n")
        records = list(map(json.loads, lines))
        stack = stack_file.read_text(errors="replace")

    if mistake := next((record["message"] for record in records if record["topic"] == "usage"), None):
        raise UsageError(mistake)
    eager = _diagnostics(records)
    statements = len({(diagnostic.location.path, diagnostic.location.line) for diagnostic in eager})
    paragraphs = [_rendered(diagnostic) for diagnostic in eager]
    paragraphs.append("\n".join(_summary(records, statements, verify and not status)))
    if status < 0:
        paragraphs.append("\n".join(_death(-status, records, stack)))
    elif max_breaks is not None and statements > max_breaks:
        breaks = counted(statements, "statement")
        paragraphs.append(f"astjit: {breaks} left the graph; --max-breaks allows {max_breaks}")
        status = status or 1
    print("\n" + "\n\n".join(paragraphs), file=sys.stderr)
    return 128 - status if status < 0 else status


def _wait(process: subprocess.Popen[bytes], stack_file: Path) -> int:
    """Wait for the script, and kill it if it hangs while it dies. The terminal sends it Ctrl-C directly."""
    handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: process.terminate()}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    deadline = None
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(1)
            if stack_file.stat().st_size:
                deadline = deadline or time.monotonic() + _SECONDS_TO_DESCRIBE_A_CRASH
                if time.monotonic() > deadline:
                    process.kill()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _location(fields: Record) -> Location:
    location = Location(**fields)
    return replace(location, path=shown(location.path)) if os.path.isabs(location.path) else location


def _diagnostics(records: list[Record]) -> list[Diagnostic]:
    found: dict[tuple[str, int, str], Diagnostic] = {}
    for fields in filter(None, (record.get("diagnostic") for record in records)):
        location = _location(fields["location"])
        found.setdefault((location.path, location.line, fields["code"]), Diagnostic(**fields | {"location": location}))
    return [found[key] for key in sorted(found)]


def _rendered(diagnostic: Diagnostic) -> str:
    return render.text(diagnostic, colour=wants_colour(sys.stderr))


def _summary(records: list[Record], statements: int, verified: bool) -> Iterator[str]:
    def places(topic: str) -> list[tuple[Location, str]]:
        return [(_location(record["location"]), record["message"]) for record in records if record["topic"] == topic]

    recorded = Counter(location for location, _ in places("variants"))
    compiled = Counter(location for location, _ in places("graphs"))
    reasons = dict(places("recompiles"))
    yield (
        f"astjit: {counted(len(recorded), 'region')} recorded, {len(compiled)} compiled; "
        f"{counted(statements, 'statement')} ran as Python"
        + ("; every call matched eager" if verified and recorded else "")
    )
    for location, count in recorded.items():
        state = f"{compiled[location]} compiled" if compiled[location] else "never reused, so not compiled"
        reason = f"; last recorded again because {reasons[location]}" if location in reasons else ""
        yield render.printable(f"  {location} in {location.function}: {counted(count, 'variant')}, {state}{reason}")


def _death(number: int, records: list[Record], stack: str) -> Iterator[str]:
    """The lines that say which signal killed the script, and where."""
    places = next((record["places"] for record in records[::-1] if record["topic"] == "crash"), None)
    frames = [match.groupdict() for match in _FRAME.finditer(stack)]
    if not places and frames:
        frame = frames[users_place([frame["path"] for frame in frames])]
        places = [frame | {"line": int(frame["line"])}]
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    cause = f"{name} ({signal.strsignal(number)})"
    if stack and number == signal.SIGKILL:
        cause = stack.splitlines()[0].removeprefix("Fatal Python error: ")
    if not places:
        yield f"astjit: the script was killed by {cause}"
        return
    for place, message in zip(places, (f"the script died of {cause} in native code", "the last Python line was this")):
        line = linecache.getline(place["path"], place["line"]).rstrip()
        location = _location({key: place[key] for key in ("path", "line", "function")})
        if "call" in place:
            end = character_column(line, place["end"]) if place["end"] else 0  # a call may go on in the next line
            location = replace(location, column=character_column(line, place["column"]), end_column=end)
        yield _rendered(Diagnostic("astjit:", message, location))
        if "call" in place:
            yield render.printable(f"call: {place['call']:.300}")
            yield from (render.printable(f"  {text[:60]}: {summary}") for text, summary in place["arguments"])
