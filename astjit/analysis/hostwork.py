"""Finding the work that cannot be in a graph, from the inferred types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import gast

from astjit.analysis.inference import numpy_rules
from astjit.analysis.inference.definitions import called_function
from astjit.analysis.inference.lattice import (
    A_TENSOR,
    NONE,
    TENSOR,
    UNKNOWN,
    Arguments,
    Array,
    Atom,
    Container,
    Made,
    Member,
    Named,
    Type,
    single,
)
from astjit.analysis.inference.library_rules import COMPARISONS
from astjit.analysis.inference.whole_program import Facts
from astjit.analysis.replacements import help_for, replacement
from astjit.analysis.structure import walk_scope
from astjit.diagnostics.diagnostic import Diagnostic, Location, character_column
from astjit.ops import CALLS

_HOST_MODULES = ("time.", "logging.", "sys.stdout.", "sys.stderr.", "subprocess.", "shutil.", "cv2.", "pickle.")
_INPUT_AND_OUTPUT = ("builtins.print", "builtins.open", "builtins.input", "paddle.save", "paddle.load", "os.makedirs")
_NUMPY_FILES = ("load", "loadtxt", "save", "savetxt", "savez", "savez_compressed", "fromfile", "genfromtxt")
_STREAM_CONTROLS = ("seed", "get_state", "set_state", "getstate", "setstate", "default_rng", "spawn")
_AUTOGRAD = ("paddle.autograd.backward",)
_FRAME_READERS = ("builtins.eval", "builtins.exec", "builtins.locals")
_FORMATTERS = ("builtins.str", "builtins.repr", "builtins.format")
_ARRAY_WRITERS = ("fill", "itemset", "partition", "put", "resize", "sort")
_SHAPE_READERS = ("numpy.shape", "numpy.ndim", "numpy.size", "numpy.isscalar")
_WHAT_A_CALL_DOES = {
    "AJ102": "can read any variable",
    "AJ201": "runs on the host",
    "AJ203": "runs as Python on every call",
    "AJ204": "draws on the host, afresh on every call",
    "AJ205": "reads a tensor's values",
    "AJ206": "acts on Paddle's autograd",
    "AJ208": "writes into a NumPy array",
}


@dataclass(frozen=True)
class HostWork:
    """A node of the user's tree that must run as Python, and why."""

    node: gast.AST
    code: str
    message: str
    help: str = ""
    certain: bool = True  # whenever the node runs; otherwise unless an array has no axes, or on some paths only

    def diagnostic(self, path: str, function: str, lines: Sequence[str]) -> Diagnostic:
        """The finding at its place in the file of these lines."""
        node = self.node
        line = lines[node.lineno - 1] if node.lineno <= len(lines) else ""
        column, is_one_line = character_column(line, node.col_offset), node.end_lineno == node.lineno
        end_column = character_column(line, node.end_col_offset) if is_one_line else len(line.rstrip()) + 1
        return Diagnostic(self.code, self.message, Location(path, node.lineno, column, end_column, function), self.help)


def split_at(node: gast.AST, code: str, cause: str, help: str = "") -> HostWork:
    return HostWork(node, code, f"{cause}, so the graph is split here", help)


def array_write(node: gast.AST) -> HostWork:
    return split_at(node, "AJ208", "this writes into a NumPy array")


def calls_into_numpy(facts: Facts) -> set[gast.Call]:
    callees = ((site, single(callee)) for site, (callee, _) in facts.applications.items())
    named = ((site, callee) for site, callee in callees if isinstance(site, gast.Call) and isinstance(callee, Named))
    return {site for site, callee in named if callee.path.startswith("numpy.")}


def host_work(facts: Facts) -> list[HostWork]:
    """The host work in a function's own body, in the order of the source."""
    found = (work for node in facts.types for work in _examine(node, facts))
    return sorted(found, key=lambda work: (work.node.lineno, work.node.col_offset))


