"""Print a Markdown table of what `run.py --json` wrote, and draw it as a chart.

    python report.py vision.json language.json --chart speed.png
    python report.py language.json narrow.json=int8 --against onnxruntime,openvino,onnxruntime-int8

FILE=LABEL adds the label to the names of that file's models. Eager Paddle gets a column, but does not count as a peer.
"""

import argparse
import json
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

NAMES = {
    "eager": "eager Paddle",
    "paddle-inference": "Paddle Inference",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ctranslate2": "CTranslate2",
    "torch-compile": "torch.compile",
}
FASTER, SLOWER = "#2a7ab9", "#d9772b"


@dataclass(frozen=True)
class Row:
    model: str
    ms: dict[str, float]  # by contender; empty if astjit failed
    entry: dict[str, Any]

    @property
    def best_peer(self) -> str | None:
        return min((kind for kind in self.ms if kind not in ("astjit", "eager")), key=self.ms.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        return self.ms[self.best_peer] / self.ms["astjit"] if self.best_peer else None


def read(argument: str, against: Collection[str] | None) -> Iterator[Row]:
    path, _, label = argument.partition("=")
    for name, entry in json.loads(Path(path).read_text())["entries"].items():
        times = entry.get("ms", {})
        kept = {kind: ms for kind, ms in times.items() if kind == "astjit" or against is None or kind in against}
        yield Row(f"{name}, {label}" if label else name, kept, entry)


def title(kind: str) -> str:
    """A contender's own name, with any precision after it."""
    runtime, _, precision = kind.rpartition("-")
    return NAMES.get(kind) or (f"{NAMES[runtime]} {precision}" if runtime in NAMES else kind)


def table(rows: list[Row]) -> str:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    kinds = list(dict.fromkeys(["astjit", *(kind for row in rows for kind in row.ms)]))
    others = {"warm-up": ("warm-up, s", "{:.1f}"), "restart": ("warm-up after a restart, s", "{:.1f}")}
    others |= {"memory": ("peak memory over eager's", "{:.2f}x")}
    others = {key: column for key, column in others.items() if any(key in row.entry for row in rows)}
    heads = [*(f"{title(kind)}, ms" for kind in kinds), "astjit's speed-up over the fastest peer"]
    heads += [head for head, _ in others.values()]
    lines = [["model", *heads], ["---", *["--:"] * len(heads)]]
    for row in rows:
        times = [cell(row.ms.get(kind), "{:,.1f}") for kind in kinds]
        rest = [cell(row.entry.get(key), form) for key, (_, form) in others.items()]
        lines.append([row.model, *times, cell(row.speed_up, "{:.2f}x") if row.ms else "failed", *rest])
    if ratios := [row.speed_up for row in rows if row.speed_up]:
        mean = f"**{statistics.geometric_mean(ratios):.2f}x**"
        lines.append(["**geomean**", *[""] * len(kinds), mean, *[""] * len(others)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row], path: Path) -> None:
    """A bar for each model that has a peer, from the line where both are equally fast."""
    ranked = sorted((row.speed_up, row.model, title(row.best_peer)) for row in rows if row.speed_up and row.best_peer)
    if not ranked:
        raise ValueError("no model was measured against a peer, so there is nothing to draw")
    ratios, models, peers = zip(*ranked)
    figure = Figure(figsize=(7, 0.26 * len(ranked) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    axes.barh(range(len(ranked)), [ratio - 1 for ratio in ratios], left=1, color=colours, tick_label=models)
    for place, (ratio, peer) in enumerate(zip(ratios, peers)):
        label = f"{ratio:.2f}x vs {peer}"
        axes.annotate(label, (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center", fontsize=9)
    low, high = min(*ratios, 1), max(*ratios, 1)
    room = max(high - low, 0.2)
    axes.set(xlim=(low - 0.05 * room, high + 0.7 * room), ylim=(-0.7, len(ranked) - 0.3))
    axes.set_xlabel("astjit's speed-up over the fastest peer (below 1, astjit is slower)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE[=LABEL]")
    parser.add_argument("--against", type=lambda text: text.split(","), help="only these, named as for run.py")
    parser.add_argument("--chart", type=Path, metavar="OUT", help="a .png or .svg to write")
    options = parser.parse_args()
    try:
        rows = [row for argument in options.files for row in read(argument, options.against)]
        if options.chart:
            chart(rows, options.chart)
    except KeyError:
        parser.error("a file was not written by `run.py --json`")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(table(rows))


if __name__ == "__main__":
    main()
