"""Boxes, anchors, regions of interest and non-maximum suppression."""

from astjit.ops.registry import declare

declare("paddle.vision.ops", "box_coder deform_conv2d prior_box yolo_box")
declare("paddle.vision.ops", "psroi_pool roi_align roi_pool yolo_loss", fallible=True)
declare(
    "paddle.vision.ops",
    "distribute_fpn_proposals generate_proposals matrix_nms nms",
    sized_by_values=True,
    fallible=True,
)
declare("_legacy_C_ops", "anchor_generator box_coder prior_box")
declare(
    "_legacy_C_ops",
    "distribute_fpn_proposals generate_proposals_v2 matrix_nms multiclass_nms3",
    sized_by_values=True,
    fallible=True,
)
