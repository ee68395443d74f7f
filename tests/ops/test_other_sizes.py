"""What eager checks of sizes and numbers is still checked when these are known only at run time.

A run may exit, since eager then decides. Where it does not, eager must not raise, and must give the same.
"""

import warnings

import lowering_cases as cases
import numpy as np
import pytest
from lowering_edges import difference, is_float
from lowering_expressions import EVERY_CALL
from primitive_reference import evaluate

ODD_NUMBERS = {"k": [-13, -7, -4, -1, 0, 1, 4, 6, 7], "rate": [0.0, -1.5, 1.0, 2.0, np.inf, np.nan]}


def changes(arguments):
    """Each size in all the places that have it, each axis by itself, and each number."""
    arrays = {name: given for name, given in arguments.items() if name in cases.INPUTS}
    for old in sorted({size for array in arrays.values() for size in array.shape}):
        for new in sorted({0, 1, 2, old - 1} - {old}):
            yield {name: np.resize(x, [new if size == old else size for size in x.shape]) for name, x in arrays.items()}
    for name, array in arrays.items():
        for axis, old in enumerate(array.shape):
            for new in sorted({0, 1, old + 1} - {old}):
                yield {name: np.resize(array, [*array.shape[:axis], new, *array.shape[axis + 1 :]])}
    for name in sorted(arguments.keys() & ODD_NUMBERS.keys()):
        yield from ({name: number} for number in ODD_NUMBERS[name])


def eager(call, arguments):
    """The results, or the exception."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [result.numpy() for result in cases.eager(call, cases.as_tensors(arguments))]
    except Exception as error:
        return error


def faults(call, recorded, varying):
    inputs = {name: cases.track(real, name in varying) for name, real in cases.as_tensors(recorded).items()}
    graph = cases.lowered(cases.Recording(call, inputs).graph)
    for change in () if cases.calls_left(graph) else changes({name: recorded[name] for name in varying}):
        arguments = recorded | change
        if outcome := evaluate(graph, *arguments.values()):
            given = {name: x.shape if name in cases.INPUTS else x for name, x in arguments.items()}
            wanted = eager(call, arguments)
            if isinstance(wanted, Exception):
                yield f"eager raises {type(wanted).__name__} for {given}"
                continue
            found = (difference(got, result, 2e-4) for got, result in zip(outcome[1:], wanted, strict=True))
            yield from (f"{fault} for {given}" for fault in found if fault)


def first_of(array):
    first = np.asarray(array[(slice(1),) * array.ndim])
    return first if is_float(first) else np.zeros_like(first)


@pytest.mark.parametrize("call", EVERY_CALL)
def test_a_run_that_does_not_exit_is_eagers(call):
    recorded = cases.draw(call, cases.RECORDED_SIZES, "float32", 0)
    assert list(faults(call, recorded, list(recorded))) == []

    # Beside constant sizes of 1, broadcasting could hide that an operand no longer fits.
    single = {name: first_of(given) if name in cases.INPUTS else given for name, given in recorded.items()}
    if not isinstance(eager(call, single), Exception):
        assert [fault for name in single if name in cases.INPUTS for fault in faults(call, single, [name])] == []
