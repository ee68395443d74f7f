"""The example that reads a page, on stand-ins for the models: text is whatever has a colour, which is its letter."""

import runpy
import sys
from pathlib import Path

import paddle
from PIL import Image, ImageDraw
from saved_models import save

EXAMPLE = Path(__file__).parents[2] / "examples" / "read_page.py"


def detector(x):
    return (x.min(1, keepdim=True) < 0).astype("float32")


def recogniser(x):
    colours = x[:, :, 24].transpose([0, 2, 1])
    return paddle.concat([colours.min(2, keepdim=True) + 1.5, colours], 2)


def test_it_reads_the_lines_in_order(tmp_path, monkeypatch, capsys):
    save(detector, tmp_path / "v4_det" / "inference", [None, 3, None, None])
    save(recogniser, tmp_path / "v4_rec" / "inference", [None, 3, 48, None])
    (tmp_path / "keys.txt").write_text("b\ng\nr\n")
    page = Image.new("RGB", (192, 96), "white")
    for left, top, colour in [(20, 20, "red"), (50, 20, "blue"), (20, 60, "lime")]:
        ImageDraw.Draw(page).rectangle([left, top, left + 30, top + 10], colour)
    page.save(tmp_path / "page.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["read_page.py", ".", "page.png", "--characters", "keys.txt"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.startswith("rb\ng\n\n2 lines in ")
