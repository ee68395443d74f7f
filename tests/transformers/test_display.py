import ast
import inspect
import re
import sys

import gast
import numpy as np
import paddle
import pytest
from agreement import agree, load, ran_natively
from command_line import astjit as command

import astjit
from astjit.runtime import sources
from astjit.transformers import rewrite, unparse

ASSIGNER = '''\
import numpy as np
import paddle


def assign(scores, boxes, pairs, threshold=0.5):
    """Choose a box for each score.

          Oddly indented, with spaces at the end.\x20\x20
    """
    # One row for each box.
    centres = boxes[:, 0].unsqueeze(1).tile([1, scores.shape[0]]).reshape([-1, scores.shape[0]]).cast("float32").abs()

    cost = -paddle.log(scores + 1e-7) * 3.0 + centres ** 2  # [boxes, scores] 名字
    for index, (low, high) in enumerate(pairs):
        if index not in (3, 4) and low < threshold <= high:
            cost += f"{threshold}".count("0")
    cost = cost + np.random.rand(1).astype("float32")
    return paddle.where(cost > threshold, cost, paddle.zeros_like(cost)).sum(axis=0), {"count": len(boxes)}
'''


def as_compiled(tree):
    """The tree without the `$` of its generated names."""
    return re.sub(r"id='\$", "id='", ast.dump(gast.gast_to_ast(tree)))


@pytest.fixture
def compiled_trees(monkeypatch):
    trees, compile_tree = [], sources.compile_tree
    monkeypatch.setattr(sources, "compile_tree", lambda source, tree: trees.append(tree) or compile_tree(source, tree))
    return trees


def test_the_text_parses_to_the_tree_that_is_compiled(compiled_trees, tmp_path):
    compiled = astjit.compile(load(ASSIGNER)["assign"])
    for _ in range(3):
        compiled(paddle.rand([3]), paddle.rand([2, 4]), [(0.0, 1.0)])
    assert ran_natively(compiled)
    (tree,) = (tree for tree in compiled_trees if tree.name == "assign")
    assert ast.dump(ast.parse(astjit.source(compiled)).body[0]) == as_compiled(tree)

    (tmp_path / "model.py").write_text(ASSIGNER, "utf-8")
    (dumped,) = ast.parse(command("dump", f"{tmp_path / 'model.py'}:assign").stdout).body
    dumped.args.defaults = []  # the enclosing scope evaluates them, so they are not compiled again
    assert ast.dump(dumped) == as_compiled(tree)


@pytest.mark.parametrize("module", [inspect, paddle.nn.layer.transformer], ids=lambda module: module.__name__)
def test_the_text_of_a_real_module_parses_to_its_tree(module):
    text = inspect.getsource(module)
    tree = gast.parse(text)
    for function in [node for node in gast.walk(tree) if isinstance(node, gast.FunctionDef)][:60]:
        if not re.search(r"\b(dir|vars|eval|locals)\(", gast.unparse(function)):
            rewrite(function)
    assert ast.dump(ast.parse(unparse(tree, text.split("\n")))) == as_compiled(tree)


def test_comments_and_blank_lines_stay_by_their_statements():
    text = astjit.source(load(ASSIGNER)["assign"])
    assert re.search(r"\n +# One row for each box.\n +centres = ", text)
    assert re.search(r"\n\n +cost = rt.*  # \[boxes, scores\] 名字\n", text)
    assert text.count("#") == 2 + text.count("# line ")


def test_long_lines_break_only_at_brackets_commas_and_operators():
    lines = astjit.source(load(ASSIGNER)["assign"]).split("\n")
    assert max(map(len, lines)) <= 120 and any(line.endswith("(") for line in lines)
    assert not any(line.endswith(("rt", "rt.")) for line in lines)


def test_a_comment_can_neither_steer_a_terminal_nor_name_an_encoding():
    text = "# coding: gbk\n# \x1b[2J\nx = 1  # \x07"
    assert unparse(gast.parse(text), text.split("\n")) == "# \\x1b[2J\nx = 1  # \\x07"


def test_without_ruff_the_lines_are_only_longer(monkeypatch):
    function = load(ASSIGNER)["assign"]
    formatted = astjit.source(function)
    monkeypatch.setitem(sys.modules, "ruff.__main__", None)
    plain = astjit.source(function)
    assert plain != formatted and ast.dump(ast.parse(plain)) == ast.dump(ast.parse(formatted)) and "# One row" in plain


def test_the_deepest_expression_allowed_is_compiled_and_shown():
    function = load(f"def f(x):\n    return {' + '.join(['x'] * 96)}")["f"]
    compiled = agree(function, (paddle.to_tensor(np.arange(3.0)),))
    assert ran_natively(compiled) and astjit.source(compiled).count("rt(") == 95
