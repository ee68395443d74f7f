"""Compiled code in a service: threads, workers, reloads and deep stacks."""

import gc
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
from harness import case, outcome
from paddle import nn


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def together(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@case()
def threads_warm_up_one_layer_at_changing_batch_sizes(jit):
    net = jit(mlp(64))
    batches = [paddle.randn([rows, 64]) for rows in range(1, 25)]

    def serve(offset):
        with paddle.no_grad():
            return [net(batch).sum(-1) for batch in batches[offset:] + batches[:offset]]

    return together(serve)


def squash(x):
    return paddle.tanh(x) * 2 + 1


class Augmented(paddle.io.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(paddle.full([5], index / 12)).numpy()


@case()
def data_loader_workers_compile_a_transform(jit):
    loader = paddle.io.DataLoader(Augmented(jit(squash)), batch_size=3, num_workers=2, use_shared_memory=False)
    return list(loader)


@case()
def reloaded_weights_are_used_in_eval_mode(jit):
    net, x = jit(mlp()), paddle.ones([2, 16])
    net.eval()
    with paddle.no_grad():
        before = [net(x) for _ in range(3)]
        net.set_state_dict(mlp().state_dict())
        loaded = net(x)
        net[0].weight = mlp()[0].weight
        return before, loaded, net(x)


@case()
def layer_that_compiles_its_own_method_is_freed(jit):
    class Scorer(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = mlp()
            self.fast = jit(lambda x: self.body(x) * 2)

    net = Scorer()
    for _ in range(3):
        net.fast(paddle.ones([2, 16]))
    weight = weakref.ref(net.body[0].weight)
    del net
    gc.collect()
    gc.collect()
    return weight() is None


def fold(x, depth):
    if depth == 0:
        return x
    return paddle.tanh(fold(x, depth - 1)) + 0.1


@case()
def recursion_that_fits_the_limit_in_eager_fits_compiled(jit):
    deep = jit(fold)
    return [outcome(deep, paddle.ones([2]), 700) for _ in range(3)]


@case()
def deeply_nested_layers_that_run_in_eager_run_compiled(jit):
    results = []
    for depth in (40, 200):
        net = nn.Linear(2, 2)
        for _ in range(depth):
            net = nn.Sequential(net, nn.Tanh())
        net = jit(net)
        results.append([outcome(net, paddle.ones([1, 2])) for _ in range(3)])
    return results


@case()
def thread_with_a_small_stack_compiles_and_runs_a_layer(jit):
    net = jit(nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0))
    x = paddle.randn([2, 8, 32])
    usual = threading.stack_size(256 << 10)
    try:
        return together(lambda _: [net(x) for _ in range(3)], 1)
    finally:
        threading.stack_size(usual)


@case()
def subnormal_numbers_survive_in_and_after_compiled_code(jit):
    @jit
    def shrink(x):
        return (x * 1e-20 * 1e-20 + x * 1e-41) * 1e20 * 1e20

    results = [shrink(paddle.ones([40])) for _ in range(3)]
    return results, bool(np.float32(1e-30) * np.float32(1e-10) > 0)


@case()
def model_save_takes_a_compiled_layer(jit):
    net, x = jit(mlp()), paddle.ones([5, 16])
    for _ in range(3):
        net(x)
    with tempfile.TemporaryDirectory() as folder:
        paddle.Model(net, [paddle.static.InputSpec([None, 16], "float32", "x")]).save(f"{folder}/model", training=False)
        return paddle.jit.load(f"{folder}/model")(x).detach()
