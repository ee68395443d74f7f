"""Recording and compiling are a debt: what does not repay goes back to Python, and the rest stays compiled."""

import itertools
import random
import time
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import assert_same, load, ran_natively, recordings, regions, variants
from harness import outcome
from paddle import nn

import astjit
from astjit.compiler import ledger
from astjit.runtime import events, sources
from astjit.runtime.api import compiled_of

X = paddle.to_tensor([0.5, -1.0, 2.0])


def called(function, calls, **options):
    """The compiled function after these calls, each of which gave eager's outcome, and the events that they caused."""
    compiled, seen = astjit.compile(function, **options), []
    with events.listen(seen.append):
        for arguments in calls:
            assert_same(outcome(function, *arguments), outcome(compiled, *arguments))
    return compiled, seen


def eager_lines(compiled, function):
    (path,) = compiled_of(compiled).root.children.values()
    return sorted(line - function.__code__.co_firstlineno for line in path.python_lines)


def count(seen, topic):
    return sum(event.topic == topic for event in seen)


def named_result(x, name):
    y = F.gelu(paddle.tanh(x) * 2 + 1)
    return {name + "/out": y}


def test_only_the_statement_that_reads_a_changing_string_goes_back_to_python(monkeypatch, capsys):
    monkeypatch.setenv("ASTJIT_LOG", "fallbacks")
    compiled, seen = called(named_result, [(X, f"image {number}") for number in range(100)])
    assert eager_lines(compiled, named_result) == [2] and ran_natively(compiled)
    assert count(seen, "variants") < 30
    assert "have not repaid their cost" in capsys.readouterr().err
    (statement,) = astjit.explain(compiled, X, "another").eager_statements
    assert statement.code == "AJ301" and "`name` changed" in statement.message


def test_a_string_that_only_an_inner_function_reads():
    def run(x, name):
        def label(y):
            return {name: y}

        return label(F.gelu(paddle.tanh(x) * 2 + 1))

    with pytest.warns(astjit.FallbackWarning, match="AJ301"):
        compiled, _ = called(run, [(X, str(number)) for number in range(60)])
    assert not variants(compiled)


def test_a_step_as_a_key_costs_only_its_statement():
    history = {}

    def run(x, step):
        scale = 2.0 if step >= 0 else 1.0
        loss = F.gelu(paddle.tanh(x) * scale).mean()
        history[step] = loss
        return loss

    compiled, _ = called(run, [(X, step) for step in range(60)])
    assert eager_lines(compiled, run) == [3] and ran_natively(compiled)


def test_a_variant_is_not_compiled_for_a_number_that_it_does_not_fit():
    table = {step: step / 2 for step in range(6)}
    compiled, seen = called(lambda x, step: paddle.tanh(x) * table[step + 0] + 1, [(X, step) for step in range(6)])
    assert len(variants(compiled)) == 6 and not count(seen, "graphs")
    compiled(X, 3)
    assert sum(variant.executable is not None for variant in variants(compiled)) == 1


def test_a_float_that_lowering_fixes_costs_only_its_call():
    def run(x, smoothing):
        return F.label_smooth(F.softmax(paddle.tanh(x) * 2), epsilon=smoothing) + 1

    compiled, _ = called(run, [(X, 1 / step) for step in range(2, 30)])
    assert recordings(compiled) <= 4 and not eager_lines(compiled, run)
    assert variants(compiled)[0].executable.plan.native_operations >= 3


def test_a_graph_that_keeps_gaining_arms_is_compiled_once_it_has_settled():
    def run(x, which):
        for case in (0, 1, 2, 3, 4, 5):
            if which == case:
                return paddle.tanh(x) * case + 1
        return x

    calls = [(X, paddle.to_tensor(case)) for case in range(6)]
    compiled, seen = called(run, calls * 2)
    assert recordings(compiled) == 6 and count(seen, "graphs") == 3 and ran_natively(compiled)


