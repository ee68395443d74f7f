"""Whatever inference claims about a value, the real value bears out."""

import ast
import contextlib
import inspect
import itertools
import warnings

import gast
import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astjit.analysis.inference import library_rules, live, numpy_rules
from astjit.analysis.inference.lattice import A_NUMBER, A_TENSOR, Array, Container, Plain, describe


def admits(type_, value):
    return any(atom_admits(atom, value) for atom in type_)


def atom_admits(atom, value):
    if isinstance(atom, Array):
        if not isinstance(value, np.ndarray):
            return not atom.sure and isinstance(value, np.number | np.bool_)
        return value.ndim == atom.rank if atom.exact else value.ndim >= atom.rank
    if isinstance(atom, Plain):
        return type(value) is atom.kind and atom.value in (None, value)
    if isinstance(atom, Container):
        if atom.kind not in ("list", "tuple"):
            return True
        if type(value).__name__ != atom.kind or (atom.items is not None and len(atom.items) != len(value)):
            return False
        return all(map(admits, atom.items or itertools.repeat(atom.element), value))
    if atom in (A_TENSOR, A_NUMBER):
        return isinstance(value, paddle.Tensor if atom == A_TENSOR else np.generic)
    return True


def inferred(source, namespace):
    return live.infer(gast.parse(source).body[0], "", namespace)


OPERANDS = {
    "n": 2,
    "h": 0.5,
    "s": np.float32(2),
    "z": np.array(2.0),
    "v": np.array([1, 0]),
    "m": np.eye(2) + 1,
    "c": np.ones((2, 2, 2)),
    "pair": (2, 2),
    "nothing": [],
    "arrays": [np.ones(2), np.ones(2)],
}


def wrong_claims(expressions):
    wrong, ran = [], 0
    for expression in expressions:
        namespace = {"np": np, "rng": np.random.default_rng(0), "hide": eval("lambda value: value")}
        namespace |= {name: value.copy() if hasattr(value, "copy") else value for name, value in OPERANDS.items()}
        claimed = inferred(f"def f({', '.join(OPERANDS)}): return {expression}", namespace).returns
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            warnings.simplefilter("ignore")
            value = eval(expression, namespace)
            ran += 1
            if not admits(claimed, value):
                wrong.append(f"{expression}: {describe(claimed)}, but {value!r}")
    assert ran
    return wrong


FORMS = [
    *OPERANDS,
    "hide(z)",
    "hide(m)",
    "m, 0",
    "v, 0",
    "m, m",
    "v, v",
    "v, m",
    "m, n",
    "n, n",
    "s, z",
    "z, ()",
    "m, -1",
]
FORMS += ["arrays, 0", "arrays, None", "m, axis=0", "m, axis=0, keepdims=True", "m, axis=(0, 1)", "m, h, n", "n, h, n"]


def test_numpy_functions():
    names = sorted(set(numpy_rules._RULES) - {*numpy_rules.ELEMENTWISE} | {"add", "clip", "exp", "float32", "round"})
    assert wrong_claims(f"np.{name}({form})" for name in names for form in FORMS) == []


def test_random_draws():
    forms = ["", "n", "h", "v", "1, 3", "1, 3, n", "1, 3, pair", "1, 3, ()", "size=n", "1, size=pair", "m, 9", "*pair"]
    names = [*numpy_rules._DRAWS, "rand", "randn", "permutation"]
    assert wrong_claims(f"{o}.{name}({form})" for o in ("np.random", "rng") for name in names for form in forms) == []


def test_methods_operators_and_indices():
    methods = "T shape copy() sum() sum(0) max(-1) astype(int) reshape(-1) reshape(2,2) reshape(()) squeeze() clip(0,1)"
    indices = "0 : ... None 0,0 :,0 ...,0 0,... v v,v v,0 m>1 s>1 True () hide(0) :,None [0] pair 0,0,0 nothing"
    owners = [*"szvmc", "hide(m)", "np.asarray(hide(z))", "np.asarray(hide(m))", "(np.asarray(hide(z))+1)"]
    expressions = [f"{owner}.{method}" for owner in owners for method in methods.split()]
    expressions += [f"{owner}[{index}]" for owner in owners for index in indices.split()]
    expressions += [f"{a} {op} {b}" for a in OPERANDS for b in OPERANDS for op in ("+", "*", "/", "**", "@", "<", "==")]
    assert wrong_claims(expressions + [f"-{name}" for name in OPERANDS]) == []


