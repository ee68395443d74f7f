"""The table in docs/numpy.md is the code's. Run this file to rewrite it."""

import re
from pathlib import Path

from astjit.bridge.paddle_api import callable_named
from astjit.ops import CALLS

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"
LOWERED = sorted(name for name, op in CALLS.items() if op.on_arrays)
NUMPY_CALLS = sorted(name for name in CALLS if name.startswith(("numpy.", "ndarray.")))


def current_page():
    groups = {
        "Lowered operators": [name.removeprefix("operator.") for name in LOWERED if name.startswith("operator.")],
        "Lowered writes": [name.removeprefix("changed.") for name in LOWERED if name.startswith("changed.")],
        "Lowered conversions": [name for name in LOWERED if name.startswith(("paddle.", "Tensor."))],
        "Lowered functions and methods": [name for name in NUMPY_CALLS if name in LOWERED],
        "Through NumPy": [name for name in NUMPY_CALLS if name not in LOWERED],
    }
    lines = ["| Kind | Count | Names |", "|---|--:|---|"]
    for kind, names in groups.items():
        lines.append(f"| {kind} | {len(names)} | {', '.join(f'`{name}`' for name in names).replace('numpy.', '')} |")
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end)", "\n".join(["", *lines, "", ""]), PAGE.read_text())


def test_the_page_is_current():
    assert PAGE.read_text() == current_page()


def test_every_definition_names_something_in_numpy():
    assert [name for name in NUMPY_CALLS if callable_named(name) is None] == ["ndarray.T", "ndarray.mT"]


if __name__ == "__main__":
    PAGE.write_text(current_page())
