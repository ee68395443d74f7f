"""Dropout, and the other draws from Paddle's random stream."""

from typing import Any

from astjit.ir.graph import Node
from astjit.ir.rewrite import count_elements
from astjit.ops.arguments import Floats, Off
from astjit.ops.builder import check
from astjit.ops.registry import OPS, Kind, after, declare, first_if, operation, pure_form
from astjit.ops.scalars import Number, single
from astjit.ops.tensors import Tensor, gated, select, with_gradient

_DRAW = 10  # elements of a simple pass, for each number that Paddle draws


def _drawing(node: Node) -> float:
    """What the pure form spares, since its mask is drawn natively."""
    return _DRAW * count_elements(node.operands[1:]) if OPS[node.op].kind is Kind.PURE else 0


@operation("F.dropout", random=True, writes=first_if(4, "inplace"), saves="factors", extra_work=_drawing)
def dropout(
    x: Floats,
    p: Number = 0.5,
    axis: Any = None,
    training: bool = True,
    inplace: Off = False,
    mode: str = "upscale_in_train",
) -> Tensor:
    check(p == 0 or (not training and 0 < p <= 1), "it draws random numbers")
    return x if mode == "upscale_in_train" else x * single(1 - single(p))


@pure_form("F.dropout")
def masked(x: Tensor, is_kept: Tensor, p: float, axes: Any) -> Tensor:
    """Dropout by a mask, whose draw `astjit.passes.purify` has made a call of its own."""
    is_kept = is_kept.shaped([size if axes is None or axis in axes else 1 for axis, size in enumerate(x.shape)])
    if axes is not None:
        return gated(x * single(1 / (1 - p)), is_kept)
    share = single(1 - single(p))
    return with_gradient(select(is_kept, x / share, 0), (x, lambda g: gated(g, is_kept) / share))


@operation("F.dropout2d", "F.dropout3d", random=True)
def dropout_channels(x: Floats, p: Number = 0.5, training: bool = True, data_format: Any = None) -> Tensor:
    return dropout(x, p, training=training)


declare("paddle", "rand randn randperm standard_normal uniform", random=True, sized_by=after(0))
declare("paddle", "log_normal normal randint", random=True, sized_by=(2, "shape", "size"))
declare("paddle", "poisson rand_like randint_like randn_like standard_gamma", random=True)
declare("paddle", "bernoulli binomial", random=True, fallible=True)
declare("paddle", "multinomial", random=True, fallible=True, sized_by=after(1))
declare("F", "alpha_dropout feature_alpha_dropout gumbel_softmax rrelu", random=True)
declare("F", "class_center_sample", random=True, fallible=True, sized_by_values=True)
