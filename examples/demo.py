"""The program that kills `paddle.jit.to_static`, what astjit makes of it, and a real model's speed-up."""

import time

import numpy as np
import paddle
from paddle.vision.models import resnet18

import astjit


@astjit.compile
def jitter(x):
    y = np.random.rand(11, 1)
    return x + y


@astjit.compile
def jittered_gate(x):
    gate = paddle.tanh(x * 0.5 + 1)
    return gate + np.random.rand(11, 1)


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e3


def main():
    x = paddle.zeros([11, 1], "float64")
    print("A tensor plus a NumPy array, drawn afresh on every call:")
    for _ in range(3):
        print("   ", jitter(x).numpy().ravel()[:4].round(3), "...")
    print(f"\nBoth statements stay Python, behind the operand check:\n\n{astjit.source(jitter)}")
    print(f"\nTensor work beside such a statement becomes a compiled region:\n\n{astjit.source(jittered_gate)}")

    eager, compiled, image = resnet18(), astjit.compile(resnet18()), paddle.rand([1, 3, 224, 224])
    compiled.set_state_dict(eager.state_dict())
    eager.eval()
    compiled.eval()
    with paddle.no_grad():
        warm_up = sum(milliseconds(compiled, image) for _ in range(2))
        before, after = np.min([[milliseconds(model, image) for model in (eager, compiled)] for _ in range(7)], axis=0)
        want = eager(image)
        error = float((compiled(image) - want).abs().max() / want.abs().max())
    print(
        f"\nResNet-18 on one image: eager {before:.0f} ms, astjit {after:.0f} ms, a speed-up of {before / after:.1f}x"
    )
    print(f"Warm-up took {warm_up / 1e3:.1f} s, and the results differ by {error:.0e} of the largest.")


if __name__ == "__main__":
    main()
