"""Two workers over gloo on 127.0.0.1, with the compiled part inside, outside and all around `DataParallel`."""

import pickle
import runpy
from pathlib import Path

import data_parallel_worker as worker
import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    runpy.run_path(str(EXAMPLE))["launch"]([worker.__file__, str(folder)], timeout=180)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("path", worker.PATHS)
@pytest.mark.parametrize("place", worker.PLACES)
def test_gradients_are_the_eager_runs(workers, place, path):
    for runs in workers:
        run = runs[place, path]
        for wanted, got in zip(runs["eager", path]["gradients"], run["gradients"], strict=True):
            for a, b in zip(wanted, got, strict=True):
                np.testing.assert_allclose(b, a, rtol=1e-4, atol=1e-6)
        assert run["native backwards"] >= worker.STEPS // 2
        assert place != "whole step" or run["fused steps"] >= worker.STEPS - 2
    np.testing.assert_equal(*(runs[place, path]["gradients"] for runs in workers))
