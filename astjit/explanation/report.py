"""The parts of an explanation, as data."""

import os
from dataclasses import dataclass, field
from enum import Enum

from astjit.diagnostics.diagnostic import Location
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
    after: tuple[int, ...]  # the positions of the steps that it depends on
    fate: Fate | None = None  # of operations only
    location: Location | None = None
    reason: str = ""  # why an operation was left to Paddle or NumPy


@dataclass(frozen=True)
class Variant:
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
