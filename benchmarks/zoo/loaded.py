"""Models compiled from their source, against the same models exported, loaded with `astjit.load` and compiled.

The entries are those of the zoo, in evaluation, and a few of `paddle.vision` at their full size.
"""

import argparse
import functools
import tempfile
import time
import warnings
from pathlib import Path

import paddle
import run
from case import Case, Data

import astjit

FULL_SIZE = "resnet50 mobilenet_v3_large shufflenet_v2_x1_0 densenet121"


def full_size(name: str) -> Case:
    return Case(getattr(paddle.vision.models, name)(), lambda data: (data.normal(1, 3, 224, 224),))


def described(outputs: object) -> dict:
    return {path: run.describe(value) for path, value in run.walk(run.tensors(outputs), "out")}


def measure(case: Case, rounds: int) -> str:
    if isinstance(case.model, paddle.nn.Layer):
        case.model.eval()
    arguments = case.inputs(Data(0))
    wanted = described(case.model(*arguments))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the other runtimes
        try:
            astjit.export(case.model, Path(folder, "model"), [arguments, case.inputs(Data(1))])
        except astjit.ExportError:
            return "cannot be exported"
        loaded = astjit.compile(astjit.load(folder), freeze=True)
    calls = [
        functools.partial(astjit.compile(case.model, freeze=True), *arguments),
        functools.partial(loaded, *run.tensors(arguments)),
    ]
    best = [float("inf")] * 2
    for _ in range(rounds):
        for side, call in enumerate(calls):
            start = time.process_time()
            outputs = call()
            best[side] = min(best[side], time.process_time() - start)
            run.compare(wanted, described(outputs))
    return f"source {best[0] * 1e3:8.2f} ms, loaded {best[1] * 1e3:8.2f} ms: {best[1] / best[0] - 1:+.0%}"


if __name__ == "__main__":
    entries = {name: functools.partial(full_size, name) for name in FULL_SIZE.split()}
    entries |= run.entries(Path(__file__).with_name("models.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", metavar="ENTRY", help=", ".join(entries))
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    if unknown := set(options.entries) - entries.keys():
        parser.error(f"there is no entry {min(unknown)}")
    for name in options.entries or (each for each in entries if not each.endswith("_train")):
        case = run.build(entries[name])
        with paddle.no_grad():
            print(f"{name:28}{measure(case, options.rounds)}", flush=True)
