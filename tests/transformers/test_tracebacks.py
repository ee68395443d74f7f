import traceback

import paddle
import pytest
from agreement import load

import astjit

SOURCE = """
class Box:
    def again(self):
        return self

    def fail(self, *args):
        raise ValueError

    __add__ = __getitem__ = __contains__ = __neg__ = __lt__ = fail
    broken = property(fail)

def f(box, x, action):
    action(end="")
    return (
        {}
    )
"""
EXPRESSIONS = [
    "box.again()\n.again(\n).fail(x\n)",
    "box\n.again()\n.fail(*[x])",
    "box.again()\n.missing(x)",
    "box\n.again()\n.broken",
    "x.sum()\n.reshape([5])",
    "x * 2,\nbox\n+ x",
    "x,\nbox.again(\n)[\nx]",
    "x\nnot in box",
    "x,\n-box",
    "x,\nbox\n< x",
]


def places(function, *arguments):
    """The class of the exception, and each of the user's frames in its traceback."""
    with pytest.raises((AttributeError, ValueError)) as caught:
        function(*arguments)
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.startswith("<generated")]
    return caught.type, [(frame.name, frame.lineno, getattr(frame, "colno", None)) for frame in frames]


@pytest.mark.parametrize("action", [dict, print], ids=["while recording", "after the recording was given up"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_error_in_a_region_is_placed_as_python_places_it(expression, action):
    module = load(SOURCE.format(expression))
    arguments = module["Box"](), paddle.ones([2]), action
    compiled = astjit.compile(module["f"])
    assert "region_0.record" in astjit.source(compiled)
    assert places(compiled, *arguments) == places(module["f"], *arguments)
