"""Rewriting time against the size of a function, and memory over many calls and many Layers."""

import gc
import time
from collections.abc import Callable
from pathlib import Path

import gast
import paddle
from paddle import nn

import astjit
from astjit.transformers import rewrite

UNIT = """
    if x.sum() > {n}:
        y{n} = x * 2
    else:
        y{n} = x - 1
    while y{n}.max() > 1:
        y{n} = y{n} / 2
        if y{n}.min() < 0:
            break
    print(y{n})
    x = x + y{n}"""


def rewriting_seconds(units: int) -> float:
    text = "def f(x):" + "".join(UNIT.format(n=n) for n in range(units)) + "\n    return x"
    prints = [number for number, line in enumerate(text.splitlines(), 1) if "print" in line]
    best = float("inf")
    for _ in range(5):
        function = gast.parse(text).body[0]
        start = time.process_time()
        rewrite(function, eager_lines=prints)
        best = min(best, time.process_time() - start)
    return best


def resident_megabytes() -> float:
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def growth(action: Callable[[], object], warm_up: int, count: int) -> float:
    for _ in range(warm_up):
        action()
    before = resident_megabytes()
    for _ in range(count):
        action()
    return resident_megabytes() - before


def main() -> None:
    gc.freeze()  # or each collection walks all of Paddle
    small, large = rewriting_seconds(20), rewriting_seconds(200)
    print(f"rewriting 20 and 200 branches and loops: {small * 1e3:.0f} and {large * 1e3:.0f} ms, {large / small:.1f}x")

    x = paddle.rand([8, 16])

    def compiled_layer() -> nn.Layer:
        layer = astjit.compile(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.LayerNorm(16)), full_graph=True)
        layer(x), layer(x)
        return layer

    with paddle.no_grad():
        layer = compiled_layer()
        print(f"memory over 100,000 calls: {growth(lambda: layer(x), 1000, 100_000):+.1f} MB")
        print(f"memory over 1,000 Layers compiled and dropped: {growth(compiled_layer, 200, 1000):+.1f} MB")


if __name__ == "__main__":
    main()
