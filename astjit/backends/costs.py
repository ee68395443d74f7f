"""Whether a small segment is worth a native call."""

import math

from astjit.graph import effects
from astjit.graph.ir import Node
from astjit.graph.outline import Segment
from astjit.graph.rewrite import is_scalar_node, is_tensor, requires_grad
from astjit.ops.decompositions.mutation import PURE
from astjit.ops.decompositions.numpy_math import ARRAY

# Rough costs in microseconds.
_PADDLE_CALL = 3.0
_PADDLE_ELEMENT = 0.001
_NUMPY_CALL = 0.7
_NUMPY_ELEMENT = 0.0003
_NATIVE_CALL = 5.0
_BACKWARD_FACTOR = 4.0
_JOINING_AUTOGRAD = 140.0
_JOINING_AN_INPUT = 5.0

# Functions with these words in their names run several operations, and much Python between them.
_LAYERS = ("linear", "conv", "norm", "loss", "entropy", "attention", "interpolate", "pool")
_CALLS_IN_A_LAYER = 6
_ALWAYS_DEAR = frozenset({effects.GRAD, "_C_ops.rnn"})  # one call that runs many operations


def pays(segment: Segment, is_alone: bool) -> bool:
    """A segment that is alone in its graph also spares the Python function around it."""
    work = [node for node in segment.graph.nodes() if not is_scalar_node(node)]
    if all(map(effects.is_view, work)):
        return False
    saving = sum(map(_cost_in_paddle, work))
    if segment.loops:
        return True
    if not segment.differentiable_outputs:
        return is_alone or saving > _NATIVE_CALL
    tracked = sum(map(requires_grad, segment.graph.inputs))
    return _BACKWARD_FACTOR * saving > _JOINING_AUTOGRAD + _JOINING_AN_INPUT * tracked


def _cost_in_paddle(node: Node) -> float:
    if effects.is_view(node):
        return _PADDLE_CALL
    if node.op in _ALWAYS_DEAR:
        return math.inf
    elements = sum(math.prod(v.tensor.example_shape) for v in (*node.operands, *node.results) if is_tensor(v))
    if node.op.startswith(ARRAY):
        return _NUMPY_CALL + _NUMPY_ELEMENT * elements
    is_composite = node.op.startswith(("F.", PURE + "F."))
    calls = _CALLS_IN_A_LAYER if any(word in node.op for word in _LAYERS) else 1
    return calls * _PADDLE_CALL + (1 + is_composite) * _PADDLE_ELEMENT * elements
