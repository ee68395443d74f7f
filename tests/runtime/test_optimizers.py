"""A whole training step under the decorator, against eager: weights, gradients and the optimizer's state."""

import gc
import os
import weakref
from functools import cache, partial
from pathlib import Path
from types import MethodType

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from native_backward import counting_native_backwards
from paddle import nn
from paddle.optimizer import SGD, Adam, AdamW, Momentum, RMSProp, lr
from paddle.regularizer import L1Decay, L2Decay
from paddle.utils import unique_name

import astjit
from astjit.runtime.optimizers import fused_steps, step, update

STEPS = 20
every_optimizer = pytest.mark.parametrize("kind", [SGD, Momentum, Adam, AdamW])


class Network(nn.Layer):
    def __init__(self, width=19, **attributes):
        super().__init__()
        self.first = nn.Linear(6, width, weight_attr=paddle.ParamAttr(**attributes))
        self.second = nn.Linear(width, width)
        self.last = nn.Linear(width, 3)
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(1.5))

    def forward(self, x):
        return self.last(F.gelu(self.second(paddle.tanh(self.first(x))))) * self.gain


def plain_update(optimizer):
    optimizer.step()


def train_step(model, optimizer, x, y, update_weights=plain_update):
    optimizer.clear_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    update_weights(optimizer)
    return loss


@cache  # `to_tensor` leaks a list on each call, which would hide a leak of ours
def batch(number):
    x = np.random.default_rng(number).normal(size=(32, 6)).astype("float32")
    return paddle.to_tensor(x), paddle.to_tensor(np.sin(x[:, :3]))


class Run:
    """Runs that are made alike have the same weights, names and batches."""

    def __init__(self, kind, function, model=Network, rate=lambda: 0.02, listed=nn.Layer.parameters, **options):
        paddle.seed(0)
        self.names = paddle.base.unique_name.UniqueNameGenerator()
        with unique_name.guard(self.names):
            self.model = model()
        self.rate = rate()
        self.optimizer = kind(self.rate, parameters=listed(self.model), **options)
        self.function = function
        self.done = 0

    def train(self, steps=1):
        for _ in range(steps):
            with unique_name.guard(self.names):
                loss = self.function(self.model, self.optimizer, *batch(self.done))
            if isinstance(self.rate, lr.LRScheduler):
                self.rate.step()
            self.done += 1
        return float(loss)

    def versions(self):
        return [p.grad.inplace_version for p in self.model.parameters() if p.grad is not None and p.grad.is_dense()]

    def state(self):
        gradients = {f"{p.name} gradient": p.grad for p in self.model.parameters() if p.grad is not None}
        tensors = self.model.state_dict() | self.optimizer.state_dict() | gradients
        tensors["rate"] = self.optimizer._global_learning_rate()
        return {name: x.numpy() for name, x in tensors.items() if isinstance(x, paddle.Tensor) and x.is_dense()}


def twins(kind, whole=False, **options):
    """Unless it is `whole`, only the update is compiled, which takes a fraction of the time."""
    function = astjit.compile(train_step) if whole else partial(train_step, update_weights=astjit.compile(plain_update))
    return Run(kind, train_step, **options), Run(kind, function, **options)


def assert_alike(eager, compiled):
    wanted, got = eager.state(), compiled.state()
    assert eager.versions() == compiled.versions()
    assert wanted.keys() == got.keys()
    for name, array in wanted.items():
        scale = np.abs(array[np.isfinite(array)]).max(initial=0)
        np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-4 * scale, err_msg=name)


def fused_in_step_with_eager(runs, steps=STEPS, between=lambda run: None):
    for run in runs:
        for _ in range(steps):
            run.train()
            between(run)
    assert_alike(*runs)
    return fused_steps(runs[1].optimizer)


def in_groups(model, **settings):
    own = {"learning_rate": 0.5, "weight_decay": 0.2, "grad_clip": nn.ClipGradByGlobalNorm(0.01), **settings}
    return [{"params": model.first.parameters(), **own}, {"params": [*model.second.parameters(), model.gain]}]


OPTIONS = {
    "plain": {},
    "global norm": {"grad_clip": nn.ClipGradByGlobalNorm(0.3)},
    "norm": {"grad_clip": nn.ClipGradByNorm(0.1)},
    "value": {"grad_clip": nn.ClipGradByValue(0.02, -0.01)},
    "decay": {"weight_decay": 0.1},
    "schedule": {"rate": lambda: lr.CosineAnnealingDecay(0.03, 20)},
    "own L1": {"model": partial(Network, regularizer=L1Decay(0.01)), "weight_decay": 0.1},
    "own L2, rate and no clipping": {
        "model": partial(Network, regularizer=L2Decay(0.3), learning_rate=0.25, need_clip=False),
        "weight_decay": 0.1,
        "grad_clip": nn.ClipGradByGlobalNorm(0.1),
    },
    "frozen weight": {"model": partial(Network, trainable=False)},
    "groups": {"listed": in_groups, "weight_decay": 0.01, "grad_clip": nn.ClipGradByValue(0.05)},
    "named": {"name": "mine"},
}


