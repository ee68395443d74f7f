"""Packs a weight in int8 or bfloat16, a few panels at a time, so that it takes no memory beyond the result.

Trained weights are small along the channels whose inputs are large, or nearly the same in every column. Rounded as they
are, they would meet those inputs with the error of their column's largest. So int8 rounds only what is left of

    weight[k, n] = factor[k] * (mean[k] * share[n] + rest[k, n])

where the factors bring each channel towards the usual spread. The routines apply factors and mean in float32.
"""

from collections.abc import Iterator

import numpy as np

from astjit.targets.cpu.routines.code import ceil_div
from astjit.targets.cpu.routines.pages import fresh_zeros
from astjit.targets.cpu.routines.products.narrow.formats import BLOCK, BLOCK_STEPS, LARGEST, WEIGHT_LENGTH, Format, Kind

_PART_ELEMENTS = 1 << 17  # which stay in the cache for all the passes over them
_FACTORS = 2.0**-10, 4.0  # the least and the most
_TINY = 1e-30
_BYTE_SIGNS = np.uint32(0x80808080)

_Parts = Iterator[tuple[np.ndarray, np.ndarray]]


def packed(weight: np.ndarray, form: Format, spare: int = 0) -> np.ndarray:
    """A weight with the axes tap, depth and column in a narrow format, and spare words. All pass for float32."""
    words, header, parts = _blank(weight, form, spare)
    with np.errstate(all="ignore"):
        if form.kind is Kind.BYTES:
            _fill_bytes(header.reshape(2, -1), parts, weight, form)
        else:
            _fill_bfloat16(parts, form)
    return words


def packed_exactly(weight: np.ndarray, form: Format, spare: int = 0) -> np.ndarray | None:
    """The same in `Kind.HALVES`, or None if that would round an element."""
    (words, _, parts), apart = _blank(weight, form, spare), form.step_words
    for run, part in parts:
        bits = part.view(np.uint32).reshape(-1)
        if np.bitwise_or.reduce(bits) & 0xFFFF:
            return None
        # Joining all the columns, and keeping every other vector of them, spares NumPy loops as short as a vector.
        joined = bits >> 16
        joined[:-apart] |= bits[apart:]
        _store(run, joined.view(f"V{apart * joined.itemsize}")[::2].reshape(len(part), -1))
    return words


def _blank(weight: np.ndarray, form: Format, spare: int) -> tuple[np.ndarray, np.ndarray, _Parts]:
    """Zeros for a packed weight, with their header and their parts."""
    taps, depth, columns = weight.shape
    size = form.weight_words(depth, columns, taps)
    words = fresh_zeros((size + spare,), weight.dtype)
    header, panels = np.split(words[:size], [form.header_words(depth)])
    return words, header, _parts(panels.reshape(-1, form.panel_words(depth, taps)), weight, form)


def _parts(panels: np.ndarray, weight: np.ndarray, form: Format) -> _Parts:
    """Runs of panels, each with a matrix of its terms by its columns, which zeros fill up."""
    taps, depth, _ = weight.shape
    count = ceil_div(_PART_ELEMENTS, taps * depth * form.panel)
    for first in range(0, len(panels), count):
        run, columns = panels[first : first + count], weight[..., first * form.panel : (first + count) * form.panel]
        part = np.zeros((taps, form.padded(depth), len(run) * form.panel), np.float32)
        part[:, :depth, : columns.shape[2]] = columns
        yield run, part.reshape(-1, part.shape[2])


def _store(run: np.ndarray, words: np.ndarray) -> None:
    """Deal the columns of a matrix of words out to the beginnings of these panels."""
    by_panel = words.reshape(len(words), len(run), -1).swapaxes(0, 1)
    run.view(words.dtype)[:, : by_panel[0].size].reshape(by_panel.shape)[...] = by_panel


def in_bfloat16(values: np.ndarray) -> np.ndarray:
    """The nearest float32 whose low half is zero, and at a tie the even one."""
    bits = values.view(np.uint32)
    rounded: np.ndarray = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    rounded[np.isnan(values)] = np.nan
    return rounded


def _fill_bfloat16(parts: _Parts, form: Format) -> None:
    for run, part in parts:
        halves = (
            in_bfloat16(part)
            .view(np.uint32)
            .reshape(-1, 2, part.shape[1] if form.kind is Kind.PAIRS else form.step_words)
        )
        _store(run, (halves[:, 0] >> 16 | halves[:, 1]).reshape(form.steps(len(part)), -1))


def _fill_bytes(header: np.ndarray, parts: _Parts, weight: np.ndarray, form: Format) -> None:
    """A weight that is not finite leaves a mean that is not, at which every run exits."""
    (factors, mean), (taps, depth, _) = header, weight.shape
    factors[:] = 1
    mean[:depth] = weight.mean(axis=(0, 2))
    factors[:depth] = _factors(weight, mean[:depth])
    mean /= factors
    factors, mean = np.tile(header, taps)
    gauge = mean * (taps == 1) / max(np.square(mean).sum(), _TINY)  # a window takes no share of the mean
    for run, part in parts:
        part /= factors[:, None]
        shares = np.einsum("k,kn->n", gauge, part)
        part -= mean[:, None] * shares
        scales = _scale_down(part)
        terms = np.rint(part, out=part).astype(np.int32).view(np.uint32).reshape(-1, 4, BLOCK_STEPS, part.shape[1])
        words = sum((terms[:, byte] << 8 * byte for byte in range(1, 4)), terms[:, 0] + _BYTE_SIGNS)
        _store(run, (words if form.bias else words ^ _BYTE_SIGNS).reshape(-1, part.shape[1]))
        _store(run[:, -2 * form.panel :], np.stack([scales, shares]))


def _factors(weight: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each channel's spread, as a part of the usual one."""
    squares = np.einsum("tkn,tkn->k", weight, weight) / weight[:, 0].size
    spreads = np.sqrt(np.maximum(squares - np.square(mean), 0))
    usual = np.median(spreads)
    return np.clip(spreads / usual, *_FACTORS) if 0 < usual < np.inf else np.ones_like(spreads)


def _scale_down(part: np.ndarray) -> np.ndarray:
    """Divide each column by the least scale that brings it within the limits, and give the scales."""
    scales = np.maximum(np.maximum(part.max(axis=0), -part.min(axis=0)) / LARGEST, _TINY)
    part /= scales  # first, so that no square underflows
    halves = part.reshape(-1, BLOCK // 2, part.shape[1])
    excess = np.maximum(np.sqrt(np.einsum("hkn,hkn->hn", halves, halves).max(axis=0)) / WEIGHT_LENGTH, 1)
    part /= excess
    return scales * excess
