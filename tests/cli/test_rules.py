import runpy
from pathlib import Path

import paddle
import pytest
from command_line import astjit, codes, write

from astjit import FallbackWarning
from astjit.diagnostics.rules import RULES
from astjit.runtime import events
from astjit.runtime.recording import recorder


@pytest.mark.parametrize("rule", [rule for rule in RULES.values() if rule.failing], ids=lambda rule: rule.code)
def test_check_reports_the_snippet_and_not_its_rewrite(rule):
    assert codes(write("failing.py", rule.failing)) == [rule.code] * rule.static
    assert codes(write("rewrite.py", rule.rewrite)) == []


def test_the_page_is_what_the_command_prints():
    assert (Path(__file__).parents[2] / "docs/rules.md").read_text("utf-8") == astjit("rule", "--all").stdout


def test_one_rule_and_an_unknown_one():
    assert RULES["AJ202"].rewrite in astjit("rule", "aj202").stdout
    assert astjit("rule", "AJ999").exit_code == 2


def reported_by_a_run(path):
    step, found = runpy.run_path(str(Path(path).absolute()))["step"], set()
    with events.listen(lambda event: found.add(event.diagnostic.code if event.diagnostic else event.topic)):
        for _ in range(3):
            step(paddle.rand([3]))
    return found


@pytest.mark.parametrize("code", [code for code, rule in RULES.items() if rule.failing and code[2] in "12"])
def test_a_run_reports_the_snippet_and_compiles_its_rewrite(code, monkeypatch):
    at_run_time = "AJ202" if code == "AJ210" else code  # a run takes one path, and finds the array there
    assert at_run_time in reported_by_a_run(write("failing.py", RULES[code].failing))
    monkeypatch.setenv("ASTJIT_VERIFY", "1")  # which compiles a region however small
    assert reported_by_a_run(write("rewrite.py", RULES[code].rewrite)) - {"recompiles"} == {"variants", "graphs"}


@pytest.mark.parametrize("code", ["AJ301", "AJ302", "AJ303"])
def test_a_limit_stops_the_snippet_and_not_its_rewrite(code, monkeypatch):
    def run(name, snippet):
        step = runpy.run_path(str(Path(write(name, snippet)).absolute()))["step"]
        for _ in range(70):
            step(paddle.ones([3]))

    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 1000)
    monkeypatch.setenv("ASTJIT_VERIFY", "1")
    with pytest.raises(FallbackWarning, match=code):
        run("failing.py", RULES[code].failing)
    run("rewrite.py", RULES[code].rewrite)
