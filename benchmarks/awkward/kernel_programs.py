"""Ordinary programs that are awkward for kernels and routines.

Each function returns a program, and what gives its arguments for the i-th call.
"""

import paddle
import paddle.nn.functional as F
from paddle import nn, randn
from shapes import fixed, inferred, trained


def patch_embedding():
    return inferred(nn.Conv2D(3, 192, 16, stride=16), randn([2, 3, 224, 224]))


def audio_filter_bank_training():
    return trained(nn.Conv1D(1, 40, 400, stride=160), randn([8, 1, 16_000]))


def max_over_time_training():
    return trained(nn.Sequential(nn.Conv1D(32, 64, 3), nn.MaxPool1D(198)), randn([16, 32, 200]))


def pyramid_of_max_pools():
    def f(x):
        return paddle.concat([x, *(F.max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13))], 1)

    return f, fixed(randn([1, 128, 20, 20]))


def running_total_down_columns():
    def f(x):
        return paddle.cumsum(x * x, 0)[-1] + paddle.cumsum(x, 1)[:, -1]

    return f, fixed(randn([1024, 1024]))


def pixel_classes():
    def f(logits):
        return F.softmax(logits, 1).max(1), logits.argmax(1)

    return f, fixed(randn([1, 19, 256, 256]))


def messages_along_edges_training():
    w = paddle.create_parameter([64, 64], "float32")

    def step(x, source, destination):
        messages = paddle.gather(x @ w, source)
        loss = paddle.index_add(paddle.zeros_like(x), destination, 0, messages).square().mean()
        loss.backward()
        w.clear_gradient()
        return loss

    return step, fixed(randn([5000, 64]), paddle.randint(0, 5000, [20_000]), paddle.randint(0, 5000, [20_000]))


def many_small_rotations():
    def f(rotations, points):
        return (rotations @ rotations.transpose([0, 2, 1])) @ points

    return f, fixed(randn([4000, 6, 6]), randn([4000, 6, 1]))


def double_precision_likelihood():
    def f(x, shape):
        return (paddle.erf(x) + paddle.pow(x, shape)).sum()

    return f, fixed(paddle.rand([100_000], "float64") + 0.1, paddle.rand([100_000], "float64"))


def upsampling_by_eight_training():
    return trained(nn.Conv2DTranspose(21, 21, 16, stride=8, padding=4), randn([1, 21, 16, 16]))
