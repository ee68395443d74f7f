"""Call Paddle's public API with hostile arguments, eagerly and through astjit, and count what kills the process.

Each function gets a valid call, and then one argument at a time is replaced. Calls run in forked children, one child
at a time, with limits on memory and processor time. The exit status is 1 if astjit died.
"""

import argparse
import inspect
import os
import resource
import signal
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle

import astjit
from astjit.bridge.paddle_api import operation_of
from astjit.runtime.operands import checked

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from operation_recipes import PADDLE_ROWS, arguments, function_named, parameters_of, recipes_for, replaced

SECONDS_PER_CALL = 1.0
SPARE_MEMORY = 512 << 20

INTEGERS = (0, -1, 2, 99, -99, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 2**64)
ODD_VALUES = {
    "0-d float array": lambda: np.array(1.0, "float32"),
    "0-d int array": lambda: np.array(1),
    "one-element array": lambda: np.array([1]),
    "vector": lambda: np.array([1.0, 2.0], "float32"),
    "matrix": lambda: np.ones((3, 4), "int64"),
    "empty array": lambda: np.zeros(0, "float32"),
    "strided array": lambda: np.ones((3, 8), "float32")[::-1, ::2],
    "object array": lambda: np.array([None, 1]),
    "empty list": list,
    "0-d tensor": lambda: paddle.to_tensor(-1),
    "one-element tensor": lambda: paddle.to_tensor([2], "int32"),
}
ODD_TENSORS = {
    "no rows": lambda tensor: tensor[:0].clone(),
    "no columns": lambda tensor: tensor[..., :0].clone(),
    "one row": lambda tensor: tensor[:1].clone(),
    "reversed": lambda tensor: tensor[(slice(None, None, -1),) * tensor.ndim],
    "0-d": lambda tensor: tensor.flatten()[0].clone(),
    "NaN": lambda tensor: tensor * float("nan") if tensor.is_floating_point() else tensor,
    "huge": lambda tensor: tensor * 1e30 if tensor.is_floating_point() else tensor,
}

# Public functions that are no operations on tensors, or that need hardware which a CPU build lacks.
NOT_SWEPT = (
    "monkey_patch",
    "flash",
    "moe_",
    "fp8_",
    "sparse_attention",
    "read_file",
    "decode_jpeg",
    "create_",
    "check_",
)


@dataclass(frozen=True)
class Trial:
    name: str
    recipe: str
    place: int | str
    parameter: str
    hostile: str | int
    inside: bool = False  # the list or tensor that is there is altered, not replaced

    def call(self):
        args = arguments(self.recipe)
        function = function_named(self.name)
        if self.inside:
            original = {place: value for place, _, value in parameters_of(function, args)}[self.place]
            value = (
                ODD_TENSORS[self.hostile](original) if self.hostile in ODD_TENSORS else filled(original, self.hostile)
            )
        else:
            value = ODD_VALUES[self.hostile]() if self.hostile in ODD_VALUES else self.hostile
        return function, *replaced(args, self.place, value)

    def label(self):
        return f"[{self.hostile}]" if self.inside else str(self.hostile)


def filled(original, integer):
    if isinstance(original, paddle.Tensor):
        return paddle.to_tensor(np.full(original.shape, integer % 2**64, "uint64").astype(original.numpy().dtype))
    return type(original)(filled(item, integer) for item in original) if isinstance(original, list | tuple) else integer


def holds_integers(value):
    if isinstance(value, paddle.Tensor):
        return paddle.is_integer(value)
    return isinstance(value, list | tuple) and any(type(item) is int or holds_integers(item) for item in value)


def public_functions():
    """The operations that astjit defines, and the other functions of their namespaces."""
    yield from PADDLE_ROWS
    namespaces = {"paddle": paddle, "F": paddle.nn.functional, "Tensor": paddle.Tensor}
    namespaces |= {f"paddle.{name}": getattr(paddle, name) for name in ("linalg", "geometric")}
    seen = set()
    for prefix, namespace in namespaces.items():
        for name, function in inspect.getmembers(namespace, inspect.isfunction):
            is_operation = checked(function) is not function and not name.startswith(("_", *NOT_SWEPT))
            if is_operation and operation_of(function) is None and function not in seen:
                seen.add(function)
                yield f"{prefix}.{name}"


