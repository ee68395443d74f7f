"""What becomes of branches, loops and changing sizes."""

import math
import signal

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, ran_natively, recordings, variants

import astjit
from astjit.ir.graph import Loop, Switch
from astjit.runtime.api import compiled_of
from astjit.runtime.recording.operations import Operation


def tensors(*rows):
    return [(paddle.to_tensor(row),) for row in rows]


def ends(compiled, kind):
    return [block for variant in variants(compiled) for block in variant.graph.blocks() if isinstance(block.end, kind)]


def is_one_native_call(compiled):
    (variant,) = variants(compiled)
    counts = variant.executable.plan
    return counts.native_calls == 1 and counts.native_operations == counts.operations


def test_branch_is_a_node_of_one_native_call():
    def run(x):
        y = x * 2 if x.sum() > 0 else x - 1
        return y + 1

    compiled = agree(run, *tensors([1.0, 2.0], [-1.0, -2.0]))
    assert ends(compiled, Switch) and is_one_native_call(compiled)


def test_negative_tensor_is_false_as_in_paddle():
    agree(lambda x: x + 1 if x else x - 1, *tensors([2.0], [-2.0], [0.0], [math.nan]))


def test_loop_with_a_branch_and_a_counter_is_one_native_call():
    def collatz(n):
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    compiled = agree(collatz, *tensors(6, 7, 1, 27))
    assert ends(compiled, Loop) and is_one_native_call(compiled)
    before = recordings(compiled)
    assert (compiled(paddle.to_tensor(97)), recordings(compiled)) == (118, before)


def test_nested_loops():
    def run(x):
        total = x * 0
        while x.max() > 1:
            y = x
            while y.max() > 1:
                y, total = y / 3, total + y
            x = x / 2
        return total

    assert len(ends(agree(run, *tensors([90.0, 3.0], [200.0, 1.0]), rounds=5), Loop)) >= 2


def test_tensor_from_before_a_loop_keeps_its_value_in_other_names():
    def run(a):
        x = a
        while x.max() > 1:
            x = x / 2 + a * 0.001
        return x, a + x, x is a

    agree(run, *tensors([0.5], [1.5], [40.0]))


def test_long_range_is_a_loop_unless_its_index_must_be_constant():
    weights = [float(i % 3) for i in range(100)]

    def decay(x):
        for i in range(1000):
            x = x * 0.999 + i * 1e-6
        return x

    def weighted(x):
        for i in range(100):
            x = x * 0.5 + weights[i]
        return x

    assert variants(agree(decay, *tensors([1.0])))[0].operations < 10
    assert not ends(agree(weighted, *tensors([1.0])), Loop)


def test_changing_count_reuses_the_body():
    def run(x, count):
        for _ in range(count):
            x = paddle.tanh(x) + 0.5
        return x

    x = paddle.ones([4])
    compiled = agree(run, (x, 3), (x, 4), (x, 5))
    before = recordings(compiled)
    assert_same([run(x, n) for n in range(6, 30)], [compiled(x, n) for n in range(6, 30)])
    assert recordings(compiled) == before


def test_list_of_changing_length_reuses_the_body():
    def run(parts):
        results = []
        for part in parts:
            results.append(paddle.tanh(part) * 2 + 1)
        return results

    compiled = astjit.compile(run, full_graph=True)
    for length in range(1, 100):
        parts = [paddle.full([2], float(i)) for i in range(length)]
        assert_same(run(parts), compiled(parts))
    assert len(variants(compiled)) <= 2 and ran_natively(compiled)


def test_too_many_paths_become_python_control_and_no_fallback():
    log = []

    def run(x):
        total = x * 0
        for i in range(8):
            if x[i] > 0:
                total = paddle.tanh(total) + x * i
                log.append(1)  # an arm that changes something outside cannot join
        return total

    rng, compiled = np.random.default_rng(0), astjit.compile(run, full_graph=True)
    for _ in range(60):
        x = paddle.to_tensor(rng.standard_normal(8, "float32"))
        assert_same(run(x), compiled(x))
    assert ran_natively(compiled) and any(path.is_divided for path in compiled_of(compiled).root.walk())


def test_sizes_and_numbers_become_inputs_once_they_change():
    def run(x, temperature, step):
        rows, columns = x.shape
        flat = x.reshape([rows * columns])[: math.ceil(rows / 2)]
        return (flat / temperature + paddle.arange(flat.shape[0]).astype("float32") * columns**-0.5) * step, rows // 2

    compiled = astjit.compile(run, full_graph=True)
    for n in range(5, 30):
        arguments = paddle.rand([n, n + 3]), 1.0 + n / 7, np.float32(n)
        assert_same(run(*arguments), compiled(*arguments))
    assert len(variants(compiled)) == recordings(compiled) == 2 and ran_natively(compiled)


def test_use_that_is_not_modelled_pins_a_number():
    agree(lambda x, n: (x * 2, f"{n}", [0] * n, {n: 1}), *[(paddle.ones([1]), n) for n in (2, 3, 4, 2)])
    agree(lambda x, scale: (x * 2, str(scale)), *[(paddle.ones([1]), s) for s in (1.5, 0.0, -0.0, math.nan)])


def test_size_that_depends_on_values_is_read_at_run_time():
    def run(x):
        kept = x[x > 0]
        return paddle.tanh(kept) * kept.shape[0] + 1

    assert len(variants(agree(run, *tensors([1.0, 2.0, 3.0, -1.0], [1.0, -2.0, 3.0, -1.0], [4.0, 4.0, 4.0, 4.0])))) == 1


def test_interrupt_stops_a_native_loop():
    def run(x, limit):
        while x < limit:
            x = x + 1
        return x

    def interrupt(*_):
        raise KeyboardInterrupt

    compiled = agree(run, (paddle.to_tensor(0), paddle.to_tensor(5)))
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(paddle.to_tensor(0), paddle.to_tensor(2**62))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert is_one_native_call(compiled)


def recorded_operations(monkeypatch):
    seen, finish = [], Operation.finish
    monkeypatch.setattr(Operation, "finish", lambda *args: seen.append(1) or finish(*args))
    return seen


@pytest.mark.parametrize("bounds", [(0, 1000, 1), (999, -1, -7), (3, 70, 1)])
def test_the_middle_rounds_of_a_straight_loop_are_not_recorded(monkeypatch, bounds):
    def run(rows, start, stop):
        best, count, scale = rows[0], 0, 1.0
        for at in range(start, stop, bounds[2]):
            best = paddle.maximum(best * 0.5, rows[at])
            count, scale = count + at, scale * 0.999
        return best * scale, count, at

    seen, rows = recorded_operations(monkeypatch), paddle.randn([1000, 8])
    agree(run, (rows, *bounds[:2]), (rows * 2, bounds[0] + bounds[2], bounds[1]), (rows, 500, 500 + 2 * bounds[2]))
    assert len(seen) < 600


def test_every_round_of_a_loop_with_a_branch_is_recorded():
    def run(x):
        for at in range(300):
            x = x * 0.5 if at == 200 else x + 1
        return x

    agree(run, (paddle.ones([4]),))


def test_a_recording_is_not_kept_if_a_skipped_round_raises():
    def run(rows, rounds):
        total = rows[0]
        try:
            for at in range(rounds):
                total = total + rows[at]
        except IndexError:
            return -total
        return total

    compiled, rows = astjit.compile(run), paddle.randn([200, 8])
    for rounds in (300, 300, 150, 150, 300, 150):
        assert_same(run(rows, rounds), compiled(rows, rounds))
    assert ran_natively(compiled)
