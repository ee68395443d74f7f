"""The source of each function that took part in a call, with what became of its lines."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from astjit.bridge.paddle_api import PADDLE_FOLDER
from astjit.diagnostics.diagnostic import Location
from astjit.explanation.report import Fate, Listing, PythonLine, Region
from astjit.explanation.source_outline import Outline


def listings_of(
    regions: Iterable[Region], python_lines: Iterable[PythonLine], outline: Callable[[str], Outline]
) -> Iterator[Listing]:
    """A listing for each function. Paddle's own come last."""
    marks = [(each.location, Fate.EAGER if each.code else Fate.PYTHON) for each in python_lines]
    compiled: list[tuple[Location, Fate]] = []
    unused: list[tuple[Location, Fate]] = []  # of variants that were never reused, which count only where no other does
    for region in regions:
        marks += [(Location(region.location.path, line), Fate.SETTLED) for line in region.lines]
        for variant in region.variants:
            boxes = ((box.location, box.fate) for box in variant.steps if box.location and box.fate)
            (compiled if variant.is_compiled else unused).extend(boxes)
    told = {location for location, _ in compiled}
    marks += compiled + [mark for mark in unused if mark[0] not in told]
    files: dict[str, dict[int, Fate]] = defaultdict(dict)
    for location, fate in marks:
        fates = files[location.path]
        fates[location.line] = max(fate, fates.get(location.line, fate), key=list(Fate).index)
    for file in sorted(files, key=lambda file: file.startswith(PADDLE_FOLDER)):
        yield from _functions(file, outline(file), files[file])


def _functions(file: str, outline: Outline, fates: dict[int, Fate]) -> Iterator[Listing]:
    """The innermost function around each marked line, unless it lies within another such function."""
    end = 0
    for span in sorted(filter(None, set(map(outline.function_at, fates))), key=lambda span: (span.start, -len(span))):
        if span.start >= end:
            end, name = span.stop, outline.functions[span]
            text = tuple(line.rstrip() for line in outline.lines[span.start - 1 : span.stop - 1])
            marked = {line: fates[line] for line in span if line in fates}
            yield Listing(Location(file, span.start, function=name.rpartition(".")[2]), name, text, marked)
