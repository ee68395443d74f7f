"""What a narrow precision has changed: which weights it took, and how far the outputs are from eager's."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from astjit.bridge import paddle_internals
from astjit.explanation.attribution import dotted
from astjit.explanation.report import Narrowing
from astjit.runtime import kinds
from astjit.runtime.declared import leaves_by_path
from astjit.runtime.regions import Region
from astjit.runtime.verification import distance
from astjit.runtime.wrappers import Compiled, narrow_ones_disabled


def narrowing_of(
    compiled: Compiled, regions: Iterable[Region], call: Callable[[], Any], result: Any, random_state: object
) -> Narrowing:
    """`call` has given `result` from this random state. If any weight is narrow, it is made once more, as eager."""
    weights = tuple(dict.fromkeys(name for region in regions for name in _narrow_weights(region)))
    if not weights:
        return Narrowing(compiled.options.precision, (), ())
    paddle_internals.set_random_state(random_state)
    with narrow_ones_disabled():
        exact = call()
    return Narrowing(compiled.options.precision, weights, tuple(map(distance, _outputs(exact), _outputs(result))))


def _narrow_weights(region: Region) -> Iterator[str]:
    spell = region.wrapped.spell if region.wrapped else str
    for variant in region.variants:
        if variant.executable:
            labels = [slot.label for slot in variant.guards.inputs]
            yield from (dotted(spell(labels[at])) for at in variant.executable.plan.narrowed)


def _outputs(result: Any) -> Iterator[Any]:
    """Its tensors and arrays. Floats that lie side by side count as one array, since any one may be near zero."""
    for (_, are_floats), run in groupby(leaves_by_path([("", result)]), lambda at: (at[0][:-1], _is_float(at[1]))):
        leaves = [leaf for _, leaf in run]
        yield from [np.array(leaves)] if are_floats else filter(kinds.is_tensor_or_array, leaves)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)
