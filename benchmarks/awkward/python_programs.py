"""Programs whose Python is awkward for the run time: changing state, host work, structure that never repeats."""

import collections
import contextlib
import dataclasses
import io
import logging
import random
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, randn


def _blocks(count, width=64):
    return nn.LayerList(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(count))


def layer_drop():
    blocks = _blocks(12)

    def f(x):
        with paddle.no_grad():
            for block in blocks:
                if random.random() < 0.2:
                    continue
                x = x + block(x)
        return x

    return f, lambda i: (randn([8, 64]),)


def sampled_subnetwork():
    choices = [_blocks(3, 32) for _ in range(8)]

    def f(x, architecture):
        with paddle.no_grad():
            for stage, choice in zip(choices, architecture):
                x = stage[choice](x)
        return x

    return f, lambda i: (randn([8, 32]), [random.randrange(3) for _ in range(8)])


def logged_training_step():
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 500)
    optimizer = paddle.optimizer.SGD(schedule, parameters=net.parameters())
    log = logging.Logger("training")
    log.addHandler(logging.StreamHandler(io.StringIO()))

    def f(x, labels, step):
        loss = F.cross_entropy(net(x), labels)
        loss.backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.clear_grad()
        schedule.step()
        if step % 10 == 0:
            log.info(f"step {step}: loss {loss.item():.3f}, rate {schedule.get_lr():.5f}")
        return loss

    return f, lambda i: (randn([16, 32]), paddle.randint(0, 10, [16]), i)


def metric_meters():
    class Meter:
        def __init__(self):
            self.window, self.total, self.count = collections.deque(maxlen=20), 0.0, 0

        def update(self, value):
            self.window.append(value)
            self.total += value
            self.count += 1

        def smoothed(self):
            return sum(self.window) / len(self.window)

    meters = collections.defaultdict(Meter)

    def f(logits, labels):
        meters["loss"].update(F.cross_entropy(logits, labels).item())
        meters["accuracy"].update((logits.argmax(1) == labels).astype("float32").mean().item())
        return {name: meter.smoothed() for name, meter in meters.items()}

    return f, lambda i: (randn([32, 10]), paddle.randint(0, 10, [32]))


def counts_by_class():
    hits, seen = collections.Counter(), collections.Counter()

    def f(logits, labels):
        predicted = F.softmax(logits).argmax(1)
        for guess, label in zip(predicted.tolist(), labels.tolist()):
            seen[label] += 1
            hits[label] += guess == label
        return sum(hits.values()) / sum(seen.values())

    return f, lambda i: (randn([16, 10]), paddle.randint(0, 10, [16]))


def tree_of_any_shape():
    words, join = nn.Embedding(50, 32), nn.Linear(64, 32)

    def encode(tree):
        if isinstance(tree, int):
            return words.weight[tree]
        return paddle.tanh(join(paddle.concat([encode(tree[0]), encode(tree[1])])))

    def grow(leaves):
        if leaves == 1:
            return random.randrange(50)
        left = random.randrange(1, leaves)
        return grow(left), grow(leaves - left)

    return encode, lambda i: (grow(random.randrange(4, 16)),)


def many_tiny_functions():
    def scale(x, by):
        return x * by

    def shift(x, by):
        return x + by

    def norm(x):
        return float(x.abs().max())

    def f(x):
        sizes = []
        for _ in range(8):
            x = shift(scale(x, 0.9), random.random())
            sizes.append(norm(x))
        return x, max(sizes)

    return f, lambda i: (randn([64]),)


def bad_batches_raise():
    net = _blocks(3)

    def checked(x):
        with paddle.no_grad():
            for block in net:
                x = block(x)
        if x[0, 0] > 0.2:
            raise ValueError(f"the first feature is {float(x[0, 0]):.2f}")
        return x.mean(0)

    def f(x):
        try:
            return checked(x)
        except ValueError:
            return paddle.zeros([64])

    return f, lambda i: (randn([8, 64]),)


def closures_made_for_each_call():
    def f(x, steps):
        for step in steps:
            x = step(x)
        return x

    def arguments(call):
        gain, bias = random.random(), random.random()
        steps = [
            lambda x: x * gain,
            lambda x: x + bias,
            paddle.tanh,
            lambda x: x.flip(0),
            lambda x: x - x.mean(),
            F.relu,
        ]
        return randn([32, 32]), random.sample(steps, 4)

    return f, arguments


def requests_as_dataclasses():
    @dataclasses.dataclass
    class Request:
        name: str
        logits: paddle.Tensor
        temperature: float
        top_k: int
        banned: list

    def f(request):
        logits = request.logits / request.temperature
        for token in request.banned:
            logits[token] = -1e9
        values, tokens = paddle.topk(F.softmax(logits), request.top_k)
        return request.name, values / values.sum(), tokens

    def arguments(call):
        banned = random.sample(range(500), random.randrange(4))
        return (Request(f"request-{call}", randn([500]), 0.5 + random.random(), random.choice([1, 5, 40]), banned),)

    return f, arguments


