"""The decompositions by name, and what they build with: `astjit.ops.tensors` and `astjit.ops.scalars` write here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from astjit.ops.scalars import Scalar, Shape, Size
    from astjit.ops.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """The decomposition does not cover this call, which therefore stays as it is."""


class Builder(Protocol):
    """What `astjit.passes.emitter` provides while a decomposition runs."""

    dtype: str  # of the call's first recorded result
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

# Also holds the pure forms of in-place operations, which are no rows of the table.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            assert name not in DECOMPOSITIONS, f"{name} is decomposed twice"
            DECOMPOSITIONS[name] = function
        return function

    return register


def check(condition: Any) -> None:
    """Cover only the calls, and the runs, in which the condition holds."""
    if not condition:
        raise Unsupported


def recorded_dtype() -> str:
    """The dtype that eager gave, which settles promotion, `dtype=` and the default dtype."""
    return BUILDER.get().dtype


def is_old_paddle() -> bool:
    return BUILDER.get().is_old_paddle
