"""Objects of the kinds that model code keeps its settings and state in, changed after compiled code is in use."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import types
import typing
import warnings

import paddle
from harness import case, outcome


def around(run, *changes):
    """Call a few times before and after each change."""
    results = [run(paddle.rand([3])) for _ in range(3)]
    for change in changes:
        change()
        results += [run(paddle.rand([3])) for _ in range(3)]
    return results


def with_each(run, values):
    return [run(paddle.rand([3]), value) for value in values for _ in range(2)]


@case(whole=True)
def attribute_dict_borrows_the_methods_of_dict(jit):
    class Config(dict):
        __getattr__ = dict.__getitem__
        __setattr__ = dict.__setitem__

    config = Config(step=0)

    @jit
    def run(x):
        config.step = config.step + 1
        return x * config["step"]

    return around(run), dict(config), dict(vars(config))


@case(whole=True)
def attribute_dict_is_its_own_namespace(jit):
    class Config(dict):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.__dict__ = self

    config = Config(gain=1.0, step=0)

    @jit
    def run(x):
        config.step += 1
        return x * config.gain + config["step"]

    return around(run, lambda: config.update(gain=3.0)), dict(config)


@case(whole=True)
def registry_is_read_through_a_metaclass(jit):
    table = {"a": 1.0}

    class Registry(type):
        def __getitem__(cls, name):
            return table[name]

        def __len__(cls):
            return len(table)

    class Gains(metaclass=Registry):
        pass

    @jit
    def run(x):
        return x * Gains["a"] + len(Gains)

    return around(run, lambda: table.update(a=3.0), lambda: table.update(b=2.0))


@case(whole=True)
def isinstance_follows_protocols_and_registration(jit):
    @typing.runtime_checkable
    class HasGain(typing.Protocol):
        gain: float

    class Base(abc.ABC):
        @abc.abstractmethod
        def step(self): ...

    class Config:
        pass

    config = Config()

    @jit
    def run(x):
        return x * (2 if isinstance(config, HasGain) else 3) + isinstance(config, Base)

    return around(run, lambda: setattr(config, "gain", 1.0), lambda: Base.register(Config))


@case(whole=True)
def enum_of_strings_has_properties_and_class_methods(jit):
    class Activation(str, enum.Enum):
        RELU = "relu"
        TANH = "tanh"

        @property
        def function(self):
            return getattr(paddle.nn.functional, self.value)

        @classmethod
        def parse(cls, text):
            return cls(text.lower())

    @jit
    def run(x, name):
        activation = Activation.parse(name)
        return activation.function(x), activation == "relu", Activation[name], [member.name for member in Activation]

    return with_each(run, ["RELU", "TANH", "RELU"])


@case(whole=True)
def enum_operator_reads_changing_state(jit):
    scales = {"FAST": 1.0}

    class Mode(enum.Enum):
        FAST = 1

        def __mul__(self, other):
            return scales[self.name] * other

    return around(jit(lambda x: x * (Mode.FAST * 2)), lambda: scales.update(FAST=5.0))


@case(whole=True)
def deques_differ_only_in_their_limit(jit):
    @jit
    def run(x, window):
        window.append(x)
        return sum(window) * 2

    one = paddle.ones([3])
    return [run(paddle.rand([3]), collections.deque([one, one * 2], maxlen=limit)) for limit in (2, 2, 5, 5, 2)]


@case(whole=True)
def write_to_a_base_class_does_not_hide_the_subclass(jit):
    class Base:
        gain = 1.0

    class Derived(Base):
        gain = 2.0

    @jit
    def run(x):
        Base.gain = 7.0
        return x * Derived.gain

    return around(run, lambda: setattr(Derived, "gain", 4.0), lambda: delattr(Derived, "gain"))


@case(whole=True)
def first_and_last_item_were_one_when_recorded(jit):
    @jit
    def run(x, rates):
        return x * rates[-1] + rates[0] * 10 + rates[-1] * 100

    return [run(paddle.ones([2]), [step + 0.5] if step < 5 else [step + 0.5, 2.0 * step]) for step in range(9)]


@case()
def set_remembers_the_objects_that_it_has_seen(jit):
    first, second, seen = object(), object(), set()

    @jit
    def run(x, thing):
        if thing in seen:
            return x * 2
        seen.add(thing)
        return x * 3

    results = []
    for step, thing in enumerate((first, first, second, second) * 3):
        results.append(run(paddle.ones([2]), thing))
        if step % 3 == 2:
            seen.clear()
    return results, len(seen)


@case(whole=True)
def equal_tuple_is_not_the_default_one(jit):
    default = (1, 2)
    return with_each(jit(lambda x, sizes: (x * 2, sizes is default)), [default, (*default[:1], 2), default])


@case()
def operator_that_declines_is_asked_once(jit):
    log = []

    class Left:
        def __add__(self, other):
            log.append("left")
            return NotImplemented

    class Right:
        def __radd__(self, other):
            log.append("right")
            return 2

    return around(jit(lambda x: x * (Left() + Right()))), log


@case()
def warning_becomes_an_error_that_stops_later_writes(jit):
    total = paddle.zeros([3])

    @jit
    def run(x):
        warnings.warn("deprecated", stacklevel=1)
        total.add_(x)
        return x * paddle.rand([3])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return around(functools.partial(outcome, run), lambda: warnings.simplefilter("error", UserWarning)), total


@case(whole=True)
def frozen_dataclass_is_compared_and_replaced(jit):
    @dataclasses.dataclass(frozen=True)
    class Stage:
        depth: int

    @jit
    def run(x, stage):
        return x * (2 if stage == Stage(1) else 3), dataclasses.replace(stage, depth=stage.depth + 1)

    return with_each(run, map(Stage, (1, 2, 3, 1)))


@case(whole=True)
def model_output_is_a_dataclass_and_an_ordered_dict(jit):
    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        logits: object = None
        loss: object = None

        def __post_init__(self):
            for field in dataclasses.fields(self):
                if (value := getattr(self, field.name)) is not None:
                    self[field.name] = value

        def __setitem__(self, name, value):
            super().__setitem__(name, value)
            super().__setattr__(name, value)

    @jit
    def run(x):
        output = Output(logits=x * 2)
        output["loss"] = output.logits.sum()
        return output

    return [(output, list(output.items())) for output in around(run)]


@case(whole=True)
def config_is_copied_before_it_is_edited(jit):
    config = {"depths": [1, 2], "head": types.SimpleNamespace(gain=2)}

    @jit
    def run(x):
        own = copy.deepcopy(config)
        own["depths"].append(3)
        return x * sum(own["depths"]) * own["head"].gain

    return around(run, lambda: config["depths"].append(5), lambda: setattr(config["head"], "gain", 3)), config["depths"]


@case(whole=True)
def context_manager_swaps_a_setting_and_restores_it(jit):
    state = types.SimpleNamespace(gain=1.0, log=[])

    @contextlib.contextmanager
    def gain_of(gain):
        old, state.gain = state.gain, gain
        try:
            yield old
        finally:
            state.gain = old
            state.log.append(gain)

    @jit
    def run(x, gain):
        with gain_of(gain) as old:
            x = x * state.gain + old
        return x * state.gain

    return with_each(run, [2.0, 3.0, 4.0, 5.0]), state.log


@case(whole=True)
def cache_drops_what_was_used_least_recently(jit):
    cache = collections.OrderedDict()

    @jit
    def run(x, key):
        if key in cache:
            cache.move_to_end(key)
        else:
            cache[key] = x * key
            if len(cache) > 2:
                cache.popitem(last=False)
        return cache[key] + x

    return with_each(run, [1, 2, 1, 3, 2, 1, 3, 1, 2, 3]), cache


@case(whole=True)
def dict_argument_turns_out_to_be_the_namespace_of_another(jit):
    @jit
    def run(x, config, settings):
        config.gain = 5
        return x * settings["gain"]

    results = []
    for is_shared in (False, False, True, True, False):
        config = types.SimpleNamespace(gain=1)
        results.append(run(paddle.ones([2]), config, vars(config) if is_shared else {"gain": 1}))
    return results


@case(whole=True)
def returned_closures_keep_their_own_cells(jit):
    @jit
    def run(x, count):
        y = x * 2

        def advance(offset=count + 1):
            nonlocal count
            count += 1
            return y * count + offset

        return advance

    return [(advance(), advance()) for advance in with_each(run, [1, 2, 3, 4])]


@case(whole=True)
def match_takes_apart_subjects_of_changing_form(jit):
    @dataclasses.dataclass
    class Step:
        kind: str
        amount: int

    @jit
    def run(x, subject):
        match subject:
            case Step("scale", amount) if amount > 2:
                return x * amount
            case Step(kind=kind):
                return x + len(kind)
            case {"gain": gain, **rest}:
                return x * gain + len(rest)
            case [1, *rest]:
                return x * len(rest)
        return -x

    steps = [Step("scale", amount) for amount in (1, 3, 4, 2)]
    return with_each(run, [*steps, {"gain": 2}, {"gain": 3, "bias": 1}, [1, 2], [1], [2], None])
