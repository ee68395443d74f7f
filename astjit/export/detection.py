"""Other spellings for the kernels of two-stage detectors, which paddle2onnx cannot convert.

All that it has is suppression for one image whose classes share their boxes, so these are built on that. Each raises
NotImplementedError for a form that it does not cover. Equal scores may come in another order than the kernel's.
"""

import math
from collections.abc import Callable
from typing import Any

import paddle

from astjit.bridge import paddle_static
from astjit.bridge.paddle_static import Static
from astjit.export.numbers import size_of, typed
from astjit.ir.graph import Node

_MOST_GROWTH = math.log(1000 / 16)  # of an anchor's side, as a logarithm
_NO_LIMIT = 2**31 - 1  # for ONNX, -1 means none at all


def is_substituted(node: Node) -> bool:
    if node.op.endswith("multiclass_nms3"):
        return node.op in SUBSTITUTES and len(node.args[1].tensor.shape) == 2  # else the classes share their boxes
    return node.op in SUBSTITUTES


def _proposals(
    scores: Static,
    bbox_deltas: Static,
    img_size: Static,
    anchors: Static,
    variances: Static,
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 1000,
    nms_thresh: float = 0.5,
    min_size: float = 0.1,
    eta: float = 1.0,
    pixel_offset: bool = False,
    return_rois_num: bool = False,
    name: str | None = None,
) -> tuple[Static, Static, Static]:
    _require(scores.shape[0] == 1 and nms_thresh > 0 and eta >= 1)
    scores, best = _highest(scores.transpose([0, 2, 3, 1]).reshape([-1]), pre_nms_top_n if pre_nms_top_n > 0 else -1)
    tables = bbox_deltas.transpose([0, 2, 3, 1]), anchors, variances
    deltas, anchors, variances = (paddle.gather(table.reshape([-1, 4]), best) for table in tables)

    offset, moves = float(pixel_offset), variances * deltas
    sides = anchors[:, 2:] - anchors[:, :2] + offset
    centres = moves[:, :2] * sides + (anchors[:, :2] + 0.5 * sides)
    halves = paddle.exp(paddle.minimum(moves[:, 2:], typed(_MOST_GROWTH, "float32"))) * sides * 0.5
    corner = paddle.concat([img_size[:, 1:2], img_size[:, :1]], 1) - offset
    low, high = (paddle.minimum(each, corner).clip(0) for each in (centres - halves, centres + halves - offset))
    is_large = typed((high - low + offset).min(1) >= max(min_size, 1.0), "float32")

    # The kernel gives one box of zeros if none is large enough.
    boxes = paddle.concat([paddle.concat([low, high], 1), paddle.zeros([1, 4])])
    scores = paddle.concat([scores, paddle.zeros([1])])
    ranks = typed(paddle.arange(size_of(is_large, 0), 0, -1, "int64"), "float32")
    ranks = paddle.concat([ranks * is_large, 1 - is_large.max(0, keepdim=True)])
    kept = _survivors(boxes, ranks, 0.5, -1, nms_thresh, not pixel_offset)
    kept = kept[:post_nms_top_n] if post_nms_top_n > 0 else kept
    return paddle.gather(boxes, kept), paddle.gather(scores, kept).unsqueeze(1), _count(kept)


def _distribution(
    fpn_rois: Static,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = False,
    rois_num: Static | None = None,
    name: str | None = None,
) -> tuple[list[Static], Static, list[Static]]:
    _require(rois_num is not None and rois_num.shape == [1])
    sides = fpn_rois[:, 2:] - fpn_rois[:, :2]
    sides = (sides + float(pixel_offset)) * typed(sides >= 0, "float32")
    ratios = paddle.sqrt(sides[:, 0] * sides[:, 1]) / typed(refer_scale, "float32")
    levels = paddle.floor(paddle.log2(ratios + 1e-6) + refer_level).clip(min_level, max_level)
    members = [_places(paddle.equal(levels, typed(each, "float32"))) for each in range(min_level, max_level + 1)]
    restoring = typed(paddle.argsort(paddle.concat(members)), "int32").unsqueeze(1)
    return [paddle.gather(fpn_rois, each) for each in members], restoring, list(map(_count, members))


def _suppression(
    bboxes: Static,
    scores: Static,
    rois_num: Static | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Static, Static, Static]:
    """For classes that have boxes of their own. The results come by class, and within one in the order of the boxes."""
    _require(scores.shape[1] > 0 and bboxes.shape[2] == 4 and nms_eta >= 1)
    _require(rois_num is not None and rois_num.shape == [1])
    classes, spare = scores.shape[1], typed(size_of(scores, 0), "int64")
    # A spare row, which scores least, is carried to the end: the runtimes fail to sort, transpose or join nothing.
    bboxes = paddle.concat([bboxes, paddle.zeros([1, classes, 4])]).transpose([1, 0, 2])
    scores = paddle.concat([scores, paddle.full([1, classes], -math.inf)]).transpose([1, 0])
    rows, options = spare + typed(1, "int64"), (score_threshold, nms_top_k, nms_threshold, normalized)
    wanted = (label for label in range(classes) if label != background_label)
    kept = [_survivors(bboxes[label], scores[label], *options) + rows * typed(label, "int64") for label in wanted]

    places, scores = paddle.concat([*kept, spare.reshape([1])]), scores.reshape([-1])
    places = paddle.sort(paddle.gather(places, _highest(paddle.gather(scores, places), keep_top_k)[1]))
    labels = places // rows
    columns = typed(labels, "float32").unsqueeze(1), paddle.gather(scores, places).unsqueeze(1)
    detections = paddle.concat([*columns, paddle.gather(bboxes.reshape([-1, 4]), places)], 1)
    origins = (places - labels * rows) * typed(classes, "int64") + labels  # oneDNN would lose a plain factor
    real = _places(paddle.not_equal(places, spare))
    return paddle.gather(detections, real), paddle.gather(typed(origins, "int32").unsqueeze(1), real), _count(real)


def _survivors(boxes: Static, scores: Static, least: float, most: int, overlap: float, normalized: bool) -> Static:
    """The places of the boxes that suppression keeps, best first, of the `most` best that score over `least`."""
    limits = "score_threshold", least, "nms_top_k", _NO_LIMIT if most < 0 else most, "background_label", -1
    operands = boxes.unsqueeze(0), scores.unsqueeze([0, 1]), None
    arguments = *operands, *limits, "nms_threshold", overlap, "normalized", normalized
    return typed(paddle_static.call_legacy("multiclass_nms3", arguments)[1].flatten(), "int64")


def _highest(scores: Static, most: int) -> tuple[Static, Static]:
    """The highest scores and their places, in order: at most so many, or all if that is negative."""
    size, most = size_of(scores, 0), _NO_LIMIT if most < 0 else most
    count = paddle.minimum(size, typed(most, "int64")).reshape([1]) if isinstance(size, Static) else min(size, most)
    return paddle.topk(scores, count)


def _places(mask: Static) -> Static:
    return paddle.nonzero(mask).flatten()


def _count(rows: Static) -> Static:
    return typed(size_of(rows, 0), "int32").reshape([1])


def _require(is_covered: bool) -> None:
    if not is_covered:
        raise NotImplementedError("only the kernel takes these arguments")


# The parameters have Paddle's names.
SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "paddle.vision.ops.generate_proposals": _proposals,
    "paddle.vision.ops.distribute_fpn_proposals": _distribution,
    "_C_ops.multiclass_nms3": _suppression,
    "_legacy_C_ops.multiclass_nms3": lambda *args: _suppression(*paddle_static.in_order("multiclass_nms3", args)),
}
