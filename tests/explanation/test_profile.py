"""Where the profile puts time. Only attribution is held, and shares only where one piece of work dwarfs the rest."""

import copy
import gc
import inspect
import json
import re
import signal
import sys
import threading
import time
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import astjit
from astjit.explanation.folding import MOST_UNFOLDED, fold
from astjit.explanation.profile import Part
from astjit.targets import steps


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if words in line)


def places(report, part, **wanted):
    costs = (cost for cost in report.profile.costs if cost.part is part and cost.location)
    return {(cost.location.line, cost.layer) for cost in costs if wanted.items() <= vars(cost).items()}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(128, 128)

    def forward(self, x):
        return paddle.tanh(self.fc(x))


class Stack(nn.Layer):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.LayerList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Split(Stack):
    """Its blocks share one variant."""

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            print(end="")
        return x


X = paddle.rand([128, 128])
PRODUCT = line_of(Block.forward, "self.fc")


def test_the_first_lines_name_a_dear_sort():
    def rank(x):
        y = paddle.tanh(x) * 2 + 1
        order = y.msort()
        return order.exp() * 2 + 1

    report = astjit.explain(rank, paddle.rand([256, 2048]))
    opening, line = "\n".join(str(report).splitlines()[:5]), line_of(rank, "y.msort")
    assert f"test_profile.py:{line} `paddle.msort` stays in Paddle: it has no native form" in opening
    dearest = report.profile.left_to_paddle[0]
    assert (dearest.label, dearest.location.line, dearest.reason) == ("paddle.msort", line, "it has no native form")
    assert {at for at, _ in places(report, Part.NATIVE)} == {line - 1, line + 1}
    assert all(report.profile.times.parts.values())
    assert sum(cost.seconds for cost in report.profile.costs) == pytest.approx(report.seconds)
    shades = re.findall(r'hsl\(25,95%,(\d+)%\)" title[^<]*</span><span class="number">(\d+)', report._repr_html_())
    assert min(shades, key=lambda shade: int(shade[0]))[1] == str(line)


@pytest.mark.parametrize("kind", [Stack, Split])
def test_a_training_step_by_sublayer_forward_and_backward(kind):
    model, blocks = kind(), f"{kind.__name__}.blocks"
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    def step(net, x):
        loss = net(x).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    report = astjit.explain(step, model, X)
    wanted = {(PRODUCT, f"{blocks}.0.fc"), (PRODUCT, f"{blocks}.1.fc")}
    assert report.is_warm
    assert wanted <= places(report, Part.NATIVE, is_backward=False) & places(report, Part.NATIVE, is_backward=True)
    assert places(report, Part.NATIVE, label="optimizer update") == {(line_of(step, "optimizer.step"), "")}
    assert places(report, Part.PADDLE, is_backward=True) == {(line_of(step, "backward"), "")}
    layers = report.profile.layers
    assert layers[blocks].native == pytest.approx(sum(layers[f"{blocks}.{at}"].native for at in "01"))


def test_one_of_paddles_models_is_timed_by_its_own_lines():
    block = paddle.vision.models.resnet.BasicBlock(16, 16)
    block.eval()
    with paddle.no_grad():
        report = astjit.explain(block, paddle.rand([1, 16, 16, 16]))
    assert [listing.name for listing in report.listings] == ["BasicBlock.forward"]
    assert (line_of(type(block).forward, "conv2"), "BasicBlock.conv2") in places(report, Part.NATIVE)


@pytest.mark.parametrize(("size", "is_one_step"), [(4, True), (256, False)])
def test_a_native_loop_of_short_steps_is_one_step(size, is_one_step):
    def shrink(x):
        while x.max() > 0.01:
            x = (x @ x) * (0.5 / size)
        return x

    compiled, x, seen = astjit.compile(shrink), paddle.ones([size, size]), []
    report = astjit.explain(compiled, x)
    with steps.observing(seen.append):
        compiled(x)
    kinds = [step.kind for step in seen if step]
    assert kinds.count("loop") == is_one_step and (is_one_step or kinds.count("routine") == 3)
    assert {line for line, _ in places(report, Part.NATIVE, label="loop")} <= {line_of(shrink, "while")}
    assert seen[-1] is None


def test_python_is_timed_by_line_through_generators_and_exceptions():
    def pieces(x):
        yield x
        raise KeyError

    def slow(x):
        try:
            for _ in pieces(x):
                time.sleep(0.05)
        except KeyError:
            return paddle.tanh(x) * 2 + 1

    report = astjit.explain(slow, X)
    location, times = next(iter(report.profile.lines.items()))
    assert location.line == line_of(slow, "sleep") and times.python >= 0.05


def test_every_line_that_runs_as_python_has_a_reason():
    @astjit.eager
    def helper(x):
        return x.sort()

    def mixed(x):
        for _ in range(2):
            x = paddle.tanh(x) * 2 + 1
            cut = np.percentile(
                x.numpy(),
                50,
            )
            same = cut
        y = helper(x)
        try:
            y = paddle.exp(y) * 2 + 1
        finally:
            same = None
        return y, same

    report = astjit.explain(mixed, X)
    reasons = {line.location.line: str(line) for line in report.python_lines}
    wanted = {"for _": "holds a statement", "x.numpy": "AJ201", "same = cut": "nothing to compile", "try": "exception"}
    for words, reason in (wanted | {"helper": "AJ209"}).items():
        assert reason in reasons[line_of(mixed, words)]
    assert "as it was written" in reasons[line_of(helper, "sort")]
    assert line_of(mixed, "tanh") not in reasons
    assert places(report, Part.PADDLE, label="sort") == {(line_of(helper, "sort"), "")}


