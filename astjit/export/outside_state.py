"""Refuses a model that keeps Python state. A write is harmless, unless some call reads what some call writes."""

from typing import Any

from astjit.diagnostics.diagnostic import Location
from astjit.export.refusals import StateError, refusal
from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.recording.context import Stack, location_of
from astjit.runtime.recording.outside import Entry
from astjit.runtime.recording.recorder import Recorder

_WHOLE = object()  # the key for a read or a write of all that an object holds


class State:
    """What the recordings so far read and wrote, by the id of the object."""

    def __init__(self) -> None:
        self._read: dict[int, set[Any]] = {}
        self._written: dict[int, tuple[set[Any], Location | None]] = {}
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
            if changed or entry.reordered:
                stack = _writer(recorder, entry.thing)
                keys, _ = self._written.setdefault(key, (set(), location_of(stack) if stack else otherwise))
                keys.update(changed, [_WHOLE] * entry.reordered)
        for key, (written, place) in self._written.items():
            read = self._read[key]
            if read and (read & written or _WHOLE in read | written):
                raise _kept_state(place)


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
