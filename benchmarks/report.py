"""Measure every workload against every peer, and write the table and the chart: `python benchmarks/report.py`."""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding
from matplotlib.figure import Figure

HERE = Path(__file__).parent
PEERS = {
    "eager": "eager",
    "paddle-ast": "to_static (AST)",
    "paddle-sot": "to_static (SOT)",
    "torch-compile": "torch.compile",
}
SUMMARIES = {"geomean": statistics.geometric_mean, "median": statistics.median, "least": min}
LEGEND = "A speed-up is the other's time over astjit's: at 2.00x astjit is twice as fast, and below 1 it is slower."
METHOD = """\
A workload runs in a process of its own, on one thread, with a cold cache. The contenders take turns, and the best
sample of each counts. Results are checked against eager before and after, on new inputs and weights. Warm-up is
importing astjit and the first two rounds of calls. A dash is a peer that failed on that workload. The last three rows
leave out `add_one`, which measures the cost of a call. A few tiny workloads raise the geomean, so the median is more
typical.

Ratios over eager and `to_static` are higher on AMD CPUs than on Intel's, because the MKL that Paddle bundles takes a
slow path there. torch.compile is not affected, so judge by that column.
"""


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "speed.json")
        subprocess.run([sys.executable, HERE / "speed.py", "--against", ",".join(PEERS), "--json", output], check=False)
        return json.loads(output.read_text())


def ratio(row: dict[str, Any], peer: str) -> float | None:
    ours, theirs = row["subject"]["us_per_call"], row.get(peer, {}).get("us_per_call")
    return theirs / ours if ours and theirs else None


def table(rows: dict[str, Any]) -> str:
    def cell(value: float | None, form: str = "{:.2f}x") -> str:
        return "-" if value is None else form.format(value)

    speed_ups = " | ".join(f"astjit's speed-up over {label}" for label in PEERS.values())
    lines = [
        f"| workload | astjit, us per call | astjit's warm-up, s | {speed_ups} |",
        "|---|" + "--:|" * (2 + len(PEERS)),
    ]
    for name, row in rows.items():
        own = cell(row["subject"]["us_per_call"], "{:,.1f}"), cell(row["subject"]["warm_up_seconds"], "{:.2f}")
        lines.append(f"| {' | '.join([name, *own, *(cell(ratio(row, peer)) for peer in PEERS)])} |")
    scored = [
        [found for name, row in rows.items() if name != "add_one" and (found := ratio(row, peer))] for peer in PEERS
    ]
    for name, summary in SUMMARIES.items():
        lines.append(f"| **{name}** | | | {' | '.join(cell(summary(found) if found else None) for found in scored)} |")
    return "\n".join(lines)


def chart(rows: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(8, 0.45 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, (peer, label) in enumerate(PEERS.items()):
        found = {
            place + 0.2 * offset - 0.3: value for place, row in enumerate(rows.values()) if (value := ratio(row, peer))
        }
        axes.barh(list(found), [value - 1 for value in found.values()], left=1, height=0.2, label=f"over {label}")
    axes.set(xscale="log", xlabel="astjit's speed-up", yticks=range(len(rows)), yticklabels=list(rows))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="report a finished run of speed.py, and measure nothing")
    parser.add_argument("--output", type=Path, default=HERE, help="the folder for results.md and results.png")
    options = parser.parse_args()
    rows = (json.loads(options.json.read_text()) if options.json else measure())["workloads"]
    chart(rows, options.output / "results.png")
    packages = ", ".join(f"{name} {version(name)}" for name in ("astjit", "paddlepaddle", "torch", "numpy", "llvmlite"))
    machine = f"CPU: {llvmlite.binding.get_host_cpu_name()}. {platform.system()}, Python {platform.python_version()}"
    picture = "![The table as a chart](results.png)"
    sections = ["# Speed", LEGEND, table(rows), picture, f"{machine}, {packages}.", METHOD]
    (options.output / "results.md").write_text("\n\n".join(sections))


if __name__ == "__main__":
    main()
