"""Native code that writes into a tensor from outside does what eager does, or leaves no trace."""

import itertools
import signal
import threading
from operator import setitem

import numpy as np
import paddle
import pytest
from agreement import assert_same, variants
from harness import outcome
from paddle import nn

import astjit
from astjit.compiler import frozen
from astjit.targets import steps
from astjit.targets.replay import undo
from astjit.targets.replay.undo import Journal

ROW = paddle.linspace(-1, 1, 6)
T = paddle.to_tensor


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr("astjit.compiler.placement.unprofitable", lambda *_: ())


@pytest.fixture
def undone(monkeypatch):
    """The native writes that have been undone."""
    writes, restore = [], undo._restore_logged
    monkeypatch.setattr(undo, "_restore_logged", lambda log: writes.extend(log[3::4]) or restore(log))
    return writes


def table(rows=5):
    return paddle.arange(rows * 6, dtype="float32").reshape([rows, 6]).clone()


def executable_of(compiled):
    return [variant.executable for variant in variants(compiled) if variant.executable][-1]


def inputs_of(executable, **given):
    return [given[value.name] for value in executable.plan.graph.inputs]


def writing_calls(compiled):
    return sum(bool(node.writes) for node in executable_of(compiled).natives)


def compared(function, *makers, rounds=3, **options):
    """Each maker gives fresh arguments. They and the results must end as in eager."""
    compiled = astjit.compile(function, **options)
    for _, make in itertools.product(range(rounds), makers):
        runs = [(outcome(each, *arguments), arguments) for each in (function, compiled) for arguments in [make()]]
        assert_same(*runs)
    return compiled


def write_thrice(cache, x, n):
    cache[n] = x.tanh()
    cache[n:, 1::2].scale_(2.0)
    cache[:, T([4, 0, 4])] = x[:3]


def failed_check(cache, x, n, index):
    write_thrice(cache, x, n)
    return x * 2 if cache[n, 1] < 0 else x


def index_out_of_range(cache, x, n, index):
    write_thrice(cache, x, n)
    return cache[index]


def write_out_of_range(cache, x, n, index):
    write_thrice(cache, x, n)
    cache[index] = x


def later_paddle_call(cache, x, n, index):
    write_thrice(cache, x, n)
    return paddle.index_fill(cache, index, 0, 1.0)


def later_segment(cache, x, n, index):
    write_thrice(cache, x, n)
    cache[0] = cache.msort()[-1]
    return cache[index]


@pytest.mark.parametrize(
    "function", [failed_check, index_out_of_range, write_out_of_range, later_paddle_call, later_segment]
)
def test_an_exit_undoes_every_write(function, undone):
    compiled = compared(function, lambda: (table(), ROW, 1, T([2])))
    assert writing_calls(compiled) == 1 + (function is later_segment)
    cache, executable = table(), executable_of(compiled)
    assert executable.run(*inputs_of(executable, cache=cache, x=-ROW, index=T([7]))) is None
    assert len(undone) >= 3, "it exits before its writes"
    assert_same(table(), cache)


def test_a_signal_during_the_native_call_undoes_every_write(undone):
    class Deadline(Exception):
        pass

    def too_late(*_):
        raise Deadline

    executable = executable_of(compared(lambda cache, x: write_thrice(cache, x, 1), lambda: (table(), ROW)))
    at_its_end = steps.observing(lambda step: step or signal.raise_signal(signal.SIGALRM))
    previous, cache = signal.signal(signal.SIGALRM, too_late), table()
    try:
        with at_its_end, pytest.raises(Deadline):
            executable.run(*inputs_of(executable, cache=cache, x=ROW))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert (len(undone), cache.inplace_version) == (3, 0)
    assert_same(table(), cache)


def test_views_see_the_write_and_versions_count_it():
    def function(cache, x):
        write_thrice(cache, x, 2)
        return cache

    compiled, cache, expected = astjit.compile(function), table(), table()
    column, address = cache[:, 4], cache.data_ptr()
    for _ in range(4):
        assert compiled(cache, ROW) is cache
        function(expected, ROW)
    assert writing_calls(compiled) == 1 and cache.data_ptr() == address
    assert_same((expected[:, 4], expected.inplace_version), (column, column.inplace_version))


def test_autograd_notices_that_a_saved_tensor_was_written():
    compiled = compared(lambda cache, x: write_thrice(cache, x, 0), lambda: (table(), ROW))
    cache, weight = table(), paddle.ones([6]).requires_grad_()
    loss = (cache * weight).sum()
    compiled(cache, ROW)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert writing_calls(compiled) == 1


