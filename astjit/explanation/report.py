"""The parts of an explanation, as data."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.render import counted
from astjit.explanation.profile import Profile, Times, place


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
    layer: str = ""  # the Layer that made it, by the region's own names: `self.encoder.0`
    is_state: bool = False  # whether it is an input that some object holds, as running statistics are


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
    name: str  # of its function, qualified
    lines: range
    variants: tuple[Variant, ...]

    def __str__(self) -> str:
        last = f"-{self.lines[-1]}" * (len(self.lines) > 1)
        return f"{os.path.basename(self.location.path)}:{self.lines.start}{last} in {self.name}"


@dataclass(frozen=True)
class Recompilation:
    location: Location
    reason: str

    def __str__(self) -> str:
        return f"{place(self.location)}: {self.reason}"


@dataclass(frozen=True)
class PythonLine:
    """A line that runs as Python on every call."""

    location: Location
    reason: str
    code: str = ""  # of the eager statement that it is or leads to, if any

    def __str__(self) -> str:
        return f"{self.code} {self.reason}".strip()


@dataclass(frozen=True)
class Listing:
    """One function's source."""

    location: Location
    name: str  # qualified
    lines: tuple[str, ...]
    fates: dict[int, Fate]  # by line number


@dataclass(frozen=True)
class Narrowing:
    """What `precision` has done."""

    precision: str
    weights: tuple[str, ...]  # that are narrow
    errors: tuple[float, ...]  # each output's relative distance from eager's

    def __str__(self) -> str:
        if not self.weights:
            reason = "that takes large, frozen float32 weights in compiled code, as under `paddle.no_grad()`"
            return f"{self.precision}: nothing was narrowed; {reason}"
        error = f"; the outputs are up to {max(self.errors):.2%} away from eager's" if self.errors else ""
        return f"{self.precision}: {counted(len(self.weights), 'weight')} narrowed{error}"

    @property
    def lines(self) -> list[str]:
        """The weights, with one line for those that differ only in the numbers of their Layers."""
        alike = defaultdict(list)
        for name in self.weights:
            alike[re.sub(r"\b\d+\b", "*", name)].append(name)
        return [names[0] if len(names) == 1 else f"{len(names)} x {pattern}" for pattern, names in alike.items()]


@dataclass(frozen=True, repr=False)
class Report:
    """All that was found about one target."""

    name: str
    result: Any  # of the first call
    calls: int
    is_warm: bool  # whether the profiled calls recorded and compiled nothing
    profile: Profile
    recording_seconds: float
    compiling_seconds: float
    regions: tuple[Region, ...]
    eager_statements: tuple[Diagnostic, ...]
    python_lines: tuple[PythonLine, ...]
    recompilations: tuple[Recompilation, ...]
    listings: tuple[Listing, ...]
    narrowing: Narrowing | None  # unless the precision is float32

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
    def seconds(self) -> float:
        return self.profile.times.total

    @property
    def native_seconds(self) -> float:
        return self.profile.times.native

    @property
    def native_time_share(self) -> float:
        """The part of a profiled call's time that went to native code."""
        return self.profile.share(self.native_seconds)

    @property
    def timing(self) -> str:
        first = self.calls - self.profile.calls + 1
        which = f"call {first}" if first == self.calls else f"the mean of calls {first} to {self.calls}"
        return f"{self.seconds * 1e3:,.3f} ms ({which}{'' if self.is_warm else ', still recording'})"

    def cells(self, times: Times) -> dict[str, str]:
        """A row of a table of times, by heading: its share of a call, and then milliseconds."""
        columns = {"ms": times.total, "native": times.native, "Paddle": times.paddle, "Python": times.python}
        columns["guards"] = times.guards
        if self.profile.times.backward:
            columns.update(forward=times.forward, backward=times.backward)
        digits = 3 if self.seconds < 0.1 else 1
        figures = {heading: f"{spent * 1e3:.{digits}f}" if spent else "-" for heading, spent in columns.items()}
        return {"share": f"{self.profile.share(times.total):.1%}", **figures}
