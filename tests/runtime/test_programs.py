"""Generated programs match eager over several calls. `HYPOTHESIS_PROFILE=long` runs many more."""

import paddle
import pytest
from agreement import load, variants
from harness import difference, outcome, snapshot
from hypothesis import given, note
from programs import calls, programs

import astjit


def history(text, arguments, jit):
    module = load(text)
    run, box, seen = jit(module["run"]), module["Box"](), []
    paddle.seed(0)
    for first, second, n, is_aliased in arguments * 4:
        a = paddle.to_tensor(first, "float64")
        b = a if is_aliased else paddle.to_tensor(second, "float64")
        result = outcome(run, a, b, n, box)
        identities = [[x is y for y in (a, b, *result[:3])] for x in result[:3]] if isinstance(result, tuple) else None
        seen.append(snapshot([result, identities, a, b, vars(box), module["G"], paddle.is_grad_enabled()]))
        box.log.clear()
    return ("calls", seen), run


def check(text, arguments, **options):
    note(text[text.index("def run") :])
    want, _ = history(text, arguments, lambda function: function)
    got, compiled = history(text, arguments, astjit.compile(**options))
    assert difference(want, got) is None
    return compiled


@pytest.mark.filterwarnings("ignore:AJ301")
@given(programs(), calls())
def test_any_program(text, arguments):
    check(text, arguments)


@pytest.mark.filterwarnings("ignore:AJ301")
@given(programs(), calls(changing_shapes=True))
def test_any_program_with_changing_shapes(text, arguments):
    check(text, arguments)


@given(programs(pure=True), calls(changing_shapes=True))
def test_a_pure_program_needs_no_fallback(text, arguments):
    assert variants(check(text, arguments, full_graph=True))
