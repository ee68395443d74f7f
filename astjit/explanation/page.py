"""An explanation as HTML. It has no script and loads nothing, and its styles stay inside its own element."""

import html
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from astjit.diagnostics import render
from astjit.diagnostics.render import counted
from astjit.explanation import advice, picture
from astjit.explanation.folding import fold
from astjit.explanation.profile import Profile, Times, duration, place
from astjit.explanation.report import Box, Fate, Listing, Region, Report

_OPEN_REGIONS = 6
_ROWS = 12
_LEAST_LAYER = 0.02  # of a call's time
_STYLE = """
.astjit { max-width: 68rem; margin: auto; padding: 1rem; background: #fff; color: #1d2430;
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
.astjit h1 { font-size: 1.5rem; margin: 0 }
.astjit h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem }
.astjit h3 { font-size: .95rem; margin: 1rem 0 .3rem }
.astjit dl, .astjit .legend { display: flex; flex-wrap: wrap; gap: .6rem; margin: .8rem 0 }
.astjit dl div { flex: 1 0 7rem; padding: .5rem .8rem; border: 1px solid #d5dae2; border-radius: 6px }
.astjit dt, .astjit .quiet { color: #566072; font-size: .85rem; font-weight: 400 }
.astjit dd { margin: 0; font-size: 1.4rem; font-weight: 600 }
.astjit pre, .astjit .listing, .astjit .picture { overflow: auto; max-height: 44rem; margin: .4rem 0;
  border: 1px solid #d5dae2; border-radius: 6px; font: 13px/1.6 ui-monospace, monospace }
.astjit pre { padding: .5rem .8rem }
.astjit > pre { white-space: pre-wrap }
.astjit .listing div { display: flex; gap: 1rem; min-width: max-content; padding-right: .6rem; white-space: pre }
.astjit .listing .number { width: 4ch; text-align: right; color: #566072; user-select: none }
.astjit .listing .fate { margin-left: auto; color: #475063; font-family: system-ui, sans-serif; user-select: none }
.astjit .listing .heat { flex: none; width: 7ch; padding-right: 1ch; text-align: right; user-select: none;
  background: #fff }
.astjit .listing .why { margin: 0; padding: 0 .6rem .2rem 8.4rem; color: #566072; font: italic 13px/1.5 system-ui }
.astjit .table { overflow: auto; max-height: 30rem }
.astjit table { width: 100%; border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
.astjit td, .astjit th { padding: .15rem .5rem; border-bottom: 1px solid #e6e9ee; text-align: right;
  white-space: nowrap }
.astjit tr > :first-child { text-align: left; white-space: pre }
.astjit tr > .words { min-width: 14rem; text-align: left; white-space: normal }
.astjit .bar { display: flex; height: .8rem; min-width: 8rem }
.astjit .bar .native { background: #4caf6e }
.astjit .bar .paddle { background: #5b93e5 }
.astjit .bar .python { background: #e5bd3c }
.astjit .bar .guards { background: #8590a3 }
.astjit .legend span { padding: 0 .6rem; border-radius: 4px; font-size: .85rem }
.astjit summary { cursor: pointer; margin: .3rem 0 }
.astjit details details { margin-left: 1rem }
.astjit .settled { background: #eef1f5; fill: #eef1f5 }
.astjit .native { background: #cdefd6; fill: #cdefd6 }
.astjit .paddle { background: #d6e6fd; fill: #d6e6fd }
.astjit .python { background: #fcf2c8; fill: #fcf2c8 }
.astjit .eager { background: #fdd5cc; fill: #fdd5cc }
.astjit .plain { fill: #fff }
.astjit svg { display: block; margin: auto; max-width: none }
.astjit svg path { fill: none; stroke: #8590a3; stroke-width: 1.3 }
.astjit svg rect { stroke: #8590a3 }
.astjit svg text { fill: #1d2430; font-size: 11.5px; text-anchor: middle }
.astjit svg text.type { fill: #475063; font-size: 10.5px }
"""


