"""The stable codes, each with its reason, a snippet that draws it and a rewrite that does not.

A snippet is a module that follows `PRELUDE`. Its function `step` takes a float32 tensor of three elements.
"""

from dataclasses import dataclass
from textwrap import dedent

PRELUDE = "import astjit\nimport numpy as np\nimport paddle\n\n"


@dataclass(frozen=True)
class Rule:
    code: str
    title: str
    reason: str
    advice: str
    failing: str = ""  # empty where no short program shows the rule
    rewrite: str = ""
    static: bool = True  # `astjit check` reports the failing snippet; otherwise only a run does


RULES: dict[str, Rule] = {}


def _rule(code: str, title: str, reason: str, advice: str, *snippets: str, static: bool = True) -> None:
    failing, rewrite = (dedent(snippet).lstrip("\n") for snippet in snippets or ("", ""))
    RULES[code] = Rule(code, title, reason, advice, failing, rewrite, static)


def _step(*statements: str, decorator: str = "astjit.compile", before: str = "") -> str:
    body = "".join(f"    {statement}\n" for statement in statements)
    return (f"{before}\n\n" if before else "") + f"@{decorator}\ndef step(x):\n{body}"


_WEIGHTS = 'WEIGHTS = np.ones(3, "float32")'
_TENSOR_WEIGHTS = 'WEIGHTS = paddle.to_tensor(np.ones(3, "float32"))'
_TO_STATIC = "paddle.jit.to_static(full_graph=True)"

