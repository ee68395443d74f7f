"""What each kind of call means to a recording.

Everything that rewritten code does to a value is a call: `a + b` is `operator.add`, `x.shape` is `getattr`. A *model*
looks at such a call before it happens. It adds guards and then either gives an *action* that does the real work, or
None if the call itself is now safe to make, or raises `HostWork`. So a model never runs the user's code, and a fault
in one costs only the recording. Importing a module registers its models.
"""

from astjit.runtime.models import attributes, builtins, containers, copies, folds, layers, objects, operators, programs  # noqa: F401
