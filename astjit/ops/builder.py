"""The builder that symbolic tensors and numbers write their primitives to, and how a decomposition refuses a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import DType

if TYPE_CHECKING:
    from astjit.ops.scalars import Scalar, Shape, Size
    from astjit.ops.tensors import Tensor


class Refusal(Exception):
    """Says why a call is not lowered. If the cause is a fault in the compiler, `fault` holds that exception."""

    def __init__(self, reason: str, fault: Exception | None = None) -> None:
        super().__init__(reason)
        self.reason, self.fault = reason, fault


class Builder(Protocol):
    """What `astjit.passes.emitter` provides while a decomposition runs."""

    location: Location | None  # of the user's line
    dtype: DType  # of the call's first recorded result
    shape: tuple[int, ...]  # likewise, as it was when recorded
    differentiable: bool  # whether a recorded result requires a gradient
    is_old_paddle: bool  # 3.2, whose kernels round a few things otherwise

    def emit(
        self, op: str, args: Sequence[Any], attributes: dict[str, Any], dtype: str, shape: Shape, detach: bool = False
    ) -> Tensor:
        """Add a primitive that gives a tensor."""

    def item(self, x: Tensor, example: Any) -> Scalar:
        """The one element of a tensor."""

    def scan(self, step: Callable[[Scalar, Tensor], Tensor], initial: Tensor, count: Size) -> Tensor:
        """`initial`, and each of the `count` states that `step(index, state)` makes of the one before, stacked."""

    def compute(self, name: str, *operands: Any) -> Any:
        """Apply the primitive `scalar.<name>`."""

    def resolve(self, number: Any) -> Any:
        """The simplest form of a number, given what has been assumed so far."""

    def expect(self, number: Any, constant: Any) -> None:
        """Exit unless they are equal."""


BUILDER: ContextVar[Builder] = ContextVar("builder")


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
