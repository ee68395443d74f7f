"""Which locals may still be read at each point of a function, and which may be unbound there.

Both are worklist fixpoints over sets held as the bits of an int.
"""

from collections.abc import Callable, Iterable, Sequence

from astjit.analysis.cfg import ControlFlow, Point
from astjit.analysis.scopes import Scope


class Liveness:
    """In a function that `is_exposed`, a local may be read where no name shows it, so all are always live."""

    def __init__(self, flow: ControlFlow, scope: Scope, is_exposed: bool = False) -> None:
        self._bit = {name: 1 << position for position, name in enumerate(sorted(scope.local))}
        self._always_live = scope.local if is_exposed else scope.captured
        self._ever_deleted = scope.deleted
        self._before: list[list[Point]] = [[] for _ in flow.points]
        for point in flow.points:
            for after in _following(point):
                self._before[after.index].append(point)
        self._bound = [self._bits(point.names.bound) for point in flow.points]
        self._live = self._solve_live(flow)
        self._unbound = self._solve_unbound(flow, scope)

    def is_live(self, name: str, point: Point) -> bool:
        """Whether the value that a local has on entering the point may be read."""
        return name in self._always_live or bool(self._live[point.index] & self._bit[name])

    def may_be_unbound(self, name: str, point: Point) -> bool:
        return name in self._ever_deleted or bool(self._unbound[point.index] & self._bit[name])

    def _solve_live(self, flow: ControlFlow) -> list[int]:
        read = [self._bits(point.names.read) for point in flow.points]

        def transfer(point: Point, live: list[int]) -> int:
            later = 0
            for after in point.successors:
                later |= live[after.index]
            on_error = live[point.on_error.index] if point.on_error else 0
            return read[point.index] | later & ~self._bound[point.index] | on_error

        return _fixpoint(flow.points, transfer, lambda point: self._before[point.index])

    def _solve_unbound(self, flow: ControlFlow, scope: Scope) -> list[int]:
        initially = self._bits(scope.local - scope.parameters)

        def transfer(point: Point, unbound: list[int]) -> int:
            result = initially if point is flow.entry else 0
            for before in self._before[point.index]:
                completed = 0 if before.on_error is point else self._bound[before.index]
                result |= unbound[before.index] & ~completed
            return result

        return _fixpoint(flow.points[::-1], transfer, _following)

    def _bits(self, names: Iterable[str]) -> int:
        return sum(self._bit.get(name, 0) for name in names)


def _following(point: Point) -> list[Point]:
    return [*point.successors, point.on_error] if point.on_error else point.successors


def _fixpoint(
    order: Sequence[Point], transfer: Callable[[Point, list[int]], int], dependents: Callable[[Point], Iterable[Point]]
) -> list[int]:
    """The least facts that `transfer` leaves as they are, by the index of their point."""
    facts = [0] * len(order)
    pending = dict.fromkeys(reversed(order))  # a stack that holds each point at most once
    while pending:
        point, _ = pending.popitem()
        fact = transfer(point, facts)
        if fact != facts[point.index]:
            facts[point.index] = fact
            pending.update(dict.fromkeys(dependents(point)))
    return facts
