"""The changes that a recording makes to Python's state, which a compiled run makes again at its region's end."""

import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from astjit.runtime import kinds
from astjit.runtime.guards import Slot
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import FunctionKey, GiveUp, HostWork, Stack, key_of
from astjit.runtime.recording.outside import Outside


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    stack: Stack


class Changes:
    def __init__(self, outside: Outside, stack: Callable[[], Stack]) -> None:
        self.effects: list[Effect] = []
        self.changed: list[int | None] = []  # the ids of the objects changed, in order; None stands for outside state
        self.grown: list[int] = []  # the ids of the region's own lists, each time that tensors are appended to one
        self.cells: dict[int, tuple[types.CellType, str, Any, Stack]] = {}  # outside cells, with what they held
        self.globals_written: dict[tuple[int, str], tuple[dict[str, Any], Any, Stack]] = {}  # likewise
        self.exit: tuple[str, Any, Stack] = ("next", None, ())  # how the region is left, and with what value
        self._outside = outside
        self._stack = stack
        self._rebound: set[str] = set()
        self._cleaning_up: set[FunctionKey] = set()
        self._suspended: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()

    def defer(self, function: Callable[..., Any], *args: Any) -> None:
        """Have a compiled run make this call at its end."""
        self.effects.append(Effect(function, args, self._stack()))
        self.changed.append(None)

    def note(self, thing: Any = None) -> None:
        """Note a change that needs no effect. Without an object, it is one that outlives any loop."""
        self.changed.append(None if thing is None else id(thing))

    def grow(self, items: list[Any]) -> None:
        self.grown.append(id(items))

    def leave(self, kind: str, value: Any) -> None:
        self.exit = kind, value, self._stack()

    def will_bind_global(self, namespace: dict[str, Any], name: str) -> None:
        self.changed.append(None)
        self._outside.will_write(namespace, name)
        self.globals_written.setdefault((id(namespace), name), (namespace, namespace.get(name, MISSING), self._stack()))

    def may_bind_cells(self, names: Iterable[str]) -> None:
        self._rebound.update(names)

    def adopt_cells(self, function: types.FunctionType, slot: Slot) -> None:
        """Guard what an outside function closes over. Whatever is written there is found at the end."""
        outside, guards = self._outside, self._outside.guards
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            holder = guards.cell(slot, index, name)
            outside.adopt(cell, holder)
            if id(cell) not in self.cells:
                found = kinds.cell_contents(cell)
                read = (kinds.cell_contents, holder) if found is MISSING else (getattr, holder, "cell_contents")
                adopted = outside.adopt(found, guards.load(name, *read), replaceable=True)
                if adopted is not found and kinds.cell_contents(cell) is found:
                    cell.cell_contents = adopted
                self.cells[id(cell)] = cell, name, adopted, self._stack()
                outside.entries[id(cell)].read.add("cell_contents")

    def note_cleanup(self, code: types.CodeType) -> None:
        """Note a generator function with a `try` or a `with`, which acts when its generator is dropped half way."""
        self._cleaning_up.add(key_of(code))

    def advance(self, iterator: Any) -> None:
        self.changed.append(id(iterator))
        if type(iterator) is types.GeneratorType and key_of(iterator.gi_code) in self._cleaning_up:
            self._suspended.setdefault(iterator, self._stack())

    def close(self) -> None:
        """Add the effects on closure variables and globals. Python binds those itself, so they are compared."""
        for generator, stack in self._suspended.items():
            if generator.gi_frame is not None:
                raise HostWork("AJ207", "a generator is left half way, and will clean up after the graph", stack)
        self._outside.require_undisturbed()
        stored_into = {id(effect.args[0]) for effect in self.effects}
        for cell, name, before, stack in self.cells.values():
            if (now := kinds.cell_contents(cell)) is not before:
                if name not in self._rebound and not self._outside.entries[id(cell)].written:
                    raise GiveUp  # another thread's doing
                self._outside.will_write(cell, "cell_contents")
                self.effects.append(Effect(store_cell, (cell, now), stack))
        for (_, name), (namespace, before, stack) in self.globals_written.items():
            now = namespace.get(name, MISSING)
            if now is not before or id(namespace) in stored_into:
                self.effects.append(Effect(store_global, (namespace, name, now), stack))

    def clear(self) -> None:
        self.exit = ("next", None, ())
        for table in (self.effects, self.cells, self.globals_written):
            table.clear()


def store_cell(cell: types.CellType, contents: Any) -> None:
    if contents is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = contents


def store_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value
