"""Fourier transforms, framing and windows."""

from astjit.ops.registry import after, declare

declare("paddle", "bartlett_window blackman_window hamming_window hann_window kaiser_window", sized_by=after(0))
for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    declare("paddle.fft", f"{_kind} {_kind}2 {_kind}n", sized_by=after(1))
declare("paddle.fft", "fftshift ifftshift", sized_by=after(1))
declare("paddle.fft", "fftfreq rfftfreq", sized_by=after(0))
declare("paddle.signal", "frame overlap_add", sized_by=after(1))
declare("paddle.signal", "istft stft", fallible=True, sized_by=(1, 2, 8, "n_fft", "hop_length", "length"))
