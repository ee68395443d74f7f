"""How long a target's calls have spent recording and compiling."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from astjit import worker

T = TypeVar("T")


@dataclass
class WarmUp:
    """One target's totals, in seconds."""

    recording: float = 0.0  # with the statements' own work, as a recording is an eager run
    compiling: float = 0.0  # rewriting source, and making guards and graphs into machine code

    def compile(self, job: Callable[..., T], *args: Any) -> T:
        """Run a job on the worker, and count its time."""
        before = worker.seconds_waited()
        try:
            return worker.run(job, *args)
        finally:
            self.compiling += worker.seconds_waited() - before

    def start_recording(self) -> Callable[[], None]:
        """Give the function to call when the recording ends."""
        start, before, counted = time.perf_counter(), worker.seconds_waited(), self.recording + self.compiling

        def stop() -> None:
            waited = worker.seconds_waited() - before
            nested = self.recording + self.compiling - counted  # what it called after giving up has counted itself
            self.recording += max(0.0, time.perf_counter() - start - max(waited, nested))
            self.compiling += max(0.0, waited - nested)

        return stop
