"""Where a call's time went, as data."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TypeVar

from astjit.diagnostics.diagnostic import Location

K = TypeVar("K", bound=Hashable)


class Part(Enum):
    """What was running."""

    NATIVE = "native code"
    PADDLE = "Paddle calls"
    PYTHON = "Python"
    GUARDS = "guards"


@dataclass(frozen=True)
class Cost:
    """The time that a call spent on one thing, at one line, in one Layer."""

    part: Part
    label: str  # of the kernel, the routine or the call
    location: Location | None
    layer: str
    is_backward: bool
    reason: str  # why a Paddle call is not native
    seconds: float


@dataclass
class Times:
    """Some costs added up, in seconds a call. The four parts make the total, and so do the two directions."""

    native: float = 0.0
    paddle: float = 0.0
    python: float = 0.0
    guards: float = 0.0
    backward: float = 0.0

    @classmethod
    def of(cls, costs: Iterable[Cost]) -> "Times":
        times = cls()
        for cost in costs:
            vars(times)[cost.part.name.lower()] += cost.seconds
            times.backward += cost.seconds * cost.is_backward
        return times

    @property
    def parts(self) -> dict[Part, float]:
        return dict(zip(Part, (self.native, self.paddle, self.python, self.guards)))

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def forward(self) -> float:
        return self.total - self.backward


@dataclass(frozen=True)
class Profile:
    """The mean of some calls. Every table has its dearest entry first."""

    calls: int
    costs: tuple[Cost, ...] = field(repr=False)

    @cached_property
    def times(self) -> Times:
        return Times.of(self.costs)

    @cached_property
    def lines(self) -> dict[Location, Times]:
        """The time of each line, less that of the lines which it calls."""
        return self._grouped(lambda cost: [cost.location] if cost.location else [])

    @cached_property
    def layers(self) -> dict[str, Times]:
        """The time of each Layer, with that of its sublayers."""
        return self._grouped(lambda cost: _enclosing(cost.layer))

    @cached_property
    def left_to_paddle(self) -> list[Cost]:
        """The Paddle calls, with those of one operation at one line taken together."""
        calls = self._grouped(lambda cost: [(cost.label, cost.location, cost.reason)] * (cost.part is Part.PADDLE))
        return [
            Cost(Part.PADDLE, label, location, "", times.backward > times.forward, reason, times.total)
            for (label, location, reason), times in calls.items()
        ]

    def share(self, seconds: float) -> float:
        """The fraction of a call that so many seconds are."""
        return seconds / (self.times.total or 1)

    def _grouped(self, keys: Callable[[Cost], Iterable[K]]) -> dict[K, Times]:
        groups = defaultdict(list)
        for cost in self.costs:
            for key in keys(cost):
                groups[key].append(cost)
        sums = ((key, Times.of(costs)) for key, costs in groups.items())
        return dict(sorted(sums, key=lambda item: -item[1].total))


def _enclosing(layer: str) -> list[str]:
    """The names of the Layers around this one, outermost first, and then its own."""
    steps = layer.split(".") if layer else []
    return [".".join(steps[: depth + 1]) for depth in range(len(steps))]


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f} ms"


def place(location: Location | None) -> str:
    return f"{os.path.basename(location.path)}:{location.line}" if location else "(no line)"
