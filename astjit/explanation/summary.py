"""`Explanation`, which `explain` returns, and its text form."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic
from astjit.diagnostics.render import counted
from astjit.explanation.page import document, fragment
from astjit.explanation.report import Listing, Recompilation, Region

_GUARDS_IN_TEXT = 4
_REASONS = 5  # for each variant, in the text


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    result: Any  # of the first call
    calls: int
    is_warm: bool  # whether the last call recorded and compiled nothing
    seconds: float  # of the last call
    native_seconds: float
    regions: tuple[Region, ...]
    eager_statements: tuple[Diagnostic, ...]
    recompilations: tuple[Recompilation, ...]
    listings: tuple[Listing, ...]

    def _total(self, count: str) -> int:
        return sum(getattr(variant, count) for region in self.regions for variant in region.variants)

    @property
    def operations(self) -> int:
        return self._total("operations")

    @property
    def kernels(self) -> int:
        return self._total("kernels")

    @property
    def native_operation_share(self) -> float:
        """Of the operations in all variants. Those of eager statements are not counted."""
        return self._total("native_operations") / (self.operations or 1)

    @property
    def native_time_share(self) -> float:
        """Of the whole of the last call."""
        return self.native_seconds / self.seconds if self.seconds else 0.0

    @property
    def timing(self) -> str:
        which = f"call {self.calls}" + ("" if self.is_warm else ", which was still recording")
        return f"{self.seconds * 1e3:,.3f} ms ({which})"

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
                lines += [
                    f"    {count} x {label} not native: {why}" for (label, why), count in left.most_common(_REASONS)
                ]
        lines += [""] * bool(self.recompilations) + [f"recompiled {one}" for one in self.recompilations]
        return "\n\n".join(["\n".join(map(render.printable, lines)), *map(render.text, self.eager_statements)])

    def _repr_html_(self) -> str:
        return fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        Path(path).write_text(document(self), "utf-8")
