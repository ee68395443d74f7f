"""What two-stage detectors need: branches on how many boxes are left, and kernels that paddle2onnx lacks."""

import numpy as np
import paddle
import pytest
from paddle.vision import ops
from saved_models import assert_close, config_of, image

import astjit
from astjit.export import checking, exporting, runtimes

pytestmark = pytest.mark.filterwarnings("error:.*the model gives eager's results")
needs_onnx = pytest.mark.skipif(not checking.has_onnx(), reason="paddle2onnx is not installed")


def boxes_of(*shape, seed=0, largest=30):
    corners = image(*shape, 2, seed=seed).abs() * 10
    return paddle.concat([corners, corners + image(*shape, 2, seed=seed + 1).abs() * largest], -1)


def suppressed(boxes, scores):
    settings = "background_label", 1, "score_threshold", 0.2, "nms_top_k", -1, "keep_top_k", 9, "normalized", False
    return paddle._legacy_C_ops.multiclass_nms3(boxes, scores, paddle.shape(scores)[:1].astype("int32"), *settings)


def padded(boxes, scores):
    """As PaddleDetection's post-processing."""
    found, _, counts = suppressed(boxes, scores)
    if counts[0] == 0:
        return paddle.ones([1, 6])
    if paddle.shape(found)[0].cast("int32") > 4:
        found = found[:4] * 2
    return found


def test_a_branch_on_a_count_needs_no_example(tmp_path):
    boxes, scores = boxes_of(12, 3), image(12, 3)
    astjit.export(padded, tmp_path / "model", [(boxes, scores)])
    for model in (paddle.jit.load(str(tmp_path / "model")), astjit.load(tmp_path)):
        for shift, rows in ((0, 4), (0.91, 2), (9, 1)):
            wanted = padded(boxes, scores - shift)
            assert len(wanted) == rows
            assert_close(model(boxes, scores - shift), wanted)


def test_a_count_that_has_met_data_needs_one(tmp_path):
    def function(boxes, scores):
        found, _, counts = suppressed(boxes, scores)
        return found if counts[0] * found[0, 1] > 0 else -found

    with pytest.raises(astjit.ExportError, match="True in every example"):
        astjit.export(function, tmp_path / "model", [(boxes_of(12, 3), image(12, 3))])


def two_stages(scores, deltas, anchors, size, boxes, classes):
    spread, results = paddle.full_like(anchors, 0.5), []
    for has_offset, most in ((False, 40), (True, -1)):
        proposed = ops.generate_proposals(scores, deltas, size, anchors, spread, most, 25, 0.6, 3, 1, has_offset, True)
        results += [proposed, ops.distribute_fpn_proposals(proposed[0], 2, 4, 3, 16, has_offset, proposed[2])]
    return results, suppressed(boxes, classes)


def regions(height, seed, side=50.0, shift=0.0):
    maps = image(1, 3, height, 5, seed=seed), image(1, 12, height, 5, seed=seed + 1)
    second = boxes_of(height * 3, 3, seed=seed), image(height * 3, 3, seed=seed) - shift
    return *maps, boxes_of(height, 5, 3, seed=seed), paddle.to_tensor([[side, side * 1.5]]), *second


@needs_onnx
def test_two_stages_run_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "has_onnx", checking.has_onnx)
    astjit.export(two_stages, stem := tmp_path / "model", [regions(4, 0), regions(6, 1)])
    cases = [regions(7, 2), regions(1, 3), regions(3, 4, side=1.0, shift=9.0)]  # in the last, no box is left
    cases.append((*cases[0][:4], paddle.zeros([0, 3, 4]), paddle.zeros([0, 3])))
    predictor, loaded = paddle.inference.create_predictor(config_of(stem)), astjit.compile(astjit.load(stem))
    arrays = [list(map(np.asarray, case)) for case in cases]
    in_onnx = runtimes.run(str(stem), runtimes.ONNX, predictor.get_input_names(), arrays)
    assert not isinstance(in_onnx, str), in_onnx
    for case, converted in zip(cases, in_onnx):
        for got in (converted, predictor.run(list(case)), loaded(*case)):
            assert_close(got, two_stages(*case))


def test_the_kernels_stay_where_onnx_is_not_wanted(tmp_path):
    astjit.export(two_stages, tmp_path / "model", [regions(4, 0)])
    model = astjit.load(tmp_path)
    assert "generate_proposals" in astjit.source(model)
    assert_close(model(*regions(4, 1)), two_stages(*regions(4, 1)))