def test_layers_skipped_at_random_are_compiled_one_by_one():
    blocks = nn.LayerList(nn.Sequential(nn.Linear(3, 3), nn.GELU()) for _ in range(10))

    @paddle.no_grad()
    def run(x, kept):
        for block, is_kept in zip(blocks, kept):
            if is_kept:
                x = x + block(x)
        return x

    draw = random.Random(0)
    compiled, seen = called(run, [(X, [draw.random() < 0.5 for _ in blocks]) for _ in range(40)])
    assert ran_natively(compiled) and count(seen, "variants") < 20
    assert max(variant.operations for variant in variants(compiled)) == 3


def test_a_branch_that_often_raises_leaves_the_work_before_it_compiled():
    def run(x):
        y = F.gelu(paddle.tanh(x) * 2 + 1)
        if x[0] > 0:
            raise ValueError("positive")
        return y

    compiled, _ = called(run, [(X,), (X,), (-X,)] * 60)
    before = recordings(compiled)
    assert outcome(compiled, X) == outcome(run, X) and recordings(compiled) == before
    assert ran_natively(compiled)


def test_resting_statements_are_tried_again_after_twice_as_many_calls_each_time(monkeypatch):
    monkeypatch.setattr(ledger.Ledger, "calls_before_retrying", 20)
    compiled, is_resting = astjit.compile(named_result), []
    for number in range(120):
        compiled(X, str(number))
        is_resting.append(bool(eager_lines(compiled, named_result)))
    assert [len(list(run)) for rests, run in itertools.groupby(is_resting) if rests][:2] == [19, 39]  # then a recording
    for _ in range(90):
        assert_same(named_result(X, "settled"), compiled(X, "settled"))
    assert not eager_lines(compiled, named_result) and ran_natively(compiled)


def test_a_region_that_has_repaid_may_record_again():
    compiled, _ = called(named_result, [(X, "usual")] * 3)
    (usual,) = variants(compiled)
    usual.tally.served += 10**6
    for number in range(40):
        compiled(X, str(number))
    assert len(variants(compiled)) == 41 and not eager_lines(compiled, named_result)


def test_variants_that_serve_most_calls_outlast_the_credit():
    calls = [(X, "usual" if number % 8 else str(number)) for number in range(400)]
    compiled, _ = called(named_result, calls)
    assert len(variants(compiled)) < 30 and not eager_lines(compiled, named_result)


def test_one_region_may_serve_many_different_layers(monkeypatch):
    monkeypatch.setattr("astjit.runtime.functions.Reserve", lambda: ledger.Reserve(credit=0))
    layers = [nn.Linear(3, width) for width in range(1, 20)]
    compiled, _ = called(lambda layer, x: F.gelu(layer(x)), [(layer, X) for layer in layers])
    assert len(variants(compiled)) == len(layers)


@pytest.mark.parametrize("option", ["full_graph", "verify"])
def test_all_is_compiled_on_demand(option):
    compiled, _ = called(named_result, [(X, str(number)) for number in range(30)], **{option: True})
    assert len(variants(compiled)) == 30


def test_a_resting_statement_keeps_the_operand_check():
    def run(x, rows, name):
        return {name: x[rows] * 2}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", astjit.FallbackWarning)
        compiled, _ = called(run, [(X, paddle.to_tensor([0]), str(number)) for number in range(40)])
    assert not regions(compiled)
    with pytest.raises(IndexError, match="out of range"):
        compiled(X, paddle.to_tensor([10**9]), "far")


def test_a_layer_that_runs_as_python_keeps_the_check_of_its_kernel():
    layer, x = nn.GRU(4, 3), paddle.ones([2, 5, 4])
    compiled = astjit.compile(layer)
    compiled(x, None, paddle.to_tensor([3, 5]))
    (region,) = regions(compiled)
    region.owner.rest([((region.function, line),) for line in region.plan.lines], "the test says so", None)
    with pytest.raises(ValueError, match="`sequence_length`"):
        compiled(x, None, paddle.to_tensor([3, 6]))


