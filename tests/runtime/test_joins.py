"""Arms of a branch meet again, so work grows with the number of arms and not of paths."""

import copy

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, load, native_calls, ran_natively, recordings, variants
from harness import outcome
from paddle import nn

import astjit
from astjit.ir.graph import Join, Return
from astjit.ops import effects

WIDTH = 64


def signs(*rows):
    """A tensor for each row of signs, which its first column has."""
    return [(paddle.to_tensor(np.outer(row, np.linspace(1, 2, WIDTH)), "float32"),) for row in rows]


def at_random(count, calls, seed=0):
    return signs(*np.random.default_rng(seed).choice([-1, 1], [calls, count]))


def served(function, calls, **options):
    """Every call matches eager, and native code serves them. Gives the compiled function."""
    compiled = astjit.compile(function, full_graph=True, **options)
    for arguments in calls:
        assert_same(outcome(function, *arguments), outcome(compiled, *arguments))
    assert ran_natively(compiled)
    return compiled


def paths(compiled):
    return sum(isinstance(block.end, Return) for variant in variants(compiled) for block in variant.graph.blocks())


def operations(compiled):
    return sum(effects.is_recorded(node) for variant in variants(compiled) for node in variant.graph.nodes())


class Kept:
    def __init__(self, first):
        self.rows = [first]


def in_a_row(count, form, start="", end="return x"):
    lines = [start, *(form.format(k=k) for k in range(count)), end]
    body = "\n".join(f"    {line}" for part in lines for line in part.splitlines())
    helpers = "def step(x, k):\n    if x[k, 0] > 0:\n        return x * 1.01\n    return x * 0.99\n"
    return load(f"{helpers}def run(x):\n{body}\n", Kept=Kept)["run"]


FORMS = {
    "if": "if x[{k}, 0] > 0:\n    x = x * 1.01",
    "else": "if x[{k}, 0] > 0:\n    x = x * 1.01\nelse:\n    x = x * 0.99",
    "elif": "if x[{k}, 0] > 9:\n    x = x / 2\nelif x[{k}, 0] > 0:\n    x = x * 1.01\nelse:\n    x = x * 0.99",
    "nested": "if x[{k}, 0] > 0:\n    if x[0, 0] > 0:\n        x = x * 1.01\n    x = x * 1.02",
    "expression": "x = x * 1.01 if x[{k}, 0] > 0 else x",
    "and": "if x[{k}, 0] > 0 and x[0, 0] > 0:\n    x = x * 1.01",
    "or": "x = x * (1.01 + (x[{k}, 0] > 0 or x[0, 0] > 0).astype('float32') / 100)",
    "match": "match bool(x[{k}, 0] > 0):\n    case True:\n        x = x * 1.01\n    case _:\n        x = x * 0.99",
    "return": "x = step(x, {k})",
    "number": "if x[{k}, 0] > 0:\n    scale = 1.01\nelse:\n    scale = 0.99\nx = x * scale",
    "tuple": "pair = (x * 1.01, x[0] * 0) if x[{k}, 0] > 0 else (x * 0.99, x[1] / 99)\nx = pair[0] + pair[1]",
}


@pytest.mark.parametrize("form", FORMS)
def test_branches_in_a_row_are_one_path(form):
    compiled = served(in_a_row(7, FORMS[form]), at_random(7, 60))
    assert paths(compiled) == 1 and recordings(compiled) <= 16


def test_thirty_branches_need_at_most_a_recording_each():
    few, many = (served(in_a_row(count, FORMS["if"]), at_random(count, 120)) for count in (10, 30))
    assert recordings(many) <= 31 and native_calls(many) == 1
    assert operations(many) == 3 * operations(few)


def test_each_recording_may_add_but_one_arm():
    compiled = served(in_a_row(8, FORMS["if"]), signs(-np.ones(8), *(np.eye(8) * 2 - 1), np.ones(8), -np.ones(8)))
    assert recordings(compiled) == 9 and paths(compiled) == 1


def test_a_count_and_a_list_come_through_joins():
    form = "if x[{k}, 0] > 0:\n    count += 1\n    kept.append(x[{k}] * 2)"
    function = in_a_row(7, form, "count, kept = 0, [x[0] + 1]", "return paddle.stack(kept).sum(0) * count, len(kept)")
    assert paths(served(function, at_random(7, 60))) == 1


@pytest.mark.parametrize(
    ("start", "append", "items"),
    [
        ("kept = [x[0] + 1]", "kept += [{}]", "kept"),
        ("kept = dict(rows=[x[0] + 1])", "kept['rows'].append({})", "kept['rows']"),
        ("kept = Kept(x[0] + 1)", "kept.rows.extend([{}])", "kept.rows"),
        ("h = x[0] + 1\nkept = [h]", "h = h + {}\n    kept.append(h)", "kept"),
    ],
)
def test_any_way_to_append_comes_through_joins(start, append, items):
    form = "if x[{k}, 0] > 0:\n    " + append.format("x[{k}] * 2")
    compiled = served(in_a_row(5, form, start, f"return paddle.stack({items}).sum(0)"), at_random(5, 40))
    assert paths(compiled) == 1 and recordings(compiled) <= 12


