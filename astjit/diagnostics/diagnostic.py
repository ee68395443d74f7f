"""One finding about the user's code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A place in a file. Lines and columns count from 1, columns in characters. Column 0 is the whole line."""

    path: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" + (f":{self.column}" if self.column else "")


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    location: Location
    help: str = ""  # when empty, the general advice of the code's rule is shown
    severity: str = "warning"
