"""What each Value of a recording depends on, and whose memory it shares."""

from collections.abc import Iterable

from astjit.ir.graph import Node, Value
from astjit.ops.registry import OpDef
from astjit.runtime.recording.context import LoopKey

_DATA = frozenset({"data"})  # the origin of what depends on the contents of tensors
_NOTHING: frozenset[str | LoopKey] = frozenset()


class Lineage:
    def __init__(self) -> None:
        self._origins: dict[Value, frozenset[str | LoopKey]] = {}  # of a number, or of a tensor's sizes
        self._constants: set[Value] = set()
        self._sharing_inputs: set[Value] = set()

    def is_from_data(self, value: Value) -> bool:
        """Whether a number, or the shape of a tensor, depends on the contents of tensors."""
        return "data" in self._origins.get(value, ())

    def all_from_data(self) -> Iterable[Value]:
        return filter(self.is_from_data, self._origins)

    def loops_of(self, value: Value) -> list[LoopKey]:
        """The loops whose carried numbers a number depends on."""
        return [origin for origin in self._origins.get(value, ()) if not isinstance(origin, str)]

    def is_constant(self, value: Value | None) -> bool:
        """Whether a tensor or an array is computed from constants alone."""
        return value in self._constants

    def shares_input(self, *values: Value) -> bool:
        """Whether any of them is an outside tensor, or a view of one."""
        return not self._sharing_inputs.isdisjoint(values)

    def note_input(self, value: Value) -> None:
        self._sharing_inputs.add(value)

    def note_view(self, value: Value, base: Value) -> None:
        if base in self._sharing_inputs:
            self._sharing_inputs.add(value)

    def note_derived(self, value: Value, sources: Iterable[Value], reads_data: bool = False) -> None:
        inherited = (self._origins.get(source, _NOTHING) for source in sources)
        self._origins[value] = _NOTHING.union(_DATA if reads_data else (), *inherited)

    def note_parameter(self, value: Value, initial: Value, loop: LoopKey, is_number: bool) -> None:
        self._origins[value] = frozenset({loop}) if is_number else _DATA
        self.note_view(value, initial)

    def note_result(self, value: Value, op: OpDef, node: Node) -> None:
        operands = node.operands
        if not op.random and not op.uninitialized and self._constants.issuperset(operands):
            self._constants.add(value)
        elif op.view and not self._constants.isdisjoint(operands[:1]):
            self._constants.clear()  # a write through this view would go unnoticed
        if op.view and operands:
            self.note_view(value, operands[0])

    def note_writes(self, node: Node) -> None:
        if not self._constants.isdisjoint(node.writes):
            self._constants.clear()  # any of them may be a view of what was written