def test_continue_meets_the_end_of_its_round():
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(7)]

    @paddle.no_grad()
    def run(x):
        h = x * 1
        for k, layer in enumerate(layers):
            if x[k, 0] < 0:
                continue
            h = h + paddle.tanh(layer(h))
        return h

    assert paths(served(run, at_random(7, 60))) == 1


def test_arms_of_other_sizes_meet():
    form = "y = y[1:] * 2 if x[{k}, 0] > 0 else paddle.concat([y, y[:1]])"
    assert paths(served(in_a_row(6, form, "y = x + 1", "return y.sum(0), y.shape[0]"), at_random(8, 60))) == 1


def test_an_arm_that_was_never_taken_is_not_evaluated():
    def run(x):
        if x[0, 0] > 0:
            x = x * 2
        elif x[1, 0] > 0:
            x = x[99]
        return x + 1

    served(run, signs([1, 1], [-1, -1], [1, -1], [-1, -1], [-1, 1], [1, 1]))


class Gated(nn.Layer):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        if x[self.k, 0] > 0:
            x = x * 1.1 + paddle.tanh(x) * 0.1
        return x


def test_layers_that_may_give_back_their_input():
    net = nn.Sequential(*map(Gated, range(5)))
    compiled = served(lambda x: net(x) + x, at_random(5, 150))
    assert paths(compiled) <= 2


def test_an_arm_is_recorded_while_an_earlier_layer_has_given_back_its_input():
    net = nn.Sequential(*map(Gated, range(3)))
    calls = signs([1, 1, 1], [-1, 1, -1], [1, -1, 1], [-1, 1, -1], [-1, -1, -1], [1, 1, -1])
    assert recordings(served(lambda x: net(x) + x, calls)) == 3


def keeps_an_alias(x):
    before = x
    if x[0, 0] > 0:
        x = x * 2
    if x[1, 0] > 0:
        x = x + 1
    return x * 3 - before if x[2, 0] > 0 else x * before


def keeps_an_alias_of_its_own(x):
    y = x + 1
    held = [y]
    if x[0, 0] > 0:
        y = y * 2
    return y * 3 - held[0] if x[1, 0] > 0 else y * held[0]


def iterates_an_alias(x):
    total = x * 0
    for item in (x + 1, x):
        if x[0, 0] > 0:
            x = x * 2
        total = total * 3 + item - x
    return total


def swaps(x):
    a, b = x + 1, x * 2
    if x[0, 0] > 0:
        a, b = b, a
    if x[1, 0] > 0:
        a = b
    return a * 3 - b


def asks_for_identity(x):
    y = x * 1
    z = y if x[0, 0] > 0 else y * 2
    w = x if x[1, 0] > 0 else x + 1
    return z + w, z is y, w is x, w in [w], {w: 1, x: 2}[w]


def writes_what_an_arm_gave(x):
    y = x * 1
    z = y[:] if x[0, 0] > 0 else y * 2
    z[0] = 7.0
    return y * 2 + z


def writes_what_an_arm_may_have_given(x):
    y = x * 1
    z = y[:] if x[0, 0] > 0 else y * 1
    y[0] = 7.0
    return y * 2 + z


def writes_in_an_arm(x):
    y = x * 1
    if x[0, 0] > 0:
        y[0] = 7.0
    if x[1, 0] > 0:
        y.scale_(2.0)
    return y * 2 + 1


def tracks_what_an_arm_may_have_given(x):
    y = x * 1
    z = y if x[0, 0] > 0 else y * 2
    y.stop_gradient = False
    return paddle.tanh(z * 2 + 1) * 3 + paddle.exp(z * 0.1), paddle.tanh(x) * 2 + 1


def pins_in_an_arm(x):
    n = int(x[2, 0])
    if x[0, 0] > 0:
        x = x * [2, 3, 4][n]
    return x * n + 1


def pins_after_the_join(x):
    n = 0 if x[0, 0] > 0 else 1
    m = 1 if x[1, 0] > 0 else 2
    return x * [2, 3][n] + [5, 6, 7][m]


def leaves_other_constants(x):
    mode, y = ("add", None) if x[0, 0] > 0 else ("mul", x * 2)
    flag = True if x[1, 0] > 0 else 1
    return (x + 1 if mode == "add" else x * y) * 2, flag


def changes_its_own_object(x):
    state = {"scale": 1}
    if x[0, 0] > 0:
        state["scale"] = 2
    if x[1, 0] > 0:
        state = {"scale": state["scale"] + 3}
    return x * state["scale"] + 1


