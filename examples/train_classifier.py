"""A small network learns three spirals, once eagerly and once with its whole training step compiled.

python examples/train_classifier.py --plot loss.png
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import paddle
import paddle.nn.functional as F
from matplotlib.figure import Figure
from paddle import Tensor, nn
from tqdm import trange

import astjit

CLASSES, BATCH, WIDTH = 3, 64, 64


def spirals(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    labels = rng.integers(CLASSES, size=count)
    radius = rng.uniform(0.1, 1, count)
    angle = 5 * radius + 2 * np.pi * labels / CLASSES + rng.normal(0, 0.3, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return paddle.to_tensor(points.astype("float32")), paddle.to_tensor(labels)


def train_step(model: nn.Layer, optimizer: paddle.optimizer.Optimizer, points: Tensor, labels: Tensor) -> Tensor:
    loss = F.cross_entropy(model(points), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def train(name: str, step: Callable[..., Tensor], steps: int) -> list[float]:
    paddle.seed(0)
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(2, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.02, T_max=steps)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
    losses, seconds = [], []
    for _ in (progress := trange(steps, desc=f"{name:8}")):
        batch = spirals(BATCH, rng)
        start = time.perf_counter()
        losses.append(float(step(model, optimizer, *batch)))
        seconds.append(time.perf_counter() - start)
        schedule.step()
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    points, labels = spirals(1000, rng)
    accuracy = (model(points).argmax(axis=1) == labels).numpy().mean()
    print(f"{name}: accuracy {accuracy:.1%}, median step {np.median(seconds) * 1e6:.0f} us")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plot", metavar="FILE", help="where to save a picture of both losses")
    options = parser.parse_args()
    eager = train("eager", train_step, options.steps)
    compiled = train("compiled", astjit.compile(train_step), options.steps)
    print(f"largest difference in loss: {np.abs(np.subtract(eager, compiled)).max():.1e}")
    if options.plot:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss", "yscale": "log"})
        axes.plot(eager, label="eager", linewidth=3, alpha=0.4)
        axes.plot(compiled, label="compiled", linewidth=0.8)
        axes.legend()
        figure.savefig(options.plot)


if __name__ == "__main__":
    main()
