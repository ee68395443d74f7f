"""The benchmarks' tables say who is faster, and hide no row that astjit loses."""

import json
import runpy
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_full_size_models_are_compared_with_their_fastest_peer(tmp_path, monkeypatch, capsys):
    start = {"warm-up": 2.0, "memory": 1.25}
    entries = {
        "wins": {"ms": {"astjit": 10, "eager": 5, "openvino": 30, "torch": 20, "openvino-bf16": 1}, **start},
        "loses": {"ms": {"astjit": 10, "openvino": 5}, **start},
        "broken": {"failure": "the process died"},
    }
    monkeypatch.chdir(tmp_path)
    Path("run.json").write_text(json.dumps({"entries": entries}))
    monkeypatch.setattr(sys, "argv", ["report.py", "run.json=int8", "--against=eager,openvino,torch", "--chart=c.svg"])
    runpy.run_path(str(BENCHMARKS / "real" / "report.py"), run_name="__main__")
    heads, _, *rows = capsys.readouterr().out.splitlines()
    assert heads.startswith("| model | astjit, ms | eager Paddle, ms | OpenVINO, ms | torch, ms | astjit's speed-up")
    assert rows == [
        "| wins, int8 | 10.0 | 5.0 | 30.0 | 20.0 | 2.00x | 2.0 | 1.25x |",
        "| loses, int8 | 10.0 | - | 5.0 | - | 0.50x | 2.0 | 1.25x |",
        "| broken, int8 | - | - | - | - | failed | - | - |",
        "| **geomean** |  |  |  |  | **1.00x** |  |  |",
    ]
    assert "0.50x vs OpenVINO" in Path("c.svg").read_text("utf-8")


def test_small_workloads_have_a_median_beside_their_geomean():
    ours = {"us_per_call": 1, "warm_up_seconds": 1}
    rows = {str(us): {"subject": ours, "eager": {"us_per_call": us}} for us in (0.5, 2, 1000)}
    lines = runpy.run_path(str(BENCHMARKS / "report.py"))["table"](rows).splitlines()
    assert "| astjit's speed-up over eager |" in lines[0]
    assert [line.split("|")[4].strip() for line in lines[-3:]] == ["10.00x", "2.00x", "0.50x"]
