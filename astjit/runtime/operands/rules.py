"""Which checks each Paddle function needs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from astjit.graph.paddle_api import callable_named
from astjit.runtime.operands.integers import check_division, check_power
from astjit.runtime.operands.subscripts import check_subscript

Call = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    check: Callable[[Call], None]
    reads_values: bool  # if not, the verdict depends only on shapes and on plain arguments


_RULES: list[tuple[str, Rule]] = []


def rules_of(function: Any) -> list[Rule]:
    return _rules_by_function().get(function, [])


@functools.cache
def _rules_by_function() -> dict[Any, list[Rule]]:
    found: dict[Any, list[Rule]] = {}
    for name, rule in _RULES:
        if (function := callable_named(name)) is not None:
            found.setdefault(function, []).append(rule)
    return found


def _add(namespace: str, names: str, check: Callable[[Call], None], reads_values: bool = False) -> None:
    _RULES.extend((f"{namespace}.{name}", Rule(check, reads_values)) for name in names.split())


def _division(call: Call) -> None:
    if call.get("rounding_mode", "floor"):
        check_division(call["x"], call["y"])


_add("paddle", "divide divide_ floor_divide floor_divide_ remainder remainder_", _division, reads_values=True)
_add("paddle", "pow pow_", lambda call: check_power(call["x"], call["y"]))
_add("paddle", "index_put index_put_", lambda call: check_subscript(call["x"], tuple(call["indices"]), "indices"), True)
