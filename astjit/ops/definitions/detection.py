"""Boxes, anchors, regions of interest and non-maximum suppression."""

from typing import Any

from astjit.ops import arguments
from astjit.ops.arguments import Floats
from astjit.ops.builder import BUILDER, check
from astjit.ops.definitions.indexing import true_positions
from astjit.ops.registry import LAYER, declare, operation
from astjit.ops.scalars import compute, single
from astjit.ops.tensors import Tensor, concat, emit

_FILTERS = {"sized_by_values": True, "fallible": True}  # they keep only some of the boxes
_COUNTING_FILTERS = {**_FILTERS, "gives_counts": True}


@operation("_C_ops.multiclass_nms3", calls=LAYER, passes=4, **_COUNTING_FILTERS)
def multiclass_nms(
    boxes: Floats,
    scores: Floats,
    rois_num: Any,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives a row of class, score and corners for each box that is kept, its position, and each image's count."""
    check(scores.ndim == 3, "each class has boxes of its own")
    check(boxes.dtype == scores.dtype == "float32", "its operands are not float32")
    check(single(nms_eta) >= 1, "its threshold adapts")
    images, classes, count = scores.shape
    check(boxes.shape[-1] == 4, "its boxes are polygons")
    check(keep_top_k != 0 and 0 < scores.size < 2**31, "it keeps nothing, or has too many scores")
    boxes, scores = boxes.detach().shaped([images, count, 4]), scores.detach()
    most = classes * count if keep_top_k < 0 else compute("min", keep_top_k, classes * count)
    limits = {"least_score": single(score_threshold), "most_overlap": single(nms_threshold), "candidates": nms_top_k}
    kept = emit(
        "suppress",
        [boxes, scores],
        "int64",
        [images, most],
        background=background_label,
        normalized=normalized,
        **limits,
    )
    slots = true_positions((kept >= 0).reshape([kept.size]), BUILDER.get().shape[0]).unsqueeze(1)
    image, place = slots // most, kept.reshape([kept.size, 1]).gather(slots, 0)
    label = place // count
    box = image * count + (place - label * count)
    score = scores.reshape([scores.size, 1]).gather(image * (classes * count) + place, 0)
    rows = concat([label.cast("float32"), score, boxes.reshape([images * count, 4]).gather(box, 0)], 1)
    return rows, box.cast("int32"), (kept >= 0).cast("int32").sum([1]).drop(1)


@operation("_legacy_C_ops.multiclass_nms3", calls=LAYER, passes=4, **_COUNTING_FILTERS)
def legacy_multiclass_nms(boxes: Any, scores: Any, rois_num: Any, *settings: Any) -> Any:
    """Its settings are names and values in turn."""
    names = settings[::2]
    check(all(isinstance(name, str) for name in names) and len(settings) == 2 * len(names), "a setting has no name")
    return arguments.call(multiclass_nms, (boxes, scores, rois_num), dict(zip(names, settings[1::2])))


declare("paddle.vision.ops", "box_coder deform_conv2d prior_box yolo_box")
declare("paddle.vision.ops", "psroi_pool roi_pool yolo_loss", fallible=True)
declare("paddle.vision.ops", "nms", **_FILTERS)
declare("paddle.vision.ops", "distribute_fpn_proposals generate_proposals matrix_nms", **_COUNTING_FILTERS)
declare("_legacy_C_ops", "anchor_generator box_coder prior_box")
declare("_legacy_C_ops", "distribute_fpn_proposals generate_proposals_v2 matrix_nms", **_COUNTING_FILTERS)
