"""What looks like a branch or like state, and is neither: conditions on weights, and features that hooks collect."""

import pytest
from paddle import nn
from saved_models import assert_close, image

import astjit

X, OTHER = image(2, 4), image(2, 4, seed=1)


def exported(net, folder, examples=(X,)):
    astjit.export(net, folder / "model", [(x,) for x in examples])
    return astjit.load(folder)


class Gated(nn.Layer):
    def __init__(self, alpha):
        super().__init__()
        self.alpha = self.create_parameter([1], default_initializer=nn.initializer.Constant(alpha))

    def forward(self, x):
        y = x * self.alpha if self.alpha else x - 1
        return [y.sin(), y.cos()][int(self.alpha.sum() > 1)]


@pytest.mark.parametrize("alpha", [0.0, 0.5, 2.0])
def test_a_condition_on_a_weight_is_a_constant(alpha, tmp_path):
    model = exported(net := Gated(alpha), tmp_path)
    assert_close(model(OTHER), net(OTHER))
    assert "gather" not in astjit.source(model) and "if t" not in astjit.source(model)


def test_a_weight_that_has_met_data_is_no_constant(tmp_path):
    def written(x):
        y = net.alpha.expand([2]).clone()
        y[:1] = x[0, :1]
        return x if y.sum() > -99 else -x

    def carried(x):
        gain = net.alpha
        while x.abs().max() < 500:
            gain = gain * 2
            x = x * 3 if gain > 5 else x * 2
        return x

    net = Gated(1.0)
    with pytest.raises(astjit.ExportError, match="in every example"):
        exported(written, tmp_path)
    model = exported(carried, tmp_path, [X, X * 200, X * 999])
    for x in (OTHER / 99, OTHER * 50):
        assert_close(model(x), carried(x))


class Tapped(nn.Layer):
    def __init__(self, run):
        super().__init__()
        self.body, self.run = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), run
        self.listed, self.named = [], {}
        for layer in self.body:
            layer.register_forward_post_hook(self.keep_named if "named" in run.__name__ else self.keep_listed)

    def keep_listed(self, layer, inputs, output):
        self.listed.append(output)

    def keep_named(self, layer, inputs, output):
        self.named[layer.full_name()] = output

    def forward(self, x):
        return self.run(self, x)


def named_overwritten(net, x):
    net.body(x)
    return list(net.named.values())


def named_cleared(net, x):
    net.named.clear()
    return net.body(x), dict(net.named)


def emptied_afterwards(net, x):
    y, features = net.body(x), list(net.listed)
    net.listed.clear()
    return y, features


def swapped(net, x):
    y = net.body(x)
    features, net.listed = net.listed, []
    return y, features


def registered_within(net, x):
    features = []
    handles = [layer.register_forward_post_hook(lambda _, __, y: features.append(y)) for layer in net.body]
    handles.append(net.body.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2))
    net.body(x)
    for handle in handles:
        handle.remove()
    return features


@pytest.mark.parametrize("run", [named_overwritten, named_cleared, emptied_afterwards, swapped, registered_within])
def test_features_that_hooks_collect(run, tmp_path):
    net = Tapped(run)
    assert_close(exported(net, tmp_path, [X, X + 1])(OTHER), net(OTHER))
    assert [len(layer._forward_post_hooks) for layer in net.body] == [1, 1]


def returns_the_last_calls(net, x):
    earlier = list(net.listed)
    net.listed.clear()
    return net.body(x), earlier


def named_and_added_to_the_last_calls(net, x):
    earlier = list(net.named.values())
    return sum(earlier, net.body(x))


def never_emptied(net, x):
    net.body(x)
    return sum(net.listed)


def never_removed(net, x):
    net.body.register_forward_post_hook(lambda _, __, y: y * 2)
    return net.body(x)


@pytest.mark.parametrize(
    "run", [returns_the_last_calls, named_and_added_to_the_last_calls, never_emptied, never_removed]
)
def test_what_one_call_leaves_for_the_next_is_state(run, tmp_path):
    with pytest.raises(astjit.ExportError, match="keeps no state"):
        exported(Tapped(run), tmp_path)
