"""What pickles of compiled Layers and functions call. Stored files hold these names, so they never change."""

from collections.abc import Callable
from typing import Any


def compiled_layer(options: dict[str, bool], make: Callable[..., Any], *args: Any) -> Any:
    """An empty Layer with a compiled `forward`. Its state comes afterwards."""
    layer = make(*args)
    compiled_forward(layer, options)
    return layer


def compiled_forward(layer: Any, options: dict[str, bool]) -> Any:
    from astjit.runtime.api import Options
    from astjit.runtime.layers import CompiledForward

    forward = vars(layer).get("forward")
    return forward if type(forward) is CompiledForward else CompiledForward(layer, Options(**options))


def compiled_callable(target: Any, options: dict[str, bool]) -> Any:
    from astjit.runtime import api

    return api.compile(target, api.Options(**options))