def test_many_slight_regions_are_not_all_compiled():
    run = load("def run(x):\n" + "    x = x * 0.5 + 1\n    clock()\n" * 40 + "    return x", clock=time.time)["run"]
    compiled, _ = called(run, [(X,)] * 6)
    assert len(variants(compiled)) == ledger.Reserve().slight_regions


def test_a_recording_gives_up_on_code_that_is_nearly_all_python(monkeypatch):
    monkeypatch.setattr("astjit.runtime.recording.recorder.FREE_STEPS", 200)

    def run(x):
        total = sum([number * number for number in range(500)])
        return F.gelu(paddle.tanh(x) * total)

    compiled, _ = called(run, [(X,)] * 4)
    assert eager_lines(compiled, run) == [1] and ran_natively(compiled)


HELPERS = """
def stamp(x):
    clock()
    return x

def relay(x):
    return stamp(x)

def other(x):
    return x if clock() else None

def quiet(x):
    return paddle.tanh(x) * 2
"""


@pytest.mark.parametrize("line", ["x = stamp(x + 1)", "x = relay(x)", "x = other(stamp(x))", "tools.read()"])
@pytest.mark.parametrize("entry", ["run", "outer"])
def test_one_call_shows_all_the_host_work(line, entry):
    body = "".join(f"    {each}\n" for each in ["x = stamp(x)", *[line] * 20, "x = other(x)", "return quiet(x) + 1"])
    tools = type("Tools", (), {"read": time.time})
    module = load(
        f"{HELPERS}\ndef run(x, tools):\n{body}\ndef outer(x, tools):\n    return run(x, tools)", clock=time.time
    )
    compiled, _ = called(module[entry], [(X, tools)])
    (path,) = [path for path in compiled_of(compiled).root.walk() if path.key and path.key[2] == "run"]
    assert len(path.python_lines) == 22
    for _ in range(2):
        compiled(X, tools)
    assert ran_natively(compiled)


def test_a_long_unrolled_loop_is_refused_early():
    def run(x):
        scaled = [x * gain for gain in (0.5, 2.0) * 600]
        return F.gelu(paddle.tanh(scaled[-1]) * 2)

    with pytest.warns(astjit.FallbackWarning, match="AJ303.*over 1,000"):
        compiled, _ = called(run, [(X,)] * 3)
    assert eager_lines(compiled, run) == [1] and ran_natively(compiled)


@pytest.mark.parametrize("options", [{}, {"with_kwargs": True}])
def test_hooks_that_come_and_go(options):
    net, seen = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 2)), []
    run = paddle.no_grad()(lambda x: net(x) * 2)
    compiled = astjit.compile(run)
    for number in range(8):
        # The same code takes a hook's options, which Paddle finds by its key, as further arguments.
        given = options if number % 2 else {}
        hooks = [
            net[1].register_forward_post_hook(lambda *args: seen.append(len(args)) or args[-1] + 1, **given),
            net[2].register_forward_pre_hook(lambda _, inputs: inputs[0] * 3),
        ]
        assert_same(run(X), compiled(X))
        assert seen[-2:] == [3 + len(given)] * 2
        for hook in hooks:
            hook.remove()
    assert ran_natively(compiled)
    assert options or recordings(compiled) <= 3


def test_the_values_of_a_dict_need_no_variant_for_its_keys():
    def run(batch):
        return paddle.stack([paddle.tanh(value) * 2 for value in batch.values()])

    orders = itertools.permutations("abcd", 2)
    compiled, _ = called(run, [(dict(zip(keys, (X, X + 1))),) for keys in orders])
    assert recordings(compiled) == 2 and ran_natively(compiled)


@pytest.mark.parametrize("use", ["batch['a'] = x * 3", "x = x + batch.get('a', 0)", "x = x * ord(next(iter(batch)))"])
def test_keys_that_matter_beside_the_values_are_guarded(use, alone):
    text = f"def run(x, batch):\n    values = batch.values()\n    {use}\n    return paddle.stack([x, *values]) * 2"
    run = load(text)["run"]
    compiled = astjit.compile(run, full_graph=True)
    for keys in [*itertools.permutations("abc", 2)] * 2:
        assert_same(*(function(X, dict(zip(keys, (X + 1, X + 2)))) for function in (run, compiled)))
    assert ran_natively(compiled)


