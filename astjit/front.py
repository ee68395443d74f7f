"""`compile`, `eager` and `reset`: they check their arguments, and load the run time only if it is to be used.

With `ASTJIT_DISABLE=1`, or on a Paddle that astjit does not know, a target is given back as it came.
"""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any, Literal, TypeVar, get_args, overload

from astjit import collector, cores

Target = TypeVar("Target", bound=Callable[..., Any])
Dynamic = bool | Mapping[str, int | Collection[int]] | None
Precision = Literal["float32", "bfloat16", "int8"]

_RUN_TIME = "astjit.runtime.api"
_was_off = False  # then `reset` cannot tell what `compile` returned


def is_set(variable: str) -> bool:
    """Whether a switch in the environment is on."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def run_time() -> Any:
    """The module `runtime.api`, or None if astjit is off."""
    global _was_off
    with collector.paused():
        if not is_set("ASTJIT_DISABLE") and import_module("astjit.unsupported").IS_KNOWN:
            cores.follow_environment()
            return import_module(_RUN_TIME)
    _was_off = True
    return None


@overload
def compile(
    target: Target,
    *,
    full_graph: bool = False,
    freeze: bool = False,
    verify: bool = False,
    dynamic: Dynamic = None,
    precision: Precision = "float32",
) -> Target: ...
@overload
def compile(
    *,
    full_graph: bool = False,
    freeze: bool = False,
    verify: bool = False,
    dynamic: Dynamic = None,
    precision: Precision = "float32",
) -> Callable[[Target], Target]: ...


def compile(
    target: Any = None,
    *,
    full_graph: bool = False,
    freeze: bool = False,
    verify: bool = False,
    dynamic: Dynamic = None,
    precision: Precision = "float32",
) -> Any:
    """Compile a function, a method, a Layer or any other callable. A Layer is changed in place and returned.

    `full_graph` raises `GraphBreakError` where a statement would run as Python. `freeze` packs the weights ahead, and
    again when they change. `verify` compares every compiled run with eager, and raises `MismatchError` at a difference.
    `dynamic` declares the sizes that will change: True for all of every argument, or as in `{"x": [0, 2]}`.
    `precision` lets products and convolutions be approximate, in "bfloat16" or "int8". It needs `freeze=True`.
    """
    options: dict[str, Any] = {"full_graph": full_graph, "freeze": freeze, "verify": verify}
    for name, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` must be True or False, not {value!r}")
    options["dynamic"] = _checked_dynamic(dynamic)
    options["precision"] = _checked_precision(precision, freeze)
    if target is None:
        return functools.partial(compile, **options)
    if not callable(target) and not isinstance(target, classmethod):
        raise TypeError(f"astjit.compile takes a function, a method or a Layer, not {type(target).__name__}")
    api = run_time()
    return api.compile(target, api.Options(**options)) if api else target


def _checked_precision(precision: object, freeze: bool) -> str:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(f'`precision` must be "float32", "bfloat16" or "int8", not {precision!r}')
    if precision != "float32" and not freeze:
        raise ValueError(f'only frozen weights are narrowed: write `freeze=True, precision="{precision}"`')
    return str(precision)


def _checked_dynamic(dynamic: Dynamic) -> bool | dict[str, tuple[int, ...]]:
    """The option in one form. Whether its names and axes exist, only a call can tell."""
    if dynamic is None or isinstance(dynamic, bool):
        return bool(dynamic)
    if not isinstance(dynamic, Mapping) or not all(isinstance(name, str) for name in dynamic):
        raise TypeError(f'`dynamic` must be True, or names with their axes as in {{"x": [0, 2]}}, not {dynamic!r}')
    axes = {name: tuple(each) if isinstance(each, Collection) else (each,) for name, each in dynamic.items()}
    for name in axes:
        if not all(type(axis) is int for axis in axes[name]):
            raise TypeError(f"`dynamic` must give the axes of `{name}` as integers, not {dynamic[name]!r}")
    return axes or False


def eager(function: Target) -> Target:
    """Never compile this function or Layer: a statement that calls it runs as Python, and so does all that it calls."""
    if not (callable(function) or isinstance(function, classmethod)):
        raise TypeError(f"astjit.eager takes a function or a Layer, not {type(function).__name__}")
    api = run_time()
    return api.eager(function) if api else function


def reset(target: Any = None) -> None:
    """Forget what was compiled, for one target or for all. Frozen weights are packed again."""
    is_compiled = _RUN_TIME in sys.modules and import_module(_RUN_TIME).reset(target)
    if not (is_compiled or target is None or _was_off):
        raise TypeError("astjit.reset takes what astjit.compile returned")


for _decorator in (compile, eager):  # `paddle.jit.save` would convert their source, as it does any decorator's
    vars(_decorator)["__already_d2s"] = True
