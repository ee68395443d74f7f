"""The data of an explanation, and its text form."""

import os
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import counted

_GUARDS_IN_TEXT = 4


class Fate(Enum):
    """What became of a line or an operation. Where several apply to a line, the last one is shown."""

    SETTLED = "no operation recorded"
    NATIVE = "native code"
    PADDLE = "call of Paddle or NumPy"
    PYTHON = "Python between regions"
    EAGER = "eager statement"


@dataclass(frozen=True)
class Step:
    """An input, operation, branch, loop or result of a recorded graph."""

    label: str
    type: str
    after: tuple[int, ...]  # the positions of the steps that it depends on
    fate: Fate | None = None  # of operations only
    location: Location | None = None


@dataclass(frozen=True)
class Variant:
    operations: int
    native_operations: int
    native_calls: int
    kernels: int
    is_compiled: bool  # a variant is compiled when it is first reused
    guards: tuple[str, ...] = field(repr=False)  # what must stay as it was
    steps: tuple[Step, ...] = field(repr=False)
    source: str = field(repr=False)  # the Python that runs in place of the statements

    def __str__(self) -> str:
        native = f"{self.native_operations} native in {counted(self.kernels, 'kernel')}"
        state = native if self.is_compiled else "never reused, so not compiled"
        return f"{counted(self.operations, 'operation')}, {state}"


@dataclass(frozen=True)
class Region:
    location: Location
    lines: range
    variants: tuple[Variant, ...]

    def __str__(self) -> str:
        last = f"-{self.lines[-1]}" * (len(self.lines) > 1)
        return f"{os.path.basename(self.location.path)}:{self.lines.start}{last} in {self.location.function}"


@dataclass(frozen=True)
class Recompilation:
    location: Location
    reason: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.location.path)}:{self.location.line}: {self.reason}"


@dataclass(frozen=True)
class Listing:
    """One function's source."""

    location: Location
    lines: tuple[str, ...]
    fates: dict[int, Fate]  # by line number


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
        lines += [""] * bool(self.recompilations) + [f"recompiled {one}" for one in self.recompilations]
        return "\n\n".join(["\n".join(map(render.printable, lines)), *map(render.text, self.eager_statements)])

    def _repr_html_(self) -> str:
        from astjit.explanation.page import fragment

        return fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        from astjit.explanation.page import document

        Path(path).write_text(document(self), "utf-8")