def presumed_backwards(function: gast.FunctionDef, facts: Facts) -> Iterator[HostWork]:
    """The statements `loss.backward()` where nothing is known of `loss`, which is taken for a tensor.

    It ends a training step, so a recording that found it out would have recorded the whole model in vain.
    """
    for call in (node.value for node in walk_scope(function.body) if isinstance(node, gast.Expr)):
        is_plain = isinstance(call, gast.Call) and getattr(call.func, "attr", "") == "backward" and not call.args
        if is_plain and facts.types.get(call.func) == UNKNOWN:
            yield split_at(call, "AJ206", f"`{spelling(call.func)}` {_WHAT_A_CALL_DOES['AJ206']}")


def _examine(node: gast.AST, facts: Facts) -> Iterator[HostWork]:
    types = facts.types
    if isinstance(node, gast.Call):
        callee, arguments = facts.applications[node]
        if (atom := single(callee)) and (work := _call(node, atom, arguments, types[node])):
            yield work
    elif isinstance(node, gast.BinOp):
        yield from _mixture(node, [types[node.left], types[node.right]])
    elif isinstance(node, gast.Compare) and len(node.ops) == 1 and isinstance(node.ops[0], COMPARISONS):
        yield from _mixture(node, [types[node.left], types[node.comparators[0]]])
    elif isinstance(node, gast.AugAssign):
        yield from _mixture(node, [types[node], types[node.value]])
        if is_array(types[node]) and not isinstance(node.target, gast.Subscript) and not _is_local(node.target, facts):
            yield array_write(node)
    elif isinstance(node, gast.Subscript) and not isinstance(node.ctx, gast.Del):
        stored = [types[node]] if isinstance(node.ctx, gast.Store) else []
        if stored and is_array(types[node.value]) and not _is_local(node.value, facts):
            yield array_write(node)
        elif types[node.value] == TENSOR or is_array(types[node.value]):
            yield from _mixture(node, [types[node.value], *spread([types[node.slice]]), *stored])
    elif isinstance(node, gast.FormattedValue) and types[node.value] == TENSOR:
        yield split_at(node.value, "AJ205", "formatting a tensor reads its values")
    elif isinstance(node, gast.ClassDef):
        yield split_at(node, "AJ102", "a `class` statement runs as Python", "move it out of the function")


def _is_local(node: gast.AST, facts: Facts) -> bool:
    """Whether the function itself binds this variable. A recording follows writes into an array that it made."""
    sites = facts.names.sites.get(node.id, ()) if isinstance(node, gast.Name) else ()
    return bool(sites) and not any(isinstance(getattr(site, "ctx", None), gast.Param) for site in sites)


def _mixture(node: gast.AST, operands: list[Type]) -> Iterator[HostWork]:
    """The finding, if any, for an operation whose operands mix tensors and arrays."""
    operands = [operand - NONE for operand in operands]
    if TENSOR not in operands:
        return
    arrays = [(operand, atom) for operand in operands for atom in operand if isinstance(atom, Array)]
    arrays = [(operand, array) for operand, array in arrays if array.sure or array.has_axes]
    if always := [array for operand, array in arrays if len(operand) == 1]:
        message = "a NumPy array meets a tensor, so this statement runs eagerly"
        yield HostWork(node, "AJ202", message, certain=any(array.sure for array in always))
    elif arrays:
        message = "an operand is a NumPy array on some paths, and then leaves the graph"
        yield HostWork(node, "AJ210", message, certain=False)


def _call(node: gast.Call, callee: Atom, arguments: Arguments, result: Type) -> HostWork | None:
    name = spelling(node.func)
    function = called_function(callee)
    if function and function.eager:
        return split_at(node, "AJ209", f"`{name}` is marked `astjit.eager`")
    path = callee.path if isinstance(callee, Named) else ""
    if path.startswith("paddle.") and path not in (*_AUTOGRAD, *_INPUT_AND_OUTPUT, "paddle.to_tensor"):
        return next(_mixture(node, spread(arguments.all())), None)
    code = _method_code(callee) if isinstance(callee, Member) else _function_code(path, arguments, result)
    if not code:
        is_tensor_method = isinstance(callee, Member) and callee.owner == A_TENSOR
        return next(_mixture(node, [TENSOR, *spread(arguments.all())]), None) if is_tensor_method else None
    return split_at(node, code, f"`{name}` {_WHAT_A_CALL_DOES[code]}", _help(code, callee))


