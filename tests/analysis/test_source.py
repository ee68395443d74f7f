"""Finding a function's source, wherever it stands in its file."""

import runpy

import pytest

from astjit.analysis.source import find_source

MODULES = {
    "between decorators": "@id\ndef a(): pass\n@(lambda f: f)\n@(lambda f: f)\ndef f(): return 1\n@id\nclass B: pass\n",
    "with an import further down": "def a(): pass\nimport math\ndef f(): return math.sqrt(1)\n",
    "holding text at the margin": 'def f():\n    return len("""\ndef g(): pass\n""")\n',
    "after text at the margin": '"""\nclass Example: pass\n"""\ndef f(): return 1\n',
    "in a block": "def a(): pass\nif a:\n    def f(): return 1\n",
    "a lambda before any definition": "f = lambda: 1\ndef a(): pass\n",
    "a method": "def a(): pass\nclass A:\n    def m(self): return self.__hidden, super()\nf = A.m\n",
}


@pytest.mark.parametrize("text", MODULES.values(), ids=MODULES)
def test_source_is_found_at_its_own_line(text, tmp_path):
    (tmp_path / "module.py").write_text(text)
    code = runpy.run_path(str(tmp_path / "module.py"))["f"].__code__
    source = find_source(code)
    assert (source.definition.name, source.definition.lineno) == (code.co_name, code.co_firstlineno)


def test_an_edited_file_is_no_source(tmp_path):
    path = tmp_path / "module.py"
    path.write_text("def f(x):\n    return x + 1\n")
    code = runpy.run_path(str(path))["f"].__code__
    path.write_text("def f(x):\n    return x + 22\n")
    assert find_source(code) is None
