"""Views, gradients, loops and sizes that differ from what the first calls showed."""

import copy
import functools
import math

import paddle
import paddle.nn.functional as F
from harness import case, outcome
from paddle import nn

COUNTS = (3, 4, 5, 6, 2, 1, 0, 7, 4)


def leaf(*shape):
    tensor = paddle.rand(shape) + 0.1
    tensor.stop_gradient = False
    return tensor


def with_counts(run):
    return [outcome(run, paddle.rand([3]) + 0.1, count) for count in COUNTS]


@case(whole=True)
def contiguous_copy_of_a_view_is_written(jit):
    @jit
    def run(x):
        columns = x[:, :2].contiguous()
        columns.scale_(2.0)
        return x * 3 + 1, columns

    inputs = [paddle.rand([3, 4]) for _ in range(3)]
    return [run(x) for x in inputs], inputs


@case(whole=True)
def contiguous_result_shares_no_memory_with_the_input(jit):
    run = jit(lambda x: (x.T.contiguous(), x * 2))
    inputs = [paddle.rand([3, 4]) for _ in range(3)]
    return [run(x)[0].zero_() for x in inputs], inputs


@case(whole=True)
def reshape_is_a_view_of_some_inputs_and_a_copy_of_others(jit):
    @jit
    def run(x):
        flat = x.reshape([-1])
        flat[1] = 9.0
        return x * 2 + 1

    square = functools.partial(paddle.rand, [4, 4])
    return [run(x) for x in (square(), square(), square().T, paddle.rand([4, 8])[:, 2:6], square())]


@case(whole=True)
def arguments_turn_out_to_overlap(jit):
    @jit
    def run(x, y):
        before = y * 2
        x.scale_(0.5)
        return before + y

    results = [run(paddle.rand([4, 4]), paddle.rand([4, 4])) for _ in range(2)]
    base = paddle.rand([5, 4])
    return results, run(base[1:], base[:4]), run(base[:4], base[:4].T), base


@case()
def constant_is_written_through_a_view_with_a_changing_bound(jit):
    @jit
    def run(x):
        counts = paddle.to_tensor([1, 2, 3])
        start = int(x[0] > 0.5)
        counts[start:].zero_()
        return x * sum(counts.tolist())

    return [run(paddle.full([2], value)) for value in (0.1, 0.2, 0.9, 0.8, 0.1)]


@case(whole=True)
def input_is_cut_from_autograd_before_its_use(jit):
    @jit
    def run(x, y):
        x.stop_gradient = True
        return ((x * y + 1).tanh() * 2 + y).exp()

    results = []
    for _ in range(3):
        x, y = leaf(4), leaf(4)
        run(x, y).sum().backward()
        results.append((x, x.grad, y.grad))
    return results


@case()
def inner_gradient_flows_through_an_input_made_from_another(jit):
    @jit
    def run(x, y):
        return paddle.grad((x * x * y).sum(), x, create_graph=True)[0] * 2

    x = leaf(4)
    return [run(leaf(4), leaf(4)) for _ in range(3)], run(x, x * 2), run(x, x)


@case(whole=True)
def saved_activation_is_given_a_hook_by_the_caller(jit):
    linear, saved = nn.Linear(3, 3), {}

    @jit
    def run(x):
        saved["hidden"] = hidden = linear(x).tanh()
        return (hidden * hidden + 1).sum()

    results = []
    for _ in range(3):
        loss = run(paddle.rand([2, 3]))
        saved["hidden"].register_hook(lambda gradient: gradient * 3)
        loss.backward()
        results.append(linear.weight.grad.clone())
    return results


@case(whole=True)
def parameter_hook_sees_the_sum_over_all_uses_once(jit):
    linear, seen = nn.Linear(3, 3), []
    linear.weight.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.clip(-0.5, 0.5))
    run = jit(lambda x: (linear(linear(x).tanh()), linear(x * 2).exp()))
    for _ in range(3):
        first, second = run(paddle.rand([2, 3]))
        (first.sum() + second.sum()).backward()
    return seen, linear.weight.grad


@case(whole=True)
def weights_are_tied_after_parameters_were_walked(jit):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    run = jit(lambda x: x * sum(parameter.sum() for parameter in net.parameters()))
    before = run(paddle.ones([3]))
    net[1].weight = net[0].weight
    return before, run(paddle.ones([3]))


@case(whole=True)
def table_is_registered_again_when_it_is_too_short(jit):
    class Positions(nn.Layer):
        length = 0

        def forward(self, x, length):
            if length > self.length:
                self.length = length
                self.register_buffer("table", paddle.arange(length, dtype="float32"), persistable=False)
            return x.sum() * self.table[:length]

    return with_counts(jit(Positions()))


