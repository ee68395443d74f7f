"""From a callable to what is called in its place: a node, a model, or its rewritten body."""

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from astjit.bridge.paddle_api import is_replacement, operation_of
from astjit.ops.registry import OpDef
from astjit.runtime import kinds, sources
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.operands import checked
from astjit.runtime.recording import scalars
from astjit.runtime.recording.context import HostWork, current
from astjit.runtime.recording.operations import Operation
from astjit.runtime.recording.recorder import Recorder
from astjit.runtime.recording.watching import Watched
from astjit.signals import is_interruption
from astjit.transformers import Unconvertible

Action = Callable[[], Any] | None  # what runs in place of a modelled call; None for that call itself
Model = Callable[..., Action]  # takes the recorder, the callable and its arguments
Resolver = Callable[[Recorder, Any], Any]  # gives what to call in a callable's place, or None if it has no opinion
M = TypeVar("M", bound=Callable[..., Any])

_MODELS: dict[int, tuple[Any, Model]] = {}
_RESOLVERS: list[Resolver] = []
_USUAL_RESULTS = {bool: bool, float: float, int: int, len: int, operator.index: int, format: str, repr: str, str: str}


def model(*functions: Any) -> Callable[[M], M]:
    """Register the decorated function as the model of these callables."""

    def register(modeller: M) -> M:
        # What a library put under one of these names before astjit was imported is followed like any other code.
        _MODELS.update({id(function): (function, modeller) for function in functions if not is_replacement(function)})
        return modeller

    return register


def resolver(function: M) -> M:
    """Register a function that is asked about each callable which has no model and is no operation."""
    _RESOLVERS.append(function)
    return function


