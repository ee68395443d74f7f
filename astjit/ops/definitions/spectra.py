"""Fourier transforms, framing and windows."""

from astjit.ops.registry import after, declare

declare("paddle", "bartlett_window blackman_window hamming_window hann_window kaiser_window", sized_by=after(0))
declare(
    "paddle.fft",
    """fft fft2 fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2 ihfftn irfft irfft2 irfftn
    rfft rfft2 rfftn""",
    sized_by=after(1),
)
declare("paddle.fft", "fftfreq rfftfreq", sized_by=after(0))
declare("paddle.signal", "frame overlap_add", sized_by=after(1))
declare("paddle.signal", "istft stft", fallible=True, sized_by=(1, 2, 8, "n_fft", "hop_length", "length"))
