"""What runs natively for each workload and model. A fallback keeps every test of values green, but not this one.

After a change that is meant, run it with `UPDATE_SNAPSHOT=1 pytest -n 0`, and read the difference.
"""

import json
import os
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import pytest
from native_backward import counting_native_backwards
from paddle import nn
from paddle.vision import models

import astjit
from astjit.explanation.report import Fate

SNAPSHOT = Path(__file__).with_name("native_snapshot.json")
BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))
Workload, normal, labels = map(BENCHMARK.get, ("Workload", "normal", "labels"))


def in_both_modes(name, build, *draws):
    return [
        Workload(name, "models", lambda: BENCHMARK["as_if_trained"](Summed(build())), [draws]),
        Workload(f"{name}_train", "training", lambda: Summed(build()), [draws]),
    ]


class Summed(nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        outputs = self.model(*inputs)
        return (outputs[0] if isinstance(outputs, tuple) else outputs).sum()


WORKLOADS = [
    *BENCHMARK["WORKLOADS"],
    *in_both_modes("lenet", models.LeNet, normal(4, 1, 28, 28)),
    *in_both_modes("squeezenet", lambda: models.squeezenet1_1(num_classes=4), normal(2, 3, 64, 64)),
    *in_both_modes("gru", lambda: nn.GRU(16, 16, 2, "bidirect"), normal(4, 6, 16)),
    *in_both_modes("transformer", lambda: nn.Transformer(32, 2, 1, 1, 64), normal(2, 6, 32), normal(2, 5, 32)),
    *in_both_modes("cell", lambda: nn.RNN(nn.GRUCell(64, 64)), normal(2, 5, 64)),
    *in_both_modes("embedding", lambda: nn.Sequential(nn.Embedding(9, 512), nn.LayerNorm(512)), labels(200, 9)),
]


def observed(workload):
    paddle.seed(0)
    rng = np.random.default_rng(0)
    is_training = workload.group == "training"
    calls = [[paddle.to_tensor(draw(rng)) for draw in draws] for draws in workload.calls[:3]]
    compiled = astjit.compile(workload.build(), freeze=workload.freeze)
    with paddle.set_grad_enabled(is_training), counting_native_backwards() as backwards:
        for arguments in calls:
            report = astjit.explain(compiled, *arguments)
        if is_training:
            compiled(*arguments).backward()
    variants = [variant for region in report.regions for variant in region.variants if variant.is_compiled]
    in_paddle = Counter(node.label for variant in variants for node in variant.steps if node.fate is Fate.PADDLE)
    return {
        "native calls": sum(variant.native_calls for variant in variants),
        "native operations": sum(variant.native_operations for variant in variants),
        "native backwards": backwards(),
        "left to Paddle": dict(sorted(in_paddle.items())),
        "eager statements": sorted(reason.code for reason in report.eager_statements),
    }


@pytest.mark.skipif(not paddle.__version__.startswith("3.3."), reason="Paddle's layers make other calls in 3.2")
@pytest.mark.filterwarnings("ignore::UserWarning:paddle")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_what_runs_natively_has_not_changed(workload):
    found, snapshot = observed(workload), json.loads(SNAPSHOT.read_text(encoding="utf-8"))
    if os.environ.get("UPDATE_SNAPSHOT"):
        snapshot[workload.name] = found
        lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in snapshot.items())
        SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    assert found == snapshot[workload.name]
