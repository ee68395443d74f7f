"""Branches that join and loops that fill lists, as `if` and `while` operations of linear size."""

import numpy as np
import paddle
import pytest
from agreement import assert_same, load
from paddle import nn

import astjit


def exported(path, function, examples, others, **options):
    """The model matches eager on the other calls. Gives its program's text."""
    astjit.export(function, path / "model", examples, **options)
    loaded = paddle.jit.load(str(path / "model"))
    with paddle.no_grad():
        for arguments in others:
            assert_same(paddle.utils.flatten(function(*arguments)), paddle.utils.flatten(loaded(*arguments)))
    return (path / "model.json").read_text()


def test_branches_in_a_row_grow_a_model_linearly(tmp_path):
    sizes = {}
    for count in (10, 30):
        body = "".join(f"    if x[{k}] > 0:\n        x = x * 1.0{k}1\n" for k in range(count))
        function = load(f"def run(x):\n    first = x\n{body}    return x + first\n")["run"]
        paddle.seed(0)
        x = paddle.randn([count])
        text = exported(tmp_path, function, [(x,), (-x,)], [(paddle.randn([count]),) for _ in range(8)])
        assert text.count('"1.if"') == count
        sizes[count] = len(text)
    assert 2.5 < sizes[30] / sizes[10] < 3.3


class Counter(nn.Layer):
    """A decoder whose next token is the one before, less one. It ends at 0."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.embedding.weight.set_value(np.eye(64, dtype="float32"))
        self.head.weight.set_value(np.eye(64, k=-1, dtype="float32"))

    def step(self, token):
        return self.head(self.embedding(token)).argmax(-1)


class Breaks(Counter):
    def forward(self, token):
        tokens = []
        for _ in range(50):
            token = self.step(token)
            tokens.append(token)
            if (token == 0).all():
                break
        return paddle.stack(tokens, axis=1)


class ReadsItsList(Counter):
    def forward(self, token):
        tokens = [token[:, None]]
        while tokens[-1].max() > 0 and len(tokens) < 50:
            tokens.append(self.step(paddle.concat(tokens, 1))[:, -1:])
        return paddle.concat(tokens, 1)


@pytest.mark.parametrize("decoder", [Breaks, ReadsItsList])
def test_a_decoder_takes_any_number_of_steps(tmp_path, decoder):
    three, five, *others = ((paddle.to_tensor([steps]),) for steps in (3, 5, 40, 1, 2, 63))
    assert '"1.while"' in exported(tmp_path, decoder(), [three, five], others)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.stack([paddle.tanh(row) * at for at, row in enumerate(x)]),
        lambda x: sum([row * 2 for row in x]) + sum(row * row for row in x),
        lambda x: paddle.concat([x[: k + 1] * 2 for k in range(len(x))]),
    ],
)
def test_a_loop_over_rows(tmp_path, function):
    three, five, *others = ((paddle.randn([count, 4]),) for count in (3, 5, 1, 2, 20))
    assert '"1.while"' in exported(tmp_path, function, [three, five], others)


def test_a_write_reaches_what_an_arm_gave(tmp_path):
    def run(x):
        y = x * 1
        z = y if x[0] > 0 else y * 2
        y[1] = 7.0
        return z + y

    x = paddle.to_tensor([1.0, 2.0])
    exported(tmp_path, run, [(x,), (-x,)], [(x * 3,), (x * -3,)])
