"""Two processes on this machine train one model through `paddle.DataParallel`, each with a compiled step.

python examples/data_parallel.py
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import Tensor, nn

import astjit

HOST, WORKERS = "127.0.0.1", 2


@astjit.compile
def train_step(model: nn.Layer, optimizer: paddle.optimizer.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    loss = F.mse_loss(model(x), y)
    loss.backward()  # the workers' gradients are averaged here
    optimizer.step()
    optimizer.clear_grad()
    return loss


def work(steps: int) -> None:
    dist.init_parallel_env()
    rank = dist.get_rank()
    paddle.seed(rank)  # each worker draws its own data, and all start from the first one's weights
    layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    model = paddle.DataParallel(layers)
    optimizer = paddle.optimizer.Momentum(0.02, parameters=model.parameters())
    losses = []
    for _ in range(steps):
        x = paddle.randn([128, 8])
        losses.append(float(train_step(model, optimizer, x, paddle.sin(x).mean(axis=1, keepdim=True))))
    checksum = sum(float(parameter.abs().sum()) for parameter in model.parameters())
    print(
        f"worker {rank}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, weights sum to {checksum:.6f}\n", end="", flush=True
    )
    dist.barrier()


def launch(arguments: Sequence[str], timeout: float = 300) -> None:
    """Run Python with these arguments once for each worker, in the environment that Paddle's gloo back end reads."""
    listeners = [socket.create_server((HOST, 0)) for _ in range(WORKERS)]
    endpoints = [f"{HOST}:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    shared = {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": HOST,
        "MASTER_PORT": endpoints[0].partition(":")[2],
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(WORKERS),
    }
    own = [{"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": at} for rank, at in enumerate(endpoints)]
    workers = [subprocess.Popen([sys.executable, *arguments], env=os.environ | shared | names) for names in own]
    deadline = time.monotonic() + timeout
    try:
        while (statuses := [worker.poll() for worker in workers]) != [0] * WORKERS:
            if any(statuses) or time.monotonic() > deadline:  # the others would wait for it for ever
                raise SystemExit(f"a worker failed or ran out of time; exit statuses: {statuses}")
            time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.steps)
    else:
        launch([__file__, "--worker", "--steps", str(options.steps)])


if __name__ == "__main__":
    main()
