"""Every decomposition gives what eager Paddle gives."""

import lowering_cases as cases
import numpy as np
import pytest
from lowering_expressions import EXPRESSIONS, SINGLE_ONLY, calls

CALLS = dict(calls(EXPRESSIONS))
ALL_CALLS = CALLS | dict(calls(SINGLE_ONLY))

ON_SPECIAL_VALUES = """
special + 0, special - 0, special * 1, special * -2, 0 - special, -special, special / 1, 1 / special, special * 1e50
special ** 2, special ** 0.5, special ** -0.5, special ** 0, special.scale(2.0), special.abs(), special.sign()
special.clip(min=0), special.clip(-1, 1), special.nan_to_num(posinf=9.0), special.astype("bool"), special.round()
special.exp(), special.log(), special.rsqrt(), special.tanh(), special.isfinite(), special.isinf(), special.frac()
special.atan(), special.asin(), special.acos(), special.sinh(), special.cosh(), special.asinh(), special.acosh()
special.atanh(), paddle.atan2(special[:, None], special)
special.max(), special[1:].min(), paddle.fmax(special, point), paddle.maximum(special, point), special.all()
F.relu(special), F.relu6(special), F.leaky_relu(special), F.hardtanh(special), F.hardsigmoid(special)
F.hardswish(special), F.sigmoid(special), F.silu(special), F.gelu(special), F.gelu(special, True), F.softplus(special)
F.mish(special), F.softsign(special), F.softmax(masked), F.log_softmax(masked), masked.logsumexp(1)
F.cross_entropy(masked, paddle.to_tensor([1, 0, 0, 1]), reduction="none")
"""


@pytest.mark.parametrize("call", ALL_CALLS)
def test_static_sizes(call):
    cases.compare(call)


@pytest.mark.parametrize("call", CALLS)
def test_run_time_sizes_and_numbers_in_double_precision(call):
    cases.compare(call, "float64", varying=True, may_exit=CALLS[call])


@pytest.mark.parametrize("call", dict(calls(SINGLE_ONLY)))
def test_run_time_sizes_in_single_precision(call):
    cases.compare(call, varying=True, may_exit=ALL_CALLS[call])


@pytest.mark.parametrize("call", dict(calls(ON_SPECIAL_VALUES)))
def test_special_values_and_the_sign_of_zero(call):
    (got,), (wanted,) = cases.compare(call)
    wanted = wanted.numpy()
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(wanted)[got == 0])
