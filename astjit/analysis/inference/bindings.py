"""The types of local names at one point of a function.

A branch records only what it changes, so a join costs as much as the branch did, however many names there are.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from astjit.analysis.inference.lattice import NEVER, Type, join

Changes = dict[str, Type]


class Bindings:
    def __init__(self) -> None:
        self.reachable = True
        self._layers: list[Changes] = [{}]
        self._watchers: list[Changes] = []

    @property
    def depth(self) -> int:
        return len(self._layers)

    def get(self, name: str) -> Type | None:
        for layer in reversed(self._layers):
            if name in layer:
                return layer[name]
        return None

    def set(self, name: str, type_: Type) -> None:
        self._layers[-1][name] = type_
        for seen in self._watchers:
            seen[name] = join(seen.get(name, NEVER), type_)

    def branch(self, run: Callable[[], object]) -> Changes | None:
        """Run one alternative and take it back. Gives what it changed, or None if it does not reach its end."""
        reachable = self.reachable
        self._layers.append({})
        run()
        changes = self._layers.pop()
        reached_end, self.reachable = self.reachable, reachable
        return changes if reached_end else None

    def since(self, depth: int) -> Changes:
        """All that the branches opened at `depth` and below it have changed so far."""
        return {name: type_ for layer in self._layers[depth:] for name, type_ in layer.items()}

    def joined(self, alternatives: list[Changes]) -> Changes:
        """The names that any of the alternatives changes, each with its type after whichever of them ran."""
        values: dict[str, list[Type]] = {}
        for changes in alternatives:
            for name, type_ in changes.items():
                values.setdefault(name, []).append(type_)
        return {
            name: join(*types, (self.get(name) or NEVER) if len(types) < len(alternatives) else NEVER)
            for name, types in values.items()
        }

    def merge(self, alternatives: Iterable[Changes | None]) -> None:
        """Go on from the end of any one of the alternatives."""
        reached = [changes for changes in alternatives if changes is not None]
        self.reachable = bool(reached)
        for name, type_ in self.joined(reached).items():
            self.set(name, type_)

    @contextmanager
    def watch(self) -> Iterator[Changes]:
        """Collect every type that a name takes meanwhile: an exception can leave any of them behind."""
        self._watchers.append({})
        yield self._watchers[-1]
        self._watchers.pop()
