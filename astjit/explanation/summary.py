"""`Explanation`, which `explain` returns, and its text form."""

import linecache
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from astjit.diagnostics import render
from astjit.diagnostics.render import counted
from astjit.explanation import advice
from astjit.explanation.page import document, fragment
from astjit.explanation.profile import Times, duration, place
from astjit.explanation.report import Report

_GUARDS_IN_TEXT = 4
_REASONS = 5  # for each variant, in the text
_ROWS = 8  # of each table
_SOURCE_LETTERS = 48


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """A report that shows itself as text, or as HTML in a notebook or a file."""

    _measure: Callable[[int], "Explanation"] | None = None

    def measure(self, calls: int = 10) -> "Explanation":
        """Call the target so many times more, side effects and all, and give a report with the mean of those calls."""
        if type(calls) is not int or calls < 1:
            raise ValueError(f"measure takes a number of calls from 1 up, not {calls!r}")
        if self._measure is None:
            raise ValueError("a copy of a report has no target to call")
        return self._measure(calls)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_measure": None}

    def __repr__(self) -> str:
        lines = [f"{self.name}: {advice.headline(self)}", *(f"  {line}" for line in advice.findings(self)), ""]
        totals = len(self.regions), len(self.eager_statements), len(self.recompilations), self.kernels
        lines += [
            ", ".join(map(counted, totals, ("region", "eager statement", "recompilation", "kernel"))),
            f"native: {self.native_operation_share:.0%} of {counted(self.operations, 'recorded operation')}, "
            f"{self.native_time_share:.0%} of {self.timing}",
            advice.warm_up(self),
            *self._narrowing_lines(),
            *self._profile_lines(),
            *self._region_lines(),
        ]
        lines += [""] * bool(self.recompilations) + [f"recompiled {one}" for one in self.recompilations]
        if unblamed := [line for line in self.python_lines if not line.code]:
            lines += ["", "other lines that run as Python", *(f"  {place(line.location)}: {line}" for line in unblamed)]
        return "\n\n".join(["\n".join(map(render.printable, lines)), *map(render.text, self.eager_statements)])

    def _narrowing_lines(self) -> Iterator[str]:
        if self.narrowing:
            yield from ("", str(self.narrowing), *(f"  {line}" for line in self.narrowing.lines))

    def _profile_lines(self) -> Iterator[str]:
        profile = self.profile
        lines = [
            (f"{place(at)}  {linecache.getline(at.path, at.line).strip()[:_SOURCE_LETTERS]}", times)
            for at, times in list(profile.lines.items())[:_ROWS]
        ]
        yield from self._table("by line", lines)
        yield from self._table("by layer", list(profile.layers.items())[:_ROWS])
        if calls := advice.dear_calls(profile)[:_ROWS]:
            yield from ("", "left to Paddle")
            for cost in calls:
                yield f"{duration(cost.seconds):>11}  {place(cost.location)} {cost.label}: {cost.reason}"

    def _table(self, title: str, rows: list[tuple[str, Times]]) -> Iterator[str]:
        if rows:
            yield ""
            yield "".join(f"{heading:>9}" for heading in self.cells(Times())) + f"  {title}"
            yield from (
                "".join(f"{cell:>9}" for cell in self.cells(times).values()) + f"  {name}" for name, times in rows
            )

    def _region_lines(self) -> Iterator[str]:
        for region in self.regions:
            yield from ("", f"region {region}")
            for number, variant in enumerate(region.variants, 1):
                shown = ", ".join(variant.guards[:_GUARDS_IN_TEXT]) + ", ..." * (len(variant.guards) > _GUARDS_IN_TEXT)
                yield from (f"  variant {number}: {variant}", f"    guards on {len(variant.guards)} values: {shown}")
                left = Counter((box.label, box.reason) for box in variant.steps if box.reason)
                for (label, why), count in left.most_common(_REASONS):
                    yield f"    {count} x {label} not native: {why}"

    def _repr_html_(self) -> str:
        return fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        Path(path).write_text(document(self), "utf-8")
