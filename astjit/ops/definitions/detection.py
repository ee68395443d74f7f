"""Boxes, anchors, regions of interest and non-maximum suppression."""

from astjit.ops.registry import declare

_FILTERS = {"sized_by_values": True, "fallible": True}  # they keep only some of the boxes
_COUNTING_FILTERS = {**_FILTERS, "gives_counts": True}

declare("paddle.vision.ops", "box_coder deform_conv2d prior_box yolo_box")
declare("paddle.vision.ops", "psroi_pool roi_align roi_pool yolo_loss", fallible=True)
declare("paddle.vision.ops", "nms", **_FILTERS)
declare("paddle.vision.ops", "distribute_fpn_proposals generate_proposals matrix_nms", **_COUNTING_FILTERS)
declare("_C_ops", "multiclass_nms3", **_COUNTING_FILTERS)
declare("_legacy_C_ops", "anchor_generator box_coder prior_box")
declare("_legacy_C_ops", "distribute_fpn_proposals generate_proposals_v2", **_COUNTING_FILTERS)
declare("_legacy_C_ops", "matrix_nms multiclass_nms3", **_COUNTING_FILTERS)
