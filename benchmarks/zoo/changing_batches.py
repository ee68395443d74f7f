"""Third-party models on batches of random sizes: how often a variant fits, and whether memory stays flat."""

import argparse
import collections
import gc
import sys
from pathlib import Path

import models
import run
from case import Data

import astjit
from astjit.runtime import regions

sys.path.append(str(Path(__file__).parents[1]))
from scaling import resident_megabytes

ENTRIES = "det_ppyoloe_train det_atss_assigner det_detr_loss_train nlp_bert_classifier_train nlp_gpt_greedy_decode"
WARM_UP = 20

tally = collections.Counter()


class RandomSizes(Data):
    def pick(self, usual: int, other: int) -> int:
        return usual + (other - usual) * int(self.rng.integers(4))


def count_region_calls() -> None:
    first_that_fits, record = regions._first_that_fits, regions.Region.record

    def counting(replays):
        replay = first_that_fits(replays)

        def counted(*inputs):
            outcome = replay(*inputs)
            tally["hits"] += outcome is not None
            return outcome

        return counted

    def missing(region, *inputs):
        tally["misses"] += 1
        recording = record(region, *inputs)
        recording.frame = sys._getframe(1)
        return recording

    regions._first_that_fits, regions.Region.record = counting, missing


def measure(name: str, batches: int) -> None:
    eager, case = run.build(getattr(models, name)), run.build(getattr(models, name))
    compiled, wrong, memory = astjit.compile(case.model), 0, {}
    for batch in range(batches):
        if batch == WARM_UP:
            tally.clear()
        if batch in (batches // 2, batches - 1):
            gc.collect()
            memory[batch] = resident_megabytes()
        results = []
        for owner, model in ((eager, eager.model), (case, compiled)):
            run.reseed(batch)
            output = run.step(owner, model, owner.inputs(RandomSizes(batch)))
            results.append({path: run.describe(value) for path, value in run.walk(output, "out")})
        try:
            run.compare(*results)
        except run.Mismatch:
            wrong += 1
    hits, (middle, end) = tally["hits"] / max(tally.total(), 1), memory.values()
    print(f"{name}: {hits:.1%} of {tally.total()} region calls hit, {wrong} batches differ, ", end="")
    print(f"{end - middle:+.0f} MB over the second half", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=ENTRIES.split())
    parser.add_argument("--batches", type=int, default=200)
    options = parser.parse_args()
    count_region_calls()
    for entry in options.entries:
        measure(entry, options.batches)