def train(steps=45):
    """The bits of a seeded run whose regions are divided, rest and compile, and what the run time did on the way."""
    paddle.seed(0)
    draw, seen, log = random.Random(0), [], {}
    net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(16), nn.Linear(16, 1))
    optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())

    @astjit.compile
    def step(x, number):
        loss = F.mse_loss(net(x), x.sum(1, keepdim=True))
        log[number] = loss
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    with events.listen(seen.append):
        for number in range(steps):
            step(paddle.randn([draw.choice([4, 6, 9]), 8]), number)
    assert ran_natively(step) and count(seen, "fallbacks")
    bits = np.concatenate([tensor.numpy().ravel() for tensor in (*log.values(), *net.parameters())]).tobytes()
    return bits, [(event.topic, event.location.line) for event in seen]


def test_a_seeded_script_gives_the_same_bits_whatever_the_clock_does(monkeypatch):
    usual = train()
    for tick in (0.0, 1000.0):
        now = itertools.count(1.0, tick)
        for name in ("time", "perf_counter", "monotonic", "process_time", "thread_time"):
            monkeypatch.setattr(time, name, now.__next__)
        monkeypatch.setattr("astjit.watch.monotonic", now.__next__)
        result = train()
        monkeypatch.undo()
        assert result == usual


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_compiled_callee_learns_the_host_work_that_its_callers_recording_met(full_graph):
    def inner(x):
        y = (x * 2 + 1).tanh() * 3
        clock()
        return y

    def outer(x):
        return callee(x)

    clock = lambda: time.time()  # noqa: E731
    callee = astjit.compile(inner, full_graph=full_graph)
    compiled, _ = called(outer, [])
    assert_same(outcome(inner, X), outcome(compiled, X))
    if full_graph:
        with pytest.raises(astjit.GraphBreakError):
            compiled(X)
    else:
        assert eager_lines(callee, inner) == [2]
        assert_same(outcome(inner, X), outcome(compiled, X))
        assert variants(callee)


def test_each_dtype_and_rank_has_its_variant_whatever_the_credit(monkeypatch):
    monkeypatch.setattr("astjit.runtime.functions.Reserve", lambda: ledger.Reserve(credit=0))
    tensors = [paddle.ones([2] * rank, dtype) for rank in (1, 2, 3, 4) for dtype in ("float32", "float64", "int64")]
    compiled, _ = called(lambda x: paddle.tanh(x.astype("float32") * 2) + 1, [(x,) for x in tensors + tensors[:1]])
    assert len(variants(compiled)) == len(tensors) and ran_natively(compiled)


@pytest.mark.parametrize("entry", ["run", "outer"])
def test_a_function_with_too_many_operators_is_refused_before_it_is_rewritten(entry, monkeypatch):
    monkeypatch.setattr(sources, "MAX_OPERATIONS", 20)
    module = load("def run(x):\n" + "    x = x * 0.5 + 1\n" * 11 + "    return x\ndef outer(x):\n    return run(x)")
    with pytest.warns(astjit.FallbackWarning, match="AJ303.*over 20 operators"):
        compiled, _ = called(module[entry], [(X,)] * 3)
    assert not variants(compiled)
    with pytest.raises(astjit.GraphBreakError, match="AJ303"):
        astjit.compile(module[entry], full_graph=True)(X)


def test_keys_that_are_reached_through_the_values_are_the_calls_own():
    def run(batch):
        total = paddle.tanh(sum(batch.values())) * 2 + 1
        return total, list(batch.values().mapping)

    compiled, _ = called(run, [(dict(zip(keys, (X, X + 1))),) for keys in [*itertools.permutations("abc", 2)] * 2])
    assert ran_natively(compiled)
