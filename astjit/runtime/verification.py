"""`verify=True`: the statements have run as Python, so the compiled graph is run beside them and compared."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_tensors import twin_of
from astjit.compiler import Executable
from astjit.diagnostics.errors import MismatchError
from astjit.ir.graph import Value
from astjit.ir.rewrite import is_list, requires_grad
from astjit.runtime import kinds
from astjit.runtime.variants import Variant

_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "complex64": 1e-4}
_NARROW_TOLERANCES = {"bfloat16": 0.1, "int8": 0.25}  # of `distance`; an untrained ResNet50 has 0.16 in int8

_Pair = tuple[str, Any, Any]  # what it is, in eager, and compiled


def verify(
    variant: Variant,
    inputs: dict[Value, Any],
    originals: dict[Value, tuple[Any, Any]],
    random_state: object,
    index: int,
    expected: list[Any],
) -> None:
    """Raise MismatchError unless the graph takes path `index` and gives the expected results.

    `originals` are the contents that inputs had before the statements wrote to outside memory, oldest first. A graph
    with narrow weights is held to that in float32, and must come close as it is.
    """
    executable = variant.compiled()
    twins = {value: _twin(thing, value) for value, thing in inputs.items()}
    written = {value: twins[value].detach().clone() for value in originals}
    expected = [thing.detach().clone() if originals and kinds.is_tensor(thing) else thing for thing in expected]
    after = paddle_internals.random_state(), paddle_internals.has_grad()

    def outcome(executable: Executable) -> list[_Pair] | None:
        """What the graph gives beside what it should, or None if it takes another branch."""
        for tensor, contents in reversed(originals.values()):
            twin_of(tensor)[...] = contents
        paddle_internals.set_random_state(random_state)
        paddle_internals.set_has_grad(variant.grad_enabled)
        results = executable.run(*(twins[value] for value in variant.graph.inputs))
        if results is None:  # an exit is always right
            return []
        if results[0] != index:
            return None
        pairs = [(f"result {number}", *pair) for number, pair in enumerate(zip(expected, results[1:]), 1)]
        pairs += [(f"`{value.name}`, after the writes in place,", written[value], twins[value]) for value in written]
        return [item for what, *pair in pairs for item in _items(f"{variant.location}: {what}", *pair)]

    try:
        is_narrow = bool(executable.plan.narrowed)
        if (pairs := outcome(variant.exact if is_narrow else executable)) is None:
            raise MismatchError(f"{variant.location}: the compiled graph takes another branch than eager")
        for pair in pairs:
            _compare(*pair)
        if is_narrow:
            _compare_roughly(outcome(executable) or [], executable.plan.settings.precision)
    finally:
        for value, contents in written.items():
            twin_of(inputs[value])[...] = contents
        paddle_internals.set_random_state(after[0])
        paddle_internals.set_has_grad(after[1])


def _twin(thing: Any, value: Value) -> Any:
    """The input as the region found it, with nothing in common with the caller's autograd."""
    if is_list(value):
        return tuple(twin_of(item, requires_grad(value)) for item in thing)
    return twin_of(thing, value.tensor.requires_grad) if kinds.is_tensor(thing) else thing


def _items(what: str, want: Any, got: Any) -> Iterator[_Pair]:
    """The pair, or those of their items if both are lists of one length."""
    if type(want) is list and _describe(want) == _describe(got):
        for number, pair in enumerate(zip(want, got)):
            yield from _items(f"{what}, item {number},", *pair)
    else:
        yield what, want, got


def distance(want: Any, got: Any) -> float:
    """The length of the difference as a part of `want`'s; for integers, the share that differ. At worst infinite."""
    if _describe(want) != _describe(got):
        return math.inf
    a, b = _as_array(want), _as_array(got)
    if a.dtype.kind not in "fc":
        return float(np.sum(a != b) / max(a.size, 1))
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    a = a[finite].astype(np.result_type(a, np.float64))
    error, length = float(np.linalg.norm(a - b[finite])), float(np.linalg.norm(a))
    return error and (error / length if length else math.inf)


def _compare_roughly(pairs: list[_Pair], precision: str) -> None:
    """A near tie may fall the other way and change all that follows, so a size or an integer that differs ends it."""
    tolerance, errors = _NARROW_TOLERANCES[precision], {}
    for what, want, got in pairs:
        errors[what] = distance(want, got)
        if _describe(want) != _describe(got) or (errors[what] and _as_array(want).dtype.kind not in "fc"):
            return
    for what, error in errors.items():
        if error > tolerance:
            raise MismatchError(f"{what} is {error:.0%} away from eager's, and {precision} is allowed {tolerance:.0%}")


def _compare(what: str, want: Any, got: Any) -> None:
    if _describe(want) != _describe(got):
        raise MismatchError(f"{what} is {_describe(got)}, and in eager {_describe(want)}")
    tolerance = _TOLERANCES.get(_dtype(want), 1e-9)
    a, b = _as_array(want), _as_array(got)
    if a.dtype.kind in "fc":
        scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
        wrong = ~np.isclose(b, a, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        wrong = a != b
    if np.any(wrong):
        first = tuple(int(axis[0]) for axis in np.nonzero(np.atleast_1d(wrong)))
        found = f"{np.atleast_1d(b)[first]} at {list(first)}, and in eager {np.atleast_1d(a)[first]}"
        raise MismatchError(f"{what} differs in {int(np.sum(wrong))} of {a.size} elements: {found}")


def _dtype(thing: Any) -> str:
    return str(thing.dtype.name).lower() if hasattr(thing, "dtype") else type(thing).__name__


def _describe(thing: Any) -> str:
    if kinds.is_tensor_or_array(thing):
        return f"a {_dtype(thing)} {'array' if kinds.is_array(thing) else 'tensor'} of shape {list(thing.shape)}"
    if type(thing) is list:
        return f"a list of {len(thing)}"
    return "an int" if type(thing) in (int, kinds.TensorSize) else f"a {type(thing).__name__}"


def _as_array(thing: Any) -> np.ndarray:
    if kinds.is_tensor(thing):
        return (thing.astype("float32") if _dtype(thing) == "bfloat16" else thing).numpy()
    return np.asarray(thing)
