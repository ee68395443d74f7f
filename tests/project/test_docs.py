"""The manual's Python snippets run, and its links lead somewhere."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from agreement import assert_same, load, variants

import astjit
from astjit.runtime.api import compiled_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The snippets of these pages have tests of their own.
RUN_ELSEWHERE = {"rules.md"}


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, state):
        return paddle.tanh(self.linear(state))


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, images = Net(), paddle.ones([2, 4])
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    given = {"model": model, "optimizer": optimizer, "images": images, "state": images, "other_state": images * 2}
    is_runnable = lambda snippet: "onnx" not in snippet or importlib.util.find_spec("paddle2onnx")  # noqa: E731
    text = "\n".join(filter(is_runnable, snippets(page)))
    assert load(text, astjit=astjit, np=np, F=paddle.nn.functional, **given).keys() > given.keys()


def test_each_rewrite_of_a_limit_compiles():
    prelude, *pairs = snippets(ROOT / "docs" / "limits.md")
    for index, snippet in enumerate(pairs):
        module = load(prelude + snippet)
        function = next(thing for thing in module.values() if compiled_of(thing))
        arguments = (module["x"], 1)[: function.__wrapped__.__code__.co_argcount]
        results = [function(*arguments) for _ in range(3)]
        if "rand" not in snippet:
            assert_same(function.__wrapped__(*arguments), results[-1])
        assert index % 2 == 0 or variants(function)[0].executable


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("transformers/*.md"), *ROOT.glob("benchmarks/*.md")],
    ids=lambda p: p.name,
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_modules_that_are_named_exist(page):
    paths = re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text(encoding="utf-8"))
    modules = [
        path.as_posix()
        for folder in ("astjit", "tests", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert [path for path in paths if not any(module.endswith(f"/{path}") for module in modules)] == []