def _function_code(path: str, arguments: Arguments, result: Type) -> str:
    """The code of the rule that a call of this library function draws. Empty if there is none."""
    operands, name = spread(arguments.all()), path.removeprefix("numpy.")
    takes_tensors = name not in numpy_rules.ELEMENTWISE
    has_data = (takes_tensors and TENSOR in operands) or any(map(is_array, operands))
    if path.startswith(("numpy.random.", "random.")):
        return "AJ204" if _is_draw(Named(path)) else "AJ203"
    if path.startswith(_HOST_MODULES) or path in _INPUT_AND_OUTPUT or name in _NUMPY_FILES:
        return "AJ203"
    if path.startswith("scipy."):
        return "AJ201" if has_data or not path.startswith("scipy.special.") else ""
    if path.startswith("numpy.") and path not in _SHAPE_READERS:
        if path in CALLS:
            return "AJ208" if numpy_rules.writes_out(name, arguments) and has_data else ""
        if name in numpy_rules.DELEGATING and not is_array(arguments.get(0) or NONE):
            return "AJ201" if is_array(result) else ""
        return "AJ201" if has_data or is_array(result) or numpy_rules.makes_arrays(name) else ""
    if path in _FRAME_READERS:
        return "AJ102"
    if path in _FORMATTERS and arguments.get(0) == TENSOR:
        return "AJ205"
    return "AJ206" if path in _AUTOGRAD else ""


def _method_code(method: Member) -> str:
    owner, name = method.owner, method.name
    if owner == A_TENSOR:
        return {"tolist": "AJ205", "backward": "AJ206", "register_hook": "AJ206"}.get(name, "")
    if isinstance(owner, Array) and (owner.sure or name == "tolist") and name != "item":
        if name in _ARRAY_WRITERS:
            return "AJ208"
        return "" if f"ndarray.{name}" in CALLS or f"numpy.{name}" in CALLS or not owner.sure else "AJ201"
    if not isinstance(owner, Made):
        return ""
    if _is_draw(method):
        return "AJ204"
    if owner.path in ("logging.Logger", "io.IOBase"):
        return "AJ203"
    steps = owner.path.startswith("paddle.optimizer.") and name in ("step", "minimize", "clear_grad")
    return "AJ206" if steps or (name == "apply" and owner.path.endswith(".PyLayer")) else ""


def _is_draw(callee: Atom) -> bool:
    if isinstance(callee, Member) and callee.owner in (numpy_rules.STREAM, Made("random.Random")):
        name = callee.name
    elif isinstance(callee, Named) and callee.path.startswith(("numpy.random.", "random.")):
        name = callee.path.rpartition(".")[2]
    else:
        return False
    return name.islower() and name not in _STREAM_CONTROLS


def _help(code: str, callee: Atom) -> str:
    """Help that names Paddle's replacement for a function that computes, or says that there is none."""
    if isinstance(callee, Member):
        draws = "numpy.random" if callee.owner == numpy_rules.STREAM else "random"
        path = f"{draws if code == 'AJ204' else 'numpy'}.{callee.name}"
    else:
        path = str(callee)
    return help_for(path) if code in ("AJ201", "AJ204") or (path.startswith("cv2.") and replacement(path)) else ""


def spread(operands: list[Type]) -> list[Type]:
    """The operands, and the items of those that are lists and tuples."""
    inner = (atom.items or () for atom in map(single, operands) if isinstance(atom, Container))
    return [*operands, *(item for items in inner for item in items)]


def is_array(type_: Type) -> bool:
    """Whether it is surely an array, unless it is None."""
    atom = single(type_ - NONE)
    return isinstance(atom, Array) and atom.sure


def spelling(callee: gast.AST) -> str:
    """A callee as the user wrote it, or just the method's name where the receiver is more than a dotted name."""
    parts = []
    while isinstance(callee, gast.Attribute):
        parts.append(callee.attr)
        callee = callee.value
    return ".".join([callee.id, *parts[::-1]] if isinstance(callee, gast.Name) else parts[:1]) or "the call"
