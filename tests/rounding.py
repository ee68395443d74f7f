"""Telling a wrong number from a rounding error, however much a program magnifies that.

Eager runs again with noise on every inexact result and its gradient, and an element may differ by a multiple of what
the noise moved it. One that the noise moves far, such as a comparison on a near tie, is not judged.
"""

import re

import numpy as np
import paddle
from agreement import load

NOISE = {paddle.float32: 4e-6, paddle.float64: 1e-10}
OPERAND = re.compile(r"\b(v\d+|x|y|row|w|image|kernel)\b(?!\.shape|\.dtype)")


def shaken(source):
    """The program with noise in each statement that ends in `# rounds` or `# cancels`."""
    random = np.random.default_rng(0)

    def shake(value, *cancelled):
        """The noise is relative to the value itself, and to the operands that may have cancelled in it."""
        if value.dtype not in NOISE or not value.size:
            return value

        def noise():
            return paddle.to_tensor(random.standard_normal(value.shape) * NOISE[value.dtype], dtype=value.dtype)

        floor = max((float(np.abs(operand.numpy()).max(initial=1)) for operand in cancelled), default=0.0)
        result = value.clone() * (1 + noise()) + floor * noise()  # the program may write to `value` later
        if not result.stop_gradient:
            result.register_hook(
                lambda gradient: gradient + (gradient.abs().max() if cancelled else gradient) * noise()
            )
        return result

    def wrap(match):
        # Each use of an operand is shaken too, since gradients may cancel inside one operation, as in `x / x`.
        call = OPERAND.sub(r"shake(\1)", match[1])
        return f" = shake({', '.join([call, *(OPERAND.findall(match[1]) if match[2] == 'cancels' else [])])})"

    return load(re.sub(r" = (.*)  # (rounds|cancels)", wrap, source), shake=shake)["program"]


def difference(want, got, trials=()):
    """The first difference between two dicts of arrays for which the shaken runs in `trials` do not account."""
    if any(_layout(trial) != _layout(want) for trial in trials):
        return None
    if _layout(got) != _layout(want):
        return f"{_layout(got)}, eager {_layout(want)}"
    for name, array in want.items():
        a, b = np.asarray(array, np.float64), np.asarray(got[name], np.float64)
        slack = {"float32": 2e-5, "float64": 1e-6}.get(array.dtype.name, 0)  # Paddle scales some float64 in float32
        spread = np.max([abs(trial[name] - a) for trial in [want, *trials]], axis=0)
        is_steady = spread <= 0.01 * (abs(a) + 0.1)  # not at NaN or infinity either
        wrong = is_steady & ~(abs(b - a) <= 4 * spread + slack * (abs(a) + 0.1))
        if wrong.any():
            return f"{name} has {b[wrong][0]:.9g}, eager {a[wrong][0]:.9g} ({wrong.sum()} of {list(a.shape)} differ)"
    return None


def _layout(arrays):
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
