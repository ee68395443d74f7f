import json
from pathlib import Path

import pytest
from command_line import astjit, codes, findings

from astjit.diagnostics.rules import PRELUDE

SHIFT = "@paddle.jit.to_static(full_graph=True)\ndef shift(x):\n    return x + 权重\n"
WEIGHTS = "权重 = np.ones(3)"


def document(*cells, form=lambda text: text.splitlines(keepends=True), **fields):
    listed = [{"cell_type": "markdown", "source": ["# 训练 (\n"]}]
    listed += [{"cell_type": "code", "outputs": [], "source": form(cell)} for cell in cells]
    return {"cells": listed, "metadata": {}, "nbformat": 4, "nbformat_minor": 5} | fields


def notebook(*cells, name="train.ipynb", **fields):
    Path(name).write_text(json.dumps(document(*cells, **fields), ensure_ascii=False), "utf-8")
    return name


def places(*arguments):
    return [(one["code"], one.get("cell"), one["line"], one["column"]) for one in findings(*arguments)]


def test_every_format_names_the_cell():
    name = notebook(PRELUDE, WEIGHTS, "", SHIFT)
    assert places(".") == places(f"{name}:shift") == [("AJ401", 5, 3, 12)]
    assert astjit("check", name).stdout.splitlines()[1:3] == [
        " --> train.ipynb:cell 5:3:12 in shift",
        "3 |     return x + 权重",
    ]
    for output_format in ("github", "sarif"):
        assert "cell 5, line 3: " in astjit("check", name, "--format", output_format).stdout
    dumped = astjit("dump", name).stdout
    assert "# cell 5, line 3: AJ202" in dumped and "region_0" not in dumped.partition("def shift")[0]


CELLS = [
    "!pip list\n%matplotlib inline",
    "!echo don't (",
    "!pip install \\\n   paddle",
    "files = !ls\na, b = %sx ls\nd['k'] = !ls",
    "np.ones?\n??np.ones\nnp.*load*?\n# why?",
    "for name in 'ab':\n    !echo {name}\nelse:\n    %pwd",
    "%%bash\nls -l (\n",
    "\n%%writefile other.py\n权重 = 1",
    "%%time",
    "pip install paddle",
    "ls -l",
    "await fetch()\nasync with lock:\n    pass",
    "from __future__ import annotations",
    "rest = (7\n% 2\n!= 1)\ntext = '''\n!ls\n%pwd'''\nprint(end='!')",
    "  a = 1\n  b = 2",
    "%timeit -n 1 f()\n%time for i in 'ab': pass",
]


@pytest.mark.parametrize("cell", CELLS)
def test_what_ipython_runs(cell):
    name = notebook(PRELUDE, WEIGHTS, cell, SHIFT)
    assert places(name) == [("AJ401", 5, 3, 12)]
    assert astjit("dump", name).exit_code == astjit("dump", name, "--types").exit_code == 0


@pytest.mark.parametrize("form", ["%%time\n{}", "%%capture out\n%%time\n{}", "%time {}", "!ls \\\n -l\n{}"])
def test_code_under_a_magic_counts(form):
    assert codes(notebook(PRELUDE, form.format(WEIGHTS), SHIFT)) == ["AJ401"]


SAVED = {
    "strings": lambda cells: json.dumps(document(*cells, form=str)).encode(),
    "crlf in cells": lambda cells: json.dumps(document(*(cell.replace("\n", "\r\n") for cell in cells))).encode(),
    "crlf": lambda cells: json.dumps(document(*cells), indent=1).replace("\n", "\r\n").encode(),
    "bom": lambda cells: json.dumps(document(*cells), ensure_ascii=False).encode("utf-8-sig"),
    "large outputs": lambda cells: json.dumps(document(*cells, metadata={"image": "a" * (9 << 20)})).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_notebooks_as_people_save_them(way):
    Path("train.ipynb").write_bytes(SAVED[way]([PRELUDE, f"!ls\n{WEIGHTS}", SHIFT]))
    assert places("train.ipynb") == [("AJ401", 4, 3, 12)]


def test_comments_baselines_and_helpers():
    Path("util.py").write_text("def report(x):\n    print(x)\n")
    name = notebook(PRELUDE + "from util import report", "astjit.compile(report)", WEIGHTS, SHIFT)
    assert codes("util.py") == ["AJ203"]
    astjit("check", ".", "--baseline", "accepted.json", "--write-baseline")
    notebook(PRELUDE + "from util import report", "1", "astjit.compile(report)", WEIGHTS, SHIFT)
    assert codes(".", "--baseline", "accepted.json") == []
    notebook(PRELUDE, f"{WEIGHTS}  # astjit: ignore", f"{SHIFT[:-1]}  # astjit: ignore")
    assert codes(name) == [] and "train.ipynb:cell 3:1:" in astjit("check", name).stdout


def test_a_syntax_error_names_its_cell():
    name = notebook(PRELUDE, "!ls\ns = '名字' + (1", "2)")
    assert places(name) == [("AJ002", 3, 2, 12)] and "2 | s = '名字' + (1" in astjit("check", name).stdout
    assert "cell 3:2" in astjit("dump", name).stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("<<<<<<< HEAD\n{}", "not valid JSON"),
        ("[]", "no `nbformat`"),
        ('{"nbformat": 3, "worksheets": []}', "`nbformat` is 3, not 4"),
        ('{"nbformat": 4}', "no list of `cells`"),
        ('{"nbformat": 4, "cells": [1]}', "cell 1 has no `cell_type`"),
        ('{"nbformat": 4, "cells": [{"cell_type": "code", "source": [1]}]}', "`source` of cell 1"),
        ('{"nbformat": 4, "cells": [{"cell_type": "code", "source": "\\u0000"}]}', "null bytes"),
        ('{"nbformat": 4, "cells": [{"cell_type": "code", "source": "\\ud800"}]}', "surrogates"),
    ],
)
def test_a_malformed_notebook(text, words):
    Path("bad.ipynb").write_text(text)
    for command in ("check", "dump"):
        done = astjit(command, "bad.ipynb")
        assert done.exit_code == 2 and words in done.output and "bad.ipynb" in done.output


def test_another_language_is_refused_by_name_and_skipped_in_a_folder():
    name = notebook("x <- 1 %in% y", metadata={"kernelspec": {"language": "R"}})
    assert astjit("check", ".").exit_code == 0
    done = astjit("check", name)
    assert done.exit_code == 2 and "its language is 'R'" in done.stdout


@pytest.mark.parametrize("name", ["config.json", "notes", "model.yaml"])
def test_another_kind_of_file_is_refused_though_it_parses(name):
    Path(name).write_text('{"a": 1}')
    for command in ("check", "dump"):
        done, may_be_a_model = astjit(command, name), command == "dump" and name.endswith(".json")
        cause = ": this is no model" if may_be_a_model else " is neither a Python file nor a notebook"
        assert done.exit_code == 2 and name + cause in done.output


def test_a_script_is_known_by_its_first_line():
    Path("train").write_text(f"#!/usr/bin/env python3\n{PRELUDE}{WEIGHTS}\n{SHIFT}", "utf-8")
    assert codes("train") == ["AJ401"]
