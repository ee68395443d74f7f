"""Random programs of views, reads and writes against eager. `SEEDS=100:400` runs others."""

import os
import random

import numpy as np
import paddle
import pytest
from agreement import assert_same, load, variants
from harness import outcome

import astjit

SHAPES = {"a": (3, 4, 6), "b": (4, 6), "c": (6,)}
FIRST, LAST = map(int, os.environ.get("SEEDS", "0:24").split(":"))


class Program:
    """Each statement is run as it is written, and kept only if eager accepts it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.names = {"paddle": paddle, **dict(zip([*SHAPES, "n", "t"], arguments(0)))}
        self.tensors, self.lines = list(SHAPES), []
        moves = [self.view, self.view, self.read, self.read, self.assign, self.assign, self.assign, self.change]
        while len(self.lines) < 5 + seed % 10:
            self.pick(moves)(self.pick(self.tensors))
        if self.pick([0, 1]):
            self.lines.append(f"if {self.pick(self.tensors)}.sum() % 2 > 0:")
            self.assign(self.pick(self.tensors), "    ")
            self.lines += ["    pass"]
        read = [f"{name} * 2" for name in self.random.sample(self.tensors, 3)]
        body = "".join(f"    {line}\n" for line in self.lines)
        self.text = f"def program(a, b, c, n, t):\n{body}    return {', '.join(read)}, {self.pick(self.tensors)}\n"

    def add(self, line, indent=""):
        try:
            exec(line, self.names)
        except (ValueError, IndexError, RuntimeError):
            return False
        self.lines.append(indent + line)
        return True

    def define(self, expression):
        name = f"v{len(self.tensors)}"
        if self.add(f"{name} = {expression}"):
            self.tensors.append(name)

    def subscript(self, x):
        """It is in range and picks something, whichever of 0 and 1 the run-time positions `n` and `t` are."""
        items = []
        for size in self.names[x].shape[: self.pick([1, 2, 3])]:
            long = ["n", "t", "1:", ":-1", "n:n + 1", "t:t + 1", ":n + 1", "n:", "::2", "::-1"] * (size > 2)
            items.append(self.pick([":", ":", ":", "0", "-1", *long]))
        return ", ".join(items) or "..."

    def view(self, x):
        others = [".T", ".flatten()", ".detach()", ".unsqueeze(0)", ".reshape([2, -1])", ".unbind()[0]", ".chunk(2)[0]"]
        self.define(x + (self.pick(others) if self.pick([0, 1]) and self.names[x].ndim else f"[{self.subscript(x)}]"))

    def read(self, x):
        forms = [
            "{}.clone()",
            "{} + 1",
            "{0} - {0}.max()",
            "{}.sum(-1)",
            "{}.cumsum(0) % 7",
            "{}.msort()",
            "{} @ b.T % 7",
        ]
        self.define(self.pick(forms if self.names[x].ndim else forms[:2]).format(x))

    def value(self, shape):
        fitting = [
            name for name in self.tensors if self.names[name].shape == shape[len(shape) - self.names[name].ndim :]
        ]
        name = self.pick([*fitting, *fitting, "c[1]"])
        return self.pick([name, name, f"({name} + 3)", f"{name}.sum()"])

    def assign(self, x, indent=""):
        place = f"{x}[{self.subscript(x)}]"
        value = self.value(eval(place, self.names).shape)
        forms = [f"{place} = {value}"] * 3 + [f"{place} += {value}", f"{place} = 5", f"{x}[{x} > 2] = -1"]
        forms += [f"{x}[1:] = {x}[:-1]", f"{x}[...] = {x}.flip(0)"] * (min(self.names[x].shape, default=0) > 2)
        forms += ["a[n, :, paddle.stack([t, t * 2 - 1])] = b[:, :2] + 1"]
        self.add(self.pick(forms), indent)

    def change(self, x):
        value = self.value(self.names[x].shape)
        self.add(self.pick([f"{x}.add_({value})", f"{x}.scale_(-1.0, 1.0)", f"{x}.clip_(-2.0, 4.0)", f"{x}.zero_()"]))


def arguments(call):
    """In the last calls, the tensors overlap or are strided."""
    generator = np.random.default_rng(call)
    a, b, c = (paddle.to_tensor(generator.integers(-4, 5, shape).astype("float32")) for shape in SHAPES.values())
    b, c = {9: (a[1], c), 10: (b, b[2]), 11: (b.T.clone().T, c)}.get(call, (b, c))
    return a, b, c, call % 2, paddle.to_tensor(call // 2 % 2)


def observed(function, call):
    given = arguments(call)
    return outcome(function, *given), given, [tensor.inplace_version > 0 for tensor in given[:3]]


def check(seed):
    """Gives whether native code wrote into an input."""
    text = Program(seed).text
    print(text)
    function = load(text)["program"]
    compiled = astjit.compile(function)
    for call in range(12):
        assert_same(observed(function, call), observed(compiled, call))
    plans = [variant.executable.plan for variant in variants(compiled) if variant.executable]
    return any(node.writes for plan in plans for node in plan.natives)


@pytest.mark.parametrize("start", range(FIRST, LAST, 8))
def test_programs_match_eager(start, monkeypatch):
    monkeypatch.setattr("astjit.compiler.placement.unprofitable", lambda *_: ())
    assert sum(map(check, range(start, start + 8))) >= 3
