"""A DETR-style matcher whose IoU term is computed in NumPy, and whose assignment is SciPy's.

The costs, NumPy's part included, become one native call. Only the assignment stays on the host.

    python examples/hungarian_matching.py
"""

import timeit

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from scipy.optimize import linear_sum_assignment

import astjit

QUERIES, CLASSES = 300, 92


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of every pair, for boxes given as (x1, y1, x2, y2)."""
    area_a = (a[:, 2:] - a[:, :2]).prod(axis=1)
    area_b = (b[:, 2:] - b[:, :2]).prod(axis=1)
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    overlap = np.clip(sides, 0, None).prod(axis=2)
    return overlap / (area_a[:, None] + area_b - overlap)


def match(logits: Tensor, boxes: Tensor, labels: Tensor, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The query that is best for each target, as two arrays of indices."""
    class_cost = -paddle.index_select(F.softmax(logits), labels, axis=1)
    distance = (boxes.unsqueeze(1) - targets.unsqueeze(0)).abs().sum(-1)
    iou = paddle.to_tensor(box_iou(boxes.numpy(), targets.numpy()))
    cost = class_cost + 5 * distance - 2 * iou
    return linear_sum_assignment(cost.numpy())


def random_boxes(count: int) -> Tensor:
    corners = paddle.uniform([count, 2], min=0.0, max=0.6)
    return paddle.concat([corners, corners + paddle.uniform([count, 2], min=0.05, max=0.4)], axis=1)


def random_image(objects: int) -> tuple[Tensor, ...]:
    predictions = paddle.randn([QUERIES, CLASSES]), random_boxes(QUERIES)
    return *predictions, paddle.randint(0, CLASSES, [objects]), random_boxes(objects)


def main() -> None:
    paddle.seed(0)
    compiled = astjit.compile(match)
    for objects in (20, 20, 7, 31, 12):
        image = random_image(objects)
        np.testing.assert_array_equal(compiled(*image), match(*image))
    print("The compiled matcher agrees with eager on images with 7 to 31 objects.\n")

    image = random_image(20)
    print(astjit.explain(compiled, *image))
    eager, fast = (min(timeit.repeat(lambda f=f: f(*image), number=20, repeat=10)) / 20 for f in (match, compiled))
    print(f"\neager {eager * 1e6:.0f} us, compiled {fast * 1e6:.0f} us: {eager / fast:.1f} times as fast")


if __name__ == "__main__":
    main()
