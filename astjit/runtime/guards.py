"""The guards of one variant: where each outside value comes from, and what must hold of it.

They are one deduplicated table of loads and tests, in the order that the recording made them. So a value's class is
tested before anything is loaded from it, and checking runs none of the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from astjit.graph.ir import Value
from astjit.runtime import kinds

# What may be made an input of the graph when it changes: a number by its label, or a size by label and axis.
Varied = tuple[str, int | None]


@dataclass(frozen=True)
class Slot:
    name: str  # its variable in generated code
    label: str  # how the user would write it


@dataclass(frozen=True)
class Test:
    slot: Slot
    aspect: str  # what is tested, for messages: "the shape of"
    # For a test that a more general variant could pass: given the value that failed, what would have to vary.
    relax: Callable[[Any], list[Varied] | None] | None = None
    is_hint: bool = False  # it only compares a varying input with its example, and is no part of the guard


@dataclass
class Miss:
    """Why the guards of a variant do not hold. With no `reasons`, they do."""

    reasons: list[str] = field(default_factory=list)
    varied: list[Varied] | None = field(default_factory=list)  # None if varying inputs would not cure it
    same_examples: bool = True
    culprit: str = ""  # the label of the value whose test no varying input would pass
    inputs: dict[Value, Any] = field(default_factory=dict)


@dataclass
class Guards:
    parameters: list[Slot]
    table: dict[str, Slot | Test] = field(default_factory=dict)  # by the expression that is loaded or tested
    objects: dict[int | str, tuple[str, Any]] = field(default_factory=dict)
    inputs: dict[Slot, Value] = field(default_factory=dict)

    @classmethod
    def over(cls, labels: Sequence[str]) -> Guards:
        return cls([Slot(f"a{index}", label) for index, label in enumerate(labels)])

    def copy(self) -> Guards:
        return replace(self, table=dict(self.table), objects=dict(self.objects), inputs=dict(self.inputs))

    def literal(self, value: Any) -> str:
        """An expression for an object that generated code may hold on to."""
        if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**63):
            return repr(value)
        is_simple = type(value) in (list, tuple) and all(type(item) in (int, str) for item in value)
        key = repr(value) if is_simple or type(value) is float else id(value)  # so that equal tests are made once
        return self.objects.setdefault(key, (f"c{len(self.objects)}", value))[0]

    def load(self, expression: str, label: str) -> Slot:
        slot = self.table.setdefault(expression, Slot(f"s{len(self.table)}", label))
        assert isinstance(slot, Slot)
        return slot

    def test(self, condition: str, slot: Slot, aspect: str = "", **options: Any) -> None:
        self.table.setdefault(f"({condition})", Test(slot, aspect, **options))

    def test_same(self, slot: Slot, value: Any, aspect: str = "", **options: Any) -> None:
        expected, kind = self.literal(value), type(value)
        if kind is bool or not kinds.has_value_semantics(value):
            condition = f"{slot.name} is {expected}"
        elif kind in (int, str) or (kind is float and abs(value) > 0):
            condition = f"type({slot.name}) is {kind.__name__} and {slot.name} == {expected}"
        else:
            condition = f"{self.literal(kinds.same)}({slot.name}, {expected})"
        self.test(condition, slot, aspect, **options)

    def namespace(self) -> dict[str, Any]:
        return dict(self.objects.values())

    @property
    def signature(self) -> str:
        return ", ".join(slot.name for slot in self.parameters)

    @property
    def count(self) -> int:
        return sum(isinstance(entry, Test) and not entry.is_hint for entry in self.table.values())

    def lines(self) -> Iterator[str]:
        """Statements that bind every slot, or return None."""
        for expression, entry in self.table.items():
            if isinstance(entry, Slot):
                yield f"{entry.name} = {expression}"
            elif not entry.is_hint:
                yield f"if not {expression}: return None"

    def examiner(self) -> Callable[..., Miss]:
        """A slower check, which says what failed."""
        entries = list(self.table.items())
        lines = [f"def examine(failed, {self.signature}):"]
        for index, (expression, entry) in enumerate(entries):
            if isinstance(entry, Slot):
                lines.append(f"    {entry.name} = {expression}")
            else:
                lines.append(f"    if not {expression} and failed({index}, {entry.slot.name}): return")
        lines.append(f"    return [{', '.join(slot.name for slot in self.inputs)}]")
        namespace = self.namespace()
        exec("\n".join(lines), namespace)

        def examine(*arguments: Any) -> Miss:
            miss = Miss()
            try:
                found = namespace["examine"](lambda index, value: _note(miss, entries[index][1], value), *arguments)
                miss.inputs = dict(zip(self.inputs.values(), found or ()))
            except Exception as error:
                miss.reasons.append(f"a value is no longer there ({type(error).__name__})")
                miss.varied = None
            return miss

        return examine


def _note(miss: Miss, test: Any, value: Any) -> bool:
    """Add a failed test to the miss, and tell whether it makes the rest pointless."""
    if test.is_hint:
        miss.same_examples = False
        return False
    miss.reasons.append(f"{test.aspect} `{test.slot.label}` changed".strip())
    varied = test.relax and test.relax(value)
    miss.varied = None if varied is None or miss.varied is None else miss.varied + varied
    miss.culprit = test.slot.label
    return miss.varied is None
