"""Running one pass alone on a snippet, for the passes' docstrings and pages."""

import ast

import gast
import numpy as np

from astjit.analysis.forecast import numpy_calls
from astjit.transformers import rewrite, unparse
from astjit.transformers.partition import Partition


def transformed(transformer, text, eager_lines=()):
    """The function in `text` after that one pass and those that it needs, as it would be inside a region."""
    function = gast.parse(text).body[0]
    inline = transformer is not Partition
    calls = numpy_calls(function, {"np": np})
    rewrite(
        function, eager_lines=eager_lines, numpy_calls=calls, inline=inline, passes=[*transformer.needs, transformer]
    )
    return ast.parse(unparse(function)).body[0]


def show(transformer, body, eager_lines=()):
    """Print the statements of a function of `x`."""
    text = "def f(x):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    function = transformed(transformer, text, [line + 1 for line in eager_lines])
    print(unparse(gast.ast_to_gast(ast.Module(function.body, []))))