def document(explanation: Report) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(explanation.name)} - astjit</title></head><body>\n{fragment(explanation)}\n</body></html>\n"
    )


def fragment(explanation: Report) -> str:
    return "\n".join([f'<div class="astjit"><style>{_STYLE}</style>', *_sections(explanation), "</div>"])


def _text(words: object) -> str:
    return html.escape("\n".join(render.printable(line.expandtabs(4)) for line in str(words).split("\n")))


def _sections(explanation: Report) -> Iterator[str]:
    figures = {
        "regions": len(explanation.regions),
        "eager statements": len(explanation.eager_statements),
        "recompilations": len(explanation.recompilations),
        "kernels": explanation.kernels,
        "native operations": f"{explanation.native_operation_share:.0%}",
        "native time": f"{explanation.native_time_share:.0%}",
    }
    facts = counted(explanation.operations, "recorded operation"), explanation.timing, advice.warm_up(explanation)
    yield f'<h1>{_text(explanation.name)}</h1><div class="quiet">{"; ".join(facts)}</div>'
    yield f"<p>{advice.headline(explanation)}</p>{_bar(explanation.profile.times, explanation.seconds)}"
    yield f"<ul>{''.join(f'<li>{_text(line.strip())}</li>' for line in advice.findings(explanation))}</ul>"
    yield f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{figure}</dd></div>' for name, figure in figures.items())}</dl>"
    yield '<h2>Source</h2><div class="legend">'
    yield from (f'<span class="{fate.name.lower()}">{fate.value}</span>' for fate in Fate)
    yield f'<span style="{_heat(0.6)}">share of the time</span></div>'
    for listing in explanation.listings:
        yield from _listing(listing, explanation)
    yield from _profile(explanation)
    if narrowing := explanation.narrowing:
        yield f"<h2>Precision</h2><p>{_text(narrowing)}</p>"
        yield f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in narrowing.lines)}</ul>"
    if explanation.eager_statements:
        yield "<h2>Eager statements</h2>"
        yield from (f"<pre>{_text(render.text(reason))}</pre>" for reason in explanation.eager_statements)
    if explanation.recompilations:
        yield "<h2>Recompilations</h2>"
        yield f"<ul>{''.join(f'<li>{_text(one)}</li>' for one in explanation.recompilations)}</ul>"
    yield "<h2>Regions</h2>" + "<p>No region was recorded.</p>" * (not explanation.regions)
    for number, region in enumerate(explanation.regions):
        yield from _region(region, number < _OPEN_REGIONS)


def _bar(times: Times, whole: float) -> str:
    """The four parts of a time side by side, in a bar whose full width stands for `whole`."""
    parts = (
        f'<i class="{part.name.lower()}" style="width:{spent / whole:.2%}" title="{part.value}: {duration(spent)}"></i>'
        for part, spent in times.parts.items()
        if spent
    )
    return f'<div class="bar">{"".join(parts)}</div>'


def _heat(fraction: float) -> str:
    """The style of a cell, from white to orange."""
    return f"background:hsl(25,95%,{100 - 42 * fraction:.0f}%)"


def _listing(listing: Listing, explanation: Report) -> Iterator[str]:
    profile, path = explanation.profile, listing.location.path
    reasons = {one.location.line: str(one) for one in explanation.python_lines if one.location.path == path}
    costs = defaultdict(list)
    for cost in profile.costs:
        if cost.location and cost.location.path == path:
            costs[cost.location.line].append(cost)
    hottest = max((times.total for times in profile.lines.values()), default=0)
    file = f'<span class="quiet" title="{_text(path)}">{_text(os.path.basename(path))}</span>'
    yield f'<h3>{_text(listing.name)} {file}</h3><div class="listing">'
    last_note = ""
    for number, line in enumerate(textwrap.dedent("\n".join(listing.lines)).split("\n"), listing.location.line):
        fate, times = listing.fates.get(number) if line else None, Times.of(costs[number])
        cells = explanation.cells(times)
        heat = '<span class="heat"></span>'
        if times.total and hottest:
            details = ", ".join(f"{heading} {cell}" for heading, cell in cells.items() if cell != "-")
            heat = (
                f'<span class="heat" style="{_heat(times.total / hottest)}" title="{details}">{cells["share"]}</span>'
            )
        yield (
            f'<div class="{fate.name.lower() if fate else ""}">{heat}<span class="number">{number}</span>'
            f'<span>{_text(line)}</span><span class="fate">{fate.value if fate else ""}</span></div>'
        )
        left = dict.fromkeys(f"{cost.label}: {cost.reason}" for cost in costs[number] if cost.reason)
        note = reasons.get(number) or "; ".join(left)
        if note and line and note != last_note:  # one note serves a statement of several lines
            yield f'<p class="why">{_text(note)}</p>'
        last_note = note
    yield "</div>"


