"""Chooses among the methods for each convolution, within the memory that their packed weights may take.

Memory has a price in cycles, which rises until all the forms fit an allowance. Variants share that: a form that another
has made is free, but leaves so much less.
"""

import math
from collections.abc import Mapping

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Node, Value
from astjit.targets.cpu.routines.channels_last.problems import Method
from astjit.targets.cpu.routines.packing import Frozen, bytes_of

_LEAST_PRICE = 1 / 256  # cycles for a byte
_ALLOWANCE_BYTES = 160 << 20  # small beside Paddle itself
_LEAST_GAIN = 1.25  # in speed, for which a weight is packed once more

_Form = tuple[Value, Layout]


def afforded(options: Mapping[Node, list[Method]], staying: Mapping[Node, float], frozen: Frozen) -> dict[Node, Method]:
    """The method for each node that has one cheaper than the cycles of its `staying` as it is."""
    offers = {node: _by_form(node.args[1], methods) for node, methods in options.items()}
    sizes = {form: method.bytes for methods in offers.values() for form, method in methods.items()}
    # A narrow form is the same at every size, and must not lose to one that was made without `precision`.
    held = set() if frozen.format else {(weight, layout) for weight, layout in sizes if layout in weight.packed_as}
    offers = {node: _worth_packing(methods, held) for node, methods in offers.items()}
    allowance, price = max(_allowance(frozen, options), sum(map(sizes.__getitem__, held))), _LEAST_PRICE

    def cost(node: Node, form: _Form) -> float:
        return offers[node][form].cycles + (0 if form in held else price * sizes[form])

    while True:
        best = {node: min(offers[node], key=lambda form: cost(node, form)) for node in offers}
        chosen = {node: form for node, form in best.items() if cost(node, form) < staying[node]}
        if sum(map(sizes.__getitem__, held.union(chosen.values()))) <= allowance:
            return {node: offers[node][form] for node, form in chosen.items()}
        price *= 1.25


def _by_form(weight: Value, methods: list[Method]) -> dict[_Form, Method]:
    """The fastest of the methods that read each form. `Sparse` and `Direct` may read the same."""
    fastest: dict[_Form, Method] = {}
    for method in sorted(methods, key=lambda method: method.cycles):
        method.operands(weight, asked := Frozen([weight], "float32"))
        (form,) = asked.forms
        fastest.setdefault(form, method)
    return fastest


def _worth_packing(methods: dict[_Form, Method], held: set[_Form]) -> dict[_Form, Method]:
    """The methods whose forms exist, and those that are much faster than all of these."""
    least = min((method.cycles for form, method in methods.items() if form in held), default=math.inf)
    return {form: method for form, method in methods.items() if form in held or method.cycles * _LEAST_GAIN < least}


def _allowance(frozen: Frozen, options: Mapping[Node, list[Method]]) -> float:
    """The bytes that packed convolutions may take.

    All packed weights together may be half as large as the originals, of which those of products are always packed.
    To that comes the largest unfolded source, which eager needs and these routines do not.
    """
    weights = filter(frozen.__contains__, frozen.weights)
    spare = sum(bytes_of(weight) * (0.5 if len(weight.tensor.shape) == 4 else -0.5) for weight in weights)
    problems = (methods[0].problem for methods in options.values())
    unfolded = max(each.pixels // each.images * each.channels * each.taps * each.code.itemsize for each in problems)
    return _ALLOWANCE_BYTES + max(spare, 0) + unfolded
