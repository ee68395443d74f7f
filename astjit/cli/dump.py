"""`astjit dump`: a file or one function as the passes leave it, or with what inference concluded; or a model."""

import difflib
import os
from collections import ChainMap
from collections.abc import Iterator

import gast

import astjit
from astjit.analysis.entries import functions, infer_converted
from astjit.analysis.files import SourceFile
from astjit.analysis.hostwork import HostWork, calls_into_numpy, host_work
from astjit.analysis.inference.project import Project
from astjit.analysis.inference.whole_program import Facts
from astjit.analysis.scopes import scope_of
from astjit.cli.named_functions import Definition, definitions_in, named, no_such_function, split
from astjit.cli.terminal import UsageError
from astjit.cli.typed_source import with_types
from astjit.diagnostics.render import printable
from astjit.loading import SUFFIXES, WEIGHTS_SUFFIX
from astjit.transformers import PASSES, Unconvertible, rewrite, unparse
from astjit.transformers.rewriting import Passes


def list_passes() -> str:
    width = max(len(transformer.name) for transformer in PASSES)
    summaries = (" ".join((transformer.__doc__ or "").split("\n\n")[0].split()) for transformer in PASSES)
    return "\n".join(f"{transformer.name:{width}}  {summary}" for transformer, summary in zip(PASSES, summaries))


def dump(target: str, after: str | None, diff: bool, types: bool) -> str:
    """The text that `astjit dump` prints for FILE[:FUNCTION]. Raises Unreadable and UsageError."""
    names = [transformer.name for transformer in PASSES]
    if after is not None and after not in names:
        raise UsageError(f"there is no pass {after!r}; the passes are {', '.join(names)}")
    if types and (diff or after):
        raise UsageError("--types shows the source before any pass, so it takes neither --diff nor --after")
    if _is_model(target):
        if after or diff or types:
            raise UsageError("a model is shown as the Python that `astjit.load` writes, which takes no option")
        return _model_source(target)
    passes = PASSES[: names.index(after) + 1] if after else PASSES
    path, wanted = split(target)
    project = Project(presumes=True)
    module = project.load(path)
    source = project.sources[module.path]
    facts = {one.node: one for one in _inferred(module)}
    chosen = _chosen(list(definitions_in(source.tree)), wanted, path)
    if types:
        return with_types(source, [module, *facts.values()], chosen if wanted else None)

    tree = gast.Module([_standing_alone(one) for one in chosen], []) if wanted else source.tree
    before = unparse(tree, source.lines) if diff else ""
    work = [host_work(facts[one.node]) if one.node in facts else [] for one in chosen]  # before any tree is changed
    notes = [_rewrite(one, facts.get(one.node), found, passes, source) for one, found in zip(chosen, work)]
    rewritten = unparse(tree, source.lines, ChainMap(*notes))
    if not diff:
        return rewritten
    labels = printable(target), printable(f"{target} after {after or 'all passes'}")
    return "\n".join(difflib.unified_diff(before.split("\n"), rewritten.split("\n"), *labels, lineterm=""))


def _is_model(target: str) -> bool:
    """Whether it is a file of an exported model, their stem, or a folder with one."""
    if os.path.isdir(target):
        return any(name.endswith((WEIGHTS_SUFFIX, ".pdmodel")) for name in os.listdir(target))
    is_stem = not os.path.exists(target) and any(os.path.isfile(target + suffix) for suffix in SUFFIXES)
    return is_stem or target.endswith((*SUFFIXES, WEIGHTS_SUFFIX))


def _model_source(target: str) -> str:
    try:
        return astjit.source(astjit.load(target))
    except (OSError, ValueError, astjit.AstjitError) as error:
        raise UsageError(str(error).partition("\n")[0]) from None


def _inferred(scope: Facts) -> Iterator[Facts]:
    for function in functions(scope):
        if facts := infer_converted(function):
            yield facts
            yield from _inferred(facts)


def _chosen(definitions: list[Definition], wanted: str, path: str) -> list[Definition]:
    """The functions that a name stands for, or without one, those that are in no other function."""
    if not wanted:
        return [one for one in definitions if not one.outer_functions]
    names = [one.name for one in definitions]
    if not (found := named(names, wanted, path)):
        raise no_such_function(names, wanted, path)
    return [one for one in definitions if one.name in found]


def _free(definition: Definition) -> set[str]:
    outer = {name for function in definition.outer_functions for name in scope_of(function).local}
    mentioned = {node.id for node in gast.walk(definition.node) if isinstance(node, gast.Name)}
    declared = (node.names for node in gast.walk(definition.node) if isinstance(node, gast.Nonlocal))
    return outer & mentioned.union(*declared) - scope_of(definition.node).local if outer else set()


def _standing_alone(definition: Definition) -> gast.AST:
    """The function, inside an empty outer one if it uses `nonlocal`, which would not compile otherwise."""
    if not definition.outer_functions or not any(isinstance(n, gast.Nonlocal) for n in gast.walk(definition.node)):
        return definition.node
    name, free = definition.outer_functions[-1].name, ", ".join(sorted(_free(definition)))
    (outer,) = gast.parse(f"def {name}({free}): pass").body
    outer.body = [definition.node]
    return outer


def _rewrite(
    definition: Definition, facts: Facts | None, found: list[HostWork], passes: Passes, source: SourceFile
) -> dict[int, str]:
    """Rewrite a function in place, and give the comments to add, by line."""
    node = definition.node
    eager = {work.node.lineno: work for work in reversed(found) if work.certain}
    class_name = next((scope.name for scope in definition.enclosing[::-1] if isinstance(scope, gast.ClassDef)), "")
    free, numpy_calls = _free(definition), calls_into_numpy(facts) if facts else ()
    try:
        rewrite(node, eager_lines=eager, numpy_calls=numpy_calls, free=free, class_name=class_name, passes=passes)
    except Unconvertible as obstacle:
        note = f"{source.name_of(obstacle.line)}: {obstacle.code} {obstacle}, so the function is not converted"
        return {node.lineno: note}
    return {line: f"{source.name_of(line)}: {work.code} {work.message}" for line, work in eager.items()}
