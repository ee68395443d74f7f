"""What the compiler takes for granted about Paddle, NumPy and CPython."""

import numpy as np
import paddle
import paddle.nn.functional as F
from harness import case
from paddle import nn


def settled(function, *args):
    return [function(*args) for _ in range(4)][-1]


@case()
def function_replaced_before_the_first_call_is_the_one_that_runs(jit):
    exact = F.gelu

    def quick_gelu(x, approximate=False, name=None):
        return x * F.sigmoid(1.702 * x)

    F.gelu = quick_gelu
    try:
        net = jit(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)))
        with paddle.no_grad():
            return settled(net, paddle.randn([64, 8]))
    finally:
        F.gelu = exact


@case()
def cast_to_big_endian_keeps_its_byte_order(jit):
    @jit
    def samples(field):
        return (np.exp(field * 0.1) * np.sin(field) * 100).astype(">i4")

    written = settled(samples, np.linspace(1, 2, 50_000, dtype="float32"))
    return written.dtype.str, written[:2].tobytes()
