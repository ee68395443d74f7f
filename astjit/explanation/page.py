"""An explanation as HTML. It has no script and loads nothing, and its styles stay inside its own element."""

import html
import os
import textwrap
from collections.abc import Iterator

from astjit.diagnostics import render
from astjit.diagnostics.render import counted
from astjit.explanation import picture
from astjit.explanation.report import Fate, Listing, Region, Report

_OPEN_REGIONS = 6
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
.astjit .listing div { display: flex; gap: 1rem; min-width: max-content; padding: 0 .6rem; white-space: pre }
.astjit .listing .number { width: 4ch; text-align: right; color: #566072; user-select: none }
.astjit .listing .fate { margin-left: auto; color: #475063; font-family: system-ui, sans-serif; user-select: none }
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
    yield f"<h1>{_text(explanation.name)}</h1>"
    yield f'<div class="quiet">{counted(explanation.operations, "recorded operation")}, {explanation.timing}</div>'
    yield f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{figure}</dd></div>' for name, figure in figures.items())}</dl>"
    yield '<h2>Source</h2><div class="legend">'
    yield from (f'<span class="{fate.name.lower()}">{fate.value}</span>' for fate in Fate)
    yield "</div>"
    for listing in explanation.listings:
        yield from _listing(listing, explanation)
    if explanation.eager_statements:
        yield "<h2>Eager statements</h2>"
        yield from (f"<pre>{_text(render.text(reason))}</pre>" for reason in explanation.eager_statements)
    if explanation.recompilations:
        yield "<h2>Recompilations</h2>"
        yield f"<ul>{''.join(f'<li>{_text(one)}</li>' for one in explanation.recompilations)}</ul>"
    yield "<h2>Regions</h2>" + "<p>No region was recorded.</p>" * (not explanation.regions)
    for number, region in enumerate(explanation.regions):
        yield from _region(region, number < _OPEN_REGIONS)


def _listing(listing: Listing, explanation: Report) -> Iterator[str]:
    location = listing.location
    codes = {one.location.line: one.code for one in explanation.eager_statements if one.location.path == location.path}
    file = f'<span class="quiet" title="{_text(location.path)}">{_text(os.path.basename(location.path))}</span>'
    yield f'<h3>{_text(location.function)} {file}</h3><div class="listing">'
    for number, line in enumerate(textwrap.dedent("\n".join(listing.lines)).split("\n"), location.line):
        fate = listing.fates.get(number) if line else None
        label = f"{codes.get(number, '')} {fate.value}" if fate else ""
        yield (
            f'<div class="{fate.name.lower() if fate else ""}"><span class="number">{number}</span>'
            f'<span>{_text(line)}</span><span class="fate">{label}</span></div>'
        )
    yield "</div>"


def _region(region: Region, is_open: bool) -> Iterator[str]:
    yield f"<h3>{_text(region)}</h3>"
    for number, variant in enumerate(region.variants, 1):
        opened = " open" * (is_open and number == len(region.variants))
        yield f"<details{opened}><summary>Variant {number}: {variant}</summary>"
        yield f'<div class="picture">{picture.svg(variant.steps)}</div>'
        if len(variant.steps) > picture.MOST_BOXES:
            yield f'<p class="quiet">These are the first {picture.MOST_BOXES} of {len(variant.steps)} steps.</p>'
        folded = {
            f"Guards on {len(variant.guards)} values": "\n".join(variant.guards),
            "The code that runs": variant.source,
        }
        for heading, text in folded.items():
            yield f"<details><summary>{heading}</summary><pre>{_text(text)}</pre></details>"
        yield "</details>"
