"""How to pack a convolution's weight for each routine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from astjit.targets.cpu.routines.channels_last.panels import Panels
from astjit.targets.cpu.routines.code import LINE_BYTES, ceil_div
from astjit.targets.cpu.routines.pages import fresh_zeros
from astjit.targets.cpu.routines.products.narrow import weights
from astjit.targets.cpu.routines.products.narrow.formats import Format
from astjit.targets.cpu.routines.products.pairing import is_fixed_point
from astjit.targets.cpu.routines.winograd.schemes import DEAD, HEADER, factors_of

_MOST_VANISHING = 1 / 8  # of a filter's windows
_LEAST_WATCHED = 4  # live filters, among those whose results `winograd` looks at


def _by_panel(weight: np.ndarray, panels: Panels, is_flipped: bool) -> np.ndarray:
    """With the axes group, panel, filter, channel and tap. A transposed convolution's weight is flipped."""
    windows = weight.reshape(panels.groups, len(weight) // panels.groups, weight.shape[1], -1)
    windows = windows.swapaxes(1, 2)[..., ::-1] if is_flipped else windows
    if spare := panels.padded() - panels.filters:
        windows = np.pad(windows, [(0, 0), (0, spare), (0, 0), (0, 0)])
    return windows.reshape(panels.groups, -1, panels.panel, *windows.shape[2:])


def _fill(packed: np.ndarray, values: np.ndarray) -> np.ndarray:
    packed[: values.size].reshape(values.shape)[:] = values
    return packed


def _as_panels(weight: np.ndarray, panels: Panels, is_flipped: bool, is_planar: bool, step: int) -> np.ndarray:
    """Each panel as its tile reads it: along the segments, `step` elements of each filter at a time."""
    windows = _by_panel(weight, panels, is_flipped)
    steps = windows.reshape(*windows.shape[:3], -1, step, windows.shape[-1])
    order = (0, 1, 3, 5, 2, 4) if is_planar else (0, 1, 5, 3, 2, 4)
    return _fill(fresh_zeros((windows.size,), weight.dtype), steps.transpose(order))


def _as_factors(weight: np.ndarray, panels: Panels, is_flipped: bool, scheme: str) -> np.ndarray:
    """The panels of each of a scheme's factors, or those of the weight itself if it does not suit."""
    windows, (matrix, _) = _by_panel(weight, panels, is_flipped), factors_of(scheme)
    packed = fresh_zeros((HEADER + len(matrix) * windows.size // 9,), weight.dtype)
    taps = np.ascontiguousarray(windows.transpose(4, 0, 1, 3, 2))
    with np.errstate(all="ignore"):
        if _suits(taps):
            packed[0] = 1
            np.matmul(matrix.astype(weight.dtype), taps.reshape(9, -1), out=packed[HEADER:].reshape(len(matrix), -1))
        else:
            _fill(packed[HEADER:], taps.transpose(1, 2, 0, 3, 4))
    return packed


def _suits(taps: np.ndarray) -> bool:
    """Whether Winograd's rounding errors, which have either sign, can hide no exact zero and no certain sign.

    So each filter must have both signs, no zero, as under a mask, and few windows in which a weight all but vanishes.
    The filters and channels that training has left dead do not count. Nor may the weights be integers, whose terms can
    cancel exactly. The axes are tap, group, panel, channel and filter.
    """
    smallest = abs(taps[0])
    for tap in taps[1:]:
        np.minimum(smallest, abs(tap), out=smallest)
    lowest, highest = taps.min(0), taps.max(0)
    largest = np.maximum(highest, -lowest)
    is_live = largest > DEAD
    live_channels, live_filters = is_live.any((1, 3), keepdims=True), is_live.any(2)
    vanishing = ((smallest <= largest * (np.finfo(taps.dtype).eps / 2)) & live_channels).sum(2)
    is_fit = (vanishing <= live_channels.sum(2) * _MOST_VANISHING) & (lowest.min(2) < 0) & (highest.max(2) > 0)
    is_fit &= ~((smallest == 0) & live_channels).any(2)
    watched = live_filters.reshape(len(is_fit), -1)[:, : LINE_BYTES // taps.itemsize].sum(1).min()
    if watched < _LEAST_WATCHED or not np.isfinite(peak := largest.max()):
        return False
    return bool((is_fit | ~live_filters).all()) and not is_fixed_point(smallest, peak)


def _as_lines(weight: np.ndarray, line: int, is_flipped: bool) -> np.ndarray:
    """A depthwise weight, with the taps of each line of channels together."""
    taps = weight.reshape(len(weight), -1)[:, :: -1 if is_flipped else 1]
    lines = np.pad(taps, [(0, -len(taps) % line), (0, 0)]).reshape(ceil_div(len(taps), line), line, -1)
    return _fill(fresh_zeros((lines.size,), weight.dtype), lines.swapaxes(1, 2))


def _as_narrow(weight: np.ndarray, form: Format) -> np.ndarray:
    return weights.packed(weight.reshape(*weight.shape[:2], -1).T, form)


PACKERS: dict[str, Callable[..., Any]] = {"panels": _as_panels, "factors": _as_factors, "lines": _as_lines}
PACKERS |= {"int8": _as_narrow, "bfloat16": _as_narrow}