@every_optimizer
def test_forward_backward_and_update_are_all_compiled(kind):
    with counting_native_backwards() as native_runs:
        assert fused_in_step_with_eager(twins(kind, whole=True, **OPTIONS["schedule"])) == STEPS - 1
    assert native_runs() >= STEPS - 2


@every_optimizer
@pytest.mark.parametrize("option", OPTIONS)
def test_common_options(kind, option):
    runs = twins(kind, **OPTIONS[option])
    assert fused_in_step_with_eager(runs) == STEPS - 1
    assert len(step._histories[runs[1].optimizer].updates) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"weight_decay": decay(0.01)}) for kind in (SGD, Momentum, Adam) for decay in (L1Decay, L2Decay)),
        (Momentum, {"momentum": 0.7, "use_nesterov": True, "weight_decay": 0.1}),
        (Momentum, {"listed": partial(in_groups, momentum=0.5, use_nesterov=True), "weight_decay": L1Decay(0.01)}),
        (Adam, {"beta1": 0.5, "beta2": 0.8, "epsilon": 1e-3, "amsgrad": True}),
        (Adam, {"listed": partial(in_groups, beta1=0.6, epsilon=1e-2), "lazy_mode": True, "multi_precision": True}),
        (AdamW, {"beta2": 0.8, "amsgrad": True, "weight_decay": 0.5}),
        (AdamW, {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: ".w_" in name}),
        (AdamW, {"model": partial(Network, 401), "rate": lambda: 1e-3, "epsilon": 1e-4, **OPTIONS["global norm"]}),
    ],
)
def test_particular_options(kind, options):
    assert fused_in_step_with_eager(twins(kind, **options)) == STEPS - 1


def test_a_disabled_scaler_leaves_the_update_compiled():
    def scaled_step(model, optimizer, x, y):
        optimizer.clear_grad()
        loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    scaler = paddle.amp.GradScaler(enable=False)
    assert fused_in_step_with_eager((Run(Adam, scaled_step), Run(Adam, astjit.compile(scaled_step))), steps=5) == 4


def test_changes_between_steps_are_seen():
    def change(run):
        run.optimizer.set_lr(0.02 / run.done)
        run.model.last.weight.stop_gradient = run.done % 3 == 0
        run.optimizer._grad_clip = nn.ClipGradByNorm(0.05) if run.done > 10 else None
        run.model.gain.set_value(run.model.gain * 0.99)

    assert fused_in_step_with_eager(twins(Adam), between=change) == STEPS - 1


def test_settings_that_keep_changing_stop_being_compiled(monkeypatch):
    def change(run):
        run.optimizer._momentum *= 0.99

    monkeypatch.setattr(step, "MAX_UPDATES", 3)
    assert fused_in_step_with_eager(twins(Momentum), between=change) == 3


class Halved(SGD):
    def _create_param_lr(self, pair):
        return super()._create_param_lr(pair) * 0.5


def patched(*args, **kwargs):
    optimizer = SGD(*args, **kwargs)
    optimizer._append_optimize_op = lambda block, pair: SGD._append_optimize_op(optimizer, block, (pair[0], -pair[1]))
    return optimizer


class Shrinking(lr.StepDecay):
    def __call__(self):
        self.base_lr *= 0.5
        return self.base_lr


class NoClipping(nn.ClipGradByValue):
    def _dygraph_clip(self, pairs):
        return pairs


class Doubles(Network):
    def __init__(self):
        super().__init__()
        self.to(dtype="float64")

    def forward(self, x):
        return super().forward(x.astype("float64")).astype("float32")


class Shared(Network):
    def __init__(self):
        super().__init__()
        self.second.bias.data = self.first.bias


class Sparse(Network):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 6, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table((x[:, 0] > 0).astype("int64")))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Halved, {}),
        (patched, {}),
        (SGD, {"rate": lambda: Shrinking(0.02, 1)}),
        (SGD, {"grad_clip": nn.ClipGradByGlobalNorm(0.3, auto_skip_clip=True)}),
        (RMSProp, {"epsilon": 1e-2}),
        (SGD, {"grad_clip": NoClipping(0.001)}),
        (SGD, {"listed": lambda model: [*model.parameters(), model.gain]}),
        (SGD, {"model": Sparse}),
        (SGD, {"model": Shared}),
        (Momentum, {"rescale_grad": 0.5}),
        (Momentum, {"use_multi_tensor": True}),
        (Adam, {"model": Doubles}),
        (Adam, {"beta1": paddle.to_tensor([0.8])}),
    ],
)
def test_what_is_not_covered_is_left_to_paddle(kind, options):
    assert fused_in_step_with_eager(twins(kind, **options), steps=5) == 0


