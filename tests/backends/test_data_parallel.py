"""Two workers that take different branches average the same gradients as in eager. They talk over loopback only."""

import os
import socket
import subprocess
import sys

WORKER = """
import numpy as np
import paddle
from paddle import nn

import astjit
from astjit.backends import autograd


class Routed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        expert = self.left if x.sum() > 0 else self.right
        return expert(paddle.tanh(self.stem(x))).square().mean()


def gradients(jit):
    paddle.seed(0)
    net = paddle.DataParallel(jit(Routed()), find_unused_parameters=True)
    found = []
    for step in range(6):
        net(paddle.rand([256, 64]) * (-1) ** (step + paddle.distributed.get_rank())).backward()
        found += [parameter.grad.numpy() for parameter in net.parameters()]
        net.clear_gradients()
    return found


paddle.distributed.init_parallel_env()
backwards, backward = [], autograd._Call.backward
autograd._Call.backward = lambda *args, **kwargs: backwards.append(1) or backward(*args, **kwargs)
for got, wanted in zip(gradients(astjit.compile), gradients(lambda net: net), strict=True):
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)
assert backwards
paddle.distributed.barrier()
"""


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_gradients_match_eagers(tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(WORKER)
    endpoints = [free_endpoint(), free_endpoint()]
    shared = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    workers = [
        subprocess.Popen(
            [sys.executable, script],
            env={**shared, "PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
            cwd=tmp_path,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
