"""The parts of an explanation, as data."""

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import counted


class Fate(Enum):
    """What became of a line or an operation. Where several apply to a line, the last one is shown."""

    SETTLED = "no operation recorded"
    NATIVE = "native code"
    PADDLE = "call of Paddle or NumPy"
    PYTHON = "Python between regions"
    EAGER = "eager statement"


@dataclass(frozen=True)
class Box:
    """An input, operation, branch, loop or result of a recorded graph."""

    label: str
    type: str
    after: tuple[int, ...]  # the positions of the boxes that it depends on
    fate: Fate | None = None  # of operations only
    location: Location | None = None
    reason: str = ""  # why an operation was left to Paddle or NumPy


@dataclass(frozen=True)
class Variant:
    """One recording of a region, and what compiling has made of it."""

    operations: int
    native_operations: int
    native_calls: int
    kernels: int
    is_compiled: bool  # a variant is compiled when it is first reused
    guards: tuple[str, ...] = field(repr=False)  # what must stay as it was
    steps: tuple[Box, ...] = field(repr=False)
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
class Report:
    """All that was found about one target."""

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
        """The part of all variants' operations that runs natively. Those of eager statements are not counted."""
        return self._total("native_operations") / (self.operations or 1)

    @property
    def native_time_share(self) -> float:
        """The part of the last call's time that went to native code."""
        return self.native_seconds / self.seconds if self.seconds else 0.0

    @property
    def timing(self) -> str:
        which = f"call {self.calls}" + ("" if self.is_warm else ", which was still recording")
        return f"{self.seconds * 1e3:,.3f} ms ({which})"
