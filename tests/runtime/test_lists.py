"""Loops that carry lists, and loops over what varies, each in one variant for any count."""

import numpy as np
import paddle
import pytest
from agreement import assert_same, is_compiled, ran_natively, recordings, variants
from harness import outcome

import astjit
from astjit.bridge.rows import Rows
from astjit.ops import effects

COUNTS = (3, 5, 4, 9, 1, 2, 7, 90, 6)
LATER = (8, 1, 2, 13, 300)


def rows(count):
    paddle.seed(count)
    return (paddle.randn([count, 48]),)


def items(count):
    return ([row * 1 for row in rows(count)[0]],)


def ragged(count):
    return ([paddle.randn([2 + at % 3, 48]) for at in range(count)],)


def served(function, arguments, observe=outcome, **options):
    """After a few counts, any other matches eager and needs no recording. Gives the plan that serves them."""
    compiled = astjit.compile(function, full_graph=True, **options)
    for counts in (COUNTS * 2, LATER):
        before = recordings(compiled)
        for given in map(arguments, counts):
            assert_same(observe(function, *given), observe(compiled, *given))
    assert recordings(compiled) == before and len(variants(compiled)) <= 2 and ran_natively(compiled)
    return next(variant.executable.plan for variant in variants(compiled) if variant.graph.loops())


def appends(x):
    kept = []
    for k in range(len(x)):
        kept.append(paddle.tanh(x[k]) * k)
    return paddle.stack(kept, axis=1)


def comprehends(x):
    return paddle.stack([paddle.tanh(row * 2).sum() for row in x])


def concatenates_other_sizes(x):
    return paddle.concat([x[: k + 1, :3].T * 2 for k in range(x.shape[0])], 1)


def sums_a_list(x):
    return sum([paddle.exp(row) * 0.5 for row in x])


def sums_a_generator(x):
    return sum(paddle.exp(row) * 0.5 for row in x)


def running(x):
    total = x[0] * 0
    for row in x:
        total = total * 0.5 + row
        yield total * 2


def lists_a_generator(x):
    return paddle.stack(list(running(x)))


def zips_and_enumerates(x):
    kept = []
    for at, (a, b) in enumerate(zip(x, x * 2), start=1):
        kept += [a * b + at]
    return paddle.concat(kept)


def reads_its_last(x):
    states = [paddle.zeros([48])]
    for row in x:
        states.append(paddle.tanh(states[-1] + row))
    return paddle.stack(states) + len(states), states[-1] + states[0]


def nests(x):
    return paddle.stack([paddle.stack([(a * b).sum() for b in x[:4]]) for a in x])


def counts_and_compares(x):
    return x.mean(0) * sum(1 for _ in x) + max(k * (9 - k) for k in range(len(x)))


def counts_down(x):
    gain, gains = x[0] * 0, []
    for t in reversed(range(len(x))):
        gain = paddle.tanh(x[t]) + gain * 0.9
        gains.append(gain)
    return paddle.concat(x=gains, axis=0)


def extends_and_maps(x):
    kept = [x[0] * 2]
    kept.extend(row * 2 + 1 for row in map(paddle.tanh, reversed(x)))
    return paddle.stack(kept, 1)


NATIVE = [
    *(appends, comprehends, concatenates_other_sizes, sums_a_list, sums_a_generator, lists_a_generator),
    *(zips_and_enumerates, reads_its_last, nests, counts_and_compares, counts_down, extends_and_maps),
]


@pytest.mark.parametrize("function", NATIVE)
def test_a_loop_over_any_number_of_rows_is_native(function):
    assert not served(function, rows).graph.loops()


def returns_its_list(x):
    return [paddle.tanh(row) * 2 + 1 for row in x]


