"""One finding about the user's code."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Location:
    """A place in a file. Lines and columns count from 1, columns in characters. Column 0 is the whole line."""

    path: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    cell: int = 0  # of a notebook, among all its cells; `line` then counts within the cell
    layer: str = field(default="", compare=False, repr=False)  # of a node: the guards' label for the Layer that made it

    @property
    def line_in_words(self) -> str:
        return (f"cell {self.cell}, " if self.cell else "") + f"line {self.line}"

    def __str__(self) -> str:
        cell = f":cell {self.cell}" if self.cell else ""
        return f"{self.path}{cell}:{self.line}" + (f":{self.column}" if self.column else "")


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    location: Location
    help: str = ""  # when empty, the general advice of the code's rule is shown
    severity: str = "warning"  # or "error", or "note" for what is no finding and fails nothing


def character_column(line: str, offset: int) -> int:
    """The column of a syntax tree's offset, which counts bytes of UTF-8 from 0."""
    return len(line.encode(errors="replace")[:offset].decode(errors="replace")) + 1
