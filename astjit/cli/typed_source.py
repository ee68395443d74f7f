"""`astjit dump --types`: the user's own text, with what inference concluded at the end of each line."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

import gast

from astjit.analysis.files import SourceFile
from astjit.analysis.inference.lattice import describe
from astjit.analysis.inference.whole_program import Facts
from astjit.cli.comments import logical_lines
from astjit.cli.named_functions import Definition
from astjit.diagnostics.render import printable
from astjit.transformers.display import CODING


def with_types(source: SourceFile, scopes: list[Facts], chosen: list[Definition] | None) -> str:
    """The text of the chosen functions, or of the whole file."""
    conclusions = defaultdict(list)
    for facts in scopes:
        for node, label in _conclusions(facts):
            if hasattr(node, "lineno"):  # the name of `except ... as` has no line
                conclusions[node.lineno].append((node.col_offset, label))
    lines = ["".join(c if c == "\t" else printable(c) for c in line.replace("\f", "")) for line in source.lines]
    for span, _ in logical_lines(source.text):
        if labels := [label for line in span for _, label in sorted(conclusions[line])]:
            lines[span[-1] - 1] = f"{lines[span[-1] - 1].rstrip()}  # {', '.join(dict.fromkeys(labels))}"
    for index, line in enumerate(lines[:2]):  # the output is not in the file's encoding
        lines[index] = "" if CODING.match(line.lstrip()) else line
    if chosen is None:
        return "\n".join(lines).rstrip()
    return "\n\n".join(textwrap.dedent("\n".join(lines[one.node.lineno - 1 : one.node.end_lineno])) for one in chosen)


def _conclusions(facts: Facts) -> Iterator[tuple[gast.AST, str]]:
    for node, type_ in facts.types.items():
        if isinstance(node, gast.Return) and node.value:
            yield node, f"returns {describe(facts.types[node.value])}"
        elif isinstance(node, gast.Name | gast.Attribute) and isinstance(node.ctx, gast.Store | gast.Param):
            yield node, f"{getattr(node, 'id', None) or '.' + node.attr}: {describe(type_)}"
