"""The errors that refuse an export, each with the user's line and a way out."""

from astjit.diagnostics.diagnostic import Location
from astjit.diagnostics.errors import ExportError


class StateError(ExportError):
    """A call changed state that it had read."""


def refusal(
    location: Location | None, problem: str, way_out: str, kind: type[ExportError] = ExportError
) -> ExportError:
    where = f"{location}: " if location else ""
    return kind(f"{where}{problem}\nhelp: {way_out}")


def pinned(location: Location | None) -> ExportError:
    """The error for a line that needs a number to be the same in every run."""
    problem = "this needs a dynamic size, or a number read from a tensor, to be a constant"
    return refusal(location, problem, "compute with tensors here, or keep that size the same in every example")
