"""What each kind of call means to a recording.

Everything that rewritten code does to a value is a call: `a + b` is `operator.add`, `x.shape` is `getattr`. A *model*
looks at such a call before it happens. It adds guards and then either gives a step that does the real work, or None
if the call itself is now safe to make, or raises `HostWork`. So a model never runs the user's code, and a fault in one
costs only the recording.
"""

from astjit.runtime.models import (
    attributes,
    builtins,
    containers,
    copies,
    iteration,
    layers,
    objects,
    operators,
    tensors,
)

__all__ = ["attributes", "builtins", "containers", "copies", "iteration", "layers", "objects", "operators", "tensors"]
