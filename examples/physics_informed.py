"""A network solves Poisson's equation on the unit square, with its Laplacian taken inside the compiled function.

The equation is -(u_xx + u_yy) = 2 pi^2 sin(pi x) sin(pi y), with u = 0 on the boundary.

    python examples/physics_informed.py
"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor, nn

import astjit

POINTS, WIDTH = 256, 32


def exact(x: Tensor, y: Tensor) -> Tensor:
    return paddle.sin(math.pi * x) * paddle.sin(math.pi * y)


def solution(model: nn.Layer, x: Tensor, y: Tensor) -> Tensor:
    """The factor in front makes it zero on the boundary, whatever the network gives."""
    return 16 * x * (1 - x) * y * (1 - y) * model(paddle.concat([x, y], axis=1))


def residual_loss(model: nn.Layer, x: Tensor, y: Tensor) -> Tensor:
    u_x, u_y = paddle.grad(solution(model, x, y), [x, y], create_graph=True)
    (u_xx,) = paddle.grad(u_x, x, create_graph=True)
    (u_yy,) = paddle.grad(u_y, y, create_graph=True)
    residual = u_xx + u_yy + 2 * math.pi**2 * exact(x, y)
    return (residual * residual).mean()


def train_step(model: nn.Layer, optimizer: paddle.optimizer.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    loss = residual_loss(model, x, y)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def random_points() -> tuple[Tensor, Tensor]:
    x, y = paddle.rand([POINTS, 1]), paddle.rand([POINTS, 1])
    x.stop_gradient = y.stop_gradient = False
    return x, y


def train(name: str, step: Callable[..., Tensor], steps: int) -> list[float]:
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, T_max=steps)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    losses, seconds = [], []
    for _ in range(steps):
        points = random_points()
        start = time.perf_counter()
        losses.append(float(step(model, optimizer, *points)))
        seconds.append(time.perf_counter() - start)
        schedule.step()
    points = random_points()
    error = float((solution(model, *points) - exact(*points)).abs().max())
    print(f"{name}: loss {losses[-1]:.4f}, largest error {error:.4f}, median step {np.median(seconds) * 1e6:.0f} us")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    eager = train("eager", train_step, steps)
    compiled = train("compiled", astjit.compile(train_step), steps)
    print(f"largest relative difference in loss: {np.abs(np.divide(compiled, eager) - 1).max():.1e}")


if __name__ == "__main__":
    main()
