import ctypes
import os
import resource
import stat
from unittest import mock

import pytest
from native_graphs import can_run

from astjit.cache import store
from astjit.targets.cpu.llvm import jit, target


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ASTJIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "objects"


@pytest.fixture
def compilations(monkeypatch):
    texts, emit = [], jit.emit_object
    monkeypatch.setattr(jit, "emit_object", lambda text, *rest: texts.append(text) or emit(text, *rest))
    return texts


def answer(number=42):
    code = jit.MachineCode(f"define i64 @answer() {{ ret i64 {number} }}")
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))()


def test_an_entry_is_private_and_saves_the_next_compilation(folder, compilations):
    assert (answer(), answer(), answer(7), len(compilations)) == (42, 42, 7, 2)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.skipif(not can_run(target.BASELINE), reason="needs x86-64")
def test_each_cpu_has_its_own_entry(folder, compilations):
    answer()
    with target.targeting(target.BASELINE):
        assert (answer(), len(compilations)) == (42, 2)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_corrupt_entry_is_replaced(folder, compilations, damage):
    answer()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (answer(), answer(), len(compilations)) == (42, 42, 2)


def test_an_unusable_folder_only_costs_compilations(folder, compilations):
    folder.write_text("a file is in the way")
    assert (answer(), answer(), len(compilations)) == (42, 42, 2)


def test_a_folder_that_others_can_write_is_not_trusted(folder, compilations):
    answer()
    folder.chmod(0o777)
    assert (answer(), len(compilations)) == (42, 2)


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 25_000)
    keys = [f"{number:08x}".ljust(64, "0") for number in (1, 2, 3, 0)]  # storing the last one trims
    for age, key in enumerate(keys[:3]):
        store.save(key, bytes(10_000))
        os.utime(folder / f"{key}.object", (age, age))
    store.load(keys[0])
    store.save(keys[3], bytes(10_000))
    assert [store.load(key) is not None for key in keys] == [True, False, False, True]


def test_a_write_that_fails_leaves_no_file(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        store.save("1" * 64, bytes(10_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(folder.iterdir()) == []


def test_an_interrupted_write_leaves_no_file(folder):
    with mock.patch("os.replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        store.save("1" * 64, bytes(10_000))
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_what_is_no_file_is_neither_read_nor_in_the_way_of_trimming(folder, make):
    store.save("1" * 64, b"an entry")
    make(odd := folder / f"{'2' * 64}.object")
    assert store.load("2" * 64) is None
    store.trim(0)
    assert list(folder.iterdir()) == [odd]


def test_an_entry_that_others_can_write_is_not_trusted(folder, compilations):
    answer()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert (answer(), answer(), len(compilations)) == (42, 42, 2)


def test_a_huge_entry_pushes_out_no_other(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 25_000)
    store.save("1" * 64, b"small")
    store.save("0" * 64, bytes(30_000))
    assert (store.load("1" * 64), store.load("0" * 64)) == (b"small", None)
