"""Changes one argument at a time in each call of the lowering tests, and holds what eager accepts to eager.

`python tests/lowering_sweep.py` tries all such calls, or else those that it is given. For each one that is lowered it
prints `lowered` or `wrong`, which includes a fault. Some calls kill Paddle, so they run in a child process.
"""

import ast
import contextlib
import inspect
import multiprocessing
import resource
import signal
import sys
import warnings

import lowering_arrays as on_arrays
import lowering_cases as cases
import numpy as np
import paddle
from lowering_edges import Joint, difference, is_float
from lowering_expressions import EVERY_CALL
from primitive_reference import evaluate

from astjit.ir import verify
from astjit.ops import OPS

# What may stand in any place, and what may stand for a `{}` of each kind.
ANY = "None, True, 0, -1, 2, 0.5, 'none', [], [1], k"
FORMS = {
    "number": """False, 1, 99, -2.0, inf, np.nan, 2**63, 1e50, 1j, ..., range(2), [0, 1], np.True_, rate, single,
        [{}], ({},), float({}), np.int32({}), np.float32({}), np.float64({})""",
    "list": """{}[0], {}[:1], {}[::-1], {} * 2, [{}], ({}[0], {}[-1]), [k, {}[-1]], [None, {}[-1]], [{}[0], 0],
        [{}[0], -1], [{}[0], 1.5], [np.int64(2), {}[-1]], [{}[0][:0], {}[-1]], [{}[0].astype('float64'), {}[-1]]""",
    "text": "{}.upper(), {}.lower(), '', 'sum', 'same', 'NHWC', 'tanh', 'area', 'bicubic', 'bool', 'int32', 'float64'",
    "tensor": """inf, np.float32(0.5), np.int64(1), [{}], {}[0], {}[None], {}[:1], {}[..., :1], {}[:0], {}[..., :0],
        {}.flatten()[0], {}.astype('float64'), {}.astype('float32'), {}.astype('int32'), {}.astype('bool')""",
}
TENSORS = "paddle.to_tensor({}), paddle.to_tensor([1]), count, point, index, [count, 2]"
ARRAYS = "np.array({}), at, at[0], v, v[0]"
ALIASES = {"x": "input", "y": "other", "axis": "dim", "keepdim": "keepdims", "shape": "size", "epsilon": "eps"}

ARRAY_INPUTS = on_arrays.arguments(0, ["float32", "float64"], 3, 4, 0)
ARRAY_INPUTS |= {"k": 2, "rate": 0.3, "single": np.float32(2.5)}
ON_ARRAYS = "arrays: "
STATISTICS = ("mean", "spread")  # which are written, and so not trained


def kind_of(text):
    tree = ast.parse(text).body[0].value
    if isinstance(tree, ast.List | ast.Tuple):
        return "list"
    if isinstance(tree, ast.Constant) and isinstance(tree.value, str):
        return "text"
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {*cases.NUMBERS}
    return "tensor" if names & {*cases.INPUTS, *ARRAY_INPUTS} and ".shape" not in text else "number"


def forms_of(text, tensors):
    kind = kind_of(text)
    listed = ", ".join([ANY, FORMS[kind], *[tensors] * (kind != "text")])
    return [ast.unparse(form) for form in ast.parse(f"[{listed}]".replace("{}", f"({text})")).body[0].value.elts]


def function_in(call):
    """The function that a call names, and its arguments' text with a method's owner first."""
    owner, given = ast.unparse(call.func.value), list(map(ast.unparse, call.args))
    if owner.partition(".")[0] in cases.NAMESPACE and "(" not in owner:
        return ast.unparse(call.func), given
    return call.func.attr, [owner, *given]


def variants(expression, tensors, seen):
    """The expression with one argument changed, dropped, named or added. `seen` spares forms that were tried."""
    tree = ast.parse(expression).body[0].value
    if not isinstance(tree, ast.Call):
        parts = [getattr(tree, field) for field in ("left", "right", "operand", "value") if hasattr(tree, field)]
        parts += getattr(tree, "comparators", [])
        subscript = getattr(tree, "slice", None)
        for item in getattr(subscript, "elts", [subscript] if subscript else []):
            parts += filter(None, [item.lower, item.upper, item.step]) if isinstance(item, ast.Slice) else [item]
        for part in parts:
            for form in forms_of(ast.unparse(part), tensors):
                yield f"{expression[: part.col_offset]}({form}){expression[part.end_col_offset :]}"
        return
    name, args = (
        function_in(tree) if isinstance(tree.func, ast.Attribute) else (tree.func.id, [*map(ast.unparse, tree.args)])
    )
    kwargs = {keyword.arg: ast.unparse(keyword.value) for keyword in tree.keywords}
    is_method = len(args) > len(tree.args)

    def spelled(args, kwargs):
        listed = ", ".join([*args[is_method:], *(f"{key}={text}" for key, text in kwargs.items())])
        return f"({args[0]}).{name}({listed})" if is_method else f"{name}({listed})"

    def is_new(*place):
        key = name, len(args), *kwargs, *place
        return key not in seen and not seen.add(key)

    for at, text in enumerate(args):
        for form in forms_of(text, tensors) if is_new(at, kind_of(text)) else ():
            yield spelled([*args[:at], form, *args[at + 1 :]], kwargs)
    for key, text in kwargs.items():
        yield from (spelled(args, kwargs | {key: form}) for form in forms_of(text, tensors) if is_new(key, form))
    yield from (spelled(args[:count], {}) for count in range(1, len(args) + 1))
    yield from (spelled([*args, extra], kwargs) for extra in ("None", "'name'", "1"))

    owner = np.ndarray if tensors is ARRAYS else paddle.Tensor
    with contextlib.suppress(AttributeError, ValueError):  # it is new in Paddle 3.3, or in C and has no signature
        function = getattr(owner, name) if is_method else eval(name, dict(cases.NAMESPACE))
        parameters = list(inspect.signature(function).parameters.values())
        for names in ({}, ALIASES):
            named = [(names.get(each.name, each.name), text) for each, text in zip(parameters, args)]
            yield spelled(args[:is_method], {**dict(named[is_method:]), **kwargs})
        for each in parameters[len(args) :]:
            is_plain = isinstance(each.default, int | float | str) and each.default == each.default
            if each.name not in (*kwargs, "name", "out") and (name, each.name) not in seen:
                seen.add((name, each.name))
                forms = forms_of(repr(each.default) if is_plain else "1", tensors)
                forms += forms_of("'mean'", tensors) if each.default is None else []
                yield from (spelled(args, kwargs | {each.name: form}) for form in forms)