@case(whole=True)
def statistics_advance_once_when_a_branch_goes_the_other_way(jit):
    norm = nn.BatchNorm1D(3)

    @jit
    def run(x, threshold):
        y = norm(norm(x))
        return y * 2 + norm._mean if x.sum() > threshold else y - norm._variance

    return [run(paddle.rand([8, 3]), threshold) for threshold in (0.0, 0.0, 99.0, 0.0, 99.0)], norm._mean


@case()
def optimizer_is_edited_between_steps(jit):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = paddle.optimizer.AdamW(0.1, parameters=net.parameters())

    @jit
    def step(x):
        loss = (net(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    losses = [step(paddle.rand([4, 3]))]
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for change in (
        lambda: optimizer.set_lr(0.02),
        lambda: setattr(net[0].weight, "stop_gradient", True),
        lambda: optimizer.set_state_dict(checkpoint),
        lambda: net[2].weight.optimize_attr.update(learning_rate=3.0),
    ):
        change()
        losses.append(step(paddle.rand([4, 3])))
    return losses, net.parameters()


@case(whole=True)
def integer_outgrows_a_machine_word_in_a_loop(jit):
    @jit
    def run(x, count):
        seed = 1
        for _ in range(count * 20):
            seed = (seed * 6364136223846793005 + 1) % 2**64
            x = x * 0.9 + seed % 7
        return x, seed

    return with_counts(run)


@case(whole=True)
def loop_writes_to_the_tensor_of_its_previous_round(jit):
    @jit
    def run(x, count):
        previous = x = x * 1
        while x.sum() < count * 3:
            previous = x
            x = x * 1.5
            previous.scale_(0.5)
        return previous, x

    return with_counts(run)


@case(whole=True)
def closure_reads_the_counter_of_a_tensor_loop(jit):
    @jit
    def run(x, count):
        rounds = 0

        def bonus():
            return rounds

        while x.sum() < count * 9:
            rounds += 1
            x = x + bonus()
        return x

    return with_counts(run)


@case(whole=True)
def division_by_zero_is_caught_in_one_round(jit):
    @jit
    def run(x, count):
        for index in range(count):
            try:
                x = x + 1 / (index - 4)
            except ZeroDivisionError:
                x = x * index
        return x

    return with_counts(run)


@case(whole=True)
def changing_axis_changes_the_rank(jit):
    @jit
    def run(x, axis):
        squeezed = x.squeeze(axis)
        return squeezed * 2, squeezed.ndim, x.sum(axis=axis)

    return [outcome(run, paddle.rand([6, 1, 4]), axis) for axis in (0, 2, -1, 1, -2, 0, 5)]


@case(whole=True)
def varying_sizes_become_one_and_broadcast(jit):
    run = jit(lambda x, y: ((x * y).tanh() + x).squeeze())
    results = []
    for rows, other_rows in ((2, 2), (3, 3), (4, 4), (1, 4), (4, 1), (1, 1), (3, 3)):
        x, y = leaf(rows, 4), leaf(other_rows, 4)
        result = run(x, y)
        (result * result).sum().backward()
        results.append((result, x.grad, y.grad))
    return results


@case(whole=True)
def pattern_text_decides_a_reshape_of_varying_sizes(jit):
    def rearrange(x, pattern, **sizes):
        before, after = ([group.split("*") for group in side.split()] for side in pattern.split("->"))
        for group, size in zip(before, x.shape, strict=True):
            known = math.prod(sizes[name] for name in group if name in sizes)
            sizes.update({name: size // known for name in group if name not in sizes})
        names = [name for group in before for name in group]
        x = x.reshape([sizes[name] for name in names])
        x = x.transpose([names.index(name) for group in after for name in group])
        return x.reshape([math.prod(sizes[name] for name in group) for group in after])

    run = jit(lambda x, heads: rearrange(x, "b t h*d -> b*h t d", h=heads) * 2)
    settings = [(2, 3, 2), (2, 4, 2), (3, 5, 3), (4, 6, 4), (1, 2, 12), (2, 7, 1)]
    return [run(paddle.rand([batch, length, 12]), heads) for batch, length, heads in settings]


@case(whole=True)
def dropout_rate_reaches_zero_and_one(jit):
    run = jit(lambda x, rate: F.dropout(x, rate) * 2 + 1)
    return [outcome(run, paddle.rand([8]), rate) for rate in (0.3, 0.4, 0.6, 0.0, 1.0, 2.0, 0.5)], paddle.rand([2])
