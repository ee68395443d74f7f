import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from astjit.diagnostics.diagnostic import Location
from astjit.runtime import events


class Yielding(io.StringIO):
    def write(self, text):
        time.sleep(0.001)  # lets another thread in, as a real write does
        return super().write(text)


def test_log_lines_of_several_threads_do_not_run_together(monkeypatch):
    monkeypatch.setenv("ASTJIT_LOG", "variants")
    monkeypatch.setattr(sys, "stderr", log := Yielding())
    with ThreadPoolExecutor(4) as pool:
        pool.map(events.emit, [events.Event("variants", Location("model.py", 1), "recorded")] * 20)
    assert log.getvalue() == "astjit [variants] model.py:1: recorded\n" * 20
