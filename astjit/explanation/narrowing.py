"""What a narrow precision has changed: which weights it took, and how far the outputs are from eager's."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
from paddle.nn import Layer

from astjit.bridge import paddle_internals
from astjit.explanation.attribution import dotted, layer_names
from astjit.explanation.report import Narrowing
from astjit.explanation.stopwatch import Stopwatch
from astjit.runtime import kinds
from astjit.runtime.declared import leaves_by_path
from astjit.runtime.regions import Region
from astjit.runtime.verification import distance
from astjit.runtime.wrappers import Compiled, narrow_ones_disabled


def narrowing_of(
    compiled: Compiled, weights: tuple[str, ...], call: Callable[[], Any], result: Any, random_state: object
) -> Narrowing:
    """`call` has given `result` from this random state. If any weight is narrow, it is made once more, as eager."""
    if not weights:
        return Narrowing(compiled.options.precision, (), ())
    paddle_internals.set_random_state(random_state)
    with narrow_ones_disabled():
        exact = call()
    return Narrowing(compiled.options.precision, weights, tuple(map(distance, _outputs(exact), _outputs(result))))


def narrow_weights(regions: Iterable[Region], stopwatch: Stopwatch) -> tuple[str, ...]:
    """A name for each narrow weight of the timed calls.

    It is what its region calls it, unless that is also another's name, as when equal Layers share a variant. Then it is
    its path from the outermost Layer, or if no Layer holds it, the region's name with a number.
    """
    labels = dict(_labelled(regions, stopwatch))
    bearers, paths = Counter(labels.values()), _paths(stopwatch)
    return tuple(
        label if bearers[label] == 1 else paths.get(key, f"{label}#{number}")
        for number, (key, label) in enumerate(labels.items(), 1)
    )


def _labelled(regions: Iterable[Region], stopwatch: Stopwatch) -> Iterator[tuple[int, str]]:
    """The id of each narrow weight, with what a region calls it."""
    for region in regions:
        spell = region.wrapped.spell if region.wrapped else str
        for variant in region.variants:
            slots = list(variant.guards.inputs)
            for at in variant.executable.plan.narrowed if variant.executable else ():
                yield from ((key, dotted(spell(slots[at].label))) for key in stopwatch.weights.get((variant, at), ()))


def _paths(stopwatch: Stopwatch) -> dict[int, str]:
    """By id, the path of each parameter of the Layers that ran."""
    names, paths = layer_names(stopwatch), {}
    for key, layer in stopwatch.layers.items():
        with suppress(AttributeError):  # its constructor never ran
            paths.update({id(weight): path for path, weight in Layer.named_parameters(layer, names[key])})
    return paths


def _outputs(result: Any) -> Iterator[Any]:
    """Its tensors and arrays. Floats that lie side by side count as one array, since any one may be near zero."""
    for (_, are_floats), run in groupby(leaves_by_path([("", result)]), lambda at: (at[0][:-1], _is_float(at[1]))):
        leaves = [leaf for _, leaf in run]
        yield from [np.array(leaves)] if are_floats else filter(kinds.is_tensor_or_array, leaves)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)
