"""Packs a weight in int8 or bfloat16, a few panels at a time, so that it takes no memory beyond the result.

Trained weights are small along the channels whose inputs are large, or nearly the same in every column. Rounded as they
are, they would meet those inputs with the error of their column's largest. So int8 rounds only what is left of

    weight[k, n] = factor[k] * (mean[k] * share[n] + rest[k, n])

where the factors bring weak channels up to the usual spread. The routines apply factors and mean in float32.
"""

from collections.abc import Iterator

import numpy as np

from astjit.targets.cpu.routines.code import ceil_div, round_up
from astjit.targets.cpu.routines.narrow_formats import BLOCK, BLOCK_STEPS, LARGEST, WEIGHT_LENGTH, Format, Kind

_PART_ELEMENTS = 1 << 16  # which stay in the cache for all the passes over them
_LEAST_FACTOR = 2.0**-10
_TINY = 1e-30
_BYTE_SIGNS = np.uint32(0x80808080)
_QUIET_NAN = 0x7FC0


def fill(packed: np.ndarray, weight: np.ndarray, form: Format) -> np.ndarray:
    """Write a matrix into float32 zeros of `form.weight_words`, and give those."""
    depth = len(weight)
    header, panels = np.split(packed, [form.header_words(depth)])
    panels = panels.reshape(-1, form.panel_words(depth))
    with np.errstate(all="ignore"):
        if form.kind is Kind.BYTES:
            _fill_bytes(header.reshape(2, -1), panels, weight, form)
        else:
            _fill_bfloat16(panels, weight, form)
    return packed


def _parts(panels: np.ndarray, weight: np.ndarray, depth: int, panel: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of panels, each with a copy of its columns that zeros fill up to this depth and to whole panels."""
    count = ceil_div(_PART_ELEMENTS, depth * panel)
    for first in range(0, len(panels), count):
        run, columns = panels[first : first + count], weight[:, first * panel : (first + count) * panel]
        part = np.zeros((depth, len(run) * panel), np.float32)
        part[: len(columns), : columns.shape[1]] = columns
        yield run, part


def _store(run: np.ndarray, words: np.ndarray) -> None:
    """Deal the columns of a matrix of words out to the beginnings of these panels."""
    by_panel = words.reshape(len(words), len(run), -1).swapaxes(0, 1)
    run.view(words.dtype)[:, : by_panel[0].size].reshape(by_panel.shape)[...] = by_panel


def _fill_bfloat16(panels: np.ndarray, weight: np.ndarray, form: Format) -> None:
    is_paired = form.kind is Kind.PAIRS
    for run, part in _parts(panels, weight, round_up(len(weight), 1 + is_paired), form.panel):
        bits = part.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and at a tie to even
        rounded[np.isnan(part)] = _QUIET_NAN
        halves = rounded.reshape(-1, 2, part.shape[1] if is_paired else form.step_words)
        _store(run, (halves[:, 0] | halves[:, 1] << 16).reshape(form.steps(len(weight)), -1))


def _fill_bytes(header: np.ndarray, panels: np.ndarray, weight: np.ndarray, form: Format) -> None:
    """A weight that is not finite leaves a mean that is not, at which every run exits."""
    factors, mean = header
    factors[:] = 1
    mean[: len(weight)] = weight.mean(axis=1)
    factors[: len(weight)] = _factors(weight, mean[: len(weight)])
    mean /= factors
    gauge = mean / max(np.square(mean).sum(), _TINY)
    for run, part in _parts(panels, weight, len(mean), form.panel):
        part /= factors[:, None]
        shares = np.einsum("k,kn->n", gauge, part)
        part -= mean[:, None] * shares
        scales = _scale_down(part)
        terms = np.rint(part, out=part).astype(np.int32).view(np.uint32).reshape(-1, 4, BLOCK_STEPS, part.shape[1])
        words = sum((terms[:, byte] << 8 * byte for byte in range(1, 4)), terms[:, 0] + _BYTE_SIGNS)
        _store(run, (words if form.bias else words ^ _BYTE_SIGNS).reshape(-1, part.shape[1]))
        _store(run[:, -2 * form.panel :], np.stack([scales, shares]))


def _factors(weight: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each channel's spread, as a part of the usual one. A strong channel is left so: it may hold one great weight."""
    spreads = np.sqrt(np.maximum(np.einsum("kn,kn->k", weight, weight) / weight.shape[1] - np.square(mean), 0))
    usual = np.median(spreads)
    return np.clip(spreads / usual, _LEAST_FACTOR, 1) if 0 < usual < np.inf else np.ones_like(spreads)


def _scale_down(part: np.ndarray) -> np.ndarray:
    """Divide each column by the least scale that brings it within the limits, and give the scales."""
    scales = np.maximum(np.maximum(part.max(axis=0), -part.min(axis=0)) / LARGEST, _TINY)
    part /= scales  # first, so that no square underflows
    halves = part.reshape(-1, BLOCK // 2, part.shape[1])
    excess = np.maximum(np.sqrt(np.einsum("hkn,hkn->hn", halves, halves).max(axis=0)) / WEIGHT_LENGTH, 1)
    part /= excess
    return scales * excess
