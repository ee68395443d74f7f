"""The values that follow from weights and constants alone. A condition on one has the same outcome in every run."""

from astjit.export.recording import Capture
from astjit.ir.graph import Value
from astjit.ops import effects
from astjit.passes.aliases import written_owners


def settled_values(capture: Capture) -> set[Value]:
    """What a loop carries is never among them, nor is what is written in place, or made of either."""
    written = set(written_owners(capture.graph).values())
    settled = set(capture.constants) - written
    for node in capture.graph.nodes():
        if settled.issuperset(node.operands) and not effects.is_random(node):
            settled.update(result for result in node.results if result not in written)
    return settled
