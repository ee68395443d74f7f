"""Loss functions."""

from functools import partial
from typing import Literal

from astjit.ops.arguments import Floats, Off, axis_of, floating, indices
from astjit.ops.builder import check
from astjit.ops.definitions.activations import log_sigmoid_and_slope, relu, sigmoid
from astjit.ops.definitions.arithmetic import constant_power, equal, subtract
from astjit.ops.definitions.indexing import one_hot
from astjit.ops.definitions.reductions import pairwise_distance
from astjit.ops.definitions.softmax import Logits
from astjit.ops.definitions.unary import clip, exp, log
from astjit.ops.registry import LAYER, declare, operation
from astjit.ops.scalars import Number, pinned, replaced, single
from astjit.ops.tensors import Tensor, elementwise, full, gated, require, select, with_gradient, with_slope


def total(x: Tensor) -> Tensor:
    return x.sum(range(x.ndim)).reshape(())


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    check(reduction == "sum" or (reduction == "mean" and losses.size > 0), "it is neither a sum nor a defined mean")
    return total(losses) if reduction == "sum" else total(losses) / losses.size


def constant_label(label: Tensor, x: Tensor) -> Tensor:
    """A label of the shape of `x`, for a kernel that does not differentiate by it."""
    check(not label.needs_grad, "`label` requires a gradient, which Paddle does not give it")
    return label.shaped(x.shape)


@operation("F.mse_loss", calls=LAYER)
def mse_loss(x: Floats, label: Floats, reduction: str = "mean") -> Tensor:
    difference = subtract(x, label)
    return reduced(difference * difference, reduction)


operation("F.square_error_cost")(partial(mse_loss, reduction="none"))


@operation("F.l1_loss", calls=LAYER)
def l1_loss(x: Floats, label: Floats, reduction: str = "mean") -> Tensor:
    return reduced(abs(subtract(x, label)), reduction)


@operation("F.smooth_l1_loss", calls=LAYER)
def smooth_l1_loss(
    x: Floats, label: Tensor, reduction: str = "mean", delta: float = 1.0, is_huber: bool = True
) -> Tensor:
    gap, knee = label.shaped(x.shape) - x, single(delta)
    is_near = abs(gap) <= knee
    losses = select(is_near, 0.5 * gap * gap, knee * (abs(gap) - 0.5 * knee))
    with_slope(losses, gap, lambda: select(is_near, gap, select(gap > 0, full((), knee, x.dtype), -knee)))
    return reduced(losses if is_huber else losses / delta, reduction)


@operation("F.binary_cross_entropy", fallible=True, calls=LAYER)
def binary_cross_entropy(x: Floats, label: Tensor, weight: Tensor | None = None, reduction: str = "mean") -> Tensor:
    label = constant_label(label, x)
    require((x >= 0) & (x <= 1))
    losses = (label - 1) * elementwise("maximum", log(1 - x), -100) - label * elementwise("maximum", log(x), -100)
    with_gradient(losses, (x, lambda g: g * (x - label) / elementwise("maximum", (1 - x) * x, 1e-12)))
    return reduced(losses if weight is None else losses * weight, reduction)


