"""A generated program is either refused or exported right. `HYPOTHESIS_PROFILE=long` runs many more."""

import tempfile

import paddle
from agreement import load
from hypothesis import event, given, note, settings
from programs import calls, programs

import astjit

few = settings(max_examples=settings().max_examples // 4)  # each is recorded many times, written and loaded


def outcome(function, call):
    paddle.seed(0)
    try:
        result = function(*(paddle.to_tensor(values, "float64") for values in call[:2]))
    except (AssertionError, NameError, IndexError, ValueError):
        return None
    return [leaf.tolist() for leaf in paddle.utils.flatten(result) if isinstance(leaf, paddle.Tensor)]


def check(text, seen, unseen):
    note(text[text.index("def run") :])
    module = load(text + "box = Box()\ndef model(a, b):\n    return run(a, b, 3, box)\n")
    valid = [call for call in seen if outcome(module["model"], call) is not None]
    examples = [tuple(paddle.to_tensor(values, "float64") for values in call[:2]) for call in valid]
    if not examples:
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            astjit.export(module["model"], f"{folder}/model", examples)
        except astjit.ExportError as error:
            event(str(error).splitlines()[0].split(": ", 1)[-1][:60])
            assert "differs from eager" not in str(error)
            return
        event("exported")
        loaded = paddle.jit.load(f"{folder}/model")
        config = paddle.inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
        predictor = paddle.inference.create_predictor(config)
    for call in unseen:
        expected = outcome(module["model"], call)
        assert outcome(loaded, call) == expected
        assert outcome(lambda *inputs: predictor.run(list(inputs)), call) == expected


@few
@given(programs(pure=True), calls(), calls(), calls())
def test_a_pure_program(text, seen, more, unseen):
    check(text, seen + more, unseen)


@few
@given(programs(), calls(), calls(), calls())
def test_any_program(text, seen, more, unseen):
    check(text, seen + more, unseen)
