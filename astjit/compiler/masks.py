"""Drawing dropout's masks in native code: the very bits that Paddle would draw, and its stream left where it would."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import paddle

from astjit.bridge import paddle_internals, paddle_layout, paddle_tensors, paddle_watch
from astjit.bridge.callees import function_of
from astjit.ir.graph import Node
from astjit.targets.cpu import twister
from astjit.targets.cpu.llvm import target


def compile_draw(node: Node) -> Callable[..., Any]:
    """The function that runs a `DROPOUT_MASK` node."""
    in_paddle, generator = function_of(node), paddle_layout.generator()
    if not generator:
        return in_paddle
    compare, least, place = twister.comparing_draws(target.current()), least_kept(node.args[1]), paddle.CPUPlace()

    def draw(shape: list[int], p: float, axes: list[int] | None) -> paddle.Tensor:
        if 0 in shape or paddle_internals.has_fixed_seed():
            return in_paddle(shape, p, axes)
        mask = paddle_tensors.empty(shape, paddle.bool, place)
        paddle_watch.draw(compare, generator, mask.data_ptr(), math.prod(shape), least)
        return mask

    return draw


def least_kept(p: float) -> int:
    """The least 64-bit draw that keeps its element.

    Paddle rounds a draw to float32, divides it by 2^64, and drops the element if that is less than `p` in float32.
    """
    bound = np.float32(p)
    halfway = (Fraction(float(bound)) + Fraction(float(np.nextafter(bound, np.float32(0))))) * 2**63
    return math.floor(halfway) + 1 if bound.view("uint32") % 2 else math.ceil(halfway)  # a tie goes to the even one
