"""The facts of every definition against what eager Paddle does."""

import numpy as np
import paddle
import pytest
from operation_recipes import CASES, PADDLE_ROWS, arguments, function_named, parameters_of, replaced, tensors_in

from astjit.bridge.paddle_api import callable_named, operation_of
from astjit.ops import CALLS
from astjit.runtime.operands import checked

pytestmark = pytest.mark.filterwarnings("ignore")


def holds_only_tensors(tree):
    if isinstance(tree, list | tuple):
        return all(map(holds_only_tensors, tree))
    return tree is None or isinstance(tree, paddle.Tensor)


def shapes(result):
    return [tensor.shape for tensor in tensors_in(result)]


def is_sized(op, args, kwargs):
    return op.is_sized(args, kwargs, lambda value: bool(tensors_in(value)))


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_effects_are_declared(name, recipe):
    op, args = CALLS[name], arguments(recipe)
    operands = tensors_in(args)
    before = [(tensor.numpy(), tensor.dtype) for tensor in operands]
    written = list(op.writes(args, {})) if op.writes else []
    paddle.seed(1)
    untouched_draw = paddle.rand([2]).tolist()
    paddle.seed(1)

    result = function_named(name)(*args)

    assert holds_only_tensors(result)
    assert op.random or paddle.rand([2]).tolist() == untouched_draw, "draws random numbers"
    for tensor, (values, dtype) in zip(operands, before):
        assert (tuple(tensor.shape), tensor.dtype) == (values.shape, dtype), "changes an operand's type"
        if not any(tensor is each for each in written):
            np.testing.assert_array_equal(tensor.numpy(), values, "writes to an operand")
            is_statistic = name == "_C_ops.batch_norm"  # which the kernel gives back, and Layers drop
            if not (op.view and tensor is operands[0]) and not is_statistic:
                fresh = [each for each in tensors_in(result) if each is not tensor]
                assert not any(each._is_shared_buffer_with(tensor) for each in fresh), "aliases an operand"


@pytest.mark.parametrize(("name", "recipe"), [case for case in CASES if CALLS[case[0]].shares])
def test_a_view_that_surely_shares_memory_does(name, recipe):
    x, *others = arguments(recipe)
    for result in tensors_in(function_named(name)(x, *others)):
        assert result._is_shared_buffer_with(x) or any(other.ndim for other in tensors_in(others))


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_shapes_follow_values_only_if_declared(name, recipe):
    function = function_named(name)
    if not is_sized(CALLS[name], arguments(recipe), {}):
        first, *others = (shapes(function(*arguments(recipe, seed))) for seed in range(4))
        assert all(other == first for other in others)


def as_tensors(value, shift):
    """The ways to give a number or a list of numbers as tensors."""
    if value is None:
        value = 1
    if type(value) in (int, float):
        return [paddle.to_tensor(value + shift), paddle.to_tensor([value + shift], "int32")]
    if isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
        shifted = [item + shift for item in value] if shift >= 0 else value[::-1]
        return [paddle.to_tensor(shifted), [paddle.to_tensor(item) for item in shifted]]
    return []


def attempt(name, args, kwargs):
    try:
        return shapes(checked(function_named(name))(*args, **kwargs))
    except Exception:
        return None


@pytest.mark.parametrize(("name", "recipe"), [case for case in CASES if "C_ops" not in case[0]])
def test_tensors_given_for_sizes_are_declared(name, recipe):
    for place, parameter, value in parameters_of(function_named(name), arguments(recipe)):
        if parameter == "out":
            continue
        for forms in zip(*(as_tensors(value, shift) for shift in (0, 1, -1))):
            if not is_sized(CALLS[name], *replaced(arguments(recipe), place, forms[0])):
                outcomes = [attempt(name, *replaced(arguments(recipe), place, form)) for form in forms]
                assert len({str(outcome) for outcome in outcomes if outcome is not None}) <= 1, parameter


@pytest.mark.parametrize(("name", "recipe"), [case for case in CASES if not CALLS[case[0]].fallible])
def test_other_operations_accept_any_values(name, recipe):
    for position, operand in enumerate(arguments(recipe)):
        if isinstance(operand, paddle.Tensor) and not CALLS[name].is_sized([0] * position + [1], {}, bool):
            for value in (0, -7, 99, *([float("nan")] if operand.is_floating_point() else [])):
                args, _ = replaced(arguments(recipe), position, paddle.full(operand.shape, value).astype(operand.dtype))
                assert attempt(name, args, {}) is not None, (position, value)


def backward_raises_after_a_write(name, recipe, to_results):
    args = arguments(recipe)
    operands = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    for tensor in operands:
        tensor.stop_gradient = False
    results = [result for result in tensors_in(function_named(name)(*args)) if result.is_floating_point()]
    total = sum(result.sum() for result in results)
    for tensor in results if to_results else operands:
        tensor._bump_inplace_version()
    try:
        total.backward()
    except RuntimeError as error:
        return "inplace" in str(error)
    return False


@pytest.mark.parametrize(
    ("name", "recipe"),
    [(name, recipe) for name, recipe in CASES if CALLS[name].saves != "unknown" and not CALLS[name].writes],
)
def test_what_autograd_saves_is_declared(name, recipe):
    op, args = CALLS[name], arguments(recipe)
    if any(tensor.is_floating_point() for tensor in tensors_in(args)):
        saves = op.saves == "operands" or (op.saves == "factors" and len(tensors_in(args)) == 2)
        assert backward_raises_after_a_write(name, recipe, to_results=False) == saves
        if op.saves == "nothing" or not op.saves_result:
            assert not backward_raises_after_a_write(name, recipe, to_results=True)


def test_each_callable_has_one_definition():
    for name in PADDLE_ROWS:
        assert function_named(name) is not None, name
        if callable_named(name) is not None:
            assert operation_of(callable_named(name)).name == name


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (paddle.cat, "paddle.concat"),
        (paddle.Tensor.add_, "paddle.add_"),
        (paddle.Tensor.detach, "Tensor.detach"),
        (paddle.Tensor.clone, "Tensor.clone"),
        (paddle.linalg.inv, "paddle.inverse"),
        (paddle._C_ops.rnn, "_C_ops.rnn"),
    ],
)
def test_aliases_find_their_definition(function, name):
    assert operation_of(function).name == name


@pytest.mark.parametrize("function", [print, paddle.Tensor.tolist, paddle.seed, paddle.reshape_, np.ndarray.sort, []])
def test_other_callables_have_no_definition(function):
    assert operation_of(function) is None
