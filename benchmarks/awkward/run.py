"""Ordinary programs that are awkward for a compiler: is astjit ever slower than eager?

    python benchmarks/awkward/run.py [PROGRAMS.py ...] [-k REGEX]

A program is a public function in one of this folder's `*_programs.py`. It gives a function to compile, and another that
gives the arguments of the i-th call. Each runs in a process of its own with an empty cache, eager and compiled in turn,
for 1,500 calls or two seconds of eager's time, and the results are compared.

`deficit` is the most that astjit was ever behind eager, in seconds, compiling included. `late` is its speed over eager
in the last quarter of the calls, by the mean, so above 1 astjit is faster.
"""

import argparse
import importlib
import inspect
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).resolve().parent
CALL_ALLOWANCE = 3e-6  # seconds that any compiled call may cost
FEWEST_CALLS = 24
EAGER_SECONDS = 2.0


class Figures(NamedTuple):
    calls: int
    deficit: float
    late: float


def programs_in(path: Path) -> dict[str, Any]:
    sys.path[:0] = [str(path.resolve().parent), str(HERE)]
    module = importlib.import_module(path.stem)
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: f for name, f in functions if f.__module__ == module.__name__ and not name.startswith("_")}


def seeded(seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
    import paddle

    for set_seed in (paddle.seed, np.random.seed, random.seed):
        set_seed(seed)
    return function(*arguments)


def require_equal(call: int, expected: Any, actual: Any) -> None:
    from paddle.utils import flatten

    for want, got in zip(flatten(expected), flatten(actual), strict=True):
        if want is None or isinstance(want, str):
            is_equal = got == want
        else:
            is_equal = np.allclose(got, want, 1e-3, 1e-4 * np.abs(np.array(want)).max(initial=0))
        if not is_equal:
            raise AssertionError(f"call {call} differs from eager")


def measure(path: Path, name: str, cache: str, options: argparse.Namespace) -> Figures:
    os.environ["ASTJIT_CACHE_DIR"] = cache
    warnings.simplefilter("ignore")
    import astjit

    clock = time.process_time if options.cpu_time else time.perf_counter
    (eager, draw), (target, draw_again) = (seeded(0, programs_in(path)[name]) for _ in range(2))
    theirs, ours = [], []
    sides = [(eager, draw, theirs), (astjit.compile(target), draw_again, ours)]
    for call in range(options.calls):
        if call >= FEWEST_CALLS and (sum(theirs) > EAGER_SECONDS or sum(ours) > options.seconds):
            break
        results = []
        for function, make, times in sides:
            arguments = seeded(call, make, call)
            start = clock()
            results.append(function(*arguments))
            times.append(clock() - start)
        if call < 8 or call % 20 == 0:
            require_equal(call, *results)
    late = slice(-len(ours) // 4, None)
    deficit = max(0.0, np.cumsum(np.subtract(ours, theirs)).max())
    return Figures(len(ours), deficit, sum(seconds + CALL_ALLOWANCE for seconds in theirs[late]) / sum(ours[late]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(HERE.glob("*_programs.py")))
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the programs whose names match")
    parser.add_argument("--min-late", type=float, default=0.9)
    parser.add_argument("--max-deficit", type=float, default=1.5)
    parser.add_argument("--calls", type=int, default=1500, help="the most calls of one program")
    parser.add_argument("--seconds", type=float, default=30.0, help="the most time for its compiled calls")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's own time, for a busy machine")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    chosen = [(path, name) for path in options.files for name in programs_in(path) if re.search(options.k, name)]
    processes = multiprocessing.get_context("fork")  # each starts with Paddle imported, and with nothing of astjit
    print(f"{'program':<34}{'calls':>7}{'deficit':>10}{'late':>9}", flush=True)
    kept_up, worst_deficit, slowest = 0, 0.0, float("inf")
    for path, name in chosen:
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, processes) as pool:
            try:
                calls, deficit, late = pool.submit(measure, path, name, cache, options).result()
            except Exception as error:
                print(f"{name:<34}  {type(error).__name__}: {' '.join(str(error).split())[:160]}", flush=True)
                continue
        worst_deficit, slowest = max(worst_deficit, deficit), min(slowest, late)
        kept_up += (keeps_up := deficit <= options.max_deficit and late >= options.min_late)
        print(f"{name:<34}{calls:>7}{deficit:>8.2f} s{late:>8.2f}x{'' if keeps_up else '  <--'}", flush=True)
    print(f"{kept_up} of {len(chosen)} keep up with eager; worst deficit {worst_deficit:.1f} s, slowest {slowest:.2f}x")
    return int(not chosen or kept_up < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
