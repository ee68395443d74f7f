"""Following the rest of a call whose recording has stopped, so that one call shows all the host work that it meets."""

from typing import Any, TypeGuard

from astjit.diagnostics.diagnostic import Diagnostic
from astjit.runtime.models.dispatch import resolve
from astjit.runtime.recording.context import GiveUp, HostWork, Stack, frames
from astjit.runtime.recording.position import location_of
from astjit.runtime.recording.recorder import Recorder

MAX_LOOKS = 10_000  # the rest of the call may be a whole training run

# The work that no recording can hold. The other reasons to stop depend on where a region starts and ends.
_HOST_WORK = frozenset({"AJ201", "AJ202", "AJ203", "AJ204", "AJ205", "AJ206", "AJ209"})


def is_host_work(reason: object) -> TypeGuard[Diagnostic]:
    return isinstance(reason, Diagnostic) and reason.code in _HOST_WORK


class Scout:
    """Belongs to a thread's outermost recording. It is told of the calls that run without a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self.found: dict[Stack, Diagnostic] = {}
        self._recorder = recorder
        self._looks = 0

    @property
    def is_lost(self) -> bool:
        """Whether its region has ended unnoticed, as when a signal handler raises just as that starts."""
        return all(frame is not self._recorder.position.frame for frame in frames())

    def takes_a_look(self) -> bool:
        self._looks += (has_stopped := self._recorder.stop is not None)
        return has_stopped and self._looks <= MAX_LOOKS

    def note(self, reason: Diagnostic, within: Stack = ()) -> None:
        """Note host work in the running statement, or at this place within the running function."""
        stack = self._recorder.position.stack()
        self.found.setdefault(stack[:-1] + within if within else stack, reason)

    def look_at(self, function: Any) -> None:
        """Note the call of a function that is not Python, or not followed, if a recording would stop at it."""
        try:
            resolve(self._recorder, function)
        except GiveUp:
            return
        except HostWork as work:
            reason = Diagnostic(work.code, str(work), location_of(self._recorder.position.stack()))
            if is_host_work(reason):
                self.note(reason)
