"""What `precision` costs pretrained models, beside eager's float32.

    python benchmarks/quality.py [-k smollm] [--precision int8]

smollm, gpt2  the perplexity on the prose of Python's own reference manual must be within 2% of eager's
minilm        the embedding of each sentence must have a cosine of 0.99 with eager's
ocr           PP-OCRv4's three models must read 99% of the characters that they read in float32

It needs the environment of `benchmarks/real/run.py`. The first run downloads 0.9 GB.
"""

from __future__ import annotations

import argparse
import difflib
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

sys.path[:0] = [str(Path(__file__).resolve().parent / folder) for folder in ("real", "zoo")]

import corpus
import language
import numpy as np
import ocr
import paddle

import astjit

PRECISIONS = ["int8", "bfloat16"]
TOPICS = ["objects", "execmodel", "exceptions", "truth", "compound"]
WINDOWS, WINDOW = 8, 257  # so 2,048 tokens are predicted
PAGES = 12

Verdicts = Iterator[tuple[str, str, bool]]  # a precision, its figure, and whether that is good enough


def prose() -> str:
    return " ".join(" ".join(re.sub(r"[*=-]{4,}", "", topics[topic]).split()) for topic in TOPICS)


def narrowed(function: Any, precision: str, *example: paddle.Tensor) -> Any:
    """The function compiled and warmed up, since a call that records is exact."""
    compiled = astjit.compile(function, freeze=True, precision=precision)
    if not astjit.explain(compiled, *example).narrowing.weights:
        raise SystemExit(f"nothing was narrowed to {precision} on this CPU")
    return compiled


def perplexity(job: Callable[[], Any], repo: str, precisions: list[str]) -> Verdicts:
    model, tokens = job().model, corpus.tokenizer(repo).encode(prose()).ids
    windows = list(map(paddle.to_tensor, np.reshape(tokens[: WINDOWS * WINDOW], (WINDOWS, 1, WINDOW))))

    def measured() -> float:
        logits = (paddle.utils.flatten(model(window[:, :-1]))[0] for window in windows)
        losses = map(paddle.nn.functional.cross_entropy, logits, (window[:, 1:] for window in windows))
        return math.exp(np.mean(list(map(float, losses))))

    exact = measured()
    for precision in precisions:
        narrowed(model, precision, windows[0][:, :-1])
        found = measured()
        yield (
            precision,
            f"perplexity {found:.2f}, eager's {exact:.2f}: {found / exact - 1:+.2%}",
            abs(found / exact - 1) <= 0.02,
        )


def embeddings(precisions: list[str]) -> Verdicts:
    job, sentences = language.minilm_batch(), [*corpus.SENTENCES, *re.split(r"(?<=\.) ", prose())[:100]]
    rows = [corpus.tokenizer(corpus.MINILM).encode(sentence).ids for sentence in sentences]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    batch = paddle.to_tensor(ids), paddle.to_tensor((ids != 0).astype("int64"))

    def embed(*batch: paddle.Tensor) -> paddle.Tensor:
        return job.call(job.model, *batch)

    exact = embed(*batch)
    for precision in precisions:
        least = float((narrowed(embed, precision, *batch)(*batch) * exact).sum(1).min())
        yield (
            precision,
            f"the least cosine of {len(rows)} sentences, {sum(map(len, rows)):,} tokens: {least:.5f}",
            least >= 0.99,
        )


def read_pages(precision: str) -> str:
    """What the unchanged OCR program reads with loaded models, after a page to warm up."""
    from rapidocr_paddle import RapidOCR

    def predictor(config: Any) -> ocr.Foreign:
        model = astjit.compile(astjit.load(config.prog_file()), freeze=True, precision=precision, dynamic=True)
        return ocr.Foreign(lambda image: model(paddle.to_tensor(image)).numpy())

    with mock.patch.object(paddle.inference, "create_predictor", predictor):
        program = RapidOCR()
    program(ocr.page(PAGES))
    return "\n".join(text for seed in range(PAGES) for _, text, _ in program(ocr.page(seed))[0] or [])


def characters(precisions: list[str]) -> Verdicts:
    exact = read_pages("float32")
    for precision in precisions:
        share = difflib.SequenceMatcher(None, exact, read_pages(precision), autojunk=False).ratio()
        yield precision, f"{share:.2%} of {len(exact):,} characters as in float32", share >= 0.99


CHECKS: dict[str, Callable[[list[str]], Verdicts]] = {
    "smollm": partial(perplexity, language.smollm_generate, corpus.SMOLLM),
    "gpt2": partial(perplexity, language.gpt2_generate, corpus.GPT2),
    "minilm": embeddings,
    "ocr": characters,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", dest="only", action="append", choices=CHECKS)
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    options = parser.parse_args()
    failures = 0
    with paddle.no_grad():
        for name in options.only or CHECKS:
            for precision, figure, is_good in CHECKS[name](options.precision or PRECISIONS):
                print(f"{name:<8}{precision:<10}{figure}{'' if is_good else '  FAILED'}", flush=True)
                failures += not is_good
    print("FAILED" if failures else "ok")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
