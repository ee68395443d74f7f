from pathlib import Path

import pytest
from command_line import astjit, codes, write

from astjit.diagnostics.rules import RULES


@pytest.mark.parametrize("rule", [rule for rule in RULES.values() if rule.failing], ids=lambda rule: rule.code)
def test_check_reports_the_snippet_and_not_its_rewrite(rule):
    assert codes(write("failing.py", rule.failing)) == [rule.code] * rule.static
    assert codes(write("rewrite.py", rule.rewrite)) == []


def test_the_page_is_what_the_command_prints():
    assert (Path(__file__).parents[2] / "docs/rules.md").read_text("utf-8") == astjit("rule", "--all").stdout


def test_one_rule_and_an_unknown_one():
    assert RULES["AJ202"].rewrite in astjit("rule", "aj202").stdout
    assert astjit("rule", "AJ999").exit_code == 2
