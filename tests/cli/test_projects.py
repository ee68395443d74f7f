"""`astjit check` across objects and files. A line that must draw findings ends in their codes, with ! for an error."""

import os
import re
from pathlib import Path

import pytest
from command_line import astjit, codes, findings, write

from astjit.analysis.inference import project


def lay_out(files):
    Path("pyproject.toml").touch()
    for name, text in files.items():
        write(name, text)
    lines = ((name, *pair) for name in files for pair in enumerate(Path(name).read_text("utf-8").splitlines(), 1))
    return {(name, number, mark) for name, number, line in lines for mark in re.findall(r"AJ\d+!?", line)}


def found(*arguments):
    return {
        (one["path"], one["line"], one["code"] + "!" * (one["severity"] == "error")) for one in findings(*arguments)
    }


COSTS = """
class Distance:
    def __call__(self, x):
        return np.ones([11, 1])

def distance(x, size=11):
    return np.ones([size, 1])

def overlap(x):
    return paddle.ones([11, 1])
"""
MATCHER = """
class Matcher(paddle.nn.Layer):
    def __init__(self, {parameters}):
        super().__init__()
        {stores}

    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return x + {use}  # {mark}
{rest}
"""


def matcher(rest="", parameters="cost", stores="self.cost = cost", use="self.cost(x)", mark="AJ401!"):
    return MATCHER.format(**locals())


FALLS_BACK = {"parameters": "cost=None", "stores": "self.cost = cost or Distance()"}
CHOOSES = {"parameters": "cost=None", "stores": "self.cost = distance if cost is None else cost"}
SUBCLASS = "class Sub(Matcher):\n def __init__(self, {}):\n  super().__init__({})\n"
GIVEN = {
    "an object": matcher("Matcher(Distance())"),
    "a function": matcher("Matcher(cost=distance)"),
    "a lambda": matcher("Matcher(lambda x: np.ones(3))"),
    "a partial": matcher("from functools import partial\nMatcher(partial(distance, size=3))"),
    "a bound method": matcher("Matcher(Distance().__call__)"),
    "a class": matcher("Matcher(Distance)", stores="self.cost = cost()"),
    "an array": matcher("Matcher(np.ones(3))", use="self.cost"),
    "a list": matcher("Matcher([overlap, distance])", use="self.cost[1](x)"),
    "a dict": matcher("Matcher({'a': Distance(), 'b': overlap})", use="self.cost['a'](x)"),
    "in a function that nobody calls": matcher("def main():\n return Matcher(Distance())"),
    "through a factory": matcher("def build(cost): return Matcher(cost)\ndef main(): build(distance)"),
    "a factory's default": matcher("def build(cost=distance): return Matcher(cost)"),
    "through an owner": matcher("class Loss:\n def __init__(self, c): self.m = Matcher(c)\nLoss(Distance())"),
    "through a subclass": matcher(SUBCLASS.format("", "Distance()")),
    "through keywords": matcher(SUBCLASS.format("**options", "**options") + "Sub(cost=distance)"),
    "through a star": matcher(SUBCLASS.format("*parts", "*parts") + "Sub(distance)"),
    "through a method": matcher("    def use(self, c): self.cost = c\nMatcher(distance)", stores="self.use(cost)"),
    "in a dataclass": matcher(
        "import dataclasses\n@dataclasses.dataclass\nclass Parts:\n cost: object\nMatcher(Parts(distance))",
        use="self.cost.cost(x)",
    ),
    "one of two": matcher("Matcher(overlap), Matcher(distance)"),
    "a default": matcher(parameters="cost=Distance()"),
    "a default that is used": matcher("Matcher()", parameters="cost=distance"),
    "a fallback": matcher(**FALLS_BACK),
    "a choice": matcher("Matcher()", **CHOOSES),
    "a tensor's cost": matcher("Matcher(overlap), Distance()", mark=""),
    "a cost that cannot take the call": matcher("Matcher(lambda: print())", mark=""),
    "nothing": matcher(mark=""),
    "an overridden default": matcher("Matcher(overlap)", parameters="cost=distance", mark=""),
    "an overridden fallback": matcher("Matcher(overlap)", **FALLS_BACK, mark=""),
    "an overridden choice": matcher("Matcher(overlap)", **CHOOSES, mark=""),
    "a converted array": matcher("Matcher(np.ones(3))", "cost", "self.cost = paddle.to_tensor(cost)", "self.cost", ""),
}


