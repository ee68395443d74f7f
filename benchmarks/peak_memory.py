"""Peak resident memory of the model and training workloads, each way in a process of its own."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import paddle
from workloads import WORKLOADS

import astjit


def peak_megabytes(name: str, compiled: bool) -> float:
    workload = next(workload for workload in WORKLOADS if workload.name == name)
    target, rng = workload.build(), np.random.default_rng(0)
    target = astjit.compile(target, freeze=workload.freeze) if compiled else target
    arguments = [paddle.to_tensor(draw(rng)) for draw in workload.calls[0]]
    with paddle.set_grad_enabled(workload.group == "training"):
        for _ in range(5):
            result = target(*arguments)
            if workload.group == "training":
                result.backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def both_ways(name: str) -> list[float]:
    peaks = []
    for compiled in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(peak_megabytes, name, compiled).result())
    return peaks


if __name__ == "__main__":
    print(f"{'workload':<22}{'eager, MB':>12}{'astjit, MB':>12}{'difference':>12}")
    # The first has next to no data, so its difference is the compiler itself.
    for name in ["tanh_chain", *(workload.name for workload in WORKLOADS if workload.group in ("models", "training"))]:
        eager, ours = both_ways(name)
        print(f"{name:<22}{eager:>12.0f}{ours:>12.0f}{ours - eager:>+12.0f}", flush=True)
