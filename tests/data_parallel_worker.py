"""One of two workers. It trains each arrangement eagerly and compiled, and saves what both runs saw."""

import itertools
import pickle
import sys
import warnings
from pathlib import Path

import paddle
import paddle.distributed as dist
from native_backward import counting_native_backwards
from paddle import nn

import astjit
from astjit.runtime.optimizers import fused_steps

STEPS = 10
PLACES = ("inside", "outside", "whole step")
PATHS = ("same", "different branches", "no_sync")


class Forked(nn.Layer):
    def __init__(self, forks):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 48), nn.GELU(), nn.Linear(48, 48), nn.Tanh())
        self.left = nn.Sequential(nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 2))
        self.right = nn.Sequential(nn.Linear(48, 48), nn.Sigmoid(), nn.Linear(48, 2)) if forks else None

    def forward(self, x):
        hidden = self.trunk(x)
        if self.right is not None and x.mean() < 0:
            return self.right(hidden)
        return self.left(hidden)


def train_step(model, optimizer, x, accumulates):
    optimizer.clear_grad()
    if accumulates:
        with model.no_sync():
            model(x * 0.5).square().mean().backward()
    model(x).square().mean().backward()
    optimizer.step()


def train(place, path, rank):
    paddle.seed(rank)
    layer = Forked(forks=path == "different branches")
    layer = astjit.compile(layer) if place == "inside" else layer
    model = paddle.DataParallel(layer, find_unused_parameters=path == "different branches")
    model = astjit.compile(model) if place == "outside" else model
    step = astjit.compile(train_step) if place == "whole step" else train_step
    optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
    gradients = []
    with counting_native_backwards() as native_runs:
        for number in range(STEPS):
            side = 1 if (number // 3 + rank) % 2 else -1  # never the other worker's
            step(model, optimizer, paddle.randn([64, 8]) + side, path == "no_sync")
            gradients.append([None if p.grad is None else p.grad.numpy() for p in model.parameters()])
    return {"gradients": gradients, "native backwards": native_runs(), "fused steps": fused_steps(optimizer)}


if __name__ == "__main__":
    warnings.simplefilter("error", astjit.FallbackWarning)
    dist.init_parallel_env()
    runs = {key: train(*key, dist.get_rank()) for key in itertools.product(("eager", *PLACES), PATHS)}
    Path(sys.argv[1], f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(runs))
    dist.barrier()
