"""`Step`: one thing that a plan does, as `explain` and a profile list it."""

from typing import Literal, NamedTuple

from astjit.diagnostics.diagnostic import Location


class Step(NamedTuple):
    kind: Literal["kernel", "routine", "call", "branch", "loop"]  # a call is one of Paddle or NumPy
    label: str
    location: Location | None  # the user's line; of a kernel, the last line whose work it does
    reason: str = ""  # why a call is not native
