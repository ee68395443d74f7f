import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_imports_run_one_way():
    done = subprocess.run([Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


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
    assert "0.1.0" in version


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
