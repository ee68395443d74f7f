"""Read a page of horizontal text with PP-OCR's published models, which come without their source.

    python examples/read_page.py MODELS page.png --characters ppocr_keys_v1.txt

MODELS holds a folder with "det" in its name and one with "rec", each with an `inference.pdmodel` or `inference.json`.
The list of characters is the one that the recogniser was trained with.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import paddle
from PIL import Image

import astjit

LINE_HEIGHT = 48  # what the recogniser takes
SMALLEST_BOX = 4


def as_batch(image, width, height):
    pixels = np.asarray(image.resize((width, height)), "float32")[..., ::-1]  # the models take blue first
    return paddle.to_tensor(pixels.transpose(2, 0, 1)[None] / 127.5 - 1)


def runs(flags):
    """The start and the end of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def find_lines(detector, page):
    """The box of each piece of text, from the top. The detector marks only the core of a line, so boxes are widened."""
    width, height = (max(round(size / 32), 1) * 32 for size in page.size)
    is_text = detector(as_batch(page, width, height)).numpy()[0, 0] > 0.3
    for top, bottom in runs(is_text.any(1)):
        for left, right in runs(is_text[top:bottom].any(0)):
            if min(bottom - top, right - left) >= SMALLEST_BOX:
                box = np.array([left, top, right, bottom]) + np.array([-1, -1, 1, 1]) * 0.7 * (bottom - top)
                yield tuple((box / [width, height, width, height]).clip(0, 1) * (page.size * 2))


def read_line(recogniser, characters, line):
    """Greedy CTC decoding: the likeliest class at each step, less repeats and blanks."""
    width = max(round(LINE_HEIGHT * line.width / line.height), LINE_HEIGHT)
    classes = recogniser(as_batch(line, width, LINE_HEIGHT)).numpy()[0].argmax(1)
    return "".join(characters[each] for each, _ in itertools.groupby(classes))


def load(models, kind):
    folders = sorted(path for path in models.iterdir() if path.is_dir() and kind in path.name)
    if not folders:
        raise FileNotFoundError(f"{models} holds no folder with {kind!r} in its name")
    return astjit.compile(astjit.load(folders[0]), freeze=True, dynamic={"x": [2, 3] if kind == "det" else [3]})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, metavar="MODELS")
    parser.add_argument("page", type=Path)
    parser.add_argument("--characters", type=Path, required=True, metavar="FILE", help="one on a line")
    options = parser.parse_args()
    try:
        page = Image.open(options.page).convert("RGB")
        characters = ["", *options.characters.read_text("utf-8").rstrip("\n").split("\n"), " "]
        detector, recogniser = load(options.models, "det"), load(options.models, "rec")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        lines = [read_line(recogniser, characters, page.crop(box)) for box in find_lines(detector, page)]
        seconds.append(time.perf_counter() - start)
    print(*lines, sep="\n")
    print(f"\n{len(lines)} lines in {seconds[1]:.2f} s; the first reading, which compiles, took {seconds[0]:.1f} s")


if __name__ == "__main__":
    main()