def write_then_read(target, other):
    before = other * 1
    target[1:3] = -1
    return before + other


@pytest.mark.parametrize(
    ("pick", "is_native"),
    [
        (lambda x: (x[:4], x[4:]), True),
        (lambda x: (x[4:], x[:4].flip(1)), True),
        (lambda x: (x[:4], x[2:6]), False),
        (lambda x: (x[2:6], x[:4]), False),
        (lambda x: (x[:4], x[:4]), False),
        (lambda x: (x[:4], x[4:0:-1]), False),
        (lambda x: (x[4:], x[::2]), False),
        (lambda x: (x[::2], table(4)), False),
    ],
)
def test_inputs_that_overlap_or_are_strided_are_written_by_paddle(pick, is_native, monkeypatch):
    compiled = compared(write_then_read, lambda: (table(4), table(4)))
    logs, log = [], Journal.log
    monkeypatch.setattr(Journal, "log", lambda *args: logs.append(args) or log(*args))
    wholes = table(8), table(8)
    assert_same(*((function(*pick(x)), x) for function, x in zip((write_then_read, compiled), wholes)))
    assert (len(logs), len(variants(compiled))) == (is_native, 1)


STATEMENTS = {
    "shift": (lambda x: setitem(x, slice(1, None), x[:-1]), 1),
    "transposition": (lambda x: setitem(x, ..., x.T), 1),
    "twice itself": (lambda x: x.add_(x), 1),
    "mask": (lambda x: setitem(x, x > 9, 0.5), 1),
    "extra axes": (lambda x: setitem(x, 0, x[4:5] * 2), 1),
    "through a reshape": (lambda x: x[1:].reshape([3, -1])[:, 2].zero_(), 1),
    "a row of itself": (lambda x: x.add_(x[0]), 0),
    "a row of a private tensor": (lambda x: (y := x * 2).add_(y[0]), 0),
    "through a copy": (lambda x: x.T.flatten().zero_(), 0),
    "rows by scatter": (lambda x: x.scatter_(T([1]), x[:1] * 2), 0),
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_forms_of_writing(name):
    statement, calls = STATEMENTS[name]
    compiled = compared(lambda x: statement(x) is None or x * 2, lambda: (table(6),))
    compared(statement, lambda: (table(6),), verify=True)
    assert writing_calls(compiled) == calls


def test_what_was_read_before_a_write_is_kept_without_a_copy_of_the_whole():
    def function(cache, weight, n):
        old, doubled = cache[n].clone(), cache[n + 1] * 2
        cache[n : n + 2] = 0.5
        return old @ weight + doubled + cache[n]

    compiled = compared(function, *(lambda n=n: (table(500), table(6), n) for n in (1, 2, 3)))
    ((program,),) = (call.programs for call in executable_of(compiled).plan.natives.values())
    assert writing_calls(compiled) == 1 and program.arena_bytes < 1000


@pytest.mark.parametrize("position", [int, T])
def test_positions_at_and_beyond_the_edges(position):
    def function(cache, x, n):
        cache[n : n + 1] = x
        cache[:, n] += 1
        return cache[n:].sum() + cache[:n].sum()

    compiled = astjit.compile(function)
    for n in (1, 2, 3, 1, 4, 5, 6, 0, -1, -2, -6, -7, 2):
        assert_same(*((outcome(each, x, ROW, position(n)), x) for each in (function, compiled) for x in [table()]))
    assert writing_calls(compiled) == 1


def test_each_arm_has_its_own_writes():
    def function(cache, x):
        cache[0] = x * 2
        if cache[0, 0] > 0:
            cache[1] += x
        else:
            cache[:, 2].zero_()
        return cache.sum(0)

    compiled = compared(function, lambda: (table(), ROW), lambda: (table(), -ROW))
    plan = executable_of(compiled).plan
    assert (plan.native_calls, plan.native_operations) == (1, plan.operations)


def test_a_loop_that_writes_makes_one_call_a_round_and_its_log_stays_small(monkeypatch):
    def function(cache, x, index):
        while x.sum() < 6000:
            cache[1] += x
            x = x + 1
        return paddle.index_select(cache, index)

    compiled = compared(function, lambda: (table(200), ROW + 995, T([1])))
    assert writing_calls(compiled) and "while" in executable_of(compiled).source
    lengths, undo = [], Journal.undo
    monkeypatch.setattr(Journal, "undo", lambda self, error: lengths.append(len(self._steps)) or undo(self, error))
    runs = [(outcome(each, x, ROW + 800, T([999])), x) for each in (function, compiled) for x in [table(200)]]
    assert_same(*runs)
    assert 0 < max(lengths) < 20


def test_a_write_after_a_native_loop_reaches_what_the_loop_carried():
    def function(x, n):
        y = x
        while n > 0:
            y, n = y.tanh(), n - 1
        x.scale_(2.0)
        return y + 1

    assert executable_of(compared(function, *(lambda n=n: (table(), T(n)) for n in (3, 0, 2)))).natives


@pytest.mark.parametrize("which", range(2))
def test_a_target_or_a_value_that_requires_a_gradient_is_left_to_paddle(which):
    def function(cache, x):
        with paddle.no_grad():
            cache[1] = x
        return cache.detach() * 2

    def make():
        arguments = table(), ROW.clone()
        arguments[which].stop_gradient = False
        return arguments

    assert writing_calls(compared(function, make)) == 0


def test_a_written_buffer_leaves_the_weights_packed_and_a_written_weight_is_packed_again():
    net = nn.Linear(32, 32)
    net.register_buffer("state", paddle.eye(32))

    def step(x):
        net.state[1] = net(x).sum(0)
        return x @ net.state

    def edit(weight, x):
        weight[2] = x[0] * 3

    frozen.forget_packed_weights()
    compiled, edited, x = astjit.compile(step, freeze=True), astjit.compile(edit), paddle.rand([3, 32])
    with paddle.no_grad():
        for number in range(5):
            edited(net.weight.detach(), x + number)
            result = compiled(x)
            assert_same((x @ net.state, net(x).sum(0)), (result, net.state[1]))
    assert list(frozen._packs) == [id(net.weight)] and writing_calls(compiled) == writing_calls(edited) == 1


def test_threads_that_write_their_own_rows_lose_nothing():
    def function(cache, x, row):
        cache[row] += x
        return x * 2 if x[0] > 0 else x

    compiled, cache, ones = astjit.compile(function), paddle.zeros([3, 6]), paddle.ones([6])
    for row in range(3):
        compiled(cache, ones, row)

    def work(row):
        for count in range(100):
            compiled(cache, ones if count != 50 else -ones, row)

    threads = [threading.Thread(target=work, args=(row,)) for row in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(cache.numpy(), 99)
    assert writing_calls(compiled) == 1


def busy(row):
    return ((row * 2 + 1) * 3 - row) * 2 + row * row


def from_itself(cache, rows):
    cache[rows] = cache[:2]
    return busy(ROW)


def permuted(cache, rows):
    cache[paddle.concat([rows, T([0, 4, 3])])] = cache
    return busy(ROW)


def masked_by_itself(cache, rows):
    flags = cache > -1
    flags[1:][flags[:-1]] = False
    return flags, busy(ROW)


def through_one_flag(cache, rows):
    cache[rows[0] < 0] = ROW.sum()
    return busy(ROW)


@pytest.mark.parametrize("function", [from_itself, permuted, masked_by_itself])
def test_an_indexed_write_that_reads_its_own_target_is_eagers(function):
    assert executable_of(compared(function, lambda: (table(), T([1, 2])))).natives


def test_a_mask_with_no_axis_is_left_to_paddle():
    makers = (lambda n=n: (table(), T([n])) for n in (-1, -1, 1))
    assert writing_calls(compared(through_one_flag, *makers)) == 0


def test_a_write_that_eager_never_reaches_leaves_the_version_alone():
    def late(cache, rows):
        picked = nn.functional.embedding(rows, ROW[:, None])
        cache[0] = busy(ROW)
        return picked + cache[0].sum()

    compiled, cache = compared(late, lambda: (table(), T([1]))), table()
    assert outcome(compiled, cache, T([9])) == outcome(late, table(), T([9]))
    assert writing_calls(compiled) and cache.inplace_version == 0


def test_a_fault_in_the_plan_for_overlapping_inputs_warns_once(monkeypatch):
    def store(target, source):
        target[0] = busy(source[1])

    compiled, whole, wanted = compared(store, lambda: (table(4), table(4))), table(), table()
    monkeypatch.setattr("astjit.compiler.pipeline.simplify", None)
    with pytest.warns(astjit.FallbackWarning, match="TypeError") as caught:
        compiled(whole[:4], whole[1:])
    store(wanted[:4], wanted[1:])
    assert len(caught) == 1
    assert_same(wanted, whole)
