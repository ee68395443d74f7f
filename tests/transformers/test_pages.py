import ast
import re
from pathlib import Path

import pytest
from pass_examples import transformed

from astjit.transformers import PASSES

PAGES = Path(__file__).parents[2] / "transformers"


@pytest.mark.parametrize("transformer", PASSES, ids=lambda transformer: transformer.name)
def test_page_shows_the_real_output(transformer):
    before, after = re.findall(r"```python\n(.*?)```", (PAGES / f"{transformer.name}.md").read_text(), re.DOTALL)
    eager_lines = [number for number, line in enumerate(before.splitlines(), 1) if "print(" in line]
    assert ast.dump(transformed(transformer, before, eager_lines)) == ast.dump(ast.parse(after).body[0])
    assert ast.dump(ast.parse(before)) != ast.dump(ast.parse(after))


def test_index_lists_the_passes_in_order():
    listed = re.findall(r"\[(\w+)\]\(\1\.md\)", (PAGES / "README.md").read_text())
    assert listed == [transformer.name for transformer in PASSES]
    assert {page.stem for page in PAGES.iterdir()} == {*listed, "README"}
