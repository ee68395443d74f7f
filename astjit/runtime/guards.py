"""The guards of one variant: where each outside value comes from, and what must hold of it.

They are one deduplicated table of loads and tests, in the order that the recording made them. So a value's class is
tested before anything is loaded from it, and checking runs none of the user's code.
"""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from astjit.ir.graph import Value
from astjit.runtime import kinds
from astjit.signals import raise_if_interruption
from astjit.targets import checks
from astjit.targets.checks import ARGUMENTS, CONSTANTS, LOADED, Place, Row

# What may be made an input of the graph when it changes: a number by its label, or a size by label and axis.
Varied = tuple[str, int | None]

BANK_NAMES = {ARGUMENTS: "arguments", LOADED: "loaded", CONSTANTS: "constants"}

_READERS = (operator.getitem, dict.get, getattr, kinds.read_stored, checks.lacks, checks.has_length, len)


class Slot(NamedTuple):
    """Where the guards find a value: an argument, a constant or the result of a load."""

    place: Place
    label: str  # how the user would write it

    @property
    def name(self) -> str:
        """Its expression in generated code."""
        return f"{BANK_NAMES[self.place[0]]}[{self.place[1]}]"


class Test(NamedTuple):
    slot: Slot
    aspect: str  # what is tested, for messages: "the shape of"
    # For a test that a more general variant could pass: given the value that failed, what would have to vary.
    relax: Callable[[Any], list[Varied] | None] | None = None
    lesson: Varied | None = None  # what a failure shows to vary, if the rest of the table rests on this test
    is_hint: bool = False  # it only compares a varying input with its example, and is no part of the guard


@dataclass
class Miss:
    """Why the guards of a variant do not hold. With no `reasons`, they do."""

    reasons: list[str] = field(default_factory=list)
    varied: list[Varied] | None = field(default_factory=list)  # None if varying inputs would not cure it
    lessons: list[Varied] = field(default_factory=list)  # of the test that ended the examination
    same_examples: bool = True
    culprit: str = ""  # the label of the value whose test no varying input would pass
    aspect: str = ""  # of the culprit, if not its value
    inputs: dict[Value, Any] = field(default_factory=dict)

    def note(self, test: Test, value: Any) -> None:
        if test.is_hint:
            self.same_examples = False
            return
        self.reasons.append(f"{test.aspect} `{test.slot.label}` changed".strip())
        varied = test.relax and test.relax(value)
        self.varied = None if varied is None or self.varied is None else self.varied + varied
        self.culprit, self.aspect = test.slot.label, test.aspect
        self.lessons += [test.lesson] if test.lesson else []


