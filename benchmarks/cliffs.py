"""Sweep single operations over awkward shapes, to find where native code loses to Paddle's own call.

    python benchmarks/cliffs.py [-k REGEX] [--show RATIO]

Each call is compiled alone, so that no fusion hides a loss, and is timed by CPU time on one thread: forward, and then
forward and backward. A ratio above 1 means that astjit is faster. Results and gradients are compared with eager's.
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

# Without the last, Paddle's MKL takes a slow path on AMD, behind which a loss would hide.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", MKL_DEBUG_CPU_TYPE="5")

import numpy as np
import paddle
import paddle.nn.functional as F

import astjit

CALL_ALLOWANCE = 5e-6  # seconds that any compiled call may cost
TIMED_SECONDS = 0.03


class Indices(NamedTuple):
    """An operand of random integers below `limit`. Any other operand is given by its shape."""

    limit: int
    shape: list[int]


class Case:
    """A call of `function`, with random tensors for `operands` and then these `settings`."""

    def __init__(self, function: Callable[..., Any], operands: list[Any], *settings: Any, dtype: str = "float32"):
        self.function, self.operands, self.settings, self.dtype = function, operands, settings, dtype

    def __str__(self) -> str:
        shown = [each.shape if isinstance(each, Indices) else each for each in (*self.operands, *self.settings)]
        return " ".join(
            [self.function.__name__.lstrip("_"), *(str(each).replace(" ", "") for each in shown), self.dtype[5:]]
        )

    def arguments(self) -> list[paddle.Tensor]:
        return [
            paddle.randint(0, *each) if isinstance(each, Indices) else paddle.randn(each, self.dtype)
            for each in self.operands
        ]


def products() -> Iterator[Case]:
    sides = 1, 3, 16, 200, 3000, 100_000
    for rows, depth, columns in product(sides, repeat=3):
        if 200_000 < rows * depth * columns < 3e7:
            yield Case(paddle.matmul, [[rows, depth], [depth, columns]])
    for rows, is_transposed in product((1, 2, 8), (False, True)):
        yield Case(paddle.matmul, [[rows, 2048], [2048, 2048]], False, is_transposed)
    for rows, depth, columns in product((1, 5, 20, 64), repeat=3):
        batch = 400_000 // (rows * depth + depth * columns + rows * columns)
        if 1 in (rows, columns) or rows == columns:
            yield Case(paddle.matmul, [[batch, rows, depth], [batch, depth, columns]])


def convolutions() -> Iterator[Case]:
    for image, weight, *settings in [
        ([8, 1, 60, 300], [100, 1, 5, 300], 1),
        ([8, 1, 60, 64], [8, 1, 3, 64], 1),
        ([8, 1, 64, 100], [32, 1, 64, 1], 1),
        ([8, 1, 40, 100], [32, 1, 20, 90], 1),
        ([8, 32, 100, 1], [32, 32, 5, 1], 1),
        ([8, 32, 100, 3], [32, 32, 3, 3], 1),
        ([16, 64, 7, 7], [128, 64, 7, 7], 1),
        ([16, 64, 7, 7], [4, 64, 7, 7], 1),
        ([1, 256, 6, 6], [256, 256, 3, 3], 1, 1),
        ([64, 16, 4, 4], [16, 16, 3, 3], 1, 1),
        ([1, 1, 128, 128], [1, 1, 31, 31], 1),
        ([1, 64, 64, 64], [1, 64, 3, 3], 1, 1),
        ([1, 3, 224, 224], [96, 3, 32, 32], 32),
        ([1, 3, 224, 224], [48, 3, 4, 4], 4),
        ([1, 3, 224, 224], [32, 3, 11, 11], 4),
        ([1, 64, 56, 56], [64, 64, 8, 8], 8),
        ([1, 128, 28, 28], [128, 128, 1, 1], 2),
        ([1, 64, 17, 17], [64, 64, 3, 3], 1, 24, 24),
        ([1, 128, 14, 14], [128, 4, 3, 3], 1, 1, 1, 32),
        ([2, 32, 28, 28], [64, 1, 3, 3], 1, 1, 1, 32),
        ([4, 256, 7, 7], [256, 1, 7, 7], 1, 0, 1, 256),
        ([1, 32, 14, 14], [32, 1, 31, 31], 1, 15, 1, 32),
        ([1, 32, 64, 64], [32, 1, 8, 8], 8, 0, 1, 32),
        ([32, 256, 2, 2], [256, 1, 3, 3], 1, 1, 1, 256),
    ]:
        yield Case(F.conv2d, [image, weight], None, *settings)
    for signal, weight, stride in [
        ([2, 1, 16_000], [256, 1, 512], 256),
        ([2, 1, 8000], [1, 1, 255], 1),
        ([2, 1, 8000], [64, 1, 10], 5),
        ([64, 128, 5], [128, 128, 3], 1),
    ]:
        yield Case(F.conv1d, [signal, weight], None, stride)
    for image, weight, stride in [
        ([16, 100, 1, 1], [100, 64, 4, 4], 1),
        ([1, 64, 8, 8], [64, 3, 16, 16], 16),
        ([1, 64, 28, 28], [64, 32, 2, 2], 2),
        ([4, 128, 1, 50], [128, 1, 1, 400], 160),
    ]:
        yield Case(F.conv2d_transpose, [image, weight], None, stride)


def pools() -> Iterator[Case]:
    for pool in F.avg_pool2d, F.max_pool2d:
        for side, *settings in [(56, 56), (56, 28), (56, 8), (56, 4), (56, 3), (56, 2), (7, 7), (4, 2), (30, 29, 1)]:
            yield Case(pool, [[2, 200_000 // side**2, side, side]], *settings)
        for settings in [(15, 1, 7), (17, 8, 8), ((1, 48),), ((48, 1),), (1, 2)]:
            yield Case(pool, [[1, 32, 48, 48]], *settings)
    for pool, settings in product((F.avg_pool1d, F.max_pool1d), [(2,), (25, 1, 12), (100,), (1000,)]):
        yield Case(pool, [[4, 32, 1000]], *settings)
    for pool, size in product((F.adaptive_avg_pool2d, F.adaptive_max_pool2d), (1, 2, 6, 7, 30)):
        yield Case(pool, [[2, 64, 60, 60]], size)
    yield Case(F.adaptive_avg_pool2d, [[8, 512, 4, 4]], 7)
    for mode, (side, size) in product(("nearest", "bilinear"), [(3, 64), (32, 64), (45, 64), (128, 16), (7, 5)]):
        yield Case(F.interpolate, [[1, 400_000 // max(side, size) ** 2, side, side]], [size, size], None, mode)


def largest(x: paddle.Tensor, axis: int) -> paddle.Tensor:
    """Without a gradient, for which Paddle takes time in the square of the axis."""
    return x.detach().max(axis)


def along_axes() -> Iterator[Case]:
    shapes = [100_000, 5], [5, 100_000], [512, 1024], [64, 1024, 7]
    functions = paddle.sum, largest, paddle.argmax, paddle.cumsum, paddle.var, F.softmax, paddle.flip
    for function, shape, axis in product(functions, shapes, (0, 1)):
        yield Case(function, [shape], axis)
    for shape in shapes:
        yield Case(F.layer_norm, [shape], shape[-1])
    for shape in [4096, 16, 2, 2], [1, 4, 256, 256], [2, 2048, 7, 7]:
        yield Case(F.instance_norm, [shape])
        yield Case(F.batch_norm, [shape, *[shape[1:2]] * 4])


def transposed_copy(x: paddle.Tensor, order: list[int]) -> paddle.Tensor:
    return x.transpose(order) * 2


def joined(x: paddle.Tensor, y: paddle.Tensor, axis: int) -> paddle.Tensor:
    return paddle.concat([x, y], axis)


def every_nth(x: paddle.Tensor, step: int) -> paddle.Tensor:
    return x[::step, ::step] * 2


def movements() -> Iterator[Case]:
    for shape in [1, 1024, 1024], [4, 3, 50_000], [4, 50_000, 3], [20_000, 5, 5]:
        for order in [0, 2, 1], [2, 1, 0], [1, 0, 2]:
            yield Case(transposed_copy, [shape], order)
    for shape, axis in product(([100_000, 3], [3, 100_000], [1000, 1000]), (0, 1)):
        for count in 10, shape[axis]:
            yield Case(paddle.index_select, [shape, Indices(shape[axis], [count])], axis)
        yield Case(paddle.take_along_axis, [shape, Indices(shape[axis], shape)], axis)
        yield Case(joined, [shape, shape], axis)
        yield Case(paddle.roll, [shape], 1, axis)
    for rows, width, count in (100_000, 64, 4096), (100, 768, 2048), (200_000, 4, 100_000), (30_000, 256, 16):
        yield Case(F.embedding, [Indices(rows, [count]), [rows, width]])
    for step in 2, 50:
        yield Case(every_nth, [[1000, 1000]], step)
    yield Case(paddle.tile, [[1000, 3]], [10, 10])
    yield Case(F.pad, [[64, 64, 7, 7]], [1, 1, 1, 1], "reflect")
    yield Case(F.pixel_shuffle, [[1, 27, 128, 128]], 3)


def scaled(x: paddle.Tensor, function: str, factor: float) -> paddle.Tensor:
    return getattr(paddle, function)(x * factor)


def elements() -> Iterator[Case]:
    for dtype in "float32", "float64":
        for function, factor in [*product(("sin", "cos"), (1, 1e7, 1e12, 1e30)), ("tan", 1), ("erf", 1), ("exp", 40)]:
            yield Case(scaled, [[50_000]], function, factor, dtype=dtype)
        for binary in paddle.pow, paddle.remainder, paddle.floor_divide, paddle.atan2:
            yield Case(binary, [[50_000], [50_000]], dtype=dtype)


FAMILIES = products, convolutions, pools, along_axes, movements, elements


def measure(case: Case, is_trained: bool) -> tuple[float, float, float] | None:
    """Eager's seconds for a call, astjit's speed over that, and its seconds of warm-up. None without a gradient."""
    function, settings, arguments = case.function, case.settings, case.arguments()
    leaves = [x for x in arguments[:2] if is_trained and x.is_floating_point()]
    for leaf in leaves[: 1 if function is F.batch_norm else 2]:
        leaf.stop_gradient = False

    def call(*operands: paddle.Tensor) -> paddle.Tensor:
        return function(*operands, *settings)

    def timed(side: Callable[..., paddle.Tensor]) -> tuple[float, list[paddle.Tensor]]:
        start = time.process_time()
        results = [side(*arguments)]
        if is_trained:
            results[0].backward(seed)
        seconds = time.process_time() - start
        results += [leaf.grad.detach() for leaf in leaves if leaf.grad is not None]
        for leaf in leaves:
            leaf.clear_gradient(False)
        return seconds, results

    first = call(*arguments)
    if is_trained and first.stop_gradient:
        return None
    seed, compiled = paddle.randn(first.shape), astjit.compile(call)
    seed = seed.astype(first.dtype)
    warm_up = sum(timed(compiled)[0] for _ in range(2))
    theirs: list[float] = []
    ours: list[float] = []
    while len(ours) < 3 or (len(ours) < 30 and sum(theirs + ours) < TIMED_SECONDS):
        theirs.append(timed(call)[0])
        ours.append(timed(compiled)[0])
    for wanted, got in zip(*([each.numpy() for each in timed(side)[1]] for side in (call, compiled)), strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if not np.allclose(got, wanted, 1e-3, 1e-3 * scale, equal_nan=True):
            raise AssertionError(f"{case} differs from eager")
    return min(theirs), (min(theirs) + CALL_ALLOWANCE) / min(ours), warm_up


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--show", type=float, default=1.0, metavar="RATIO", help="list the rows under this ratio")
    parser.add_argument("--least", type=float, default=0.9, metavar="RATIO", help="the least that keeps up")
    parser.add_argument("--most-warm-up", type=float, default=1.0, metavar="SECONDS", help="likewise")
    options = parser.parse_args()
    print(f"{'call':<78}{'eager':>11}{'ratio':>8}{'warm-up':>9}")
    ratios, failures = [], 0
    for family in FAMILIES:
        for case, is_trained in product(family(), (False, True)):
            name = f"{family.__name__}: {case} {'backward' if is_trained else 'forward'}"
            if re.search(options.k, name) and (figures := measure(case, is_trained)):
                seconds, ratio, warm_up = figures
                ratios.append(ratio)
                failures += (fails := ratio < options.least or warm_up > options.most_warm_up)
                if fails or ratio < options.show:
                    print(f"{name:<78}{seconds * 1e6:>8.0f} us{ratio:>7.2f}x{warm_up:>7.2f} s", flush=True)
    print(f"{len(ratios) - failures} of {len(ratios)} keep up with eager; median {np.median(ratios or [0]):.2f}x")
    return int(not ratios)


if __name__ == "__main__":
    sys.exit(main())
