"""Refuses a model that keeps Python state. A write is harmless, unless some call reads what some call writes."""

from typing import Any

from astjit.diagnostics.diagnostic import Location
from astjit.export.refusals import StateError, refusal
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording import storage
from astjit.runtime.recording.context import Stack
from astjit.runtime.recording.outside import Entry
from astjit.runtime.recording.position import location_of
from astjit.runtime.recording.recorder import Recorder

_WHOLE = object()  # the key for a read or a write of all that an object holds


class State:
    """What the recordings so far read and wrote, by the id of the object."""

    def __init__(self) -> None:
        self._read: dict[int, set[Any]] = {}
        self._written: dict[int, tuple[set[Any], Location | None]] = {}
        self._used: dict[int, set[Any]] = {}  # the places in a container whose tensor a call took from an earlier one
        self._renewed: dict[int, tuple[set[Any], Location | None]] = {}  # those that a call gave a new tensor
        self._objects: list[Any] = []  # held, so that no id is used twice

    def check(self, recorder: Recorder, otherwise: Location | None) -> None:
        """Add a recording's reads and writes, and raise StateError if any read meets a write."""
        for cell, _, before, stack in recorder.changes.cells.values():
            if kinds.cell_contents(cell) is not before:
                raise _kept_state(location_of(stack) if stack else otherwise)
        for key, entry in recorder.outside.entries.items():
            self._objects.append(entry.thing)
            replaced = {name for name in entry.written if _is_replaced_unused(recorder, entry, name)}
            self._read.setdefault(key, set()).update(entry.read - replaced, [_WHOLE] * entry.expanded)
            changed = {name for name in entry.written if not _is_unchanged(entry, name)}
            if kinds.is_a(entry.thing, kinds.CONTAINERS):
                used = (place for place, item in _places(_at_start(entry)).items() if _is_used(recorder, item))
                self._used.setdefault(key, set()).update(used)
            if changed or entry.reordered:
                stack, renewed = _writer(recorder, entry.thing), _renewed(recorder, entry)
                table = self._written if renewed is None else self._renewed
                keys, _ = table.setdefault(key, (set(), location_of(stack) if stack else otherwise))
                keys.update([*changed, *[_WHOLE] * entry.reordered] if renewed is None else renewed)
        for key, (renewed, place) in self._renewed.items():
            if renewed & self._used[key]:
                raise _kept_state(place)
        for key, (written, place) in self._written.items():
            read = self._read[key]
            if read and (read & written or _WHOLE in read | written):
                raise _kept_state(place)


def _at_start(entry: Entry) -> Any:
    return storage.snapshot(entry.thing) if entry.before is None else entry.before


def _places(items: Any) -> dict[Any, Any]:
    return items if isinstance(items, dict) else dict(enumerate(items))


def _is_used(recorder: Recorder, thing: Any) -> bool:
    return kinds.is_tensor(thing) and recorder.values.get(thing) is not None


def _renewed(recorder: Recorder, entry: Entry) -> set[Any] | None:
    """The places that hold a new tensor, if a call has otherwise left a container as it found it.

    So it is with the list or the dict in which forward hooks collect features. The next call finds it in the same
    form, and tells no difference unless it uses one of those tensors.
    """
    if entry.before is None:
        return None
    before, after = _places(entry.before), _places(storage.snapshot(entry.thing))
    if list(before) != list(after):
        return None
    changed = {place for place, old in before.items() if old is not after[place]}
    return changed if all(_is_alike(recorder, before[place], after[place]) for place in changed) else None


def _is_alike(recorder: Recorder, old: Any, new: Any) -> bool:
    """Whether both are tensors, or `new` is a container as empty as `old` was when the call began."""
    if type(old) is type(new) and type(old) in (list, dict):
        entry = recorder.outside.entry(old)
        return not new and not (_at_start(entry) if entry else old)
    return kinds.is_tensor(old) and kinds.is_tensor(new)


def _is_unchanged(entry: Entry, key: Any) -> bool:
    """Whether a write left the key as it was, as a `global` statement does, or a Layer's look at its registers."""
    return isinstance(entry.before, dict) and entry.before.get(key, MISSING) is dict.get(entry.thing, key, MISSING)


def _is_replaced_unused(recorder: Recorder, entry: Entry, key: Any) -> bool:
    """Whether a tensor was read only to be replaced: `layer.last = y` looks at the old one to see that it is one."""
    if not isinstance(entry.before, dict):
        return False
    old, new = entry.before.get(key), dict.get(entry.thing, key)
    return kinds.is_tensor(old) and kinds.is_tensor(new) and recorder.values.get(old) is None


def _writer(recorder: Recorder, thing: Any) -> Stack:
    stacks = [stack for namespace, _, stack in recorder.changes.globals_written.values() if namespace is thing]
    for effect in recorder.changes.effects:
        if any(owner is thing or getattr(owner, "__dict__", None) is thing for owner in effect.args[:1]):
            stacks.append(effect.stack)
    return stacks[0] if stacks else ()


def _kept_state(place: Location | None) -> Exception:
    problem = "this changes Python state that a call reads, and an exported model keeps no state"
    return refusal(place, problem, "pass the state in as a tensor, and return its new value", StateError)
