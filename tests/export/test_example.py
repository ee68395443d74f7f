"""The example of docs/export.md, through both runtimes."""

import runpy
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "export_decoder.py")


@pytest.mark.parametrize(
    ("runtime", "needs"), [("Paddle Inference", []), ("ONNX Runtime", ["paddle2onnx", "onnxruntime"])]
)
def test_the_runtime_decodes_as_eager_does(runtime, needs, capsys):
    for module in needs:
        pytest.importorskip(module)
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert f"{runtime} gives the same tokens" in capsys.readouterr().out
