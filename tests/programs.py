"""A Hypothesis strategy for programs: nested control flow, exits, lists, generators, mutation, aliasing and host calls.

Tensors hold small whole numbers in float64, so fused arithmetic is exact and every branch goes as in eager.
"""

from hypothesis import strategies as st

PRELUDE = """
import numpy as np
G = 1
class Box:
    def __init__(self):
        self.count, self.log, self.table, self.kept = 0, [], {"p": 1}, paddle.ones([1], "float64")
    @property
    def twice(self):
        return self.count % 3 * 2
def host(box, value):
    box.log.append(np.asarray(value).tolist())
def wrap(t):
    return t % 17 - 8
def rows(t, count):
    for i in range(count):
        if t.sum() > 12:
            return
        sent = yield t + i
        t = wrap(t * 2) if sent is None else sent
def choose(t, u):
    return t if t.max() > u.max() else u + 1
def gate(t, u):
    if t[0] > u[0]:
        return wrap(t - u)
    if t[0] > 0:
        t = wrap(t * 2)
    return t
"""

TENSORS = st.sampled_from("abc")
INTS = st.sampled_from("nk")
SMALL = st.integers(-2, 3).map(str)


def form(text, *parts):
    return st.tuples(*parts).map(lambda chosen: text.format(*chosen))


def numbers(pure):
    own = [INTS, SMALL, form("{}.shape[0]", TENSORS), form("({} + {}) % 5", INTS, INTS), form("min({}, 2)", INTS)]
    own += [st.just("len(kept) % 4"), form("(2 if {}[0] > 0 else {})", TENSORS, INTS)]
    state = st.sampled_from(["G % 4", "box.count % 4", "box.twice", "len(acc)", "box.table['p']"])
    return st.one_of(*own) if pure else st.one_of(*own, state, form("int({}.max()) % 3", TENSORS))


def tensors(pure):
    number = numbers(pure)
    own = [
        TENSORS,
        form("wrap({} {} {})", TENSORS, st.sampled_from("+-*"), TENSORS),
        form("wrap({} {} ({}))", TENSORS, st.sampled_from("+-*"), number),
        form("wrap({} + {}.sum())", TENSORS, TENSORS),
        form("paddle.where({} > 0, {}, -{})", TENSORS, TENSORS, TENSORS),
        form("{}.flip(0)", TENSORS),
        form("{}[:]", TENSORS),
        form("{}.clone()", TENSORS),
        form("choose({}, {})", TENSORS, TENSORS),
        form("gate({}, {})", TENSORS, TENSORS),
        form("({} if {}[0] > 0 else wrap({} + 1))", TENSORS, TENSORS, TENSORS),
        form(
            "wrap({} + {})", TENSORS, st.sampled_from(["kept[-1]", "kept[0]", "sum(kept)", "paddle.stack(kept).sum(0)"])
        ),
        form("wrap({} + paddle.concat(kept).max())", TENSORS),
        form("paddle.stack([wrap(x * i + y) for i, (x, y) in enumerate(zip({}, {}))])", TENSORS, TENSORS),
        form("wrap({} + sum(x if x > 0 else x * 2 for x in {}))", TENSORS, TENSORS),
        form("wrap(paddle.stack([{0}, *list(rows({0}, 3))]).sum(0))", TENSORS),
        form("wrap(sum(rows({}, 2), {}))", TENSORS, TENSORS),
        form("wrap(sum([t * i for i, t in enumerate(({}, {}))]))", TENSORS, TENSORS),
    ]
    other = [
        form("wrap({} + box.kept)", TENSORS),
        form("wrap({} + paddle.randint(0, 3, [1]).astype('float64'))", TENSORS),
        form("wrap({} + np.ones(1))", TENSORS),
        form("paddle.to_tensor({}.numpy() * 2 % 5)", TENSORS),
        form("(acc[-1] if acc else {})", TENSORS),
        form("wrap({0} + {0}[{0} > 0].shape[0])", TENSORS),
        st.just("late()"),
    ]
    return st.one_of(own if pure else own + other)


def conditions(pure):
    simple = st.one_of(
        form("{}.sum() > {}", TENSORS, numbers(pure)), form("{}[0]", TENSORS), form("{} > {}", INTS, numbers(pure))
    )
    chained = form("-3 < {}.min() <= {}", TENSORS, INTS)
    return st.one_of(
        simple,
        simple,
        chained,
        form("not {}", simple),
        form("{} {} {}", simple, st.sampled_from(["and", "or"]), simple),
    )


