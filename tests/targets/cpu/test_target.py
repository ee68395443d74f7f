import dataclasses

from astjit.cache.fingerprint import Fingerprint
from astjit.targets.cpu.llvm import target


def describe(folder, *caches):
    for number, fields in enumerate(caches):
        (entry := folder / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), fields):
            (entry / name).write_text(f"{text}\n")


def test_the_sizes_of_the_data_caches_are_read(tmp_path):
    describe(tmp_path, (1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2048K"), (4, "Unified", "9999K"))
    assert target.cache_sizes(tmp_path) == {"l1_bytes": 48 << 10, "l2_bytes": 2 << 20}


def test_a_cache_that_is_not_described_keeps_its_default(tmp_path):
    describe(tmp_path, (1, "Data"), (2, "Unified", "0K"), (3, "Unified", "unknown"))
    assert target.cache_sizes(tmp_path) == target.cache_sizes(tmp_path / "missing") == {}


def test_the_sizes_are_in_the_keys_of_the_disk_cache():
    other = dataclasses.replace(target.host(), l2_bytes=123 << 10)
    assert Fingerprint(other).form != Fingerprint(target.host()).form
