import pytest
from command_line import astjit, write

from astjit.transformers import PASSES

MODEL = """
class Net(paddle.nn.Layer):
    @astjit.compile
    def forward(self, x: paddle.Tensor, scale=1 + 1):
        noise = np.random.rand(3)
        return (x * scale +
                noise)

def counter():
    count = 0
    def forward(x):
        nonlocal count
        count += 1
        return x
    return forward

async def fetch():
    return 1
"""


@pytest.mark.parametrize("target", ["", ":Net", ":Net.forward", ":counter.forward", ":fetch"])
@pytest.mark.parametrize("options", [[], ["--types"], ["--after", PASSES[1].name]])
def test_output_is_python(target, options):
    done = astjit("dump", write("model.py", MODEL) + target, *options)
    assert done.exit_code == 0 and "def " in done.stdout
    if (target, options) != (":counter.forward", ["--types"]):  # a bare excerpt, whose `nonlocal` has no owner
        compile(done.stdout, "", "exec")


def test_eager_statements_are_explained_and_the_signature_is_kept():
    lines = astjit("dump", write("model.py", MODEL) + ":Net.forward").stdout.splitlines()
    assert lines[:2] == ["@astjit.compile", "def forward(self, x: paddle.Tensor, scale=1 + 1):"]
    assert lines[2].startswith("    # line 9: AJ204") and lines[3].startswith("    noise = ")
    assert lines[4].startswith("    # line 10: AJ202") and lines[5] == "    return x * scale + noise"


def test_after_and_diff():
    target = write("model.py", "def f(x):\n    return x + 1") + ":f"
    assert "x + 1" in astjit("dump", target, "--after", PASSES[0].name).stdout
    diff = astjit("dump", target, "--diff").stdout
    assert "\n-    return x + 1\n" in diff and "rt(x) + 1" in diff


def test_types():
    text = astjit("dump", write("model.py", MODEL), "--types").stdout
    assert "np.random.rand(3)  # noise: ndarray[1d]" in text and "noise)  # returns Tensor" in text


@pytest.mark.parametrize("options", [[], ["--types"]])
def test_a_handler_that_rebinds_a_live_name(options):
    source = """
    def f(x, error):
        try:
            x = x + 1
        except ValueError as error:
            x = x * 2
        print(x)
        return error
    """
    done = astjit("dump", write("model.py", source), *options)
    assert done.exit_code == 0 and ("# x: Tensor" if options else "region_0.replay(") in done.stdout


def test_list_passes():
    assert [line.split()[0] for line in astjit("dump", "--list-passes").stdout.splitlines()] == [p.name for p in PASSES]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py"),
        (["."], "not a regular file"),
        (["model.py:conter"], "did you mean counter?"),
        (["model.py:forward"], "Net.forward, counter.forward"),
        (["model.py:"], "as FILE:FUNCTION"),
        (["model.py", "--after", "x"], "no pass"),
        ([], "needs FILE"),
    ],
)
def test_mistakes_get_one_line(arguments, words):
    write("model.py", MODEL)
    done = astjit("dump", *arguments)
    assert done.exit_code == 2 and words in done.stderr and done.stderr.count("\n") == 1
