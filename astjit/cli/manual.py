"""`astjit rule`: the rules as Markdown, which is also the page docs/rules.md."""

import textwrap

from astjit.diagnostics.rules import PRELUDE, RULES, Rule


def index() -> str:
    return "\n".join(f"{rule.code}  {rule.title}" for rule in RULES.values())


def page(rule: Rule) -> str:
    parts = [f"## {rule.code}: {rule.title}", textwrap.fill(rule.reason, 100)]
    if rule.failing:
        parts.append(f"```python\n{rule.failing}```")
    parts.append(textwrap.fill(f"Help: {rule.advice}.", 100))
    if rule.rewrite:
        parts.append(f"```python\n{rule.rewrite}```")
    if not rule.static:
        parts.append("Only a run shows this one; `astjit check` does not report it.")
    return "\n\n".join(parts)


def all_pages() -> str:
    introduction = (
        "# Rules\n\n"
        "Static findings and run-time fallbacks share these codes, and a code keeps its meaning.\n"
        "`astjit rule CODE` prints one section, and `astjit rule --all` this page. Each snippet follows\n\n"
        f"```python\n{PRELUDE.rstrip()}\n```"
    )
    return "\n\n".join([introduction, *map(page, RULES.values())])
