"""No call that eager accepts is a fault: lowering refuses it with a reason, or gives eager's values and gradients."""

import ast
import random
import subprocess
import sys
from pathlib import Path

import lowering_cases as cases
import lowering_sweep
import pytest

from astjit import ops
from astjit.passes.lower import lower

SAMPLE = 4000

# Beside the sample, one call for each kind of slip that a decomposition could make.
KNOWN = """
F.elu(x, point)
x[:0].roll(1, 0)
paddle.full([2], inf, "int64")
paddle.arange(0.0, 1.0, 1e50)
paddle.addmm(shift[:3], x, matrix, 0.5, 1e50)
paddle.addmm_(input=x[:, :3] * 1, x=x, y=matrix)
paddle.einsum("ij,jk->ik", x, matrix[:1])
paddle.einsum("bij,bjk->bik", cube, other[:1])
F.batch_norm(image, mean.detach(), spread.detach(), scale[:1])
F.instance_norm(image, eps=inf)
F.normalize(x, p=1, epsilon=-1)
F.conv2d_transpose(image, square, dilation=-1)
F.interpolate(image, scale_factor=1.1, mode="area")
arrays: a[:: 2**63]
arrays: np.maximum(a, b, None)
arrays: np.roll(a, (1, 2), 0)
arrays: np.meshgrid(v)
arrays: np.amax(a, axis=1, keepdims=np.True_)
arrays: np.pad(a, ((1, 2),))
arrays: np.pad(a, 1, constant_values=1e50)
arrays: np.array([1e50], "float32") + a[0, 0]
"""


def test_lowering_refuses_or_gives_eagers_result():
    trials = [*KNOWN.strip().splitlines(), *random.Random(0).sample(lowering_sweep.every_trial(), SAMPLE)]
    child = subprocess.run([sys.executable, lowering_sweep.__file__, *trials], capture_output=True, text=True)
    outcomes = child.stdout.splitlines()
    assert child.returncode == 0, child.stderr
    assert [line for line in outcomes if line.startswith("wrong")] == []
    assert sum(line.startswith("lowered") for line in outcomes) > SAMPLE / 10


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("x.round(2)", "`decimals` is not 0"),
        ("x.clip(point)", "`min` is not a number"),
        ("i.isnan()", "`x` does not hold floats"),
        ("x.diff(prepend=y)", "`prepend` is given"),
        ("F.one_hot(index)", "`num_classes` is not given"),
        ("x.norm(3)", "`p` is not 1, 2 or infinity"),
        ("x[:0].roll(1)", "`x` is empty"),
    ],
)
def test_a_refusal_says_what_is_so_of_the_call(call, reason):
    *_, refusal = lower(cases.record(call)).refusals.values()
    assert (refusal.reason, refusal.fault) == (reason, None)


def test_every_check_gives_a_reason():
    bare = [
        f"{path.name}:{node.lineno}"
        for path in Path(ops.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "check" and len(node.args) < 2
    ]
    assert bare == []
