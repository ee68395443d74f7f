"""Softmax, its logarithm, and attention."""

import math
import platform
from typing import Any

from astjit.ops.arguments import Floats, Real, axis_of
from astjit.ops.builder import check
from astjit.ops.definitions.linear import matmul
from astjit.ops.definitions.shapes import offsets, repeat_along
from astjit.ops.definitions.unary import exp, log
from astjit.ops.registry import LAYER, operation
from astjit.ops.scalars import Number, pinned, same
from astjit.ops.tensors import Tensor, full, iota, select, with_gradient

LOWEST_LOGIT = -64.0  # Paddle raises to this whatever is further below the largest logit
LANES = 8  # of Paddle's vectors of float32
HAS_VECTORS = platform.machine().lower() in ("x86_64", "amd64")  # they are AVX, which its wheels for x86 require


def _floored(shifted: Tensor) -> Tensor:
    return select(shifted < LOWEST_LOGIT, LOWEST_LOGIT, shifted)


class Logits:
    """The terms of a softmax: its rows less their peaks and raised to the floor, as Paddle's kernel computes them.

    On x86, along a last axis of float32, that kernel works in vectors. There the peak passes over a NaN unless it comes
    first, and in whole vectors the floor takes NaN too. So a row that is all -inf is uniform if it has no tail.
    """

    def __init__(self, x: Tensor, axis: int) -> None:
        self.x, self.axis = x, axis
        later_sizes = x.shape[axis + 1 :]
        self.is_in_vectors = HAS_VECTORS and x.dtype == "float32" and all(same(size, 1) for size in later_sizes)
        self.places = iota([x.shape[axis]], dtype="int32").along(axis, x.ndim)
        plain = x.detach()  # the result does not depend on what is subtracted
        if self.is_in_vectors:
            plain = select(plain.ne(plain) & (self.places > 0), -math.inf, plain)
        self.peak = plain.reduce("reduce_max", [axis])
        self.shifted = self._shift(x, self.places)
        self.weights = exp(self.shifted)
        self.total = self.weights.sum([axis])

    def _shift(self, logits: Tensor, places: Tensor) -> Tensor:
        shifted, size = logits - self.peak, self.x.shape[self.axis]
        if not self.is_in_vectors:
            return _floored(shifted)
        in_lanes = select(shifted > LOWEST_LOGIT, shifted, LOWEST_LOGIT)
        if same(size % LANES, 0):
            return in_lanes
        return select(places < size - size % LANES, in_lanes, _floored(shifted))

    def probabilities(self) -> Tensor:
        return self.weights * (1 / self.total)

    def surprise(self, classes: Tensor | None = None) -> Tensor:
        """Minus the logarithm of each probability, or of that of one class in each row."""
        shifted = self.shifted if classes is None else self._shift(self.x.gather(classes, self.axis), classes)
        return log(self.total) - shifted


@operation("F.softmax")
def softmax(x: Real, axis: int = -1, dtype: Any = None) -> Tensor:
    axis = axis_of(axis, x.ndim)
    y = Logits(x, axis).probabilities()
    return with_gradient(y, (x, lambda g: y * (g - (g * y).sum([axis]))))


@operation("paddle.softmax")
def softmax_with_implied_axis(x: Real, axis: int | None = None, dtype: Any = None) -> Tensor:
    return softmax(x, int(x.ndim not in (0, 1, 3)) if axis is None else axis)


@operation("F.log_softmax")
def log_softmax(x: Real, axis: int = -1, dtype: Any = None) -> Tensor:
    axis = axis_of(axis, x.ndim)
    shifted = _floored(x - x.detach().reduce("reduce_max", [axis]))
    y = shifted - log(exp(shifted).sum([axis]))
    return with_gradient(y, (x, lambda g: g - exp(y) * g.sum([axis])))  # eager's takes no notice of the floor


@operation("F.scaled_dot_product_attention", random=True, calls=LAYER)
def attention(
    query: Floats,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Number = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: None = None,
    scale: Number | None = None,
    enable_gqa: bool = True,
) -> Tensor:
    check(not training or dropout_p == 0, "it draws random numbers")
    check(query.ndim == 4, "`query` does not have four axes")
    query, key, value = (x.transpose([0, 2, 1, 3]) for x in (query, key, value))
    if not same(query.shape[1], key.shape[1]):
        group = pinned(query.shape[1]) // pinned(key.shape[1])
        key, value = (repeat_along(x, 1, group, each=True) for x in (key, value))
    scores = matmul(query * (scale or pinned(query.shape[-1]) ** -0.5), key, transpose_y=True)
    if is_causal:
        scores = scores + (offsets(scores) > 0).cast(scores.dtype) * -1e4
    elif attn_mask is not None and attn_mask.dtype == "bool":
        scores = scores + select(attn_mask, full((), 0, scores.dtype), -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return matmul(softmax(scores), value).transpose([0, 2, 1, 3])
