"""The Python for the operations of layers and detectors, where no function is the operation as it stands."""

import ast
import math
from typing import Any

from astjit.bridge.paddle_programs import KERNELS, OLD_KERNELS
from astjit.loading.calls import Call
from astjit.loading.spelling import assignment, rule, templates
from astjit.loading.trees import expression

_WINDOW = "stride=stride, padding=padding"
_CONVOLUTION = f"{_WINDOW}, dilation=dilation, groups=groups, data_format=data_format"
_REGIONS = "x, boxes, boxes_num, (pooled_height, pooled_width), spatial_scale"

templates(
    {
        "hardtanh": "F.hardtanh(x, t_min, t_max)",
        "logsigmoid": "F.log_sigmoid(x)",
        "tanh_shrink": "F.tanhshrink(x)",
        "layer_norm": "F.layer_norm(x, x.shape[begin_norm_axis:], scale, bias, epsilon=epsilon)",
        "instance_norm": "F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)",
        "group_norm": "F.group_norm(x, groups, epsilon=epsilon, weight=scale, bias=bias, data_format=data_format)",
        "pad": "F.pad(x, paddings, value=pad_value)",
        "pad3d": "F.pad(x, paddings, mode=mode, value=pad_value, data_format=data_format)",
        "affine_grid": "F.affine_grid(input, output_shape, align_corners)",
        "yolo_box": "boxes, scores = paddle.vision.ops.yolo_box(x, img_size, anchors, class_num, conf_thresh, "
        "downsample_ratio, clip_bbox, None, scale_x_y, iou_aware, iou_aware_factor)",
        "matrix_nms": "out, roisnum, index = paddle.vision.ops.matrix_nms(bboxes, scores, score_threshold, "
        "post_threshold, nms_top_k, keep_top_k, use_gaussian, gaussian_sigma, background_label, normalized, True)",
        "generate_proposals": "rpn_rois, rpn_roi_probs, rpn_rois_num = paddle.vision.ops.generate_proposals(scores, "
        "bbox_deltas, im_shape, anchors, variances, pre_nms_top_n, post_nms_top_n, nms_thresh, min_size, eta, "
        "pixel_offset, True)",
        "anchor_generator": f"anchors, variances_out = {OLD_KERNELS}.anchor_generator(input, 'anchor_sizes', "
        "anchor_sizes, 'aspect_ratios', aspect_ratios, 'variances', variances, 'stride', stride, 'offset', offset)",
    }
)


def _once(numbers: Any) -> Any:
    """One number for all axes, if they share it."""
    return numbers[0] if isinstance(numbers, list) and numbers and numbers == numbers[:1] * len(numbers) else numbers


def _layout(call: Call, rank: int = 2) -> str:
    """The name of the operation's layout, for so many spatial axes. Old files leave it open for the usual one."""
    axes = {1: "W", 2: "HW", 3: "DHW"}[rank]
    return f"N{axes}C" if call.get("data_format", "").endswith("C") else f"NC{axes}"


def _window(call: Call, rank: int) -> dict[str, Any]:
    algorithm = call.get("padding_algorithm")
    padding = algorithm if algorithm in ("SAME", "VALID") else _once(call["paddings"])
    settings = {"stride": _once(call["strides"]), "dilation": _once(call.get("dilations", [1]))}
    return settings | {"padding": padding, "data_format": _layout(call, rank)}


@rule("conv2d", "depthwise_conv2d", "conv3d")
def _convolution(call: Call) -> ast.expr:
    rank = len(call["strides"])
    return call.spell(f"F.conv{rank}d(input, filter, {_CONVOLUTION})", **_window(call, rank))