def every_trial():
    seen, seen_on_arrays = set(), set()
    found = [variant for call in EVERY_CALL for variant in variants(call, TENSORS, seen)]
    found += [ON_ARRAYS + variant for call in on_arrays.CALLS for variant in variants(call, ARRAYS, seen_on_arrays)]
    return list(dict.fromkeys(found))


def differences(outcome, wanted):
    pairs = zip(outcome[1:], wanted, strict=True) if outcome else ()
    return [fault for got, result in pairs if (fault := difference(np.asarray(got), np.asarray(result), 2e-5))]


def tracked(arguments, varies, trained=()):
    return {name: cases.track(real, varies) for name, real in cases.as_tensors(arguments, trained).items()}


def try_on_tensors(call):
    """How the lowered call differs from eager, or None if it is not lowered. Half the calls get run-time sizes."""
    arguments = cases.draw(call, cases.RECORDED_SIZES, "float32", 0)
    try:
        recording = cases.Recording(call, tracked(arguments, len(call) % 2 == 0), is_checked=True)
        wanted = [result.numpy() for result in recording.reals]
    except Exception:
        return None
    graph = cases.lowered(recording.graph)
    if cases.calls_left(graph):
        return None
    found = differences(evaluate(graph, *arguments.values()), wanted)
    if found or not any(result.dtype.kind == "f" for result in wanted):
        return found
    trained = [name for name, given in arguments.items() if is_float(given) and name not in STATISTICS]
    try:
        cases.Recording(call, tracked(arguments, False, trained), is_checked=True)
    except Exception:
        return found
    joint = Joint(call, "float32", trained)
    joint.is_native = False
    rng = np.random.default_rng(0)
    seeds = [np.asarray(rng.uniform(0.5, 1.5, shape), dtype) for shape, dtype in joint.seed_shapes]
    return (joint.differences(arguments, seeds) or []) if joint.is_lowered and seeds else found


def try_on_arrays(call):
    """Likewise for NumPy, which must not warn in a run that does not exit."""
    inputs = {name: np.copy(x) if isinstance(x, np.ndarray) else x for name, x in ARRAY_INPUTS.items()}
    try:
        recording = cases.Recording(call, {name: cases.track(real, True) for name, real in inputs.items()})
    except Exception:
        return None
    if any(node.op not in OPS for node in recording.nodes):  # an attribute of a NumPy number
        return None
    if not recording.reals or not all(isinstance(real, np.ndarray | np.number | np.bool_) for real in recording.reals):
        return None
    graph, _ = on_arrays.primitives_of(call, inputs)
    if cases.calls_left(graph) or any(node.op == "scalar.call" for node in graph.nodes()):
        return None
    outcome, wanted = evaluate(graph, *inputs.values()), on_arrays.in_numpy(call, inputs)
    return ["NumPy warns"] if outcome and wanted is None else differences(outcome, wanted)


def sweep(trials, position):
    """Print what becomes of each trial from `position` on, which tells the parent where this process died."""
    paddle.disable_signal_handler()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    verify.checks_passes = True
    for index in range(position.value, len(trials)):
        position.value, trial = index, trials[index]
        signal.setitimer(signal.ITIMER_PROF, 5)
        try:
            found = try_on_arrays(trial[len(ON_ARRAYS) :]) if trial.startswith(ON_ARRAYS) else try_on_tensors(trial)
        except Exception as error:
            found = [repr(error)[:200]]
        if found is not None:
            print(f"wrong: {trial}: {found[0]}" if found else f"lowered: {trial}", flush=True)


def main(trials):
    context = multiprocessing.get_context("fork")
    position = context.RawValue("q", 0)
    while position.value < len(trials):
        child = context.Process(target=sweep, args=(trials, position))
        child.start()
        child.join()
        if child.exitcode:
            print(f"kills Paddle: {trials[position.value]}", flush=True)
        position.value += 1


if __name__ == "__main__":
    main(sys.argv[1:] or every_trial())
