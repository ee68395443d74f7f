"""Writing a path's *ending*: the Python that follows a compiled run of its graph.

It makes the deferred effects, and builds anew whatever the region made and left within reach.
"""

import collections
import functools
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from astjit.ir.graph import Value
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording import storage
from astjit.runtime.recording.context import HostWork, Stack
from astjit.runtime.recording.outside import SHARED, Entry
from astjit.runtime.recording.recorder import Recorder

_FUNCTION_FIELDS = ("__name__", "__qualname__", "__doc__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
_FILLED_BY = {
    collections.OrderedDict: "__setitem__",
    dict: "__setitem__",
    list: "append",
    set: "add",
    collections.deque: "append",
}


def write_ending(recorder: Recorder, variables: Sequence[tuple[Any, Stack]]) -> "Ending":
    """The ending of a finished recording. `variables` are what the region's outputs hold, and where each was bound."""
    # What is stored only in a container that nobody can reach any more need not leave the graph.
    dropped = {key: entry for key, entry in recorder.outside.entries.items() if _is_dropped(recorder, entry)}
    ending = Ending(recorder, variables, dropped)
    if not ending.mentioned.isdisjoint(dropped):
        return Ending(recorder, variables, ())
    for entry in dropped.values():
        _guard_unshared(recorder, entry)
    return ending


def _is_dropped(recorder: Recorder, entry: Entry) -> bool:
    """Whether a container was written and then replaced in its holder, as a cache is when it is reset."""
    is_replaced = entry.before is not None and entry.holder is not None and dict.get(*entry.holder) is not entry.thing
    return is_replaced and (entry.slot.label, SHARED) not in recorder.outside.varied


def _guard_unshared(recorder: Recorder, entry: Entry) -> None:
    """Guard that nothing but its holder refers to it. The other two references are the guard's own."""
    label = entry.slot.label
    references = recorder.guards.load(label, sys.getrefcount, entry.slot)
    recorder.guards.test_same(references, 3, "the sharing of", relax=lambda _: [(label, SHARED)])


class Ending:
    """The `lines` that take the graph's `results`, and return how the region is left, its value and its variables."""

    def __init__(self, recorder: Recorder, variables: Sequence[tuple[Any, Stack]], dropped: Collection[int]) -> None:
        self.recorder = recorder
        self.literal = recorder.guards.literal
        self.lines: list[str] = []
        self.outputs: dict[Value, Any] = {}  # what the graph must give
        self.mentioned: set[int] = set()  # the outside objects that it refers to
        self._names: dict[int, tuple[str, Any]] = {}

        kind, value, stack = recorder.changes.exit
        returned, *bound = [self._build(thing, blame) for thing, blame in [(value, stack), *variables]]
        for function, args, stack in recorder.changes.effects:
            if id(args[0]) not in dropped:
                arguments = ", ".join(self._build(argument, stack) for argument in args)
                self.lines.append(f"{self.literal(function)}({arguments})")
        self.lines.append(f"return {kind!r}, {returned}, ({' '.join(f'{name},' for name in bound)})")
        if self.outputs:
            self.lines.insert(0, f"_, {' '.join(f'o{n},' for n in range(len(self.outputs)))} = results")

    def _build(self, thing: Any, blame: Stack) -> str:
        """An expression for the object that stands, after a compiled run, where `thing` stands now."""
        try:
            return self._expression(thing)
        except HostWork as work:
            raise HostWork(work.code, str(work), blame) from None

    def _expression(self, thing: Any) -> str:
        recorder = self.recorder
        if (entry := recorder.outside.entry(thing)) and id(thing) not in recorder.outside.joined:
            self.mentioned.add(id(thing))
            return entry.slot.name
        if id(thing) in self._names:
            return self._names[id(thing)][0]
        if (value := recorder.values.get(thing)) is not None:
            return self._output(thing, value)
        if followed := recorder.gathering.lists.get(id(thing)):
            return self._output(thing, followed.value)
        if type(thing) is range and thing in recorder.made:
            return f"range({self._listed(recorder.made.parts(thing))})"
        if kinds.is_constant(thing):
            return self.literal(thing)
        return self._made(thing)

    def _output(self, thing: Any, value: Value) -> str:
        self.outputs.setdefault(value, thing)
        name = f"o{list(self.outputs).index(value)}"
        self._names[id(thing)] = name, thing
        if kinds.is_tensor(thing) and vars(thing):
            raise HostWork("AJ208", "a tensor leaves the graph with attributes of its own")
        return name

    def _made(self, thing: Any) -> str:
        kind = type(thing)
        if kind is tuple:
            return self._define(thing, f"({self._listed(thing)})")
        if kind is slice:
            return f"slice({self._listed((thing.start, thing.stop, thing.step))})"
        if kind is frozenset or kind is kinds.Size:
            return self._define(thing, f"{self.literal(kind)}([{self._listed(thing)}])")
        if kind is types.MethodType:
            return self._define(thing, f"{self.literal(kind)}({self._listed((thing.__func__, thing.__self__))})")
        if kind is functools.partial:
            arguments = f"{self._listed((thing.func, *thing.args))} **{self._expression(thing.keywords)}"
            name = self._define(thing, f"{self.literal(kind)}({arguments})")
            self._attributes(thing, name)
            return name
        if kind is types.CellType:
            return self._cell(thing)
        if kind is types.FunctionType:
            return self._function(thing)
        if kind in _FILLED_BY or thing in self.recorder.made:
            return self._instance(thing)
        raise HostWork("AJ207", f"a `{kinds.describe(thing)}` made here is still needed after the graph has run")

    def _cell(self, cell: types.CellType) -> str:
        name = self._define(cell, f"{self.literal(types.CellType)}()")
        if (contents := kinds.cell_contents(cell)) is not MISSING:
            self.lines.append(f"{name}.cell_contents = {self._expression(contents)}")
        return name

    def _function(self, function: types.FunctionType) -> str:
        closure = self._expression(function.__closure__)
        if id(function) in self._names:  # it refers to itself
            return self._names[id(function)][0]
        code, namespace = self.literal(function.__code__), self.literal(function.__globals__)
        name = self._define(function, f"{self.literal(types.FunctionType)}({code}, {namespace}, closure={closure})")
        for label in _FUNCTION_FIELDS:
            self.lines.append(f"{name}.{label} = {self._expression(getattr(function, label))}")
        self.lines.append(f"{name}.__annotations__ = {self.literal(function.__annotations__)}.copy()")
        return name

    def _instance(self, thing: Any) -> str:
        """Make it empty and then fill it, since it may be among its own parts. None of the user's code runs."""
        cls = type(thing)
        base: Any = next(base for base in cls.__mro__ if base.__module__ in ("builtins", "collections", "types"))
        if issubclass(base, BaseException) or (base is collections.deque and thing.maxlen is not None):
            raise HostWork("AJ207", f"a `{cls.__name__}` made here is still needed after the graph has run")
        items = f", [{self._listed(tuple.__iter__(thing))}]" if base is tuple else ""
        empty = repr(cls()) if cls in (list, dict) else f"{self.literal(base)}.__new__({self.literal(cls)}{items})"
        name = self._define(thing, empty)
        if filler := next((kind for kind in _FILLED_BY if issubclass(base, kind)), None):
            fill = self.literal(getattr(filler, _FILLED_BY[filler]))
            for key in list(base.__iter__(thing)):
                parts = (key, dict.__getitem__(thing, key)) if issubclass(base, dict) else (key,)
                self.lines.append(f"{fill}({name}, {self._listed(parts)})")
        self._attributes(thing, name)
        self._slots(thing, name)
        return name

    def _attributes(self, thing: Any, name: str) -> None:
        if stored := storage.attributes(thing):
            self._names[id(stored)] = f"object.__getattribute__({name}, '__dict__')", stored
            items = ", ".join(f"{label!r}: {self._expression(item)}" for label, item in stored.items())
            self.lines.append(f"{self._names[id(stored)][0]}.update({{{items}}})")

    def _slots(self, thing: Any, name: str) -> None:
        members = (member for base in type(thing).__mro__ for member in vars(base).values())
        for member in members:
            is_slot = type(member) is types.MemberDescriptorType and member.__name__ != "__dict__"
            if is_slot and (item := kinds.read_stored(member, thing)) is not MISSING:
                self.lines.append(f"{self.literal(member)}.__set__({name}, {self._expression(item)})")

    def _listed(self, things: Iterable[Any]) -> str:
        return " ".join(f"{self._expression(thing)}," for thing in things)

    def _define(self, thing: Any, expression: str) -> str:
        if id(thing) not in self._names:
            self._names[id(thing)] = f"t{len(self._names)}", thing
            self.lines.append(f"{self._names[id(thing)][0]} = {expression}")
        return self._names[id(thing)][0]