@pytest.mark.parametrize("way", GIVEN)
def test_what_a_constructor_is_given(way):
    assert lay_out({"model.py": COSTS + GIVEN[way]}) == found("model.py")


REGISTER = "from ppdet.core.workspace import create, register\n"
HEAD = """
@register
class Head(paddle.nn.Layer):
    {declaration}

    def __init__(self, assigner={default}):
        super().__init__()
        self.assigner = {value}

    def forward(self, x):
        return x + self.assigner(x)  # {mark}
"""
ASSIGNER = """
@register
class Assigner:
    __inject__ = ["cost"]

    def __init__(self, cost="Noise"):
        self.cost = cost

    def __call__(self, x):
        return self.cost(x)

@register
class Noise:
    def __call__(self, x):
        return np.random.rand(3)  # {}
"""


def detector(declaration="__inject__ = ['assigner']", default="'Assigner'", value="assigner", mark="AJ202"):
    head = HEAD.format(**locals())
    return {"det/heads/head.py": REGISTER + head, "det/assign.py": REGISTER + ASSIGNER.format(mark and "AJ204")}


PROJECTS = {
    "a constructor in a third file": {
        "shop/__init__.py": "from .costs import *\nfrom .model import Matcher as Pairing",
        "shop/costs.py": COSTS.replace("np.ones([11, 1])", "np.random.rand(11)  # AJ402!"),
        "shop/model.py": matcher(),
        "tools/train.py": "import shop\ndef main():\n    shop.Pairing(shop.Distance())",
    },
    "a chain of helpers under src": {
        "src/shop/util.py": "def report(x):\n    print(x)  # AJ203!\n\ndef unused(x):\n    print(x)",
        "src/shop/steps.py": "from . import util as u\ndef inner(x):\n    u.report(x)",
        "train.py": "def main():\n from shop.steps import inner as step\n astjit.compile(step, full_graph=True)",
    },
    "an array from the caller": {
        "util.py": "def shift(x, by):\n    return x + by  # AJ202",
        "model.py": "from util import *\nclass Net(paddle.nn.Layer):\n def forward(self, x): shift(x, np.eye(2))",
    },
    "a method that a subclass supplies": {
        "base.py": "class Base(paddle.nn.Layer):\n def forward(self, x):\n  return x + self.prior()  # AJ202",
        "model.py": "import base\nclass Net(base.Base):\n def prior(self):\n  return np.random.rand(3)  # AJ204",
    },
    "an injected name": detector(),
    "an injected dict": detector(default="{'name': 'Assigner', 'k': 3}"),
    "from_config": detector(
        "@classmethod\n    def from_config(cls, cfg): return {'assigner': create(cfg['assigner'])}"
    ),
    "create": detector("", "None", "create('Assigner')"),
    "a string that is not injected": detector("", mark=""),
    "a name that is not registered": detector(default="'Missing'", mark=""),
    "a class that injects itself": detector(default="'Head'", mark=""),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_each_file_alone_draws_what_its_project_draws_in_it(name):
    expected = lay_out(PROJECTS[name])
    assert found(".") == expected
    for file in PROJECTS[name]:
        assert {one for one in found(file) if one[0] == file} == {one for one in expected if one[0] == file}


def test_a_helper_draws_nothing_in_its_callers_and_parses_no_other_file(monkeypatch):
    caller = "from util import report\n@astjit.compile\ndef step(x):\n    print(x)\n    report(x)"
    others = {f"other{number}.py": "def report(x): pass\n@astjit.compile\ndef f(x): report(x)" for number in range(3)}
    expected = lay_out({"util.py": "def report(x):\n    print(x)  # AJ203", "model.py": caller, **others})
    write("broken.py", "from util import report\ndef (")
    parsed, read = [], project.read
    monkeypatch.setattr(project, "read", lambda path: parsed.append(os.path.basename(path)) or read(path))
    assert found("util.py") == expected and parsed == ["util.py", "model.py"]


def test_an_excluded_caller_is_no_part_of_the_project():
    caller = "from util import report\nastjit.compile(report)"
    lay_out({"util.py": "def report(x):\n    print(x)", "old/model.py": caller})
    assert codes("util.py") == ["AJ203"]
    Path("pyproject.toml").write_text('[tool.astjit]\nexclude = ["old"]')
    assert codes("util.py") == codes(".") == []


def test_the_file_that_hands_over_the_array_is_told_of_the_crash():
    expected = lay_out({"model.py": matcher(), "train.py": COSTS + "from model import Matcher\nMatcher(distance)"})
    assert found("train.py") == expected


NAMED = """
class Assigner:
    def __init__(self):
        print("made")

    def assign(self, cost):
        print(cost)
        return self.pick(cost.numpy())

    def pick(self, array):
        return np.argmax(array) + np.random.rand()

def decode(x):
    return x.tolist()

class Net(paddle.nn.Layer):
    def forward(self, x):
        return x + np.ones(3)
"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, ["AJ203", "AJ204"]) for name in ("Assigner.assign", "assign", "Assigner", "*.assign")),
        ("decode", ["AJ205"]),
        ("Net", ["AJ202"]),
        ("*", ["AJ203", "AJ204", "AJ205", "AJ202"]),
    ],
)
def test_named_functions(name, expected):
    write("det/assigner.py", NAMED)
    assert codes(f"det/assigner.py:{name}") == expected
    Path("pyproject.toml").write_text(f'[tool.astjit]\nentry-points = ["assigner.py:{name}"]')
    assert codes(".") == codes("det/assigner.py") == list(dict.fromkeys([*expected, "AJ202"]))


def test_a_named_method_gets_the_objects_of_the_project_and_leads_into_its_helpers():
    files = {
        "assigner.py": "class A:\n def __init__(self, c): self.c = c\n def assign(self, x): x + self.c()  # AJ202",
        "costs.py": "def noise():\n return np.random.rand(3)  # AJ204",
        "train.py": "import assigner, costs\nassigner.A(costs.noise)",
    }
    assert lay_out(files) == found("assigner.py:assign")
    Path("pyproject.toml").write_text('[tool.astjit]\nentry-points = ["*.py:*.assign"]')
    assert codes("costs.py") == ["AJ204"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("model.py:decod", "did you mean decode?"),
        ("model.py:*.match", "there is no function *.match"),
        ("model.py:a b", "there is no function a b"),
        ("model.py:", "as FILE:FUNCTION"),
        (".:decode", "as FILE:FUNCTION"),
        ("model.py:forward", "Net.forward, Other.forward"),
        ("missing.py:decode", "cannot be read"),
    ],
)
def test_a_wrong_target(target, words):
    write("model.py", NAMED + "class Other:\n def forward(self): pass")
    done = astjit("check", target)
    assert done.exit_code == 2 and words in done.output


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ('["model.py:*.match"]', "matches nothing: no file that matches model.py has a function *.match"),
        ('["missing.py:decode"]', "matches nothing: there is no such file"),
        ('["model.py"]', "is not FILE:FUNCTION"),
        ('"model.py:decode"', "must be a list of strings"),
    ],
)
def test_a_wrong_entry_point(value, words):
    write("model.py", NAMED)
    Path("pyproject.toml").write_text(f"[tool.astjit]\nentry-points = {value}")
    done = astjit("check", write("other.py", ""))
    assert done.exit_code == 2 and words in done.stderr


def test_the_summary_counts_functions_and_says_how_to_name_some():
    write("model.py", NAMED)
    assert astjit("check", "model.py:assign").stdout.endswith("0 errors, 2 warnings. Analysed 2 functions.\n")
    done = astjit("check", write("plain.py", "def f(x): print(x)"), "--strict")
    assert done.exit_code == 0
    assert all(words in done.stdout for words in ("No function was analysed", "FILE:FUNCTION", "entry-points"))
    done = astjit("check", "plain.py", "--format", "json")
    assert done.stdout == "[]\n" and "No function was analysed" in done.stderr
