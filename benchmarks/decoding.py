"""How near a token of SmolLM2-135M comes to the limit of the machine, which is one pass over its packed weights.

    python benchmarks/decoding.py [--precision int8] [--prompt 384] [--threads 2]

plain     milliseconds to read every packed weight once, from start to end
banded    the same as eight streams at once, which is the fastest that a core reads
model     the model's call for one token, with only the Layer compiled
token     that and the rest of a round of PaddleNLP's `generate`, which runs as eager
compiled  a whole round, with `generate` itself compiled (--whole)

All are medians, and the passes are timed between the calls of `generate`. The verdict is that the model's call takes at
most 1.3 times the plain pass. It needs the environment of `benchmarks/real/run.py`; the first run downloads 0.3 GB.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent / folder) for folder in ("real", "zoo")]

import corpus
import language
import numpy as np
import paddle

import astjit
from astjit.compiler import frozen
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines.code import LINE_BYTES, Code, Pointer, compiled

PRECISIONS = ["float32", "bfloat16", "int8"]
TOKENS, ROUNDS, WARM_UPS = 32, 3, 4
MOST_PASSES = 1.3
LEAST_BYTES = 1 << 16  # a smaller packed form is no weight of a product
ROUTINE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)


@compiled
def reading(code: Code, total: Pointer, arrays: Pointer, sizes: Pointer, streams: int) -> None:
    """A routine that reads `sizes[0]` arrays, whose numbers of words follow. Each thread takes its part of each."""
    lanes, workers = LINE_BYTES // 4, code.thread_count(code.constant(1 << 62))
    for (part,), _ in code.tasks([workers], workers):
        sums = code.sums(streams)
        for number in code.loop(0, sizes[0], carried=sums):
            band = sizes[number + 1] // (workers * streams * lanes) * lanes
            start = arrays.follow(number, code.dtype) + part * streams * band
            for at in code.loop(0, band, lanes, carried=sums):
                for stream, bits in enumerate(sums):
                    line = (start + band * stream + at).to("int32").load(lanes)
                    halves = [line.shuffle(range(first, first + code.lanes)) for first in range(0, lanes, code.lanes)]
                    bits.value = sum(halves, bits.value.reinterpret()).reinterpret()
        total.store(sum(bits.value.reinterpret() for bits in sums).fold())


def time_pass(arrays: list[np.ndarray], streams: int) -> float:
    read = ROUTINE(reading(target.current(), "float32", streams).address("routine"))
    addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
    sizes, total = np.array([len(arrays), *(array.nbytes // 4 for array in arrays)], np.int64), np.zeros(1)
    start = time.perf_counter()
    read(total.ctypes.data, addresses.ctypes.data, sizes.ctypes.data)
    return time.perf_counter() - start


class Clock:
    """A streamer for `generate`, which notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_token(generate: Callable[..., Any], prompt: int, tokens: int = TOKENS) -> float:
    ids, clock = paddle.to_tensor(np.resize(corpus.passage(corpus.SMOLLM, 0), (1, prompt))), Clock()
    counts = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    generate(ids, attention_mask=paddle.ones_like(ids), decode_strategy="greedy_search", streamer=clock, **counts)
    return median(np.diff(clock.times))


def timed(function: Callable[..., Any], seconds: list[float], *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    seconds.append(time.perf_counter() - start)
    return result


def measure(model: Any, precision: str, prompt: int, is_whole: bool) -> tuple[float, dict[str, float]]:
    """The megabytes of packed weights, and the seconds of each column."""
    astjit.reset()
    forward, calls = astjit.compile(model, freeze=True, precision=precision).forward, []
    generators = {"token": model.generate}
    if is_whole:
        generators["compiled"] = astjit.compile(model.generate, freeze=True, precision=precision)
    for name, generate in generators.items():
        for _ in range(2 if name == "token" else WARM_UPS):
            time_token(generate, prompt, 8)
    arrays = [form for packs in frozen._packs.values() for form in packs.forms.values() if form.nbytes >= LEAST_BYTES]
    columns: dict[str, list[float]] = {name: [] for name in ("plain", "banded", "model", *generators)}
    for _ in range(ROUNDS):
        columns["plain"] += [time_pass(arrays, 1) for _ in range(3)]
        columns["banded"] += [time_pass(arrays, 8) for _ in range(3)]
        vars(model)["forward"] = partial(timed, forward, calls)
        columns["token"].append(time_token(model.generate, prompt))
        vars(model)["forward"] = forward
        if is_whole:
            columns["compiled"].append(time_token(generators["compiled"], prompt))
    columns["model"] = calls
    return sum(array.nbytes for array in arrays) / 1e6, {name: median(times) for name, times in columns.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="by default all")
    parser.add_argument("--prompt", type=int, default=12, metavar="TOKENS")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--whole", action="store_true", help="also compile `generate` itself")
    options = parser.parse_args()
    if options.prompt < 1 or options.threads < 1:
        parser.error("--prompt and --threads must be at least 1")
    warnings.filterwarnings("ignore", r"(?s).*swiglu")  # PaddleNLP calls it by an older name
    astjit.set_num_threads(options.threads)
    model, slow = language.smollm_generate().model, []
    heads = ["plain", "banded", "model", "token", *["compiled"] * options.whole]
    print(f"{'precision':<10}{'MB':>6}" + "".join(f"{head:>16}" for head in heads))
    for precision in options.precision or PRECISIONS:
        megabytes, seconds = measure(model, precision, options.prompt, options.whole)
        cells = (f"{seconds[head] * 1e3:.2f} ({seconds[head] / seconds['plain']:.2f}x)" for head in heads)
        print(f"{precision:<10}{megabytes:>6.0f}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
        slow += [precision] * (seconds["model"] > MOST_PASSES * seconds["plain"])
    print(f"FAILED ({', '.join(slow)}: over {MOST_PASSES} plain passes)" if slow else "ok")
    return int(bool(slow))


if __name__ == "__main__":
    sys.exit(main())