def simple_statements(pure):
    tensor, number = tensors(pure), numbers(pure)
    own = [
        form("{} = {}", TENSORS, tensor),
        form("{} = {}", TENSORS, tensor),
        form("{} = {}", INTS, number),
        form("{} += 1", INTS),
        form("kept.append({})", tensor),
        form("{}, {} = {}, {}", TENSORS, TENSORS, tensor, tensor),
    ]
    other = [
        form("{}[0] = {}", TENSORS, number),
        form("{}.scale_(-1.0)", TENSORS),
        form("{}[1:] = {}[:-1] + 1", TENSORS, TENSORS),
        form("acc.append({})", tensor),
        form("box.log.append({})", st.one_of(number, form("{} * 1", TENSORS))),
        form("box.count += {}", number),
        form("box.kept = {}[:1] * 1", TENSORS),
        form("box.table['p'] = {}", number),
        form("G = {}", number),
        form("host(box, {})", st.one_of(TENSORS, INTS)),
        form("maybe = {}", tensor),
        form("{} = maybe", TENSORS),
        form("late = lambda: {} + 1", TENSORS),
        form("assert {}", conditions(pure)),
        form("stream = rows({}, 3)", TENSORS),
        form("{0} = next(stream, {0})", TENSORS),
    ]
    return st.one_of(own if pure else own + other)


@st.composite
def blocks(draw, pure, depth, in_loop=False):
    def inner(loop=in_loop):
        return ["    " + line for line in draw(blocks(pure, depth - 1, loop))]

    lines = []
    compound = ["if", "if", "elif", "match", "while", "for", "each"] + ([] if pure else ["rows", "try", "with"])
    for _ in range(draw(st.integers(1, 3))):
        kind = draw(st.sampled_from(["simple"] * 4 + ["exit"] + (compound if depth else [])))
        if kind == "simple":
            lines.append(draw(simple_statements(pure)))
        elif kind == "exit":
            way = draw(st.sampled_from(["return a, b + c"] + ["break", "continue"] * in_loop))
            lines += [f"if {draw(conditions(pure))}:", f"    {way}"]
        elif kind == "if":
            lines += [f"if {draw(conditions(pure))}:", *inner()]
        elif kind == "elif":
            lines += [f"if {draw(conditions(pure))}:", *inner(), f"elif {draw(conditions(pure))}:", *inner()]
        elif kind == "match":
            cases = ["case True:", *inner(), f"case _ if {draw(conditions(pure))}:", *inner()]
            lines += [f"match bool({draw(TENSORS)}[0] > 0):", *("    " + line for line in cases)]
        elif kind == "each":
            lines += [
                f"for k, x in enumerate({draw(TENSORS)}):",
                draw(form("    {0} = wrap({0} + x)", TENSORS)),
                *inner(True),
            ]
        elif kind == "while":
            fuel = f"fuel{depth}"
            lines += [
                f"{fuel} = 0",
                f"while {fuel} < 5 and ({draw(conditions(pure))}):",
                f"    {fuel} += 1",
                *inner(True),
            ]
        elif kind == "for":
            lines += [f"for {draw(st.sampled_from('_k'))} in range(({draw(numbers(pure))}) % 5):", *inner(True)]
        elif kind == "rows":
            lines += [draw(form("for {} in rows({}, 2):", TENSORS, TENSORS)), *inner(True)]
        elif kind == "try":
            clause = draw(st.sampled_from(["finally:", "except (AssertionError, NameError):"]))
            lines += ["try:", *inner(), clause, *inner()]
        else:
            lines += ["with paddle.no_grad():", *inner()]
        if kind in ("if", "elif", "while", "for") and draw(st.booleans()):
            lines += ["else:", *inner()]
    return lines


@st.composite
def programs(draw, pure=False):
    """Source that defines `run(a, b, n, box)`. A pure program has no state, no host work and no write in place."""
    start = ["c, k, kept = a + b, 1, [a * 1]"]
    if not pure:
        start += ["global G", "acc, late, stream = [], (lambda: a), iter(())", "if n > 2: maybe = a"]
    body = [
        *start,
        *draw(blocks(pure, 2)),
        *draw(blocks(pure, 2)),
        "return a, b + c + kept[-1]" if pure else "return a, b, c, n, k, acc, kept",
    ]
    return PRELUDE + "def run(a, b, n, box):\n" + "".join(f"    {line}\n" for line in body)


@st.composite
def calls(draw, changing_shapes=False):
    """Argument lists: the two tensors' values, the int, and whether both tensors are one."""
    sizes = st.integers(2, 6) if changing_shapes else st.just(3)

    @st.composite
    def call(draw):
        size = draw(sizes)
        values = st.lists(st.integers(-4, 6), min_size=size, max_size=size)
        return draw(values), draw(values), draw(st.integers(0, 4)), draw(st.sampled_from([False, False, False, True]))

    return draw(st.lists(call(), min_size=3, max_size=5))
