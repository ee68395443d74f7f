"""What run-time sizes cost: against eager on a small function, and against kernels made for one size."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from workloads import WORKLOADS

import astjit


def scores(x: Tensor, y: Tensor, temperature: float) -> Tensor:
    x = (x - x.mean(-1, keepdim=True)) * paddle.rsqrt(x.var(-1, keepdim=True) + 1e-5)
    logits = paddle.tanh(x * y + 0.5) / temperature * x.shape[-1] ** -0.5
    weights = paddle.exp(logits - logits.max(-1, keepdim=True))
    weights = weights / weights.sum(-1, keepdim=True)
    return (weights * y.abs()).sum(-1).clip(max=2.0) / x.shape[0]


def seconds(function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> float:
    start = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return time.perf_counter() - start


def always_new() -> None:
    rng = np.random.default_rng(0)
    shapes = rng.permutation([(rows, columns) for rows in range(2, 34) for columns in range(2, 66)])
    calls = [(paddle.rand(shape), paddle.rand(shape), 0.5 + rng.random()) for shape in shapes.tolist()]
    compiled = astjit.compile(scores, full_graph=True)
    seconds(compiled, calls[:10])
    ratio = seconds(scores, calls[10:]) / seconds(compiled, calls[10:])
    print(f"new sizes and a new float on every call: {ratio:.1f}x eager")


def against_fixed_sizes() -> None:
    rng = np.random.default_rng(0)
    for workload in (workload for workload in WORKLOADS if workload.group == "fusion"):
        arguments = [paddle.to_tensor(draw(rng)) for draw in workload.calls[0]]
        fixed, varying = (astjit.compile(workload.build(), full_graph=True) for _ in range(2))
        # The last axis stays where a weight or the code itself fixes it.
        keeps_width = workload.name in ("rmsnorm", "pairwise_iou")
        for cut in (8, 16, 16):
            varying(*[(x[cut:] if keeps_width or x.ndim == 1 else x[cut:, cut:]).contiguous() for x in arguments])
        rounds = [[seconds(function, [arguments] * 20) for function in (fixed, varying)] for _ in range(50)]
        best_fixed, best_varying = np.min(rounds, axis=0)
        print(f"{workload.name}: run-time sizes take {best_varying / best_fixed - 1:+.0%}")


if __name__ == "__main__":
    with paddle.no_grad():
        always_new()
        against_fixed_sizes()
