"""Native code gives eager's values and gradients at zeros, kinks, ties, infinities, NaN and extreme magnitudes."""

import re

import lowering_cases as cases
import numpy as np
import pytest
from hypothesis import settings
from lowering_edges import Joint, is_float
from lowering_expressions import EVERY_CALL, EXPRESSIONS, calls

from astjit.ir import primitives

IS_LONG = settings().max_examples > 100

# Paddle's vector lanes and its tail disagree at the edges of these, so they get three elements, which are all tail.
TAIL_ONLY = re.compile(r"sqrt|\*\*|\.pow|exp_?\(|erf|asinh|acosh|hypot|F\.(silu|log_sigmoid|elu)")
TAIL_SIZES = cases.RECORDED_SIZES | {"n": 1, "m": 3}

# The kinds of value that decide nothing for a call, and why.
UNDECIDED = {
    r"(batch|group|instance)_norm": ["extreme"],  # Paddle's variance overflows, and its lanes disagree on the root
    r"batch_norm.*training=True": ["not finite"],  # whether an infinite weight gives NaN depends on the order of terms
    r"\.(var|std)\(": ["extreme"],  # of equal huge values it is rounding noise, squared
    r"nll_loss": ["extreme"],  # subnormal weights overflow in one order of the factors and not in another
    r"attention": ["kinks", "extreme"],  # equal keys leave a gradient that is all rounding noise
    r"adaptive_max": ["not finite", "extreme"],  # Paddle writes out of bounds for a window with no float32 in it
}

# Values pass through these as they are, so a call of nothing else has no edge of its own.
_PLAIN = primitives.MOVEMENTS | primitives.SOURCES | primitives.SCALARS | {"add", "reduce_sum"}


def floats_of(call):
    return [name for name, given in cases.draw(call, cases.RECORDED_SIZES, "float32", 0).items() if is_float(given)]


CALLS = list(filter(floats_of, EVERY_CALL))
USUAL = dict(calls(EXPRESSIONS))  # these must be lowered


def joint_of(call, dtype, trained=None):
    return Joint(call, dtype, trained, TAIL_SIZES if TAIL_ONLY.search(call) else cases.RECORDED_SIZES)


@pytest.mark.parametrize("dtype", ["float32", "float64"] if IS_LONG else ["float32"])
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients(call, dtype):
    joint = joint_of(call, dtype)
    assert joint.is_lowered or call not in USUAL
    joint = joint if joint.is_lowered else joint_of(call, dtype, trained=[])
    without = [kind for pattern, kinds in UNDECIDED.items() if re.search(pattern, call) for kind in kinds]
    if not IS_LONG and _PLAIN.issuperset(node.op for node in joint.graph.nodes()):
        joint.is_native, without = False, ["kinks", "zeros", "extreme"]
    trials = joint.trials(4 if IS_LONG else 1, without) if joint.is_lowered else ()
    outcomes = {trial: joint.differences(*inputs) for trial, *inputs in trials}
    assert call not in USUAL or [] in outcomes.values(), "every run exits"
    assert [f"{trial}: {faults}" for trial, faults in outcomes.items() if faults] == []


@pytest.mark.parametrize("call", [call for call in CALLS if len(floats_of(call)) > 1])
def test_gradients_when_one_operand_is_frozen(call):
    """Some of Paddle's kernels then give another operand no gradient, or another one."""
    arguments = cases.draw(call, cases.RECORDED_SIZES, "float32", 1)
    for frozen in floats_of(call):
        if re.match(rf"(F.prelu|F.grid_sample|paddle.addmm)\({frozen}\b", call):  # this kills eager
            continue
        joint = Joint(call, "float32", [name for name in floats_of(call) if name != frozen])
        joint.is_native = IS_LONG
        seeds = [np.random.default_rng(0).normal(size=shape).astype(dtype) for shape, dtype in joint.seed_shapes]
        assert not (joint.is_lowered and joint.differences(arguments, seeds))
