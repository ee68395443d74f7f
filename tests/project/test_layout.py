import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from astjit.cli.settings import tomllib

ROOT = Path(__file__).parents[2]


def test_imports_run_one_way():
    done = subprocess.run([Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def nodes_outside(folder):
    for path in sorted((ROOT / "astjit").rglob("*.py")):
        if not path.is_relative_to(ROOT / "astjit" / folder):
            yield from ((path.relative_to(ROOT).as_posix(), node) for node in ast.walk(ast.parse(path.read_text())))


# Python's own names with an underscore: those of named tuples, syntax trees, enums and `sys`.
PYTHONS = {"_replace", "_make", "_fields", "_asdict", "_value_", "_getframe", "_exit"}
# The private names of other libraries, each with the one file that needs it.
OTHER_LIBRARIES = {
    ("astjit/cli/child.py", "_get_module_details"),  # runpy
    ("astjit/runtime/hooks/managers.py", "_GeneratorContextManager"),  # contextlib
    ("astjit/runtime/hooks/managers.py", "_exit_callbacks"),  # contextlib
    ("astjit/runtime/models/copies.py", "_slotnames"),  # copyreg
    ("astjit/runtime/recording/scalars.py", "_extobj_contextvar"),  # NumPy
    ("astjit/targets/cpu/llvm/jit.py", "_lock"),  # llvmlite
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PYTHONS


def private_uses(nodes):
    """The uses of Paddle's private modules, and of private attributes that the same file does not define."""
    own, used = set(), set()
    for path, node in nodes:
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names):
                for alias in names:
                    dotted = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                    package, *parts = filter(None, dotted)
                    if package == "paddle" and ("base" in parts or any(map(is_private, parts))):
                        used.add((path, ".".join([package, *parts])))
            case ast.Attribute(ast.Name("paddle"), "base"):
                used.add((path, "paddle.base"))
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add((path, name))
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(_, name) if is_private(name):
                used.add((path, name))
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]) if is_private(name):
                used.add((path, name))
    return used - own


def test_only_the_bridge_touches_paddles_private_interfaces():
    assert private_uses(nodes_outside("bridge")) == OTHER_LIBRARIES


@pytest.mark.parametrize(
    "line",
    [
        *("import paddle.base.core", "from paddle import base", "from paddle import _C_ops", "paddle.base.core"),
        *("paddle._C_ops.add", "self.layer._buffers", "getattr(optimizer, '_name', None)"),
    ],
)
def test_a_private_use_is_found(line):
    assert private_uses(("file", node) for node in ast.walk(ast.parse(line)))


def test_a_recorder_is_changed_only_through_methods():
    def is_change(node):
        if isinstance(node, ast.Call):
            return re.search(
                r"\brecorder\.\w+\.[\w.]+\.(add|append|clear|pop|setdefault|update)$", ast.unparse(node.func)
            )
        is_stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        return is_stored and re.match(r"(\w+\.)?recorder\.", ast.unparse(node))

    nodes = nodes_outside("runtime/recording/recorder.py")
    assert [(path, node.lineno) for path, node in nodes if is_change(node)] == []


def test_importing_astjit_loads_no_paddle():
    script = "import sys, astjit, astjit.cli, astjit.transformers; print('paddle' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_wheel_from_the_sdist_holds_astjit_alone_and_runs_elsewhere(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(tmp_path / "site")
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"astjit"}
    sources = (path for path in (ROOT / "astjit").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= set(names)
    version = subprocess.check_output([sys.executable, "-m", "astjit", "--version"], cwd=tmp_path / "site", text=True)
    assert next(tmp_path.glob("*.whl")).name.startswith(f"astjit-{version.split()[-1]}-")


def test_unknown_paddle_is_named_once_and_runs_eagerly():
    script = """
import paddle, astjit
paddle.__version__ = "4.0.0"
del paddle.base.core._has_grad
print([astjit.compile(full_graph=True)(lambda x: x + 1)(n) for n in (1, 2)])
for refused in (astjit.source, astjit.explain, lambda f: astjit.export(f, "model", [(1,)])):
    try:
        print(refused(abs))
    except astjit.AstjitError as error:
        assert "AJ304" in str(error)
"""
    done = subprocess.run([sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), done.stderr.count("does not know Paddle 4.0.0")) == ("[2, 3]", 1)


def test_one_environment_of_tox_has_the_lowest_version_of_each_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    lowest = [re.split("[,;]", each)[0].replace(">=", "==") for each in project["project"]["dependencies"]]
    assert project["tool"]["tox"]["env"]["py310-lowest"]["deps"] == lowest
