"""Peak resident memory of the model and training workloads, each way in a process of its own with a cold cache."""

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import paddle
from workloads import WORKLOADS, Workload, convnet_train, labels, normal

import astjit

STEPS = 500  # of training
CALLS = 6  # of inference

# It has next to no data and uses every part of the compiler, so its difference from eager is the compiler itself.
COMPILER = Workload("the compiler itself", "training", convnet_train, [[normal(2, 3, 8, 8), labels(2, 10)]])
MEASURED = [COMPILER, *(workload for workload in WORKLOADS if workload.group in ("models", "training"))]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(number: int, compiled: bool) -> tuple[float, float, float]:
    """The peak half way and at the end, and the mean of the last result."""
    workload, rng = MEASURED[number], np.random.default_rng(0)
    paddle.seed(0)
    model, trains = workload.build(), workload.group == "training"
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    model = astjit.compile(model, freeze=workload.freeze) if compiled else model
    peaks = []
    with paddle.set_grad_enabled(trains):
        for _ in range(STEPS if trains else CALLS):
            result = model(*(paddle.to_tensor(draw(rng)) for draw in workload.calls[0]))
            if trains:
                result.backward()
                optimizer.step()
                optimizer.clear_grad()
            peaks.append(peak_megabytes())
    return peaks[len(peaks) // 2], peaks[-1], float(result.mean())


def apart(number: int, compiled: bool) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        os.environ["ASTJIT_CACHE_DIR"] = cache
        return pool.submit(measure, number, compiled).result()


if __name__ == "__main__":
    print(f"{'workload':<22}{'eager, MB':>12}{'astjit, MB':>12}{'difference':>12}{'second half':>13}  last loss")
    for number, workload in enumerate(MEASURED):
        (_, eager, wanted), (midway, ours, got) = apart(number, False), apart(number, True)
        losses = f"  {got:.5f}, eager {wanted:.5f}" if workload.group == "training" else ""
        figures = f"{eager:>12.0f}{ours:>12.0f}{ours - eager:>+12.0f}{ours - midway:>+13.0f}"
        print(f"{workload.name:<22}{figures}{losses}", flush=True)
