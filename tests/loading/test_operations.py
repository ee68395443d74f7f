"""Every call that the compiler knows, built into a static program, read back as Python, and compared with eager."""

import ast
import re
import warnings

import lowering_cases
import numpy as np
import operation_recipes
import paddle
import pytest
from lowering_expressions import EXPRESSIONS, SINGLE_ONLY, calls

from astjit.bridge import paddle_programs, paddle_static
from astjit.loading import layers
from astjit.ops import CALLS

# Static mode itself differs from eager in the first two. The last updates statistics, which a loaded model never does.
UNLIKE_EAGER = re.compile(r"signal\.stft|where\(.*np\.float64|batch_norm\(.*True")


def tensors(nest):
    return operation_recipes.tensors_in([nest])


def loaded(function, arguments):
    """The Python for a call and a function that runs it, or None if static mode rejects the call."""
    program, given = paddle.static.Program(), {id(each): each for each in tensors(arguments)}
    try:
        with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program, paddle.static.Program()):
            fed = {key: paddle.static.data(f"x{key}", each.shape, each.dtype) for key, each in given.items()}
            result = function(*paddle.utils.map_structure(lambda each: fed.get(id(each), each), arguments))
    except Exception:
        return None
    results = list(filter(paddle_static.is_present, paddle.utils.flatten(result)))
    module = layers.generate(paddle_programs.describe(program, results), {})
    forward = layers.function_of(module)
    return ast.unparse(module.tree), lambda: forward(None, *given.values())


def problem_with(function, arguments):
    try:
        wanted = tensors(function(*paddle.utils.map_structure(lambda x: x.clone() if tensors(x) else x, arguments)))
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        assert paddle.__version__.startswith("3.2.")  # which lacks some of the calls
        return None
    if not wanted or not (found := loaded(function, arguments)):
        return None
    text, run = found
    try:
        for got, one in zip(tensors(run()), wanted, strict=True):
            assert (got.shape, got.dtype) == (one.shape, one.dtype)
            np.testing.assert_allclose(got.numpy(), one.numpy(), rtol=1e-4, atol=1e-5)
    except Exception as error:
        return f"{text[text.rindex('to_tensor(x') :]}\n{error!r:.300}"
    return ""


def recipes():
    for name, recipe in operation_recipes.CASES:
        op = CALLS[name]
        if not (op.random or op.uninitialized or name.endswith("_") or name.startswith(("Tensor.", "_legacy"))):
            yield f"{name}({recipe})", operation_recipes.function_named(name), operation_recipes.arguments(recipe)


def expressions():
    for text, _ in calls(EXPRESSIONS + SINGLE_ONLY.lstrip()):
        inputs = lowering_cases.as_tensors(lowering_cases.draw(text, lowering_cases.RECORDED_SIZES, "float32", 0))
        function = eval(f"lambda {', '.join(inputs)}: {text}", lowering_cases.NAMESPACE)
        yield text, function, list(inputs.values())


@pytest.mark.parametrize(("cases", "least"), [(recipes, 400), (expressions, 400)])
def test_a_call_comes_back_as_it_was(cases, least):
    with warnings.catch_warnings(), paddle.no_grad():
        warnings.simplefilter("ignore")
        problems = {text: problem_with(*call) for text, *call in cases() if not UNLIKE_EAGER.search(text)}
    assert {text: problem for text, problem in problems.items() if problem} == {}
    assert list(problems.values()).count("") >= least