@operation("F.binary_cross_entropy_with_logits", calls=LAYER)
def binary_cross_entropy_with_logits(
    logit: Floats,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    label = constant_label(label, logit)
    if pos_weight is None:
        tail = exp(select(logit >= 0, -logit, logit))
        losses = select(logit > 0, logit, 0) - logit * label + log(1 + tail)

        def slope() -> Tensor:
            """Paddle takes the two kinks at 0 from opposite sides, so its slope there is lower by 1."""
            return (logit > 0).cast(logit.dtype) - label + select(logit >= 0, -tail, tail) / (1 + tail)

        with_slope(losses, logit, slope)
    else:
        check(not pos_weight.needs_grad, "`pos_weight` requires a gradient")
        stress = (label * (pos_weight - 1) + 1).broadcast(logit.shape)
        logarithm, rise = log_sigmoid_and_slope(logit)
        losses = with_slope((1 - label) * logit - stress * logarithm, logit, lambda: (1 - label) - stress * rise)
    losses = select(label.apply("trunc").eq(-100), 0, losses)  # the kernel's label to ignore
    return reduced(losses if weight is None else losses * weight, reduction)


@operation("F.sigmoid_focal_loss", calls=LAYER)
def sigmoid_focal_loss(
    logit: Floats,
    label: Tensor,
    normalizer: Tensor | None = None,
    alpha: Number = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
) -> Tensor:
    p = sigmoid(logit)
    miss = 1 - (p * label + (1 - p) * (1 - label))
    balance = label * alpha + (1 - label) * (1 - alpha)
    losses = binary_cross_entropy_with_logits(logit, label, balance, "none") * constant_power(miss, single(gamma))
    return reduced(losses if normalizer is None else losses / normalizer, reduction)


@operation("F.kl_div")
def kl_div(x: Floats, label: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    label = constant_label(label, x)
    if log_target:
        losses = exp(label) * (label - x)
    else:
        losses = select(label <= 0, 0, label * (log(label) - x))
        with_gradient(losses, (x, lambda g: select(label <= 0, 0, -label * g)))
    if reduction == "batchmean":
        check(x.ndim > 0, "its operand has no batch axis")
        return total(losses) / x.shape[0]
    return reduced(losses, reduction)


@operation("F.dice_loss", fallible=True, calls=LAYER)
def dice_loss(x: Tensor, label: Tensor, epsilon: Number = 1e-5) -> Tensor:
    check(label.ndim == x.ndim and x.dtype == "float32", "its operand is not float32, or `label` has another rank")
    last, axes = x.ndim - 1, range(1, x.ndim)
    wanted = one_hot(label.resized(last, 1).drop(last), x.shape[last]).shaped(x.shape)
    return reduced(1 - (x * wanted).sum(axes) * 2 / (x.sum(axes) + wanted.sum(axes) + epsilon), "mean")


@operation("F.triplet_margin_loss", calls=LAYER)
def triplet_margin_loss(
    x: Floats,
    positive: Floats,
    negative: Floats,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-6,
    swap: Off = False,
    reduction: str = "mean",
) -> Tensor:
    near, far = (pairwise_distance(x, other.shaped(x.shape), p, epsilon) for other in (positive, negative))
    return reduced(clip(near - far + margin, min=0.0), reduction)


@operation("F.margin_ranking_loss", calls=LAYER)
def margin_ranking_loss(x: Floats, y: Tensor, label: Tensor, margin: float = 0.0, reduction: str = "mean") -> Tensor:
    return reduced(relu((y - x) * label + margin), reduction)


def class_indices(label: Tensor, scores: Tensor, axis: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which samples count, and their classes, both with the class axis kept."""
    label = indices(label) if label.ndim == scores.ndim else indices(label).unsqueeze(axis)
    label = label.shaped(replaced(scores.shape, axis, 1))
    counts = label.ne(ignore_index)
    return counts, select(counts, label, 0)


def class_weights(weight: Tensor, classes: Tensor, scores: Tensor, axis: int) -> Tensor:
    check(not weight.needs_grad, "`weight` requires a gradient")
    return weight.shaped([scores.shape[axis]]).take(classes, 0)


@operation("F.nll_loss", fallible=True, calls=LAYER)
def nll_loss(
    x: Floats, label: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    check(0 < label.ndim == x.ndim - 1, "`label` does not have one axis fewer than the scores")
    counts, classes = class_indices(label, x, 1, ignore_index)
    weights = counts.cast(x.dtype) if weight is None else select(counts, class_weights(weight, classes, x, 1), 0)
    losses = select(counts, -x.gather(classes, 1) * weights, 0)
    if reduction != "mean":
        return reduced(losses.drop(1), reduction)
    check(losses.size > 0, "it is a mean of no losses")
    loss, divisor = total(losses), total(weights)
    return with_gradient(loss / select(divisor.eq(0), 1, divisor), (loss, lambda g: g / divisor))


@operation("F.label_smooth")
def label_smooth(label: Floats, prior_dist: None = None, epsilon: Number = 0.1) -> Tensor:
    share, classes = single(epsilon), pinned(label.shape[axis_of(-1, label.ndim)])
    return label * single(1 - share) + single(share / classes)


@operation("F.cross_entropy", fallible=True, calls=LAYER)
def cross_entropy(
    x: Floats,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: Literal[True] = True,
    label_smoothing: Number = 0.0,
) -> Tensor:
    axis, keeps_axis = axis_of(axis, x.ndim), label.ndim == x.ndim
    if label_smoothing > 0:
        check(axis == x.ndim - 1 and x.dtype == "float32", "it smooths labels, but not along a last axis of float32")
        label = label_smooth(floating(label) if keeps_axis else one_hot(label, x.shape[axis]), None, label_smoothing)
    if soft_label or label_smoothing > 0:
        check(weight is None and ignore_index < 0, "soft labels come with `weight` or `ignore_index`")
        return reduced(_soft_losses(x, constant_label(label, x), axis), reduction)
    counts, classes = class_indices(label, x, axis, ignore_index)
    losses = _hard_losses(x, counts, classes, axis)
    weights = counts.cast(x.dtype)
    if weight is not None:
        weights = gated(class_weights(weight, classes, x, axis), counts)
        losses = losses * weights
    if reduction == "mean" and (ignore_index >= 0 or weight is not None):  # otherwise ignored samples count as zeros
        check(losses.size > 0, "it is a mean of no losses")
        divisor = total(weights)
        return total(losses) / (divisor + equal(divisor, 0).cast(x.dtype))
    return reduced(losses if keeps_axis else losses.drop(axis), reduction)


def _hard_losses(x: Tensor, counts: Tensor, classes: Tensor, axis: int) -> Tensor:
    logits = Logits(x, axis)

    def gradient(g: Tensor) -> Tensor:
        shares = logits.probabilities() * g
        return select(counts, select(logits.places.eq(classes.cast("int32")), shares - g, shares), 0)

    return with_gradient(select(counts, logits.surprise(classes), 0), (x, gradient))


def _soft_losses(x: Tensor, label: Tensor, axis: int) -> Tensor:
    logits = Logits(x, axis)
    losses = (label * logits.surprise()).sum([axis])
    return with_gradient(losses, (x, lambda g: g * (logits.probabilities() - label)))  # whatever the labels add up to


declare("F", "cosine_embedding_loss hinge_embedding_loss multi_label_soft_margin_loss npair_loss soft_margin_loss")
declare("F", "log_loss poisson_nll_loss")
declare("F", "adaptive_log_softmax_with_loss hsigmoid_loss softmax_with_cross_entropy", fallible=True)
declare("F", "ctc_loss gaussian_nll_loss multi_label_margin_loss multi_margin_loss rnnt_loss", fallible=True)