def trials_of(name):
    for recipe in recipes_for(name):
        for place, parameter, original in parameters_of(function_named(name), arguments(recipe)):
            for hostile in (*ODD_VALUES, *INTEGERS):
                yield Trial(name, recipe, place, parameter, hostile)
            if holds_integers(original):
                yield from (Trial(name, recipe, place, parameter, integer, inside=True) for integer in INTEGERS)
            if isinstance(original, paddle.Tensor) and original.ndim and original.size:
                yield from (Trial(name, recipe, place, parameter, change, inside=True) for change in ODD_TENSORS)


def eagerly(function, args, kwargs):
    return function(*args, **kwargs)


def through_the_check(function, args, kwargs):
    return checked(function)(*args, **kwargs)


def through_the_compiler(function, args, kwargs):
    astjit.reset()
    return astjit.compile(eagerly)(function, args, kwargs)


def outcome(runner, trial):
    """One word: the shapes and dtypes of the result, or the class of the exception."""
    call = trial.call()
    try:
        result = runner(*call)
    except Exception as error:
        return ("refused:" if "argument `" in str(error) else "raised:") + type(error).__name__
    leaves = result if isinstance(result, list | tuple) else [result]
    types = [(leaf.shape, leaf.dtype) if isinstance(leaf, paddle.Tensor) else type(leaf) for leaf in leaves[:4]]
    return "gave:" + str(types).replace(" ", "")


def run_in_child(runner, trials):
    """The outcomes of the trials, up to and including the first that is fatal."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            confine()
            for trial in trials:
                signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_CALL)
                os.write(writer, f"{outcome(runner, trial)}\n".encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        outcomes = pipe.read().split()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if len(outcomes) < len(trials):
        outcomes.append("killed:hang" if status == -signal.SIGPROF else f"killed:{-status}")
    return outcomes


def confine():
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(10)
    paddle.disable_signal_handler()
    warnings.simplefilter("ignore")
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)


def run_all(runner, trials):
    outcomes = []
    while len(outcomes) < len(trials):
        outcomes += run_in_child(runner, trials[len(outcomes) :])
    return outcomes


def verdict(eager, compiled):
    if compiled.startswith("killed"):
        return "kills astjit"
    if eager.startswith("killed"):
        return "kills eager only"
    if eager == "raised:SystemError":  # C++ ignored a failed conversion, and went on with a wrong value
        return "refused where eager went on" if compiled != eager else "same"
    if eager.partition(":")[2] == compiled.partition(":")[2]:
        return "same"
    # Eager often survives a wild read or write by luck, and then gives whatever the memory held.
    return "refused where eager went on" if compiled.startswith("refused") and eager.startswith("gave") else "differs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these functions, as their definitions spell them")
    parser.add_argument("--check-only", action="store_true", help="go through the operand check without compiling")
    parser.add_argument("--verbose", action="store_true", help="also list the calls that astjit refused")
    options = parser.parse_args()
    runner = through_the_check if options.check_only else through_the_compiler
    runner(paddle.abs, [paddle.ones([1])], {})  # children inherit what the first call imports

    totals = Counter()
    for name in options.names or public_functions():
        trials = list(trials_of(name))
        findings = defaultdict(list)
        for trial, eager, compiled in zip(trials, run_all(eagerly, trials), run_all(runner, trials)):
            found = verdict(eager, compiled)
            totals.update(["calls", found, *(["kills eager"] if eager.startswith("killed") else [])])
            if found in ("kills astjit", "differs") or (options.verbose and found.startswith("refused")):
                shown = ["gave" if word.startswith("gave") else word for word in (eager, compiled)]
                findings[(found, trial.parameter, *shown)].append(trial.label())
        for (found, parameter, eager, compiled), labels in findings.items():
            print(
                f"{found}: {name}({parameter}=) {eager} -> {compiled}: {', '.join(dict.fromkeys(labels))}", flush=True
            )
    for key in ("calls", "kills eager", "kills astjit", "refused where eager went on", "differs"):
        print(f"{totals[key]:7} {key}")
    return totals["kills astjit"] > 0


if __name__ == "__main__":
    sys.exit(main())
