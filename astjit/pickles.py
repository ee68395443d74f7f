"""What pickles of compiled Layers and functions call. Stored files hold these names, so they never change.

As in `front`, the run time is loaded only when it is needed.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from astjit.front import compile, is_set


def compiled_layer(options: dict[str, Any], own_name: str | None, make: Callable[..., Any], *args: Any) -> Any:
    """Make an empty Layer with a compiled `forward`. Pickle then gives it its state."""
    layer = make(*args)
    if own_name or not is_set("ASTJIT_DISABLE"):
        compiled_forward(layer, options, own_name).install()
    return layer


def with_weights(weights: list[Any], make: Callable[..., Any], *args: Any) -> Any:
    """Make a frozen target. Paddle's pickles forget that a tensor is persistable, by which `freeze` knows a weight."""
    for weight in weights:
        weight.persistable = True
    return make(*args)


def compiled_forward(layer: Any, options: dict[str, Any], own_name: str | None) -> Any:
    api = import_module("astjit.runtime.api")
    return api.CompiledForward(layer, api.Options(**options), own_name)


def layer_reducer(layer: Any) -> Any:
    return import_module("astjit.runtime.layers").Reducer(layer)


def compiled_callable(target: Any, options: dict[str, Any]) -> Any:
    return compile(target, **options)


def loaded_model(program: bytes) -> Any:
    """Make an empty Layer for the program in a model's file. Pickle then gives it its weights."""
    file = import_module("astjit.loading.files").File("the pickled model", program)
    return import_module("astjit.loading.layers").class_of(file)()
