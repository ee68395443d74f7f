"""The commands, comments and settings that the manual shows are accepted."""

import re
import shlex
from pathlib import Path

import pytest
from command_line import astjit, codes, write

PAGE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
MODEL = """
class Net(paddle.nn.Layer):
    def forward(self, x):
        noise = np.random.rand(3)
        return x + noise
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("line", "".join(blocks("console")[:2]).splitlines())
def test_a_command_runs(line):
    write("model.py", MODEL)
    done = astjit(*shlex.split(line, comments=True)[2:])
    assert done.exit_code == 0 and done.stdout


def test_the_types_are_as_shown():
    assert astjit("dump", write("model.py", MODEL) + ":forward", "--types").stdout == blocks("text")[0]


def test_the_settings_and_a_baseline():
    Path("pyproject.toml").write_text(blocks("toml")[0])
    write("model.py", MODEL)
    assert astjit("check", ".", "--write-baseline").exit_code == 0
    assert codes(".", write("third_party/model.py", MODEL)) == []
    assert codes(write("new.py", MODEL)) == ["AJ204", "AJ202"]
