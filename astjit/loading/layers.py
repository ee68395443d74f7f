"""`astjit.load`: an exported model as a Layer whose `forward` is generated Python."""

import ast
import hashlib
import linecache
import os
import types
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

import paddle
from paddle.nn import Layer

from astjit import pickles
from astjit.bridge import paddle_programs
from astjit.bridge.paddle_programs import Program, Unsupported
from astjit.diagnostics.errors import AstjitError
from astjit.loading import LOADED_MODEL, files, trees, writer
from astjit.loading.files import File


class LoadedModel(Layer):
    """The base of the class that each loaded program gets."""

    program: ClassVar[Program]
    content: ClassVar[bytes]  # of the program's file
    attributes: ClassVar[dict[str, str]]  # for the name of each weight in the file, its name here
    parameter_names: ClassVar[list[str]]  # of `forward`

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the file's program, since the class has no name to be found by."""
        return pickles.loaded_model, (self.content,), vars(self)


_classes: weakref.WeakValueDictionary[bytes, type[LoadedModel]] = weakref.WeakValueDictionary()


def load(path: str | os.PathLike[str]) -> Layer:
    """An exported model as an ordinary Layer in evaluation mode, for `astjit.compile` to make fast.

    `path` is a `.json` or `.pdmodel` file, its stem or its folder. A missing file raises `FileNotFoundError`, a damaged
    or mismatched one `ValueError`, and a model with an operation that Python cannot run `AstjitError`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"astjit.load takes the path of a model, not {type(path).__name__}")
    if not paddle.in_dynamic_mode():
        raise AstjitError("astjit.load makes a Layer, and Paddle is in static mode: call `paddle.disable_static()`")
    return load_files(*files.find(path))


def load_files(program: str | os.PathLike[str], weights: str | os.PathLike[str]) -> LoadedModel:
    kind = class_of(File.at(program))
    is_needed = kind.program.stored or os.path.isfile(weights)  # Paddle saves no such file for a model without weights
    return with_weights(kind, File.at(weights) if is_needed else File("", b""))


def with_weights(kind: type[LoadedModel], weights: File) -> LoadedModel:
    model = kind()
    for name, array in files.read_weights(weights, kind.program):
        model.add_parameter(kind.attributes[name], paddle_programs.frozen_parameter(paddle.to_tensor(array)))
    model.eval()
    return model


def class_of(file: File) -> type[LoadedModel]:
    """The class for the program in a file. Loading it again gives the same class."""
    content = bytes(file.content)
    try:
        return _classes.get(content) or _classes.setdefault(content, _new_class(files.read_program(file), content))
    except Unsupported as reason:
        raise AstjitError(f"{file.name}: the model cannot be loaded, because {reason}") from reason.__cause__


def _new_class(program: Program, content: bytes) -> type[LoadedModel]:
    attributes, taken = {}, {*dir(LoadedModel), *LoadedModel.__annotations__, "training"}
    for name in program.stored:
        attributes[name] = trees.identifier(name, taken)
        taken.add(attributes[name])
    module = generate(program, attributes)
    members = {"program": program, "content": content, "attributes": attributes, "parameter_names": module.parameters}
    return type(LoadedModel.__name__, (LoadedModel,), {"forward": function_of(module), **members})


def generate(program: Program, attributes: Mapping[str, str]) -> writer.Module:
    """Raises Unsupported."""
    try:
        return writer.write(program, attributes)
    except (LookupError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise Unsupported(f"one of its operations has an unknown form: {error!r}") from error


def function_of(module: writer.Module) -> types.FunctionType:
    """Define the module's function. Its text goes where tracebacks and the compiler look for source."""
    try:
        text = ast.unparse(ast.fix_missing_locations(module.tree)).replace("\n\ndef ", "\n\n\ndef ", 1) + "\n"
        path = f"{LOADED_MODEL}{hashlib.sha256(text.encode()).hexdigest()[:12]}>"
        code = compile(text, path, "exec", dont_inherit=True)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise Unsupported("its control flow is nested more deeply than Python allows") from error
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    namespace: dict[str, Any] = {"__name__": "loaded_model", "__source__": text.rstrip(), **module.constants}
    exec(code, namespace)
    return namespace["forward"]