def picks_by_number(x):
    kept = [paddle.tanh(row) * 2 + 1 for row in x]
    return kept[len(kept) // 2] * 2


def passes_twice(x):
    kept = []
    for row in x:
        y = paddle.tanh(row) * 2 + 1
        kept.append(y)
    return paddle.stack([a * b + 1 for a, b in zip(kept, x)])


def reverses_and_adds(x):
    return paddle.stack([x[0]] + list(reversed([paddle.tanh(row) * 2 + 1 for row in x])))  # noqa: RUF005


def sorts_in_each_round(x):
    return paddle.stack([paddle.msort(paddle.tanh(row) * 2 + 1) for row in x])


def writes_an_item_later(x):
    kept, last = [], x[0] * 1
    for row in x:
        last.scale_(2.0)
        last = paddle.tanh(row) * 2 + 1
        kept.append(last)
    return paddle.stack(kept)


@pytest.mark.parametrize(
    "function",
    [returns_its_list, picks_by_number, passes_twice, reverses_and_adds, sorts_in_each_round, writes_an_item_later],
)
def test_a_real_list_is_carried_where_a_pile_would_not_do(function):
    assert any(node.op == effects.APPEND for node in served(function, rows).graph.nodes())


def test_a_filter_and_a_continue():
    def run(x):
        kept = [x[0] * 0]
        for row in x:
            if row[0] > 0:
                continue
            kept.append(row * 2 if row[1] > 0 else -row)
        return paddle.stack(kept)

    compiled = astjit.compile(run, full_graph=True)
    for count in range(2, 60):
        assert_same(run(*rows(count)), compiled(*rows(count)))
    assert recordings(compiled) < 16 and len(variants(compiled)) <= 2 and ran_natively(compiled)


@pytest.mark.parametrize("arguments", [items, ragged])
@pytest.mark.parametrize(
    "function",
    [
        lambda xs: paddle.stack([paddle.tanh(x * 2).mean() for x in xs]),
        lambda xs: sum(x.sum() * at for at, x in enumerate(xs)) / len(xs),
        lambda xs: paddle.concat([xs[k] * 2 + 1 for k in range(len(xs))]),
    ],
)
def test_an_argument_that_is_a_list_of_any_length(function, arguments):
    assert served(function, arguments).is_one_call


def test_two_arguments_whose_lengths_change_together():
    def run(xs, ys):
        return paddle.stack([paddle.tanh(a * b).sum() + ys[at].mean() for at, (a, b) in enumerate(zip(xs, ys))])

    assert served(run, lambda count: items(count) + items(count)).is_one_call


def test_the_rows_of_an_array_of_any_length():
    def run(array):
        return sum(np.tanh(row) * 2 for row in array)

    compiled = astjit.compile(run, full_graph=True)
    for count in COUNTS[:4] * 2:
        assert_same(run(array := rows(count)[0].numpy()), compiled(array))
    assert recordings(compiled) == 2 and is_compiled(compiled)


def tracks_an_item(xs, _):
    kept = [paddle.tanh(x) * 2 for x in xs]
    kept[0].stop_gradient = False
    return paddle.tanh(kept[len(kept) // 3] * 2 + 1) * 3


def tracks_what_may_be_an_item(xs, other):
    other.stop_gradient = False
    return paddle.stack([paddle.tanh(x * 2 + 1) * 3 for x in xs])


@pytest.mark.parametrize("function", [tracks_an_item, tracks_what_may_be_an_item])
def test_an_item_that_comes_to_require_a_gradient(function):
    def arguments(count, is_item):
        (xs,) = items(count)
        return xs, xs[1] if is_item else xs[1] * 1

    compiled = astjit.compile(function, full_graph=True)
    for call in [(3, False), (4, False), (4, False), (2, False), (4, True), (2, True)]:
        assert_same(function(*arguments(*call)), compiled(*arguments(*call)))
    assert ran_natively(compiled)


def test_padding_to_the_longest_of_any_number():
    def run(xs):
        longest = max(x.shape[0] for x in xs)
        return paddle.stack([paddle.concat([x, paddle.zeros([longest - x.shape[0], 48])]) for x in xs]) * 2

    assert served(run, ragged).is_one_call


def test_a_list_that_stops_being_of_like_tensors():
    def run(xs):
        return sum([(x * 2 + 1).sum().astype("float32") for x in xs] + [paddle.zeros([])]), xs[0] is xs[-1]

    def plain(xs):
        return paddle.stack([(x * 2 + 1).sum().astype("float32") for x in xs]), max(xs, key=lambda x: x.ndim)

    a, b = items(2)[0]
    odd = [[a, a], [a, b.astype("float64")], [a, b[::2]], [a, b.reshape([6, 8])], [a, b[:0]], [a, None], [], (a, b)]
    for function in (run, plain, comprehends):
        compiled = astjit.compile(function)
        for xs in [*(items(count)[0] for count in (2, 3, 4, 5)), *odd, *odd]:
            assert_same(outcome(function, xs), outcome(compiled, xs))
        assert ran_natively(compiled)


def test_an_item_of_an_argument_comes_back_as_itself():
    def run(xs):
        best = xs[0] * 0 - 9
        for x in xs:
            if (x * 2).sum() > (best * 2).sum():
                best = x
        return best

    compiled = astjit.compile(run, full_graph=True)
    for count in range(2, 30):
        (xs,) = items(count)
        assert compiled(xs) is run(xs)
    assert ran_natively(compiled)


def test_items_that_do_not_fit_together_raise_as_in_eager():
    def run(x, odd):
        return paddle.stack([paddle.tanh(x[k, : 4 + (k + 1) // odd]) * 2 for k in range(len(x))])

    compiled = astjit.compile(run)
    for count, odd in [(3, 9), (4, 8), (5, 9), (6, 8), (6, 5), (7, 9)]:
        assert_same(outcome(run, *rows(count), odd), outcome(compiled, *rows(count), odd))
    assert ran_natively(compiled)


def slices_its_list(x):
    return paddle.stack([row * 2 for row in x][::-1])


def iterates_while_it_grows(x):
    queue, total = [x[0] * 1], x[0] * 0
    for item in queue:
        total = total + item
        if len(queue) == 1:
            for row in x:
                queue.append(row * 2)
    return total


def test_the_last_item_may_be_the_first():
    def run(x):
        kept = [paddle.tanh(row) * 2 + 1 for row in x]
        return kept[-1] * 2 + 1, kept[-1] is kept[0]

    compiled = astjit.compile(run, full_graph=True)
    for count in (3, 4, 4, 1, 4):
        assert_same(run(*rows(count)), compiled(*rows(count)))
    assert ran_natively(compiled)


@pytest.mark.parametrize("function", [slices_its_list, iterates_while_it_grows])
def test_any_other_use_of_a_list_takes_its_items_one_by_one(function):
    compiled = astjit.compile(function, full_graph=True)
    for count in (3, 4, 5, 3, 4, 5, 6, 3, 4, 5, 6):
        assert_same(function(*rows(count)), compiled(*rows(count)))
    assert ran_natively(compiled)


def recurrent(x, w):
    states = [paddle.tanh(x[0].tile([256, 1]))]
    for t in range(x.shape[0]):
        states.append(paddle.tanh(states[-1] @ w * 0.1 + x[t]))
    return states


def with_gradients(function, x, w):
    x, w = x.detach(), w.detach()
    x.stop_gradient = w.stop_gradient = False
    results = paddle.utils.flatten(function(x, w))
    sum(result.sin().mean() for result in results).backward()
    return results[-1], x.grad, w.grad


def with_weight(count):
    return *rows(count), rows(48)[0]


@pytest.mark.parametrize("finish", [paddle.stack, lambda states: paddle.concat(states, 1), sum])
def test_gradients_of_a_list_join_autograd_once_and_add_one_row_a_round(finish):
    plan = served(lambda x, w: finish(recurrent(x, w)), with_weight, with_gradients)
    (call,) = plan.natives.values()
    assert call.is_taped and not plan.graph.loops()
    in_loop = (block for block in call.blocks.values() if block.backwards and len(block.recorded.inputs) > 3)
    assert any("scatter_add" in step.label for block in in_loop for step in block.backwards[-1].steps)


def test_gradients_of_a_list_that_holds_a_tensor_twice():
    def run(x, w):
        states = [paddle.tanh(x[0].tile([256, 1]))]
        for row in x:
            states += [paddle.tanh(states[-1] @ w * 0.1 + row)] * 2
        return paddle.stack(states)

    (call,) = served(run, with_weight, with_gradients).natives.values()
    assert call.is_taped


def test_rows_share_a_backward_where_the_loop_runs_from_python(monkeypatch):
    def run(x, w):
        states = recurrent(x, w)
        return paddle.stack(states), states[-1]

    monkeypatch.setattr("astjit.compiler.placement.unprofitable", lambda *_: ())
    plan = served(run, with_weight, with_gradients)
    assert any(node.op == effects.ROWS for node in plan.graph.nodes())


def test_each_returned_item_has_a_backward_of_its_own():
    def observe(function, x):
        x = x.detach()
        x.stop_gradient = False
        for loss in function(x):
            loss.backward()
        return x.grad

    compiled = astjit.compile(returns_its_list, full_graph=True)
    for count in COUNTS:
        assert_same(observe(returns_its_list, *rows(count)), observe(compiled, *rows(count)))
    assert recordings(compiled) == 2 and is_compiled(compiled)


@pytest.mark.parametrize("order", [range(300), range(299, -1, -1), [5, 250, -1, 7, 8, 9, 6]])
def test_rows_are_eagers_views(order):
    x = rows(300)[0].T.contiguous()
    x.stop_gradient = False
    taken = Rows(x, 1)
    picked = [taken[at] for at in order]
    assert_same([x[:, at] for at in order], picked)
    assert [row.data_ptr() for row in picked] == [x[:, at].data_ptr() for at in order]
    sum(picked[-2:]).sum().backward()
    assert x.grad.sum(0).nonzero().flatten().tolist() == sorted(order[-2:])
    with pytest.raises(IndexError):
        taken[300]


def test_verify_compares_lists():
    compiled = astjit.compile(lambda xs: [paddle.tanh(x) * 2 for x in xs], verify=True)
    for count in COUNTS:
        assert len(compiled(*items(count))) == count
    assert ran_natively(compiled)
