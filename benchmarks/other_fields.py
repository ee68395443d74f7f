"""Programs that the compiler was not tuned on: `python benchmarks/speed.py benchmarks/other_fields.py`."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from workloads import Workload, labels, normal


def lorenz(state: Tensor) -> Tensor:
    x, y, z = state[:, 0], state[:, 1], state[:, 2]
    return paddle.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)


def runge_kutta(state: Tensor) -> Tensor:
    step = 0.002
    for _ in range(100):
        k1 = lorenz(state)
        k2 = lorenz(state + step / 2 * k1)
        k3 = lorenz(state + step / 2 * k2)
        k4 = lorenz(state + step * k3)
        state = state + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state


class GraphAttention(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(width, width), nn.Linear(2 * width, 1)

    def forward(self, nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        hidden = self.project(nodes)
        senders, receivers = paddle.gather(hidden, sources), paddle.gather(hidden, targets)
        weights = paddle.exp(F.leaky_relu(self.score(paddle.concat([senders, receivers], axis=-1)), 0.2))
        totals = paddle.index_add(paddle.zeros([nodes.shape[0], 1]), targets, 0, weights)
        messages = paddle.index_add(paddle.zeros_like(hidden), targets, 0, senders * weights)
        return F.elu(messages / (totals + 1e-6))


def ranking_loss(scores: Tensor, relevance: Tensor) -> Tensor:
    gains = 2.0 ** relevance.astype("float32") - 1
    ranks = (scores.unsqueeze(1) > scores.unsqueeze(2)).astype("float32").sum(-1)
    discounts = 1 / paddle.log2(ranks + 2)
    swap = (gains.unsqueeze(2) - gains.unsqueeze(1)) * (discounts.unsqueeze(2) - discounts.unsqueeze(1)).abs()
    margins = scores.unsqueeze(2) - scores.unsqueeze(1)
    return paddle.where(swap > 0, swap * F.softplus(-margins), paddle.zeros_like(swap)).sum(axis=[1, 2])


def spectrogram(signal: Tensor, filters: Tensor) -> Tensor:
    emphasised = paddle.concat([signal[:1], signal[1:] - 0.97 * signal[:-1]])
    positions = paddle.arange(256)
    starts = paddle.arange(0, signal.shape[0] - 255, 128)
    window = 0.5 - 0.5 * paddle.cos(2 * 3.141592653589793 / 256 * positions.astype("float32"))
    frames = emphasised[starts[:, None] + positions] * window
    angles = (positions[:, None] * paddle.arange(129) % 256).astype("float32") * (2 * 3.141592653589793 / 256)
    power = (frames @ paddle.cos(angles)) ** 2 + (frames @ paddle.sin(angles)) ** 2
    bands = paddle.log(power @ filters.abs() + 1e-6)
    return (bands - bands.mean(0)) / bands.std(0)


def metropolis(position: Tensor, proposals: Tensor, thresholds: Tensor) -> Tensor:
    def energy(x: Tensor) -> Tensor:
        return ((x * x - 1) ** 2).sum(-1, keepdim=True)

    current = energy(position)
    for proposal, threshold in zip(proposals, thresholds):
        candidate = position + 0.3 * proposal
        proposed = energy(candidate)
        accepted = threshold.abs() > proposed - current
        position = paddle.where(accepted, candidate, position)
        current = paddle.where(accepted, proposed, current)
    return position


EDGES = labels(8000, 1000)

WORKLOADS = [
    Workload("runge_kutta", "control", lambda: runge_kutta, [[normal(256, 3)]]),
    Workload("graph_attention", "models", lambda: GraphAttention(64), [[normal(1000, 64), EDGES, EDGES]]),
    Workload(
        "ranking_loss", "fusion", lambda: ranking_loss, [[normal(32, 100), lambda r: r.integers(5, size=(32, 100))]]
    ),
    Workload("spectrogram", "fusion", lambda: spectrogram, [[normal(16000), normal(129, 40)]]),
    Workload("metropolis", "control", lambda: metropolis, [[normal(64, 8), normal(50, 64, 8), normal(50, 64, 1)]]),
]
