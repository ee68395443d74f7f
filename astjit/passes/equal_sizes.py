"""Guessing which sizes of a graph's inputs are equal, from what its first layers have required of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from astjit.ir.graph import Value
from astjit.ir.sizes import Extent

_LEAST_EVIDENCE = 4  # equalities among like tensors, from which the rest are taken to follow


def like_facts(sizes: Mapping[Value, Sequence[Extent]], facts: Iterable[Extent]) -> list[Extent]:
    """More extents that are likely 0: where several inputs of one type have one size, as a decoder's caches do, all do.

    `sizes` holds the extents of each input tensor. A wrong guess makes a run exit, and it is then recorded afresh.
    """
    groups: defaultdict[Hashable, list[Extent]] = defaultdict(list)
    for value, shape in sizes.items():
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                groups[value.tensor, axis].append(size)
    guesses, known = [], set(facts)
    for first, *others in groups.values():
        equalities = [size - first for size in others]
        if sum(zero in known for zero in equalities) >= _LEAST_EVIDENCE:
            guesses += [zero for zero in equalities if zero not in known]
    return guesses
