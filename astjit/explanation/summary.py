"""`Explanation`, which `explain` returns, and its text form."""

import os
from collections import Counter
from pathlib import Path

from astjit.diagnostics import render
from astjit.diagnostics.render import counted
from astjit.explanation.page import document, fragment
from astjit.explanation.report import Report

_GUARDS_IN_TEXT = 4
_REASONS = 5  # for each variant, in the text


class Explanation(Report):
    """A report that shows itself as text, or as HTML in a notebook or a file."""

    def __repr__(self) -> str:
        totals = len(self.regions), len(self.eager_statements), len(self.recompilations), self.kernels
        nouns = "region", "eager statement", "recompilation", "kernel"
        lines = [f"{self.name}: {', '.join(map(counted, totals, nouns))}"]
        lines.append(
            f"native: {self.native_operation_share:.0%} of {counted(self.operations, 'recorded operation')}, "
            f"{self.native_time_share:.0%} of {self.timing}"
        )
        for region in self.regions:
            lines += ["", f"region {region}"]
            for number, variant in enumerate(region.variants, 1):
                shown = ", ".join(variant.guards[:_GUARDS_IN_TEXT]) + ", ..." * (len(variant.guards) > _GUARDS_IN_TEXT)
                lines += [f"  variant {number}: {variant}", f"    guards on {len(variant.guards)} values: {shown}"]
                left = Counter((box.label, box.reason) for box in variant.steps if box.reason)
                for (label, why), count in left.most_common(_REASONS):
                    lines.append(f"    {count} x {label} not native: {why}")
        lines += [""] * bool(self.recompilations) + [f"recompiled {one}" for one in self.recompilations]
        return "\n\n".join(["\n".join(map(render.printable, lines)), *map(render.text, self.eager_statements)])

    def _repr_html_(self) -> str:
        return fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        Path(path).write_text(document(self), "utf-8")
