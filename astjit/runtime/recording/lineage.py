"""What each Value of a recording depends on, and whose memory it shares."""

from collections.abc import Callable, Iterable

from astjit.ir.graph import Node, Value
from astjit.ir.rewrite import holds_memory
from astjit.ops.registry import OpDef
from astjit.runtime.recording.context import Site

_DATA = frozenset({"data"})  # the origin of what depends on the contents of tensors
_NOTHING: frozenset[str | Site] = frozenset()

Claim = Callable[[], None]  # makes sure that a tensor is a new one on every path, or else gives the recording up


class Lineage:
    def __init__(self) -> None:
        self._origins: dict[Value, frozenset[str | Site]] = {}  # of a number, or of a tensor's sizes
        self._constants: set[Value] = set()
        self._sharing_inputs: set[Value] = set()
        self._claims: dict[Value, tuple[Claim, ...]] = {}

    def is_from_data(self, value: Value) -> bool:
        """Whether a number, or the shape of a tensor, depends on the contents of tensors."""
        return "data" in self._origins.get(value, ())

    def all_from_data(self) -> Iterable[Value]:
        return filter(self.is_from_data, self._origins)

    def sites_of(self, value: Value) -> list[Site]:
        """The loops and joins whose parameters a number depends on."""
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
        if base in self._claims:
            self._claims[value] = self._claims[base]

    def note_uncertain(self, value: Value, claim: Claim) -> None:
        """Note a tensor that may be any other on some path, as what a join or a list gives may."""
        self._claims[value] = (*self._claims.get(value, ()), claim)

    def claim(self, *values: Value | None) -> None:
        """Rely on what these tensors are, and not only on what they hold: to write them, or to compare identities."""
        for value in values if self._claims else ():
            for claim in self._claims.get(value, ()):  # type: ignore[arg-type]
                claim()

    def note_derived(self, value: Value, sources: Iterable[Value], reads_data: bool = False) -> None:
        inherited = (self._origins.get(source, _NOTHING) for source in sources)
        self._origins[value] = _NOTHING.union(_DATA if reads_data else (), *inherited)

    def note_parameter(self, value: Value, initial: Value, site: Site, is_join: bool = False) -> None:
        inherited = self._origins.get(initial, _NOTHING) | _DATA if is_join else _NOTHING
        self._origins[value] = _DATA if holds_memory(value) else inherited | {site}
        self._claims.pop(value, None)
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
