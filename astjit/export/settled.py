"""The values on which a condition is no branch on data: those that follow from weights, or from counts of rows."""

from astjit.export.recording import Capture
from astjit.ir.graph import Value
from astjit.ir.rewrite import is_tensor
from astjit.ops import OPS, effects
from astjit.passes.aliases import written_owners


def settled_values(capture: Capture) -> set[Value]:
    """What follows from weights and constants alone. A condition on one has the same outcome in every run."""
    return _following(capture, set(capture.constants))


def counted_values(capture: Capture) -> set[Value]:
    """What follows from those and from sizes, also if a tensor holds them, as `paddle.shape` and NMS give them."""
    sizes = set(capture.constants)
    for node in capture.graph.nodes():
        if node.op == "size" or OPS[node.op].gives_counts:
            sizes.update(value for value in node.results if not is_tensor(value) or len(value.tensor.shape) < 2)
    return _following(capture, sizes)


def _following(capture: Capture, origins: set[Value]) -> set[Value]:
    """What a loop carries is never among them, nor is what is written in place, or made of either."""
    written = set(written_owners(capture.graph).values())
    found = origins - written
    for node in capture.graph.nodes():
        if found.issuperset(node.operands) and not effects.is_random(node):
            found.update(result for result in node.results if result not in written)
    return found