_rule(
    "AJ001",
    "The file cannot be read",
    "The path is missing or not readable, the file is neither Python nor a well-formed notebook of nbformat 4, or its "
    "bytes are not text in the encoding that it declares.",
    "save the file as UTF-8, or name its encoding on the first line, as in `# coding: gbk`",
)
_rule(
    "AJ002",
    "Syntax error",
    "The Python that runs astjit does not accept the file, so nothing in it was checked.",
    "fix the syntax, or run astjit under the Python version that the file is written for",
    _step("return (x + 1"),
    _step("return x + 1"),
)
_rule(
    "AJ003",
    "An ignore comment is unused",
    "An `# astjit: ignore` comment, or one of its codes, leaves out no finding, and would hide a new one. This is a "
    "note, which never changes the exit status.",
    "remove the comment, or that code from it",
)
_rule(
    "AJ004",
    "A baseline entry is stale",
    "The baseline accepts a finding that is gone, and would hide it if it came back. This is a note, which never "
    "changes the exit status.",
    "run `astjit check` with `--write-baseline`",
)
_rule(
    "AJ101",
    "The function has no source",
    "astjit rewrites source code. A function made by `exec` or typed at the plain prompt has none, and one whose file "
    "was edited after the import has the wrong one. Such a function runs eagerly.",
    "define the function in a file, and import it again after editing that file",
    'step = astjit.compile(eval("lambda x: x + 1"))\n',
    _step("return x + 1"),
    static=False,
)
_rule(
    "AJ102",
    "A construct cannot be converted",
    "`locals()`, `eval` and `exec` reach variables behind the compiler's back. A coroutine and a `class` statement "
    "do work that a graph cannot repeat. They run as Python.",
    "name the variables that you need, and move classes out of the function",
    _step('return eval("x + 1")'),
    _step("return x + 1"),
)
_rule(
    "AJ201",
    "A NumPy call runs on the host",
    "Only NumPy calls with a provably equal graph form are lowered, and only on arrays and numbers. Any other, and any "
    "call of SciPy, runs as Python between two graphs, which cannot be fused across it.",
    "give the call a statement of its own, or move it out of the compiled function; `astjit check` names Paddle's "
    "replacement, or says that there is none",
    _step("spread = np.percentile(x.numpy(), 50)", "return x - spread"),
    _step("spread = paddle.sort(x)[1]", "return x - spread"),
)
_rule(
    "AJ202",
    "An array operand meets a tensor",
    "Paddle converts an array operand by rules that differ from one operation to the next, and some operations crash "
    "on one. The statement runs eagerly, behind the operand check, so it gives what eager Paddle gives.",
    "convert the array with `paddle.to_tensor`, once if it is a constant",
    _step("return x * WEIGHTS", before=_WEIGHTS),
    _step("return x * WEIGHTS", before=_TENSOR_WEIGHTS),
)
_rule(
    "AJ203",
    "A call is not modelled",
    "astjit does not know what the call reads and changes: output, files, clocks, a C extension. It runs as Python on "
    "every call, in its place among the other effects.",
    "move the call out of the compiled function, or to its start or end",
    _step("y = x * 2", 'print("doubled")', "return y + 1"),
    _step("y = x * 2", "return y + 1"),
)
_rule(
    "AJ204",
    "A random draw runs on the host",
    "A draw from `np.random` or `random` must be made afresh on every call, from the host's own stream. Draws from "
    "Paddle's stream stay in the graph.",
    "draw with `paddle.rand`, `paddle.randn` or `paddle.randint`, or pass the value in as an argument",
    _step("return x * np.random.rand()"),
    _step("return x * paddle.rand([])"),
)
_rule(
    "AJ205",
    "Python reads a tensor's values",
    "A list or a string made from a tensor needs its values, which exist only once the graph has run. Single numbers "
    "from `item()`, `float()`, `int()` and `bool()` stay in the graph.",
    "keep the values in a tensor, or return the tensor and read it afterwards",
    _step("return x * max(x.tolist())"),
    _step("return x * x.max()"),
)
_rule(
    "AJ206",
    "Autograd needs the real tensors",
    "`backward`, hooks, a `PyLayer` and an optimizer step act on Paddle's own record of the "
    "computation, so the graph before them has to finish first.",
    "this is expected in a training step; with `full_graph=True`, compile only what computes the loss",
    _step("x.stop_gradient = False", "(x * x).sum().backward()", "return x.grad"),
    _step("return (x * x).sum()"),
)
_rule(
    "AJ207",
    "A value cannot enter or leave a graph",
    "A generator or an iterator holds a position that cannot be guarded or rebuilt. It is compiled only when it is "
    "made and used up within one region.",
    "pass a list or a tuple instead",
    _step("return x * next(GAINS)", before="GAINS = (gain for gain in range(100))"),
    _step("return x * sum(gain for gain in range(100))"),
    static=False,
)
_rule(
    "AJ208",
    "A change of state cannot be deferred or undone",
    "A region either runs whole or leaves no trace, so a change that astjit can neither put off nor take back runs as "
    "Python: a write into a NumPy array from outside, or a change of Paddle's own state, as by `paddle.seed` or "
    "`auto_cast`. An array that was made before a split is from outside to the region after it.",
    "make the change outside the compiled function; in place of a write into an array, build a new value or keep the "
    "state in a tensor",
    _step("COUNTS[0] += 1", "return x + 1", before="COUNTS = np.zeros(3)"),
    _step("COUNTS[0] += 1", "return x + 1", before="COUNTS = [0, 0, 0]"),
)
_rule(
    "AJ209",
    "The function is marked eager",
    "`astjit.eager` keeps a function out of every graph, so the statement that calls it runs as Python.",
    "remove `astjit.eager` from the function, or call it outside the compiled one",
    _step("return shift(x) * 2", before="@astjit.eager\ndef shift(x):\n    return x + 1"),
    _step("return shift(x) * 2", before="def shift(x):\n    return x + 1"),
)
_rule(
    "AJ210",
    "An operand is an array on some paths",
    "The operand is a NumPy array after some branches and something else after others. Whenever it is the array, "
    "the statement leaves the graph, and may give another dtype as well.",
    "give the name one type on every path, with `paddle.to_tensor` where it is an array",
    _step("prior = WEIGHTS if x.shape[0] < 8 else x.abs()", "return x * prior", before=_WEIGHTS),
    _step("prior = WEIGHTS if x.shape[0] < 8 else x.abs()", "return x * prior", before=_TENSOR_WEIGHTS),
)
_rule(
    "AJ301",
    "Too many variants",
    "A region is compiled once for each combination of the Python values that it depends on. One of them keeps "
    "changing, and compiling does not repay, so the statements that read it run as Python.",
    "pass the changing value as a tensor or a number, or keep it out of the compiled function",
    _step("global seen", 'seen += "."', "return paddle.tanh(x) * len(seen)", before='seen = ""'),
    _step("global seen", "seen += 1", "return paddle.tanh(x) * seen", before="seen = 0"),
    static=False,
)
_rule(
    "AJ302",
    "The source is too large or too deeply nested",
    "The analyses and passes walk the syntax tree recursively, so its depth and size are bounded.",
    "split the function, or name the parts of a long expression",
    _step("return (", "    x", *["    " + " ".join(["+ 1"] * 20)] * 5, ")"),
    _step("for _ in range(100):", "    x = x + 1", "return x"),
)
_rule(
    "AJ303",
    "Too many operations in one recording",
    "A loop that the graph cannot hold, such as one that fills a dict, is written out round by round. "
    "Past a limit, compiling that would cost more than it saves.",
    "compile the body of the loop instead of the whole loop, or let a tensor's axis do the looping",
    _step("return {gain: x * gain for gain in range(60_000)}"),
    _step('return x * paddle.arange(60_000, dtype="float32").unsqueeze(1)'),
    static=False,
)
_rule(
    "AJ304",
    "The Paddle version is unknown",
    "astjit relies on private parts of Paddle, and compiles nothing under a version that it was not tested with.",
    "install a Paddle version that astjit's requirements allow",
    static=False,
)
_rule(
    "AJ305",
    "An exported model is left to Paddle",
    "astjit runs an exported model by writing it as Python, for the CPU. This one has an operation that Python cannot "
    "call, keeps state between calls, or is meant for another device. Paddle runs it, with the same results.",
    "compile the model's source instead, or export it without quantisation and fused operations",
    static=False,
)
_rule(
    "AJ401",
    "An array operand would crash `to_static`",
    "In Paddle's static mode, `tensor + array` hands the array to a C++ conversion that expects a number, and the "
    "process dies of a segmentation fault. The other arithmetic operators and the comparisons do the same.",
    "convert the array with `paddle.to_tensor`, or use `astjit.compile`",
    _step("return x + WEIGHTS", before=_WEIGHTS, decorator=_TO_STATIC),
    _step("return x + paddle.to_tensor(WEIGHTS)", before=_WEIGHTS, decorator=_TO_STATIC),
)
_rule(
    "AJ402",
    "A random draw would be frozen by `to_static`",
    "`paddle.jit.to_static(full_graph=True)` runs Python once, while it builds the program. A draw from `np.random` "
    "or `random` becomes a constant, and every later call reuses it.",
    "draw with `paddle.rand`, `paddle.randn` or `paddle.randint`, or use `astjit.compile`",
    _step("return x * np.random.rand()", decorator=_TO_STATIC),
    _step("return x * paddle.rand([])", decorator=_TO_STATIC),
)
_rule(
    "AJ901",
    "Internal fault",
    "astjit itself failed. At run time the call falls back to eager, so its result is still right.",
    "please report this, with the message and the function",
    static=False,
)