@dataclass
class Guards:
    """The table. An operand of a load or a test is a `Slot`, or else an object that it holds as a constant."""

    parameters: list[Slot]
    table: dict[Row, Slot | Test] = field(default_factory=dict)
    constants: list[Any] = field(default_factory=list)
    inputs: dict[Slot, Value] = field(default_factory=dict)
    _places: dict[object, Place] = field(default_factory=dict)
    _loads: int = 0

    @classmethod
    def over(cls, labels: Sequence[str]) -> Guards:
        return cls([Slot((ARGUMENTS, index), label) for index, label in enumerate(labels)])

    def copy(self) -> Guards:
        return replace(self, **{name: part.copy() for name, part in vars(self).items() if name != "_loads"})

    def constant(self, thing: Any, label: str = "") -> Slot:
        return Slot(self._place(thing), label)

    def literal(self, thing: Any) -> str:
        """An expression for an object that generated code may hold on to."""
        if thing is None or type(thing) in (bool, str) or (type(thing) is int and abs(thing) < 2**63):
            return repr(thing)
        return self.constant(thing).name

    def _place(self, operand: Any) -> Place:
        kind = type(operand)
        if kind is Slot:
            return operand.place
        key: object = id(operand)
        if kind is str or kind is int:  # plain data is held by value, so that equal rows are made once
            key = kind, operand
        elif kind is float or (kind in (list, tuple) and all(type(item) in (int, str) for item in operand)):
            key = repr(operand)
        place = self._places.get(key)
        if place is None:
            place = self._places[key] = CONSTANTS, len(self.constants)
            self.constants.append(operand)
        return place

    def load(self, label: str, function: Callable[..., Any], *operands: Any) -> Slot:
        """The slot that holds `function(*operands)`."""
        row = Row(tuple(map(self._place, (function, *operands))), False)
        if (slot := self.table.get(row)) is None:
            slot = self.table[row] = Slot((LOADED, self._loads), label)
            self._loads += 1
        return slot  # type: ignore[return-value]

    def attribute(self, owner: Slot, name: str, label: str | None = None) -> Slot:
        return self.load(label or owner.label, getattr, owner, name)

    def item(self, container: Slot, key: Any, label: str | None = None) -> Slot:
        return self.load(label or f"{container.label}[{key!r}]", operator.getitem, container, key)

    def cell(self, function: Slot, index: int, label: str) -> Slot:
        return self.item(self.attribute(function, "__closure__"), index, label)

    def test(self, slot: Slot, predicate: Callable[..., Any], *operands: Any, aspect: str = "", **options: Any) -> None:
        """Require `predicate(slot, *operands)` to be true."""
        row = Row(tuple(map(self._place, (predicate, slot, *operands))), True)
        if row not in self.table:
            self.table[row] = Test(slot, aspect, **options)

    def test_same(self, slot: Slot, expected: Any, aspect: str = "", **options: Any) -> None:
        """Require an equal value if `expected` has value semantics, and otherwise that very object."""
        kind = type(expected)
        predicate: Callable[[Any, Any], bool] = kinds.same
        if kind is bool or not kinds.has_value_semantics(expected):
            predicate = operator.is_
        elif kind in (int, str) or (kind is float and abs(expected) > 0):
            predicate = checks.equals
        self.test(slot, predicate, expected, aspect=aspect, **options)

    def test_identity(self, slot: Slot, other: Slot) -> None:
        if slot.place != other.place:
            self.test(slot, operator.is_, other, aspect="the identity of")

    @property
    def tests(self) -> list[Test]:
        return [entry for entry in self.table.values() if isinstance(entry, Test) and not entry.is_hint]

    @property
    def rows(self) -> list[Row]:
        return [row for row, entry in self.table.items() if not (isinstance(entry, Test) and entry.is_hint)]

    def examine(self, arguments: Sequence[Any]) -> Miss:
        """Run the table in Python, which is slower than the native checker but says what failed."""
        miss = Miss()
        banks: tuple[Sequence[Any], ...] = arguments, [], self.constants

        def held(slot: Slot) -> Any:
            return banks[slot.place[0]][slot.place[1]]

        try:
            for row in checks.failures(self.table, banks):
                test = self.table[row]
                assert isinstance(test, Test)
                miss.note(test, held(test.slot))
                if miss.varied is None:  # what follows may rest on this test
                    return miss
            miss.inputs = {value: held(slot) for slot, value in self.inputs.items()}
        except Exception as error:
            raise_if_interruption(error)
            miss.reasons.append(f"a value is no longer there ({type(error).__name__})")
            miss.varied = None
        return miss

    def have_changed(self, arguments: Sequence[Any], loaded: Sequence[Any]) -> bool:
        """Whether the Python state that a check read is no longer what it was. Tensors' own fields are not asked."""
        banks = arguments, loaded, self.constants
        for row, entry in self.table.items():
            function, *operands = (banks[bank][position] for bank, position in row.call)
            if function not in _READERS or kinds.is_tensor_or_array(operands[0]):
                continue
            try:
                now = function(*operands)
            except Exception as error:
                raise_if_interruption(error)
                return True
            if not (_is_unchanged(loaded[entry.place[1]], now) if isinstance(entry, Slot) else now):
                return True
        return False

    def listing(self) -> Iterator[str]:
        """The table, for people to read."""
        for row in self.rows:
            function, *operands = map(self._show, row.call)
            call, entry = f"{function}({', '.join(operands)})", self.table[row]
            yield f"{entry.name} = {call}" if isinstance(entry, Slot) else f"require {call}"

    def _show(self, place: Place) -> str:
        if place[0] != CONSTANTS:
            return Slot(place, "").name
        thing = self.constants[place[1]]
        is_data = type(thing) in (bool, int, float, str, type(None))
        if is_data or (type(thing) in (list, tuple) and all(type(item) in (int, str) for item in thing)):
            return reprlib.repr(thing)
        return kinds.describe(thing) if callable(thing) else f"<{type(thing).__name__}>"


def _is_unchanged(before: Any, now: Any) -> bool:
    """`getattr` makes some objects afresh, such as a bound method, so only data is compared."""
    return kinds.same(before, now) or (type(before) is type(now) and not kinds.is_constant(before))
