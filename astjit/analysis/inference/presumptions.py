"""What the static tools take an expression for where nothing is proved. The run time never does."""

from dataclasses import replace

import gast

from astjit.analysis.inference import library_rules
from astjit.analysis.inference.definitions import Instance
from astjit.analysis.inference.lattice import (
    A_TENSOR,
    FLOAT,
    TENSOR,
    UNKNOWN,
    Arguments,
    Array,
    Made,
    Member,
    Named,
    Type,
    only,
    single,
)
from astjit.analysis.inference.whole_program import Facts, Function
from astjit.analysis.structure import FUNCTIONS, defaults_of
from astjit.ops import CALLS

MATRIX = Made("numpy.matrix")
ARRAY = only(Array(presumed=True))

# Methods that a tensor has and an array lacks, and that give a tensor.
TENSOR_METHODS = frozenset("cast cpu cuda detach expand_as sigmoid tile unsqueeze".split())

# The functions of Paddle's that the graph takes and that may give something other than one tensor.
_GIVE_SEVERAL = frozenset(
    """adaptive_log_softmax_with_loss broadcast_tensors class_center_sample cummax cummin dsplit eig eigh frexp
    histogramdd hsplit kthvalue lstsq lu lu_unpack median mode nanmedian pca_lowrank qr split_with_sizes svd svd_lowrank
    tensor_split unique unique_consecutive vsplit where""".split()
)
_TABLE_NAMES = {"paddle": "paddle", "paddle.nn.functional": "F", "paddle.linalg": "paddle.linalg"}
_GIVE_ARRAYS = frozenset(
    """cv2.Canny cv2.GaussianBlur cv2.blur cv2.copyMakeBorder cv2.cvtColor cv2.dilate cv2.erode cv2.flip
    cv2.getAffineTransform cv2.getPerspectiveTransform cv2.imread cv2.resize cv2.warpAffine cv2.warpPerspective
    numpy.atleast_1d numpy.atleast_2d numpy.diff numpy.fliplr numpy.flipud numpy.indices numpy.kron
    numpy.rot90""".split()
)


def presumed(node: gast.AST, facts: Facts) -> Type:
    """The type of an expression that is otherwise unknown."""
    types = facts.types
    if isinstance(node, gast.BinOp):
        if types[node.right] == TENSOR and not isinstance(node.op, gast.Mod):
            return TENSOR
        if is_matrix(types[node.left]) or is_matrix(types[node.right]):
            return only(MATRIX)
        left, right = (FLOAT if _is_setting(side, facts) else types[side] for side in (node.left, node.right))
        has_array = any(isinstance(single(side), Array) for side in (left, right))
        return library_rules.binary(node.op, left, right) if has_array else UNKNOWN
    if isinstance(node, gast.UnaryOp):
        return only(MATRIX) if is_matrix(types[node.operand]) else UNKNOWN
    if not isinstance(node, gast.Call):
        return UNKNOWN
    if types[node.func] == UNKNOWN:
        method = getattr(node.func, "attr", "")
        return ARRAY if method == "numpy" and not node.args else TENSOR if method in TENSOR_METHODS else UNKNOWN
    callee, arguments = single(facts.applications[node][0]), facts.applications[node][1]
    if isinstance(callee, Member) and callee.owner == A_TENSOR:
        return (
            TENSOR if any(_gives_a_tensor(home, callee.name, arguments) for home in ("paddle", "Tensor")) else UNKNOWN
        )
    if isinstance(callee, Named):
        return _result(callee.path, arguments)
    return TENSOR if isinstance(callee, Made) and callee.path.startswith("paddle.nn.") else UNKNOWN


def is_matrix(type_: Type) -> bool:
    """Whether it is a `numpy.matrix`, a class of which the graph knows nothing."""
    atom = single(type_)
    return atom == MATRIX or (isinstance(atom, Member) and atom.owner == MATRIX and atom.name in ("H", "I", "T"))


def _is_setting(node: gast.AST, facts: Facts) -> bool:
    """Whether it is an attribute of `self`, or a parameter whose default is a number, of which no more is known."""
    if facts.types[node] != UNKNOWN:
        return False
    if isinstance(node, gast.Attribute):
        return isinstance(single(facts.types[node.value]), Instance)
    is_parameter = isinstance(node, gast.Name) and isinstance(facts.node, FUNCTIONS)
    default = defaults_of(facts.node).get(node.id) if is_parameter else None
    return type(getattr(default, "value", None)) in (int, float)


def _result(path: str, arguments: Arguments) -> Type:
    module, _, name = path.rpartition(".")
    if path == "functools.partial":
        return _partial(arguments)
    if path in ("numpy.asmatrix", "numpy.mat", "numpy.matrix"):
        return only(MATRIX)
    if path in _GIVE_ARRAYS:
        return ARRAY
    return TENSOR if _gives_a_tensor(_TABLE_NAMES.get(module, ""), name, arguments) else UNKNOWN


def _gives_a_tensor(namespace: str, name: str, arguments: Arguments) -> bool:
    asks_for_more = any(keyword.startswith("return_") or keyword == "as_tuple" for keyword in arguments.keywords)
    return f"{namespace}.{name}" in CALLS and name not in _GIVE_SEVERAL and not asks_for_more


def _partial(arguments: Arguments) -> Type:
    """`functools.partial` of a function: the keywords become its defaults, and one more argument its receiver."""
    function, bound = single(arguments.get(0)), arguments.positional[1:]
    if isinstance(function, Named) and not bound and not function.path.startswith("numpy."):
        return only(function)  # what a function of NumPy's gives depends on its keywords
    if not isinstance(function, Function) or arguments.open or len(bound) > (function.receiver is None):
        return UNKNOWN
    defaults = tuple((dict(function.defaults) | arguments.keywords).items())
    return only(replace(function, defaults=defaults, receiver=bound[0] if bound else function.receiver))
