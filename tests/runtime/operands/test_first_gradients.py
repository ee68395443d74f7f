"""The backward passes that kill eager Paddle unless the first operand's gradient is wanted."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import ran_natively

import astjit
from astjit.runtime.operands import checked

IMAGE = np.random.default_rng(0).standard_normal((2, 3, 80, 90), "float32")
GRID = np.random.default_rng(1).uniform(-1, 1, (2, 40, 40, 2)).astype("float32")
SLOPES = np.float32([0.1, 0.2, 0.3])


def warped(image, grid):
    return F.grid_sample(image, paddle.concat([grid, grid * 0.5], 1), align_corners=False).sin().sum()


def rectified(image, slopes):
    return F.prelu(x=image, weight=slopes).sin().sum()


def wanted_gradients(function, second):
    operands = [paddle.to_tensor(array, stop_gradient=False) for array in (IMAGE, second)]
    return [gradient.numpy() for gradient in paddle.grad(function(*operands), operands)]


@pytest.mark.parametrize(("function", "second"), [(warped, GRID), (rectified, SLOPES)])
def test_the_first_operand_may_be_frozen(function, second):
    """The first call is made by Paddle."""
    compiled, (_, wanted) = astjit.compile(function, full_graph=True), wanted_gradients(function, second)
    for _ in range(3):
        image, leaf = paddle.to_tensor(IMAGE), paddle.to_tensor(second, stop_gradient=False)
        compiled(image, leaf).backward()
        np.testing.assert_allclose(leaf.grad.numpy(), wanted, rtol=1e-3, atol=1e-3)
        assert image.stop_gradient and image.grad is None
    assert ran_natively(compiled)


@pytest.mark.parametrize(("is_frozen", "asked"), [(True, [1]), (False, [1]), (False, [0]), (False, [0, 1])])
def test_paddle_grad_may_ask_for_any_gradients_of_a_sample(is_frozen, asked):
    wanted = wanted_gradients(lambda image, grid: F.grid_sample(image, grid).sum(), GRID)
    operands = paddle.to_tensor(IMAGE, stop_gradient=is_frozen), paddle.to_tensor(GRID, stop_gradient=False)
    got = paddle.grad(checked(F.grid_sample)(*operands).sum(), [operands[at] for at in asked])
    for at, gradient in zip(asked, got):
        np.testing.assert_array_equal(gradient.numpy(), wanted[at])