def test_a_strided_parameter_is_left_to_paddle():
    runs = twins(SGD)
    for run, update_weights in zip(runs, (plain_update, runs[1].function.keywords["update_weights"])):
        run.train(2)
        weight = run.model.second.weight
        weight.data = weight.detach().T
        assert not weight.is_contiguous()
        update_weights(run.optimizer)
    assert_alike(*runs)
    assert fused_steps(runs[1].optimizer) == 1


def test_a_method_patched_on_the_class_is_called(monkeypatch):
    runs = twins(Adam)
    assert fused_in_step_with_eager(runs, steps=3) == 2
    monkeypatch.setattr(Adam, "_append_optimize_op", lambda *args: None)
    assert fused_in_step_with_eager(runs, steps=3) == 2


@pytest.mark.parametrize("clip", ["plain", "value", "norm", "global norm"])
@pytest.mark.parametrize("poison", [np.inf, np.nan, 1e30])
def test_gradients_that_are_not_finite(clip, poison):
    runs = twins(Adam, **OPTIONS[clip])
    for run in runs:
        run.train(3)
        run.model.last.bias.register_hook(lambda gradient: gradient + paddle.to_tensor([0, poison, 0]))
        run.train()
    assert_alike(*runs)
    assert fused_steps(runs[1].optimizer) == (2 if "norm" in clip else 3)


def test_a_fault_in_the_compiler_leaves_the_step_to_paddle(monkeypatch):
    monkeypatch.setattr(update, "compile_update", lambda groups: 1 / 0)
    with pytest.warns(astjit.FallbackWarning, match="internal fault") as caught:
        assert fused_in_step_with_eager(twins(Adam), steps=4) == 0
    assert len(caught) == 1


@every_optimizer
@pytest.mark.parametrize("saver", ["eager", "compiled"])
@pytest.mark.parametrize("head_start", [0, 3], ids=["into a new optimizer", "into a running one"])
def test_a_checkpoint_moves_between_eager_and_compiled_runs(kind, saver, head_start, tmp_path):
    eager, compiled = twins(kind, **OPTIONS["schedule"])
    source, target = (eager, compiled) if saver == "eager" else (compiled, eager)
    source.train(8)
    if head_start:
        target.train(head_start)
    for part in ("model", "optimizer"):
        paddle.save(getattr(source, part).state_dict(), str(tmp_path / part))
        getattr(target, part).set_state_dict(paddle.load(str(tmp_path / part)))
    target.done = source.done
    assert fused_in_step_with_eager((eager, compiled), steps=6) >= 5


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_dropped_optimizer_frees_its_weights(is_patched):
    def train():
        model = Network()
        optimizer = Adam(parameters=model.parameters())
        if is_patched:
            optimizer._grad_clip = nn.ClipGradByValue(1.0)
            optimizer._grad_clip._dygraph_clip = MethodType(lambda _, pairs: model and pairs, object())
        for _ in range(3):
            train_step(model, optimizer, *batch(0), compiled)
        assert fused_steps(optimizer) == (0 if is_patched else 2)
        return weakref.ref(model.first.weight)

    compiled = astjit.compile(plain_update)
    held = train()
    gc.collect()  # Paddle's optimizers are cycles
    assert held() is None


def test_full_graph_refuses_backward():
    with pytest.raises(astjit.GraphBreakError, match="backward"):
        Run(SGD, astjit.compile(lambda model, optimizer, x, y: model(x).sum().backward(), full_graph=True)).train()


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the resident size as Linux gives it")
def test_500_steps_follow_eager_in_flat_memory():
    eager, compiled = twins(AdamW, True, model=partial(Network, 64), rate=lambda: 1e-3, **OPTIONS["global norm"])
    wanted = [eager.train() for _ in range(500)]
    with counting_native_backwards() as native_runs:
        losses = [compiled.train() for _ in range(100)]
        gc.collect()
        objects = len(gc.get_objects())  # first, since the list of them is itself megabytes long
        sizes = [resident_bytes()]
        for _ in range(4):
            losses += [compiled.train() for _ in range(100)]
            sizes.append(resident_bytes())
    # A leak shows in every stretch: one layer's activations would be 800 KiB. Linux may add a huge page in any one.
    assert np.median(np.diff(sizes)) < 256 << 10
    assert len(gc.get_objects()) - objects < 100
    np.testing.assert_allclose(losses, wanted, rtol=1e-3)
    assert losses[-1] < losses[0] / 10
    assert native_runs() >= 498
    assert fused_steps(compiled.optimizer) == 499
