"""Finding a model's two files, and reading them as data. Every error names the file at fault."""

import json
import math
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from astjit.bridge import paddle_programs
from astjit.bridge.paddle_programs import Program, Unsupported
from astjit.loading import SUFFIXES, WEIGHTS_SUFFIX
from astjit.signals import raise_if_interruption


@dataclass(frozen=True)
class File:
    name: str  # for messages
    content: bytes | mmap.mmap

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        """The file, mapped rather than read, so that large weights are not in memory twice."""
        with open(path, "rb") as file:
            is_empty = os.fstat(file.fileno()).st_size == 0
            return cls(os.fspath(path), b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def find(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The files of the program and of the weights, given either, their stem or their folder."""
    given = Path(path)
    if given.is_file() and given.suffix != WEIGHTS_SUFFIX:
        return given, given.with_suffix(WEIGHTS_SUFFIX)
    stem = given.with_suffix("") if given.suffix == WEIGHTS_SUFFIX else given
    if not _programs_of(stem) and given.is_dir():
        stem = _only_stem_in(given)
    if not (programs := _programs_of(stem)):
        others = "" if given.suffix in SUFFIXES else f", nor {' or '.join(stem.name + each for each in SUFFIXES)}"
        raise FileNotFoundError(f"{given}: there is no such model file or folder{others}")
    return programs[0], Path(f"{stem}{WEIGHTS_SUFFIX}")


def _programs_of(stem: Path) -> list[Path]:
    return [path for suffix in SUFFIXES if (path := Path(f"{stem}{suffix}")).is_file()]


def _only_stem_in(folder: Path) -> Path:
    files = (path for path in folder.iterdir() if path.is_file() and not path.name.startswith("._"))  # macOS's notes
    stems = sorted({path.with_suffix("") for path in files if path.suffix in SUFFIXES})
    stems = [stem for stem in stems if Path(f"{stem}{WEIGHTS_SUFFIX}").exists()] or stems  # other JSON may lie there
    if not stems:
        raise FileNotFoundError(f"{folder}: the folder holds no {' or '.join(SUFFIXES)} file")
    if len(stems) > 1:
        raise ValueError(f"{folder}: the folder holds several models; name one of {', '.join(s.name for s in stems)}")
    return stems[0]


def is_json(program: bytes) -> bool:
    return program.lstrip(b" ").startswith(b"{")  # a `.pdmodel` starts with a newline, and may go on with a brace


def read_program(file: File) -> Program:
    """The program in a file of either format. Raises ValueError and Unsupported."""
    content = bytes(file.content)
    try:
        if not is_json(content):
            return paddle_programs.read_protobuf(content)
        if not {"base_code", "program"} <= json.loads(content).keys():
            raise ValueError("it is JSON of another kind")
        program = paddle_programs.read_json(content)
        if not program.outputs:
            raise ValueError("it has no outputs")
        return program
    except Unsupported:
        raise
    except Exception as error:  # Paddle's readers raise every class of exception
        raise_if_interruption(error)
        raise ValueError(f"{file.name}: this is no model that Paddle can read, or it is cut short: {error}") from error


def read_weights(file: File, program: Program) -> Iterator[tuple[str, np.ndarray]]:
    """The weights that the program uses, each as a view of the file.

    Paddle's `load_combine_func` accepts a last tensor that is cut short, and allocates what a damaged length asks for.
    """
    tensors = _tensors_in(file)
    if len(tensors) != len(program.stored):
        raise ValueError(f"{file.name}: it holds {len(tensors)} tensors, and the model has {len(program.stored)}")
    for name, (dtype, array) in zip(program.stored, tensors):
        if (declared := program.weights.get(name)) is None:
            continue
        # A 0-d weight was once declared as having one element.
        is_open = min(declared.shape, default=0) < 0 or array.size == math.prod(declared.shape) == 1
        if dtype != declared.dtype or not (array.shape == declared.shape or is_open):
            found, wanted = f"{dtype}{list(array.shape)}", f"{declared.dtype}{list(declared.shape)}"
            raise ValueError(f"{file.name}: these are another model's weights: {name!r} is {found}, not {wanted}")
        yield name, array


def _tensors_in(file: File) -> list[tuple[str, np.ndarray]]:
    """Each tensor is a version, the lengths of its sequences, another version, a header and its elements."""
    content, position, tensors = file.content, 0, []

    def take(layout: str) -> tuple[int, ...]:
        nonlocal position
        position += struct.calcsize(layout)
        return struct.unpack_from(layout, content, position - struct.calcsize(layout))

    try:
        while position < len(content):
            version, levels = take("<IQ")
            if version != 0:
                raise ValueError("it is in another format")
            for _ in range(levels):
                take(f"{take('<Q')[0]}x")
            _, length = take("<II")
            dtype, shape = paddle_programs.tensor_header(content[position : position + length])
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            stored_as = "uint16" if dtype == "bfloat16" else dtype  # which Paddle takes for bfloat16
            array = np.frombuffer(content, stored_as, math.prod(shape), position + length).reshape(shape)
            position += length + array.nbytes
            tensors.append((dtype, array))
    except Exception as error:
        raise_if_interruption(error)
        problem = f"this is no file of weights, or it is cut short, at tensor {len(tensors) + 1}"
        raise ValueError(f"{file.name}: {problem}: {error}") from error
    return tensors
