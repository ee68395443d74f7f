"""A decoder that keeps its keys and values in preallocated tensors is one native call, with packed weights."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import assert_same, recordings, variants
from paddle import nn

import astjit
from astjit.compiler import frozen
from astjit.targets.replay.undo import Journal

LAYERS, HEADS, WIDTH, LENGTH = 4, 2, 64, 40  # one row times a narrower weight is a fused kernel, which packs nothing
SHAPE = [1, HEADS, LENGTH, WIDTH // HEADS]


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, remember):
        q, k, v = self.qkv(self.norm(x)).reshape([1, -1, 3, HEADS, WIDTH // HEADS]).transpose([2, 0, 3, 1, 4])
        keys, values, places = remember(k, v)
        scores = paddle.matmul(q, keys, transpose_y=True) * 0.25
        is_seen = paddle.arange(keys.shape[2]).unsqueeze(0) <= places.unsqueeze(1)
        mixed = F.softmax(scores.masked_fill(~is_seen, -1e9)) @ values
        return x + self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))


class Decoder(nn.Layer):
    """`remember(self, layer, pos, k, v)` writes one layer's keys and values, and gives those to attend over."""

    def __init__(self, remember):
        super().__init__()
        self.blocks = nn.LayerList(Block() for _ in range(LAYERS))
        self.remember = remember
        self.register_buffer("cache", paddle.zeros([LAYERS, 2, *SHAPE]))

    def allocate(self):
        self.pairs = [(paddle.zeros(SHAPE), paddle.zeros(SHAPE)) for _ in range(LAYERS)]
        self.views = [tuple(layer) for layer in self.cache]
        return self

    def forward(self, x, pos):
        places = paddle.arange(x.shape[1]) + pos
        for i, block in enumerate(self.blocks):
            x = block(x, lambda k, v, i=i: (*self.remember(self, i, pos, k, v), places))
        return x


def appended(keys, values, pos, k, v):
    end = pos + k.shape[2]
    keys[:, :, pos:end] = k
    values[:, :, pos:end] = v
    return keys[:, :, :end], values[:, :, :end]


def tensor_per_layer(self, i, pos, k, v):
    return appended(*self.pairs[i], pos, k, v)


def views_taken_outside(self, i, pos, k, v):
    return appended(*self.views[i], pos, k, v)


def views_taken_inside(self, i, pos, k, v):
    keys, values = self.cache[i]
    return appended(keys, values, pos, k, v)


def one_masked_tensor(self, i, pos, k, v):
    self.cache[i, 0, :, :, pos : pos + k.shape[2]] = k
    self.cache[i, 1, :, :, pos : pos + k.shape[2]] = v
    return self.cache[i, 0], self.cache[i, 1]


def one_position(self, i, pos, k, v):
    self.cache[i, :, :, :, pos] = paddle.stack([k, v]).squeeze(3)
    return self.cache[i].unbind()


def vector_of_positions(self, i, pos, k, v):
    keys, values = self.pairs[i]
    places = paddle.arange(k.shape[2]) + pos
    keys[:, :, places], values[:, :, places] = k, v
    return keys, values


pytestmark = pytest.mark.usefixtures("serving")


@pytest.mark.parametrize(
    ("remember", "position"),
    [
        *((remember, int) for remember in (tensor_per_layer, views_taken_outside, views_taken_inside)),
        (one_masked_tensor, int),
        (one_position, int),
        *((remember, paddle.to_tensor) for remember in (tensor_per_layer, one_position, vector_of_positions)),
    ],
    ids=lambda function: function.__name__,
)
def test_prefill_and_decoding_are_one_native_call(remember, position, monkeypatch):
    monkeypatch.setattr(Journal, "save_contents", lambda *_: pytest.fail("a whole tensor was copied"))
    eager = Decoder(remember)
    compiled = astjit.compile(copy.deepcopy(eager).allocate(), freeze=True, full_graph=True)
    eager.allocate()
    for prompt in (1, 1, 1, 1) if remember is one_position else (5, 7, 3, 9):
        before, pos = recordings(compiled), 0
        for count in (prompt, *[1] * 12):
            x = paddle.randn([1, count, WIDTH])
            assert_same(eager(x, position(pos)), compiled(x, position(pos)))
            pos += count
        assert_same((eager.cache, eager.pairs), (compiled.cache, compiled.pairs))
        assert compiled.cache.inplace_version == eager.cache.inplace_version
    assert recordings(compiled) == before
    assert len(frozen._packs) == 2 * LAYERS

    plans = [variant.executable.plan for variant in variants(compiled) if variant.executable]
    assert plans
    for plan in plans:
        assert (plan.native_calls, plan.native_operations) == (1, plan.operations)
        ((program,),) = (call.programs for call in plan.natives.values())
        assert len(program.packed) == 2 * LAYERS
        assert program.arena_bytes < 4 * np.prod(SHAPE), "the keys of a layer are copied"
        assert not any("copy" in step.label for step in program.steps)


def test_a_repetition_penalty_writes_one_logit_several_times():
    def penalised(logits, seen):
        scores = logits.gather(seen) / 2 + paddle.arange(seen.shape[0], dtype="float32")
        return paddle.scatter(logits, seen, scores).tanh(), logits

    compiled, logits = astjit.compile(penalised, full_graph=True, dynamic={"seen": [0]}), paddle.randn([9])
    for length in range(3, 9):
        seen = paddle.to_tensor([4, 0, 8, 4, 4, 0, 2, 8][:length])
        assert_same(penalised(logits.clone(), seen), compiled(logits.clone(), seen))
    (variant,) = variants(compiled)
    assert variant.executable.plan.native_calls == 1 and variant.tally.exits == 0
