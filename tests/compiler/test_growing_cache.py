"""A cache that grows by `concat` reuses the memory of its forebears, which no program can tell."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from agreement import assert_same, native_calls, recordings
from paddle import nn, sin

import astjit
from astjit.passes import lower
from astjit.targets.cpu import growth

WIDTH, LENGTH = 128, 80

pytestmark = pytest.mark.usefixtures("serving")


class Remembering(nn.Layer):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        cache = cache.reshape([x.shape[0], -1, 2, WIDTH // 2])
        cache = paddle.concat([cache, self.key(x).reshape([x.shape[0], -1, 2, WIDTH // 2])], axis=1)
        return cache.mean(1).reshape(x.shape).tanh(), cache


@pytest.fixture
def kept(monkeypatch):
    """The bytes that each room of a result held already."""
    amounts, is_free_for = [], growth._Room.is_free_for

    def spy(room, count):
        is_free = is_free_for(room, count)
        amounts.append(room.used * room.width * is_free)
        return is_free

    monkeypatch.setattr(growth._Room, "is_free_for", spy)
    return amounts


def decode(model, meddle=lambda step, old, new: None, steps=12, batch=1):
    """Copies of every cache, and then whatever `meddle` has held on to."""
    paddle.seed(0)
    x, cache, seen, held = paddle.randn([batch, 1, WIDTH]), paddle.randn([batch, LENGTH, 2, WIDTH // 2]), [], []
    for step in range(steps):
        x, longer = model(x, cache)
        held.append(meddle(step, cache, longer))
        cache = longer
        seen.append(cache.clone())
        assert cache.is_contiguous()
    return seen, held


def pair(**options):
    eager = Remembering()
    return eager, astjit.compile(copy.deepcopy(eager), full_graph=True, **options)


def test_a_step_copies_only_the_last_two_rows(kept):
    eager, compiled = pair(freeze=True)
    assert_same(decode(eager, steps=60), decode(compiled, steps=60))
    assert native_calls(compiled) == 1
    assert kept[-1] == (LENGTH + 60 - 2) * WIDTH * 4
    assert len(kept) > 50 and kept.count(0) == 2, "each of the two rooms is outgrown once"
    gc.collect()
    assert not growth._rooms


@pytest.mark.parametrize(("options", "batch"), [({}, 1), ({"freeze": True}, 2)])
def test_other_caches_are_copied(options, batch, kept):
    eager, compiled = pair(**options)
    assert_same(decode(eager, batch=batch), decode(compiled, batch=batch))
    assert native_calls(compiled) and not kept


def with_one_changed(cache):
    values = cache.numpy()
    values[0, 3, 1, 5] += 5
    return values


def through_dlpack(cache):
    paddle.from_dlpack(paddle.utils.dlpack.to_dlpack(cache))[0, 3, 1, 5] = 7.0


@astjit.compile
def overwrite(cache):
    cache[0, 3, 1, 5] = 7.0


MEDDLING = {
    "hold": lambda cache: cache,
    "hold a view": lambda cache: cache[0, 2:],
    "hold its memory": lambda cache: cache.detach(),
    "item": lambda cache: cache.__setitem__((0, 3, 1, 5), 7.0),
    "through a view": lambda cache: cache[0, 3].scale_(2.0).clone(),
    "set_value": lambda cache: cache.set_value(with_one_changed(cache)),
    "copy_ into a view": lambda cache: (cache[0, 3, 1].copy_(paddle.ones([WIDTH // 2]), False), None)[1],
    "data": lambda cache: setattr(cache, "data", paddle.to_tensor(with_one_changed(cache))),
    "out": lambda cache: paddle.add(cache, cache, out=cache).clone(),
    "out into a view": lambda cache: sin(paddle.ones([3]), out=cache[0, 3, 1, 5:8]).clone(),
    "out of a wrapper": lambda cache: paddle.add(cache[0, 2, 1], cache[0, 4, 1], out=cache[0, 3, 1]).clone(),
    "out that changes little": lambda cache: paddle.minimum(cache, cache.max() - 0.01, out=cache).clone(),
    "set_": lambda cache: paddle.zeros([1]).set_(cache)[0, 3, 1].scale_(2.0).clone(),
    "numpy": lambda cache: np.asarray(cache.get_tensor())[0, 3, 1, 5:8].fill(7),
    "compiled": lambda cache: overwrite(cache),
    "compiled view": lambda cache: overwrite(cache[:, 2:]),
    "dlpack": through_dlpack,
}


def test_a_write_shows_in_no_other_tensor_and_is_never_lost(kept):
    eager, compiled = pair(freeze=True)
    for name, change in MEDDLING.items():
        for which in range(2):

            def meddle(step, *caches):
                return change(caches[which]) if step == 6 else None  # noqa: B023

            kept.clear()
            assert_same(decode(eager, meddle), decode(compiled, meddle))
            assert kept[-1], name


def test_one_cache_may_be_continued_in_several_ways(kept):
    def branches(model):
        paddle.seed(0)
        caches = [paddle.randn([1, LENGTH, 2, WIDTH // 2])] * 2
        for step in range(16):
            caches = [model(paddle.randn([1, 1, WIDTH]), caches[at if step % 5 else 0])[1] for at in range(2)]
            yield [cache.numpy() for cache in caches]

    eager, compiled = pair(freeze=True)
    np.testing.assert_allclose(list(branches(compiled))[-1], list(branches(eager))[-1], atol=1e-5)
    assert any(kept)


@pytest.mark.parametrize(("prompt", "expected"), [(5, 2), (4, 3)], ids=["length", "length or width"])
def test_a_cache_varies_from_its_first_step(prompt, expected):
    def step(x, mask, cache):
        cache = x.tanh() if cache is None else paddle.concat([cache, x.tanh()], axis=1)
        return (cache * mask.unsqueeze(-1)).sum(1, keepdim=True), cache

    compiled, x, cache = astjit.compile(step, full_graph=True), paddle.randn([1, prompt, 4]), None
    for length in range(prompt, prompt + 6):
        wanted = step(x, mask := paddle.rand([1, length]), cache)
        x, cache = compiled(x, mask, cache)
        assert_same(wanted, (x, cache))
    assert recordings(compiled) == expected


def test_many_caches_are_lowered_once_and_may_still_part_ways(monkeypatch):
    def step(x, mask, caches):
        longer = [paddle.concat([caches[0], x], axis=1)]
        for cache in caches[1:-1]:
            longer.append(paddle.concat([cache, x], axis=1))
            x = ((longer[-1] + longer[0]) * mask).mean(1, keepdim=True).sin().cos()
        return x + caches[-1].sum(1, keepdim=True), longer

    lengths, run = [], lower._Lowering.run
    monkeypatch.setattr(lower._Lowering, "run", lambda *given: lengths.append(len(given[1].body.nodes)) or run(*given))
    compiled, x = (
        astjit.compile(step, full_graph=True, dynamic={"mask": [1], **{f"caches_{at}": [1] for at in range(48)}}),
        paddle.randn([1, 1, 4]),
    )
    for call, (length, last) in enumerate([(5, 5), (6, 6), (7, 3), (8, 2), (9, 4)]):
        arguments = x, paddle.rand([1, length + 1, 1]), [paddle.randn([1, n, 4]) for n in [length] * 47 + [last]]
        assert_same(step(*arguments), compiled(*arguments))
        assert call != 1 or lengths.count(max(lengths)) == 1
    assert native_calls(compiled)


def test_threads_grow_caches_of_their_own(kept):
    def grow(model, seed):
        rows = paddle.to_tensor(np.random.default_rng(seed).standard_normal((LENGTH + 40, 1, 1, WIDTH), "float32"))
        cache = rows[:LENGTH].reshape([1, LENGTH, 2, WIDTH // 2])
        with paddle.no_grad():
            for row in rows[LENGTH:]:
                cache = model(row, cache)[1]
        return cache

    eager, compiled = pair(freeze=True)
    grow(compiled, 0)
    with ThreadPoolExecutor(3) as pool:
        assert_same([grow(eager, seed) for seed in range(6)], list(pool.map(grow, [compiled] * 6, range(6))))
    assert any(kept)