def test_measure_makes_just_the_calls_that_are_asked_for():
    calls = []

    @astjit.compile
    def counted(x):
        print(end="", file=sys.stderr)
        calls.append(None)
        return paddle.tanh(x) * 2 + 1

    first = astjit.explain(counted, X)
    assert len(calls) == first.calls <= 8 and first.recording_seconds > 0 < first.compiling_seconds
    more = first.measure(5)
    assert (len(calls), more.calls, more.profile.calls) == (first.calls + 5, first.calls + 5, 5)
    assert astjit.explain(counted, X).compiling_seconds == pytest.approx(first.compiling_seconds)
    for report, count in ((first, 0), (first, 1.5), (copy.deepcopy(first), 1)):
        with pytest.raises(ValueError):
            report.measure(count)


def test_nothing_is_left_behind():
    def tracer(*_):
        return None

    def failing(x):
        raise KeyError

    outer, model = sys.gettrace(), Stack()
    sys.settrace(tracer)
    try:
        report = astjit.explain(model, X)
        with pytest.raises(KeyError):
            astjit.explain(failing, X)
        assert sys.gettrace() is tracer and not steps.observers
    finally:
        sys.settrace(outer)
    reference = weakref.ref(model)
    del model, report
    gc.collect()
    assert reference() is None


def test_other_threads_are_not_counted():
    elsewhere = astjit.compile(Block())
    for _ in range(3):
        elsewhere(X)

    @astjit.eager
    def wait():
        (thread := threading.Thread(target=elsewhere, args=[X])).start()
        thread.join()

    assert astjit.explain(wait).profile.times.native == 0


def test_an_interruption_between_observed_steps_reaches_the_caller():
    compiled = astjit.compile(lambda x: paddle.tanh(x @ x) * 2)
    wanted = [compiled(X) for _ in range(3)][-1]
    interrupting = steps.observing(lambda step: step and step.kind == "routine" and signal.raise_signal(signal.SIGINT))
    with interrupting, pytest.raises(KeyboardInterrupt):
        compiled(X)
    np.testing.assert_array_equal(compiled(X), wanted)


def test_native_steps_have_names_in_paddles_profiler(tmp_path):
    model = astjit.compile(Block())
    for _ in range(3):
        model(X).sum().backward()
    with paddle.profiler.Profiler(targets=[paddle.profiler.ProfilerTarget.CPU], on_trace_ready=lambda _: None) as on:
        model(X).sum().backward()
    on.export(str(path := tmp_path / "trace.json"))
    names = [event["name"] for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "Operator"]
    products = [name for name in names if name.startswith("astjit::matmul") and f"test_profile.py:{PRODUCT}" in name]
    assert len(products) == 2 and not steps.observers


def test_a_large_graph_is_folded_by_layer():
    with paddle.no_grad():
        report = astjit.explain(Stack(depth=20), X)
    boxes = report.regions[0].variants[0].steps
    shown, layers = fold(boxes)
    assert len(boxes) > MOST_UNFOLDED >= len(shown)
    assert [(name, len(inner)) for name, inner in layers] == [(f"blocks.{at}", 2) for at in range(20)]
    assert [box.after for box in shown] == [(), *((at,) for at in range(21))]
    assert max(map(int, re.findall(r'<svg [^>]*width="(\d+)"', report._repr_html_()))) < 600


def test_sections_have_qualified_names_and_no_wrappers():
    class Assigner:
        @paddle.no_grad()
        def __call__(self, x, scale=1):
            y = paddle.tanh(x) * scale + 1
            print(end="")
            return y.exp() * 2 + 1

    report = astjit.explain(Assigner(), X, scale=2)
    (name,) = {each.name for each in (*report.regions, *report.listings)}
    assert name.endswith(".Assigner.__call__") and "_decorate_function" not in report._repr_html_() + str(report)

    whole = paddle.no_grad()(Block.forward)
    guards = astjit.explain(whole, Block(), x=X).regions[0].variants[0].guards
    assert guards[:2] == ("self", "x") and not [label for label in guards if re.match(r"(func|args|kwargs)\b", label)]


@pytest.mark.usefixtures("serving")
def test_narrow_weights_that_share_a_variant_are_told_apart():
    def product(x, weight):
        return paddle.tanh(x @ weight)

    def products(x):
        for weight in weights:
            x = product(x, weight)
            print(end="")
        return x

    def narrowed(target):
        return astjit.explain(astjit.compile(target, freeze=True, precision="bfloat16"), X[:4]).narrowing.weights

    model = Split()
    weights = [block.fc.weight for block in model.blocks]
    assert narrowed(products) == ("weight#1", "weight#2")
    assert narrowed(model) == ("Split.blocks.0.fc.weight", "Split.blocks.1.fc.weight")
