"""What pickles of compiled Layers and functions call. Stored files hold these names, so they never change."""

from collections.abc import Callable
from typing import Any

from astjit.front import compile, is_set


def compiled_layer(options: dict[str, bool], own_name: str | None, make: Callable[..., Any], *args: Any) -> Any:
    """An empty Layer with a compiled `forward`. Its state comes afterwards."""
    layer = make(*args)
    if own_name or not is_set("ASTJIT_DISABLE"):
        compiled_forward(layer, options, own_name).install()
    return layer


def compiled_forward(layer: Any, options: dict[str, bool], own_name: str | None) -> Any:
    from astjit.runtime.layers import CompiledForward
    from astjit.runtime.recording.recorder import Options

    return CompiledForward(layer, Options(**options), own_name)


def layer_reducer(layer: Any) -> Any:
    from astjit.runtime.layers import Reducer

    return Reducer(layer)


def compiled_callable(target: Any, options: dict[str, bool]) -> Any:
    return compile(target, **options)