def attempt(recorder: Recorder, bookkeeping: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Do a piece of bookkeeping. If it fails, the recording ends and the answer is MISSING."""
    try:
        recorder.take_step()
        return bookkeeping(*args, **kwargs)
    except Exception as error:
        if is_interruption(error):
            recorder.abandon()
            raise
        assert error.__traceback__ is not None
        misfits = isinstance(error, TypeError) and error.__traceback__.tb_next is None
        recorder.abandon(HostWork("AJ203", "a call with these arguments is not modelled") if misfits else error)
    return MISSING


def perform(modeller: Model, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call through a model, or with only the operand check if nothing is being recorded."""
    recorder = current.recorder
    action: Any = MISSING if recorder is None else attempt(recorder, modeller, recorder, function, *args, **kwargs)
    if action is MISSING:
        return checked(function)(*args, **kwargs)
    return function(*args, **kwargs) if action is None else action()


def callee(function: Any) -> Any:
    """What the user's frame calls in place of `function`."""
    recorder = current.recorder
    chosen = MISSING if recorder is None else attempt(recorder, resolve, recorder, function)
    if chosen is not MISSING:
        return chosen
    path = current.path and current.path()
    return path.callee(function) if path else checked(function)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call as rewritten code does. The stand-ins for Python's own protocols are written with this."""
    return callee(function)(*args, **kwargs)


later: Callable[..., Action] = functools.partial  # the action that makes this call


def given(value: Any) -> Action:
    return lambda: value


def itself(thing: Any) -> Any:
    return thing


def unseen(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a real call whose failure depends on values that no guard covers, with the recorder looking away."""
    current.recorder = None
    try:
        result = function(*args, **kwargs)
    except BaseException:
        recorder.abandon()
        raise
    current.recorder = recorder
    return result


def then(recorder: Recorder, real: Callable[[], Any], finish: Callable[[Any], Any]) -> Action:
    """An action that makes a real call unseen, and records its result."""

    def action() -> Any:
        result = unseen(recorder, real)
        recorded = attempt(recorder, finish, result)
        return result if recorded is MISSING else recorded

    return action


def deferred(recorder: Recorder, function: Any, /, *args: Any) -> Action:
    """An action that makes a real call unseen, and has a compiled run make it again at the region's end."""
    return then(recorder, lambda: function(*args), lambda _: recorder.changes.defer(function, *args))


def watched(recorder: Recorder, function: Any, real: Callable[[], Any], finish: Callable[[Any], Any]) -> Action:
    """As `then`, for a call into Paddle or NumPy, which is recorded only if it did no more than it is known to."""
    watch = Watched(recorder, function, real)

    def record(result: Any) -> Any:
        watch.require_ordinary()
        return finish(result)

    return then(recorder, watch, record)


def operate(op: OpDef, recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Record one call of an operation: give the action that runs it with checked operands, and then adds its node."""
    operation = Operation(recorder, op, function, args, kwargs)
    return watched(recorder, function, functools.partial(checked(function), *args, **kwargs), operation.finish)


def modelled(modeller: Model, function: Any) -> Any:
    return functools.partial(perform, modeller, function)


def is_known(function: Any) -> bool:
    return id(function) in _MODELS or operation_of(function) is not None


def resolve(recorder: Recorder, function: Any) -> Any:
    """What to call in a callable's place so that the call is recorded. Raises HostWork if nothing would do."""
    if (chosen := recorder.stand_in(function)) is not None:
        return chosen
    if entry := _MODELS.get(id(function)):
        return modelled(entry[1], function)
    if op := operation_of(function):
        return modelled(functools.partial(operate, op), function)
    kind = type(function)
    if kind is types.MethodType and kinds.has_value_semantics(function.__self__):
        return modelled(pure, function)
    if kind is types.MethodType:
        return _bound(recorder, function.__func__, function.__self__)
    for resolver_ in _RESOLVERS:
        if (chosen := resolver_(recorder, function)) is not None:
            return chosen
    if kind in (types.BuiltinMethodType, types.MethodWrapperType) and not kinds.is_singleton(function):
        return _bound(recorder, _descriptor_of(function), function.__self__)
    if kind is functools.partial:
        recorder.outside.expand(function.keywords)
        return functools.partial(resolve(recorder, function.func), *function.args, **function.keywords)
    if kind is staticmethod:
        return resolve(recorder, function.__func__)
    if kind is types.FunctionType and sources.can_record(function):
        return inline(recorder, function)
    if not callable(function):
        return function
    if is_python(kinds.lookup(kind, "__call__")):
        return _bound(recorder, recorder.classes.special(function, "__call__"), function)
    raise host_call(function)


def _bound(recorder: Recorder, function: Any, owner: Any) -> Any:
    return functools.partial(resolve(recorder, function), owner)


def _descriptor_of(method: Any) -> Any:
    """The C function behind a bound one, which `super()` may have taken from any base."""
    owner = method.__self__
    for base in (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__):
        found: Any = vars(base).get(method.__name__)
        if type(found) is types.ClassMethodDescriptorType:
            return found
        is_method = type(found) in (types.MethodDescriptorType, types.WrapperDescriptorType) and isinstance(owner, base)
        if is_method and found.__get__(owner) == method:
            return found
    raise host_call(method)


def host_call(function: Any) -> HostWork:
    """The exception that ends a recording at a call of this function."""
    owner = getattr(function, "__objclass__", function)
    is_named = kinds.is_a(owner, type | types.FunctionType | types.BuiltinFunctionType) or kinds.is_singleton(owner)
    is_named |= kinds.is_cython(owner)
    module = str((getattr(owner, "__module__", None) if is_named else None) or type(owner).__module__)
    name = kinds.describe(function)
    if module.startswith(("numpy.random", "random", "_random")):
        return HostWork("AJ204", f"`{name}` draws on the host on every call, so the graph is split here")
    if module.startswith(("numpy", "scipy")):
        return HostWork("AJ201", f"`{name}` runs on the host, so the graph is split here")
    is_optimizers = module.startswith("paddle.optimizer.") and module != "paddle.optimizer.lr"
    if is_optimizers and name.rpartition(".")[2] in ("step", "clear_grad"):
        return HostWork("AJ206", f"`{name}` acts on Paddle's autograd, so the graph is split here")
    return HostWork("AJ203", f"`{name}` is not modelled, so the graph is split here")


def inline(recorder: Recorder, function: types.FunctionType) -> types.FunctionType:
    """The function with its body rewritten to be recorded, and what it brings from outside guarded."""
    try:
        inlined = sources.inlined(function)
    except Unconvertible as reason:
        raise HostWork(reason.code, f"`{kinds.describe(function)}` cannot be followed: {reason}") from None
    twin = sources.instantiate(inlined.code, function)
    if function.__code__.co_flags & inspect.CO_GENERATOR and inlined.cleans_up:
        recorder.changes.note_cleanup(function.__code__)
    if inlined.rebinds:
        recorder.changes.may_bind_cells(inlined.rebinds)
        recorder.changes.note()
    if entry := recorder.outside.entry(function):
        outside = recorder.outside
        outside.attribute(entry, "__code__")
        recorder.changes.adopt_cells(function, entry.slot)
        label = f"the defaults of {function.__name__}"
        if function.__defaults__:
            twin.__defaults__ = outside.attribute(entry, "__defaults__", label, replaceable=True)
        if function.__kwdefaults__:
            outside.expand(outside.attribute(entry, "__kwdefaults__", label))
    return twin


def by_special(function: Any, method: Any, thing: Any, /, *args: Any) -> Action:
    """The action of a builtin such as `len`, whose special method is in Python. It vets the result as Python would."""

    def action() -> Any:
        result = call(method, thing, *args)
        if _is_usual(function, result):
            return result
        stand_in = type(type(thing).__name__, (), {f"__{function.__name__}__": lambda _, *unused: result})()
        return perform(lambda recorder, *_: plain(recorder, [result]), function, stand_in)

    return action


def _is_usual(function: Any, result: Any) -> bool:
    if function is iter:
        return hasattr(type(result), "__next__")
    return type(result) is _USUAL_RESULTS.get(function) and (function is not len or result in range(sys.maxsize))


def plain(recorder: Recorder, things: Iterable[Any], purpose: str = "reads") -> None:
    """Make values constant through and through, so that Python may compare, hash or print them unseen."""
    pending, seen = list(things), set()
    while pending:
        thing = pending.pop()
        if kinds.is_number(thing):
            scalars.pin(recorder, thing)
        elif type(thing) is range:
            pending += recorder.made.parts(thing)
        elif not kinds.is_constant(thing) and id(thing) not in seen:
            seen.add(id(thing))
            pending += _contents(recorder, thing, purpose)


def _contents(recorder: Recorder, thing: Any, purpose: str) -> Iterable[Any]:
    cls = type(thing)
    if cls is slice:
        return thing.start, thing.stop, thing.step
    is_view = cls.__name__ in ("dict_keys", "dict_values", "odict_keys") and not recorder.outside.entry(thing)
    if is_view or (kinds.is_a(thing, (*kinds.CONTAINERS, tuple, frozenset)) and not is_python(cls.__eq__)):
        recorder.outside.expand(thing)
        return [*dict.keys(thing), *dict.values(thing)] if kinds.is_a(thing, dict) else list(thing)
    if kinds.is_a(thing, BaseException) and not recorder.outside.entry(thing) and not is_python(cls.__str__):
        return thing.args
    if kinds.is_tensor_or_array(thing):
        raise HostWork("AJ205", f"Python {purpose} the values of a tensor")
    raise HostWork("AJ203", f"Python {purpose} a `{cls.__name__}` in a way that is not modelled")


def pure(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    """The model of a function whose result depends on its arguments' values alone."""
    is_arithmetic = not kwargs and all(kinds.is_number(argument) or type(argument) is bool for argument in args)
    if is_arithmetic and any(scalars.is_symbolic(recorder, argument) for argument in args):
        return then(recorder, lambda: function(*args), functools.partial(scalars.applied, recorder, function, args))
    plain(recorder, [*args, *kwargs.values()])
    return None


def truth(thing: Any) -> Any:
    return thing if type(thing) is bool else call(operator.truth, thing)