def any_dtype_and_rank():
    def f(x):
        x = x.astype("float32")
        return (x - x.mean()) / (x.abs().max() + 1)

    def arguments(call):
        shape = [random.choice([1, 2, 3, 8]) for _ in range(random.randrange(1, 5))]
        return ((randn(shape) * 9).astype(random.choice(["float32", "float64", "int32", "int64"])),)

    return f, arguments


def timed_sections():
    net, spent = _blocks(6), collections.defaultdict(float)

    @contextlib.contextmanager
    def section(name):
        start = time.perf_counter()
        yield
        spent[name] += time.perf_counter() - start

    def f(x):
        with paddle.no_grad():
            for index, block in enumerate(net):
                with section(f"block {index}"):
                    x = block(x)
        return x

    return f, lambda i: (randn([8, 64]),)


def clock_read_on_many_lines():
    stamps = collections.deque(maxlen=100)

    def stamp(x):
        stamps.append(time.perf_counter())
        return x

    def f(x):
        x = stamp(paddle.tanh(x) + 1)
        x = stamp(x * 0.5 - 1)
        x = stamp(F.relu(x) + x)
        x = stamp(x - x.mean())
        x = stamp(paddle.sin(x) * 2)
        x = stamp(x.clip(-1, 1) + 1)
        x = stamp(F.sigmoid(x) * x)
        x = stamp(x / (x.abs() + 1))
        x = stamp(paddle.cos(x) - x)
        x = stamp(x.square() + 0.1)
        x = stamp(x.sqrt() * 3)
        return stamp(x - x.max())

    return f, lambda i: (randn([16, 16]),)


def replay_buffer():
    net, buffer = _blocks(2, 16), collections.deque(maxlen=200)

    def f(state, reward):
        buffer.append((state, reward))
        batch = random.sample(buffer, min(len(buffer), 8))
        states = paddle.stack([each for each, _ in batch])
        rewards = paddle.to_tensor([each for _, each in batch])
        with paddle.no_grad():
            return (net[1](net[0](states)).max(1) * 0.9 + rewards).mean()

    return f, lambda i: (randn([16]), random.random())


def memo_by_name():
    net, memo = _blocks(2), {}

    def f(name, x):
        if name not in memo:
            with paddle.no_grad():
                memo[name] = F.normalize(net[1](net[0](x)))
        return (memo[name] * x).sum(1)

    return f, lambda i: (f"document {random.randrange(400)}", randn([4, 64]))


def greedy_suppression():
    def f(boxes, scores):
        order, kept = scores.argsort(descending=True).tolist(), []
        while order:
            kept.append(best := order.pop(0))
            gaps = (boxes - boxes[best]).abs().sum(1).tolist()
            order = [other for other in order if gaps[other] > 1.0]
        return boxes[kept]

    return f, lambda i: (paddle.rand([24, 4]), paddle.rand([24]))


def random_augmentation():
    def f(image):
        if random.random() < 0.5:
            image = image.flip(2)
        top, left = np.random.randint(0, 8, 2)
        image = image[:, top : top + 24, left : left + 24]
        if random.random() < 0.3:
            image = image.mean(0, keepdim=True).expand([3, 24, 24])
        image = image * random.uniform(0.8, 1.2)
        return (image - 0.5) / 0.25

    return f, lambda i: (paddle.rand([3, 32, 32]),)


def layers_frozen_in_turn():
    net = _blocks(6, 32)

    def f(x, step):
        for index, block in enumerate(net):
            for weight in block.parameters():
                weight.stop_gradient = bool(step >> index & 1) and index < 5
        for block in net:
            x = block(x)
        loss = x.square().mean()
        loss.backward()
        net.clear_gradients()
        return loss

    return f, lambda i: (randn([8, 32]), i)


def layer_made_for_each_call():
    def f(x, labels, smoothing):
        criterion = nn.CrossEntropyLoss(label_smoothing=smoothing)
        pooled = nn.Sequential(nn.AdaptiveAvgPool1D(1), nn.Flatten())(x)
        return criterion(pooled, labels)

    return f, lambda i: (randn([16, 10, 12]), paddle.randint(0, 10, [16]), 0.1 * random.random())


def tokens_from_text():
    table, vocabulary = nn.Embedding(64, 32), {f"w{k}": k for k in range(60)}

    def f(text):
        ids = [vocabulary.get(word, 63) for word in text.lower().split()]
        with paddle.no_grad():
            vectors = table(paddle.to_tensor(ids))
            return F.normalize(paddle.tanh(vectors).mean(0), axis=0)

    return f, lambda i: (" ".join(f"W{random.randrange(70)}" for _ in range(random.randrange(3, 20))),)
