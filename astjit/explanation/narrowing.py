"""What a narrow precision has changed: which weights it took, and how far the outputs are from eager's."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle

from astjit.bridge import paddle_internals
from astjit.explanation.attribution import dotted
from astjit.explanation.report import Narrowing
from astjit.runtime import kinds
from astjit.runtime.regions import Region
from astjit.runtime.verification import distance
from astjit.runtime.wrappers import Compiled


def narrowing_of(
    compiled: Compiled, regions: Iterable[Region], call: Callable[[], Any], result: Any, random_state: object
) -> Narrowing:
    """`call` has given `result` from this random state. If any weight is narrow, it is made once more, as eager."""
    weights = tuple(dict.fromkeys(name for region in regions for name in _narrow_weights(region)))
    if not weights:
        return Narrowing(compiled.options.precision, (), ())
    was_disabled, compiled.is_disabled = compiled.is_disabled, True
    try:
        paddle_internals.set_random_state(random_state)
        exact = call()
    finally:
        compiled.is_disabled = was_disabled
    return Narrowing(compiled.options.precision, weights, tuple(map(distance, _outputs(exact), _outputs(result))))


def _narrow_weights(region: Region) -> Iterator[str]:
    spell = region.wrapped.spell if region.wrapped else str
    for variant in region.variants:
        if variant.executable:
            labels = [slot.label for slot in variant.guards.inputs]
            yield from (dotted(spell(labels[at])) for at in variant.executable.plan.narrowed)


def _outputs(result: Any) -> list[Any]:
    return [each for each in paddle.utils.flatten(result) if kinds.is_tensor_or_array(each) or type(each) is float]