def _profile(explanation: Report) -> Iterator[str]:
    profile = explanation.profile
    if calls := advice.dear_calls(profile)[:_ROWS]:
        yield '<h2>Left to Paddle</h2><div class="table"><table><tr><th>call<th>share<th>time<th class="words">reason'
        for cost in calls:
            yield (
                f"<tr><td>{_text(cost.label)} <span class=quiet>{_text(place(cost.location))}</span>"
                f"<td>{profile.share(cost.seconds):.1%}<td>{duration(cost.seconds)}"
                f'<td class="words">{_text(cost.reason)}'
            )
        yield "</table></div>"
    lines = {f"{place(location)} in {location.function}": times for location, times in profile.lines.items()}
    yield from _table("Time by line", dict(list(lines.items())[:_ROWS]), explanation)
    yield from _table("Time by layer", dict(_layer_tree(profile, "")), explanation)


def _layer_tree(profile: Profile, parent: str) -> Iterator[tuple[str, Times]]:
    """The Layers within one, dearest first, each indented and followed by its own. Cheap ones are left out."""
    for name, times in profile.layers.items():
        if name.rpartition(".")[0] == parent and profile.share(times.total) >= _LEAST_LAYER:
            yield "  " * name.count(".") + name, times
            yield from _layer_tree(profile, name)


def _table(title: str, rows: dict[str, Times], explanation: Report) -> Iterator[str]:
    if rows:
        yield f'<h2>{title}</h2><div class="table"><table><tr><th><th>'
        yield "".join(f"<th>{heading}" for heading in explanation.cells(Times()))
        for name, times in rows.items():
            cells = "".join(f"<td>{cell}" for cell in explanation.cells(times).values())
            yield f"<tr><td>{_text(name)}<td>{_bar(times, explanation.seconds)}{cells}"
        yield "</table></div>"


def _region(region: Region, is_open: bool) -> Iterator[str]:
    yield f"<h3>{_text(region)}</h3>"
    for number, variant in enumerate(region.variants, 1):
        opened = " open" * (is_open and number == len(region.variants))
        yield f"<details{opened}><summary>Variant {number}: {variant}</summary>"
        yield from _graph(variant.steps)
        folded = {
            f"Guards on {len(variant.guards)} values": "\n".join(variant.guards),
            "The code that runs": variant.source,
        }
        for heading, text in folded.items():
            yield f"<details><summary>{heading}</summary><pre>{_text(text)}</pre></details>"
        yield "</details>"


def _graph(boxes: Sequence[Box]) -> Iterator[str]:
    """A picture, and below it one to unfold for each Layer that it shows as a single box."""
    shown, layers = fold(boxes)
    yield f'<div class="picture">{picture.svg(shown)}</div>'
    if len(shown) > picture.MOST_BOXES:
        yield f'<p class="quiet">These are the first {picture.MOST_BOXES} of {len(shown)} steps.</p>'
    for name, inner in layers[: picture.MOST_BOXES]:
        yield f'<details><summary>{_text(name)} <span class="quiet">{counted(len(inner), "step")}</span></summary>'
        yield from _graph(inner)
        yield "</details>"