@rule("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def _transposed_convolution(call: Call) -> ast.expr | None:
    if call["output_size"] and any(call["output_padding"]):
        return None
    rank = len(call["strides"])
    ends = {"extra": _once(call["output_padding"] or 0), "size": call["output_size"] or None}
    template = f"F.conv{rank}d_transpose(x, filter, {_CONVOLUTION}, output_padding=extra, output_size=size)"
    return call.spell(template, **ends, **_window(call, rank))


@rule("pool2d", "pool3d", "max_pool2d_with_index", "max_pool3d_with_index")
def _pool(call: Call) -> ast.expr | None:
    rank, kind = len(call["strides"]), "avg" if call.get("pooling_type") == "avg" else "max"
    holes = {"size": 1 if call["global_pooling"] else _once(call["kernel_size"]), **_window(call, rank)}
    if not (call["global_pooling"] or call["adaptive"]):
        last = ", exclusive=exclusive" * (kind == "avg")
        template = f"F.{kind}_pool{rank}d(x, size, {_WINDOW}, ceil_mode=ceil_mode, data_format=data_format{last})"
        return call.spell(template, **holes, ceil_mode=call.get("ceil_mode", False))
    if kind == "avg":
        return call.spell(f"F.adaptive_avg_pool{rank}d(x, size, data_format=data_format)", **holes)
    return None if holes["data_format"].endswith("C") else call.spell(f"F.adaptive_max_pool{rank}d(x, size)", **holes)


@rule("nearest_interp", "linear_interp", "bilinear_interp", "bicubic_interp", "trilinear_interp")
def _interpolation(call: Call) -> ast.expr | None:
    """The kernels find the size in the first of five places that has one."""
    mode, inputs, rank = call.name.removesuffix("_interp"), call.inputs, len(call.inputs["x"].shape) - 2
    scales = call.scope.numbers(inputs["scale_tensor"]) if inputs["scale_tensor"] else call["scale"]
    has_scale = scales is None or any(scale != 0 and scale != -1 for scale in scales)
    if (mode == "nearest" and call["align_corners"]) or (has_scale and inputs["out_size"]) or rank not in (1, 2, 3):
        return None
    if given := inputs["size_tensor"] or inputs["out_size"]:
        keyword, amount = "size", call.scope.integers(given, rank)
    elif has_scale:
        keyword, amount = "scale_factor", _once(scales) if scales else call["scale_tensor"]
    else:
        keyword, amount = "size", [call["out_d"], call["out_h"], call["out_w"]][-rank:]
    options = "mode=mode, align_corners=align_corners, align_mode=align_mode, data_format=layout"
    depth = 1 if _layout(call).endswith("C") else 2
    is_one_slice = inputs["x"].shape[depth] == 1 and isinstance(amount, list) and amount[0] == 1
    if mode == "trilinear" and is_one_slice:  # which is how `astjit.export` writes a bilinear one
        holes = {"amount": amount[1:], "mode": "bilinear", "layout": _layout(call), "depth": depth}
        return call.spell(f"F.interpolate(x.squeeze(depth), {keyword}=amount, {options}).unsqueeze(depth)", **holes)
    holes = {"amount": amount, "mode": mode, "layout": _layout(call, rank)}
    return call.spell(f"F.interpolate(x, {keyword}=amount, {options})", **holes)


@rule("batch_norm", "sync_batch_norm")
def _batch_norm(call: Call) -> ast.expr:
    options = "scale, bias, epsilon=epsilon, data_format=layout"
    if call["use_global_stats"] or not call["trainable_statistics"]:
        return call.spell(f"F.batch_norm(x, mean, variance, {options})", layout=_layout(call))
    # It uses the batch's own statistics even in evaluation.
    template = f"F.batch_norm(x, mean.clone(), variance.clone(), {options}, use_global_stats=False)"
    return call.spell(template, layout=_layout(call))


@rule("dropout")
def _dropout(call: Call) -> ast.expr:
    is_idle = call["mode"] == "upscale_in_train"
    return call.spell("x" if is_idle else "F.dropout(x, p, training=False, mode='downscale_in_infer')")


@rule("rrelu")
def _rrelu(call: Call) -> ast.expr:
    return call.spell("F.leaky_relu(x, slope)", slope=(call["lower"] + call["upper"]) / 2)


@rule("prelu")
def _prelu(call: Call) -> ast.expr | None:
    weight = call.spell("alpha" if len(call.inputs["alpha"].shape) == 1 else "alpha.flatten()")
    template = "F.prelu(x, weight, data_format=layout)"
    return None if call["mode"] == "element" else call.spell(template, weight=weight, layout=_layout(call))


@rule("mish")
def _mish(call: Call) -> ast.expr | None:
    return call.spell("F.mish(x)") if list(call.operation.attributes.values()) == [20] else None


@rule("embedding")
def _embedding(call: Call) -> ast.expr:
    padding = None if call["padding_idx"] == -1 else call["padding_idx"]
    return call.spell("F.embedding(x, weight, padding_idx=padding)", padding=padding)


@rule("linear_v2")
def _linear(call: Call) -> ast.expr:
    is_transposed = call.get("transpose_weight")
    return call.spell("F.linear(input, weight.T, bias)" if is_transposed else "F.linear(input, weight, bias)")


@rule("matmul_with_flatten")
def _flat_product(call: Call) -> ast.expr:
    columns = call.inputs["y"].shape[call["y_num_col_dims"] :]
    product = call.spell("x.flatten(x_num_col_dims) @ y.reshape([-1, width])", width=math.prod(columns))
    template = "product.reshape([*x.shape[:x_num_col_dims], *columns])"
    return product if len(columns) == 1 else call.spell(template, product=product, columns=list(columns))


@rule("rnn")
def _recurrence(call: Call) -> ast.Assign | ast.expr:
    template = (
        f"out, dropout_state_out, state = {KERNELS}.rnn(x, pre_state, weight_list, sequence_length, unused, 0.0, "
        "is_bidirec, input_size, hidden_size, num_layers, mode, 0, True)"
    )
    return assignment(template, call, unused=expression("paddle.zeros([1], 'uint8')"))


@rule("roi_align")
def _roi_align(call: Call) -> ast.expr | None:
    template = f"paddle.vision.ops.roi_align({_REGIONS}, sampling_ratio, aligned)"
    return call.spell(template) if call.inputs["boxes_num"] else None


@rule("roi_pool")
def _roi_pool(call: Call) -> ast.expr | None:
    return call.spell(f"paddle.vision.ops.roi_pool({_REGIONS})") if call.inputs["boxes_num"] else None


@rule("box_coder")
def _box_coder(call: Call) -> ast.expr | None:
    template = "paddle.vision.ops.box_coder(prior_box, spread, target_box, code_type, box_normalized, axis)"
    spread = call["prior_box_var"] or call["variance"]
    return call.spell(template, spread=spread) if spread else None


@rule("distribute_fpn_proposals")
def _distribution(call: Call) -> ast.Assign | ast.expr | None:
    template = (
        "multi_fpn_rois, restore_index, multi_level_rois_num = paddle.vision.ops.distribute_fpn_proposals(fpn_rois, "
        "min_level, max_level, refer_level, refer_scale, pixel_offset, rois_num)"
    )
    return assignment(template, call) if call.inputs["rois_num"] else None
