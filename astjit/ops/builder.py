"""The builder that symbolic tensors and numbers write their primitives to, and how a decomposition refuses a call."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from astjit.ir.dtypes import DType

if TYPE_CHECKING:
    from astjit.ops.emitter import Emitter


class Refusal(Exception):
    """Says why a call is not lowered. If the cause is a fault in the compiler, `fault` holds that exception."""

    def __init__(self, reason: str, fault: Exception | None = None) -> None:
        super().__init__(reason)
        self.reason, self.fault = reason, fault


BUILDER: ContextVar["Emitter"] = ContextVar("builder")  # set while a decomposition runs


def check(condition: Any, reason: str = "its arguments are of a form that is not covered") -> None:
    """Refuse the call unless the condition holds. `reason` tells the user what is so of the refused call.

    A condition on run-time numbers is also checked in every run, which exits where it fails.
    """
    if not condition:
        raise Refusal(reason)


def recorded_dtype() -> DType:
    """The dtype that eager gave, which settles promotion, `dtype=` and the default dtype."""
    return BUILDER.get().dtype


def is_old_paddle() -> bool:
    return BUILDER.get().is_old_paddle
