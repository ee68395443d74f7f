"""Calling a target until it is warm, and reading what the run time then knows about it."""

import ast
import contextlib
import functools
import linecache
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.diagnostics.diagnostic import Location
from astjit.explanation import report
from astjit.explanation.boxes import boxes_of
from astjit.explanation.report import Fate
from astjit.explanation.summary import Explanation
from astjit.ops.effects import is_recorded
from astjit.runtime import events
from astjit.runtime.api import compiled_of
from astjit.runtime.functions import CallPath
from astjit.runtime.recording.recorder import Options
from astjit.runtime.regions import Region
from astjit.runtime.variants import Variant
from astjit.runtime.wrappers import Compiled

MAX_CALLS = 8


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the target, and report its regions, eager statements, guards and kernels.

    It is called, side effects and all, until a call records and compiles nothing: once if it is warm already, and at
    most eight times. A target that was not compiled is left so.
    """
    if not callable(target):
        raise TypeError(f"astjit.explain takes a function, a method or a Layer, not {type(target).__name__}")
    name = _name_of(target)
    compiled = compiled_of(target)
    if compiled is None:
        target = compiled = Compiled(target, Options())
    seen: list[events.Event] = []
    results: list[Any] = []
    calls, is_warm = 0, False
    with events.listen(seen.append):
        while not is_warm and calls < MAX_CALLS:
            before = len(seen), _recordings(compiled.root)
            with _timing_native_calls(compiled.root) as native_seconds:
                start = time.perf_counter()
                result = target(*args, **kwargs)
                seconds = time.perf_counter() - start
            results = results or [result]
            calls, is_warm = calls + 1, before == (len(seen), _recordings(compiled.root))

    root = compiled.root
    regions = [_described(region) for region in _regions(root) if region.variants]
    reasons = [reason for path in root.walk() for reason in path.python_lines.values()]
    reasons += [partition.reason for path in root.walk() for partition in path.partitions.values()]
    reasons += [event.diagnostic for event in seen]
    eager = {(reason.location.path, reason.location.line, reason.code): reason for reason in reasons if reason}
    misses = [(event.location, event.message) for event in seen if event.topic == "recompiles"]
    misses += [(region.location, region.last_miss) for region in _regions(root) if region.last_miss]
    return Explanation(
        name,
        results[0],
        calls,
        is_warm,
        seconds,
        sum(native_seconds),
        tuple(regions),
        tuple(eager[key] for key in sorted(eager)),
        tuple(report.Recompilation(*miss) for miss in dict.fromkeys(misses)),
        tuple(_listings(root, regions)),
    )


def _name_of(target: Any) -> str:
    if type(target) in (Compiled, functools.partial):
        return _name_of(target.func if type(target) is functools.partial else target.callable())
    return getattr(target, "__qualname__", type(target).__name__)


def _regions(root: CallPath) -> list[Region]:
    return [region for path in root.walk() for partition in path.partitions.values() for region in partition.regions]


def _recordings(root: CallPath) -> int:
    return sum(region.recordings for region in _regions(root))


@contextlib.contextmanager
def _timing_native_calls(root: CallPath) -> Iterator[list[float]]:
    """Time every native call within the block, and add each duration to the list."""
    durations: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            durations.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for variant in (variant for region in _regions(root) for variant in region.variants):
            if variant.executable and variant.executable.natives:
                stack.enter_context(variant.running(variant.executable.wrapping_natives(timed)))
        yield durations


def _described(region: Region) -> report.Region:
    return report.Region(region.location, region.lines, tuple(map(_described_variant, region.variants[::-1])))


def _described_variant(variant: Variant) -> report.Variant:
    """A variant for the report. Guards on the user's own names come before those on Paddle's modes."""
    tests = variant.guards.tests
    executable = variant.executable
    plan = executable.plan if executable else None
    return report.Variant(
        operations=sum(map(is_recorded, variant.graph.nodes())),
        native_operations=plan.native_operations if plan else 0,
        native_calls=plan.native_calls if plan else 0,
        kernels=plan.kernels if plan else 0,
        is_compiled=executable is not None,
        guards=tuple(sorted(dict.fromkeys(test.slot.label for test in tests), key=lambda label: " " in label)),
        steps=boxes_of(variant.graph, plan),
        source=variant.source,
    )


def _listings(root: CallPath, regions: list[report.Region]) -> Iterator[report.Listing]:
    """The source of each function that took part, with the fate of its lines. Paddle's own come last."""
    marks = [(region.location.path, line, Fate.SETTLED) for region in regions for line in region.lines]
    telling = ([one for one in region.variants if one.is_compiled] or region.variants for region in regions)
    boxes = (box for variants in telling for variant in variants for box in variant.steps)
    marks += [(box.location.path, box.location.line, box.fate) for box in boxes if box.location and box.fate]
    for path in root.walk():
        marks += [
            (path.key[0], line, Fate.EAGER if why else Fate.PYTHON)
            for line, why in path.python_lines.items()
            if path.key
        ]
    files: dict[str, dict[int, Fate]] = defaultdict(dict)
    for file, line, fate in marks:
        files[file][line] = max(fate, files[file].get(line, fate), key=list(Fate).index)
    for file in sorted(files, key=lambda file: file.startswith(PADDLE_FOLDER)):
        yield from _functions(file, files[file])


def _functions(file: str, fates: dict[int, Fate]) -> Iterator[report.Listing]:
    """The innermost function around each marked line, unless it lies within another such function."""
    lines = linecache.getlines(file)
    try:
        nodes = ast.walk(ast.parse("".join(lines)))
    except SyntaxError:  # the file was edited meanwhile
        return
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
    spans = {range(node.lineno, (node.end_lineno or 0) + 1): getattr(node, "name", "<lambda>") for node in functions}
    around = {min((span for span in spans if line in span), key=len, default=None) for line in fates}
    end = 0
    for span in sorted(filter(None, around), key=lambda span: (span.start, -len(span))):
        if span.start >= end:
            end = span.stop
            text = tuple(line.rstrip() for line in lines[span.start - 1 : span.stop - 1])
            marked = {line: fates[line] for line in span if line in fates}
            yield report.Listing(Location(file, span.start, function=spans[span]), text, marked)