def advances_an_iterator(x):
    factors = iter([2, 3, 4, 5])
    for k in factors:
        if x[k - 2, 0] > 0:
            break
    return x * sum(factors, 1) + 1


def picks_a_list(x):
    first, second = [x + 1], [x + 1]
    chosen = first if x[0, 0] > 0 else second
    chosen.append(x * 2)
    return sum(first) * 2 - sum(second)


def recurses(x, depth=2):
    if depth and recurses(x, depth - 1)[depth, 0] > 0:
        x = x * 2
    return x * 1.5


def copies(x):
    y = x * 1
    z = y if x[0, 0] > 0 else y * 1
    a, b = copy.deepcopy([y, z])
    return a * 2 + b, a is b


@pytest.mark.parametrize("order", range(2))
@pytest.mark.parametrize(
    "function",
    [
        *(keeps_an_alias, keeps_an_alias_of_its_own, iterates_an_alias, swaps, asks_for_identity, copies),
        *(writes_what_an_arm_gave, writes_what_an_arm_may_have_given, writes_in_an_arm),
        *(tracks_what_an_arm_may_have_given, pins_in_an_arm, pins_after_the_join, leaves_other_constants),
        *(changes_its_own_object, advances_an_iterator, picks_a_list, recurses),
    ],
)
def test_nothing_of_one_arm_leaks_past_the_join(function, order):
    calls = signs([(-1) ** order] * 4) + at_random(4, 40, order)
    served(function, calls)


def test_an_arm_that_sets_the_grad_mode_stays_a_path():
    def run(x):
        y = x * 2 + 1
        if x[0, 0] > 0:
            paddle.set_grad_enabled(False)
        return y

    compiled = astjit.compile(run, full_graph=True)
    for (x,) in at_random(1, 12):
        with paddle.enable_grad():
            compiled(x)
            assert paddle.is_grad_enabled() == bool(x[0, 0] < 0)
    assert ran_natively(compiled)


def test_the_input_itself_comes_back_if_no_arm_replaces_it():
    compiled = astjit.compile(in_a_row(3, FORMS["if"]), full_graph=True)
    for (x,) in at_random(3, 40):
        assert (compiled(x) is x) == bool((x[:, 0] < 0).all())
    assert ran_natively(compiled) and paths(compiled) == 1


def test_an_input_that_is_also_reached_another_way():
    class Box:
        kept = None

    box = Box()

    def run(x):
        if x[0, 0] > 0:
            x = x * 2
        return x * 3 - box.kept

    compiled = astjit.compile(run, full_graph=True)
    for (x,) in signs([-1], [1], [-1], [1], [1], [-1], [1], [-1]):
        box.kept = x
        assert_same(run(x), compiled(x))
    assert ran_natively(compiled)


def test_an_arm_that_changes_something_outside_stays_a_path():
    log = []

    def run(x):
        if x[0, 0] > 0:
            log.append(1)
        if x[1, 0] > 0:
            x = x * 2
        return x + 1

    calls = signs([1, 1], [1, -1], [-1, 1], [-1, -1])
    compiled = agree(run, *calls)
    assert paths(compiled) == 2 and len(log) == 16
    assert sum(isinstance(each, Join) for each in variants(compiled)[0].graph.targets()) == 2


def test_gradients_flow_through_joins():
    def run(x, v, w):
        if x[0, 0] > 0:
            x = paddle.tanh(x @ v) + x * 2
        x = paddle.sin(x @ w) * 0.1 + x if x[1, 0] > 0 else x
        x = x * paddle.exp(x * 0.01) if x[2, 0] > 0 else x * 0.5
        return x.square().mean()

    def observe(function, x):
        paddle.seed(0)
        leaves = [x.tile([20, 1]), paddle.randn([WIDTH, WIDTH]) / 8, paddle.randn([WIDTH, WIDTH]) / 8]
        for leaf in leaves:
            leaf.stop_gradient = False
        loss = function(*leaves)
        loss.backward()
        return loss, [leaf.grad for leaf in leaves]

    compiled = astjit.compile(run, full_graph=True)
    for (x,) in at_random(3, 30):
        assert_same(observe(run, x), observe(compiled, x))
    ((call,),) = (variant.executable.plan.natives.values() for variant in variants(compiled))
    assert paths(compiled) == 1 and any(block.backwards for block in call.blocks.values())


def test_looking_for_the_lists_of_an_object_runs_none_of_its_code():
    asked = []

    class Slotted:
        __slots__ = ("items",)

        def __getattr__(self, name):
            asked.append(name)
            raise AttributeError(name)

    def function(x):
        holder = Slotted()
        holder.items = []
        if x.sum() > 0:
            holder.items.append(x * 2)
        else:
            holder.items.append(x * 3)
        return holder.items[0].tanh()

    agree(function, (paddle.ones([4]),), (-paddle.ones([4]),))
    assert asked == []
