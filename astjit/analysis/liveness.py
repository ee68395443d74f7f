"""Which locals may still be read at each step of a function, and which may be unbound there.

Both are worklist fixpoints over sets held as the bits of an int.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from astjit.analysis.cfg import ControlFlow, Step
from astjit.analysis.scopes import Scope


class Liveness:
    def __init__(self, flow: ControlFlow, scope: Scope) -> None:
        self._bit = {name: 1 << position for position, name in enumerate(sorted(scope.local))}
        self._always_live = scope.captured
        self._ever_deleted = scope.deleted
        self._before: list[list[Step]] = [[] for _ in flow.steps]
        for step in flow.steps:
            for after in _following(step):
                self._before[after.index].append(step)
        self._bound = [self._bits(step.names.bound) for step in flow.steps]
        self._live = self._solve_live(flow)
        self._unbound = self._solve_unbound(flow, scope)

    def is_live(self, name: str, step: Step) -> bool:
        """Whether the value that a local has on entering the step may be read."""
        return name in self._always_live or bool(self._live[step.index] & self._bit[name])

    def may_be_unbound(self, name: str, step: Step) -> bool:
        return name in self._ever_deleted or bool(self._unbound[step.index] & self._bit[name])

    def _solve_live(self, flow: ControlFlow) -> list[int]:
        read = [self._bits(step.names.read) for step in flow.steps]

        def transfer(step: Step, live: list[int]) -> int:
            later = 0
            for after in step.successors:
                later |= live[after.index]
            on_error = live[step.on_error.index] if step.on_error else 0
            return read[step.index] | later & ~self._bound[step.index] | on_error

        return _fixpoint(flow.steps, transfer, lambda step: self._before[step.index])

    def _solve_unbound(self, flow: ControlFlow, scope: Scope) -> list[int]:
        initially = self._bits(scope.local - scope.parameters)

        def transfer(step: Step, unbound: list[int]) -> int:
            result = initially if step is flow.entry else 0
            for before in self._before[step.index]:
                completed = 0 if before.on_error is step else self._bound[before.index]
                result |= unbound[before.index] & ~completed
            return result

        return _fixpoint(flow.steps[::-1], transfer, _following)

    def _bits(self, names: Iterable[str]) -> int:
        return sum(self._bit.get(name, 0) for name in names)


def _following(step: Step) -> list[Step]:
    return [*step.successors, step.on_error] if step.on_error else step.successors


def _fixpoint(
    order: Sequence[Step], transfer: Callable[[Step, list[int]], int], dependents: Callable[[Step], Iterable[Step]]
) -> list[int]:
    facts = [0] * len(order)
    queue, queued = deque(order), set(order)
    while queue:
        step = queue.popleft()
        queued.remove(step)
        fact = transfer(step, facts)
        if fact != facts[step.index]:
            facts[step.index] = fact
            stale = [other for other in dependents(step) if other not in queued]
            queued.update(stale)
            queue.extendleft(dict.fromkeys(stale))
    return facts
