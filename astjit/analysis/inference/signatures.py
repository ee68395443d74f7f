"""What the static tools take the parameters of a converted function for, since they see no call of it."""

import re
from collections.abc import Iterator

import gast

from astjit.analysis.inference.construction import is_telling
from astjit.analysis.inference.definitions import called_function
from astjit.analysis.inference.lattice import NONE, TENSOR, UNKNOWN, Arguments, Made, Named, Type, single
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.presumptions import ARRAY, TENSOR_METHODS
from astjit.analysis.inference.whole_program import Facts, Function, matched

# Google's, NumPy's and Sphinx's ways to give the type of a parameter.
_DOCUMENTED = r"^\s*(?:{0}\s*\((.*?)\)\s*:|{0} : (.*)|:type {0}:(.*))"
_TENSOR = re.compile(r"tensor|variable", re.IGNORECASE)
_ARRAY = re.compile(r"\W*(?:(?:np|numpy)\.(?:nd)?array|ndarray)", re.IGNORECASE)
_OTHER = re.compile(r"\b(?:bool|dict|float|int|list|sequence|str|tuple)\b", re.IGNORECASE)


def presumed_parameters(function: Function) -> dict[str, Type]:
    """Take unannotated parameters for tensors, unless a default, a docstring or their use says otherwise."""
    program, signature, defaults = function.outer.program, function.node.args, dict(function.defaults)
    types, doubtful = matched(function, Arguments(open=True)), scan(function.node, program.names).doubtful
    tensors = []
    for parameter in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs):
        name = parameter.id
        if types[name] != UNKNOWN or name in ("self", "cls"):
            continue
        if is_telling(defaults.get(name, NONE)):
            types[name] = defaults[name]
        elif parameter.annotation is None and name not in doubtful and defaults.get(name, NONE) == NONE:
            types[name] = TENSOR | NONE if name in defaults else TENSOR
            tensors.append(name)
    if facts := program.infer(function, types):
        for name in tensors:
            types[name] = _second_thought(_Uses(facts, name), is_first=name == tensors[0]) | types[name] & NONE
    return types


class _Uses:
    """What a function does with a parameter, and what the helpers do that it hands the parameter to."""

    def __init__(self, facts: Facts, name: str) -> None:
        self.descriptions: list[str] = []  # of its type, in docstrings and annotations
        self.attributes: set[str] = set()
        self.takers: set[str] = set()  # the libraries' functions and Layers that are given it, or arithmetic on it
        self._seen: set[tuple[Facts, str]] = set()
        self._follow(facts, name)

    def _follow(self, facts: Facts, name: str) -> None:
        def is_it(node: gast.AST) -> bool:
            return getattr(node, "id", None) == name and facts.types.get(node, UNKNOWN) - NONE == TENSOR

        def is_part_of_it(node: gast.AST) -> bool:
            return is_part_of_it(node.value) if isinstance(node, gast.Subscript) else is_it(node)

        def holds_it(node: gast.AST) -> bool:
            if isinstance(node, gast.BinOp | gast.UnaryOp | gast.Subscript | gast.Tuple | gast.List):
                return any(map(holds_it, gast.iter_child_nodes(node)))
            return is_it(node) or getattr(node, "id", None) in derived

        if (facts, name) in self._seen:
            return
        self._seen.add((facts, name))
        self.descriptions += _descriptions(facts, name)
        self.attributes |= {n.attr for n in facts.types if isinstance(n, gast.Attribute) and is_part_of_it(n.value)}
        derived: set[str] = set()  # the variables that arithmetic on it gives
        for node in facts.types:
            if isinstance(node, gast.Assign) and holds_it(node.value):
                derived.update(target.id for target in node.targets if isinstance(target, gast.Name))
        for site, (callees, arguments) in facts.applications.items():
            if not isinstance(site, gast.Call) or not (callee := single(callees)):
                continue
            given = {**dict(enumerate(site.args)), **{keyword.arg: keyword.value for keyword in site.keywords}}
            if isinstance(callee, Named | Made):
                if any(map(holds_it, given.values())):
                    self.takers.add(callee.path)
            elif (places := [place for place in given if is_it(given[place])]) and (helper := called_function(callee)):
                inner = facts.program.infer(helper, matched(helper, arguments))
                names = dict(enumerate(helper.positional))
                for place in places:
                    if inner and isinstance(parameter := names.get(place, place), str):
                        self._follow(inner, parameter)


def _second_thought(uses: _Uses, *, is_first: bool) -> Type:
    """The type of a parameter that was taken for a tensor. Docstrings are often wrong, so its use counts for more."""
    if uses.attributes & {"numpy", "stop_gradient", *TENSOR_METHODS} or any(map(_TENSOR.search, uses.descriptions[:1])):
        return TENSOR
    converters = {path for path in uses.takers if path.startswith(("cv2.", "numpy.", "paddle.to_tensor"))}
    goes_to_paddle = any(path.startswith("paddle.") for path in uses.takers - converters)
    if any(map(_ARRAY.match, uses.descriptions)):
        return TENSOR if goes_to_paddle else ARRAY
    if any(_OTHER.search(words) and not _TENSOR.search(words) for words in uses.descriptions):
        return UNKNOWN
    return UNKNOWN if converters and not (is_first or uses.attributes) else TENSOR


def _descriptions(facts: Facts, name: str) -> Iterator[str]:
    for site in facts.names.sites.get(name, ()):
        if annotation := getattr(site, "annotation", None):
            yield gast.unparse(annotation)
    docstring = "" if isinstance(facts.node, gast.Lambda) else gast.get_docstring(facts.node, clean=False) or ""
    for found in re.findall(_DOCUMENTED.format(name), docstring, re.MULTILINE) if name in docstring else ():
        yield "".join(found)