@pytest.mark.parametrize("owner", [paddle, paddle.nn.functional, paddle.Tensor])
def test_paddle_annotates_no_other_result_for_the_functions_that_give_a_tensor(owner):
    functions = {name: getattr(owner, name, None) for name in library_rules.GIVES_A_TENSOR}
    results = {name: f.__annotations__.get("return") for name, f in functions.items() if inspect.isfunction(f)}
    assert len(results) > 20
    assert {name: result for name, result in results.items() if not str(result or "Tensor").endswith("Tensor")} == {}


NAMES = st.sampled_from("abc")
VALUES = st.one_of(
    NAMES,
    st.sampled_from(["1", "np.ones(2)", "np.float32(2)", "paddle.ones([2])", "None", "[]"]),
    st.builds(
        str.format, st.sampled_from(["[{}]", "({}, {})", "{}[0]", "{} * 2", "({} if coin() else {})"]), NAMES, NAMES
    ),
    st.builds(
        str.format, st.sampled_from(["[i for i in {}]", "(coin() and ({} := 1.5))", "pick({}, {})"]), NAMES, NAMES
    ),
)
SIMPLE = st.one_of(
    st.builds("{} = {}".format, NAMES, VALUES),
    st.builds("{} = {}".format, NAMES, VALUES),
    st.builds(
        str.format, st.sampled_from(["{0}, {1} = {1}, {0}", "{}.append({})", "spoil({})", "{} = {} = []"]), NAMES, NAMES
    ),
    st.sampled_from(["fail()", "if coin(): break", "if coin(): continue"]),
)
COMPOUND = [
    "if coin():\n{}\nelse:\n{}",
    "if isinstance(a, np.ndarray):\n{}\nelse:\n{}",
    "if b is None or isinstance(c, (list, int)):\n{}\nelse:\n{}",
    "while coin():\n{}\nelse:\n{}",
    "for _ in range(3):\n{}",
    "try:\n{}\nexcept Exception:\n{}",
    "try:\n{}\nfinally:\n{}",
    "with suppress(Exception):\n{}",
    "match coin():\n case True:\n  if 1:\n{}".replace("{}", "{2}"),
]


def indented(statements, by=" "):
    return "\n".join(by + line for statement in [*statements, "see(a, b, c)"] for line in statement.split("\n"))


def compounds(statement):
    block = st.lists(statement, min_size=1, max_size=3)
    build = lambda form, x, y: form.format(indented(x), indented(y), indented(x, "   "))  # noqa: E731
    return st.builds(build, st.sampled_from(COMPOUND), block, block)


def pick(first, second):
    return first if first is not None else second


@settings(max_examples=max(settings().max_examples, 150))
@given(st.lists(st.recursive(SIMPLE, compounds, max_leaves=10), min_size=2, max_size=5), st.randoms())
def test_random_programs(statements, random):
    source = f"def f():\n a = 1; b = np.ones(2); c = [b]\n for _ in range(2):\n{indented(statements, '  ')}"
    namespace = {"np": np, "paddle": paddle, "suppress": contextlib.suppress, "pick": pick, "isinstance": isinstance}
    namespace |= {"list": list, "int": int, "range": range}
    # `see` reads through a comparison, which does not let a list escape, and so puts its contents to the test.
    facts = inferred(source.replace("see(a, b, c)", "a is b is c"), namespace)
    seen = {node.lineno: [node.left, *node.comparators] for node in facts.types if len(getattr(node, "ops", ())) == 2}
    wrong = []

    def see(*values):
        line = inspect.currentframe().f_back.f_lineno
        if line not in seen or not all(admits(facts.types[name], value) for name, value in zip(seen[line], values)):
            wrong.append((line, values))

    helpers = {"see": see, "coin": lambda: next(coins, False), "fail": lambda: next(coins, False) and 1 / 0}
    exec(
        compile(ast.parse(source), "", "exec"), real := namespace | helpers | {"spoil": lambda items: items.append("")}
    )
    for _ in range(4):
        coins = iter([random.random() < 0.5 for _ in range(12)])
        with contextlib.suppress(Exception):
            real["f"]()
    assert not wrong, source
