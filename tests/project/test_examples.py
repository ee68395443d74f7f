"""The training examples run, agree with eager, and write only where they are told to."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from native_backward import counting_native_backwards

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capfd):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capfd.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "arguments"), [("train_classifier.py", ["--plot", "loss.png"]), ("physics_informed.py", [])]
)
def test_the_compiled_loss_follows_eagers(run, tmp_path, name, arguments):
    with counting_native_backwards() as native_runs:
        output = run(name, "--steps", "20", *arguments)
    assert float(re.search(r"difference in loss: (\S+)", output)[1]) < 1e-3
    assert native_runs() >= 17
    assert [path.name for path in tmp_path.iterdir()] == arguments[1:]


def test_workers_end_with_the_same_weights(run, tmp_path):
    output = run("data_parallel.py", "--steps", "20")
    first, second = re.findall(r"loss (\S+) -> (\S+), weights sum to (\S+)", output)
    assert first[2] == second[2]
    assert first[0] != second[0]
    assert float(first[1]) < float(first[0])
    assert not list(tmp_path.iterdir())
