"""Which of Paddle's functions does the work of a function of NumPy, SciPy, OpenCV or `random`."""

from astjit.ops import CALLS

# Where a module's functions have namesakes of the same meaning. "F" is `paddle.nn.functional`.
_NAMESAKES = {
    "numpy": ("paddle", "paddle.linalg"),
    "numpy.fft": ("paddle.fft",),
    "numpy.linalg": ("paddle.linalg", "paddle"),
    "numpy.random": ("paddle",),
    "scipy.fft": ("paddle.fft",),
    "scipy.integrate": ("paddle",),
    "scipy.linalg": ("paddle.linalg", "paddle"),
    "scipy.signal": ("paddle.signal",),
    "scipy.spatial.distance": ("paddle",),
    "scipy.special": ("F", "paddle"),
}

# Each function of Paddle's, and those of other names that it replaces.
OTHER_NAMES = {
    "F.conv1d": "numpy.convolve numpy.correlate scipy.signal.convolve scipy.signal.correlate",
    "F.conv2d": """cv2.GaussianBlur cv2.Sobel cv2.filter2D scipy.ndimage.convolve scipy.ndimage.gaussian_filter
        scipy.signal.convolve2d scipy.signal.correlate2d""",
    "F.avg_pool2d": "cv2.blur scipy.ndimage.uniform_filter",
    "F.grid_sample": "cv2.remap cv2.warpAffine cv2.warpPerspective scipy.ndimage.map_coordinates",
    "F.interpolate": "cv2.resize scipy.ndimage.zoom",
    "F.max_pool2d": "cv2.dilate scipy.ndimage.maximum_filter",
    "F.pad": "cv2.copyMakeBorder numpy.pad",
    "F.sigmoid": "scipy.special.expit",
    "paddle.bartlett_window": "numpy.bartlett",
    "paddle.blackman_window": "numpy.blackman",
    "paddle.bucketize": "numpy.digitize",
    "paddle.cast": "numpy.astype numpy.float16 numpy.float32 numpy.float64 numpy.int32 numpy.int64 numpy.uint8",
    "paddle.clone": "numpy.copy",
    "paddle.concat": "numpy.append numpy.concatenate numpy.insert",
    "paddle.equal_all": "numpy.array_equal",
    "paddle.flip": "cv2.flip numpy.fliplr numpy.flipud",
    "paddle.hamming_window": "numpy.hamming",
    "paddle.hann_window": "numpy.hanning",
    "paddle.histogramdd": "numpy.histogram2d",
    "paddle.inverse": "numpy.linalg.inv scipy.linalg.inv",
    "paddle.kaiser_window": "numpy.kaiser",
    "paddle.linalg.matrix_exp": "scipy.linalg.expm",
    "paddle.masked_select": "numpy.compress numpy.delete numpy.extract",
    "paddle.mean": "numpy.average",
    "paddle.multinomial": "numpy.random.choice random.choice random.choices",
    "paddle.nanquantile": "numpy.nanpercentile",
    "paddle.log_normal": "numpy.random.lognormal",
    "paddle.nonzero": "numpy.flatnonzero",
    "paddle.normal": "random.gauss random.normalvariate",
    "paddle.pow": "numpy.float_power numpy.power",
    "paddle.put_along_axis": "numpy.put",
    "paddle.quantile": "numpy.percentile",
    "paddle.rand": "numpy.random.random numpy.random.random_sample numpy.random.ranf numpy.random.sample random.random",
    "paddle.randint": "numpy.random.integers random.randint random.randrange",
    "paddle.randperm": "numpy.random.permutation numpy.random.shuffle random.sample random.shuffle",
    "paddle.repeat_interleave": "numpy.repeat",
    "paddle.round": "numpy.around numpy.rint",
    "paddle.scatter_nd_add": "numpy.add.at",
    "paddle.standard_gamma": "numpy.random.gamma",
    "paddle.tensor_split": "numpy.array_split",
    "paddle.to_tensor": "numpy.array numpy.asarray numpy.ascontiguousarray numpy.asmatrix numpy.matrix",
    "paddle.topk": "numpy.argpartition numpy.partition",
    "paddle.transpose": "numpy.swapaxes",
    "paddle.trapezoid": "numpy.trapz",
    "paddle.uniform": "random.uniform",
    "paddle.unsqueeze": "numpy.expand_dims",
    **{f"paddle.a{name}": f"numpy.arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{"paddle.abs": "numpy.absolute numpy.fabs", "paddle.eye": "numpy.identity", "paddle.mod": "numpy.remainder"},
    **{"paddle.less_than": "numpy.less", "paddle.numel": "numpy.size", "paddle.rank": "numpy.ndim"},
}
_REPLACED_BY = {path: twin for twin, paths in OTHER_NAMES.items() for path in paths.split()}


def replacement(path: str) -> str:
    """The function that does on tensors, and in the graph, what this one does. It is empty if there is none."""
    module, _, name = path.rpartition(".")
    namesakes = (f"{home}.{name}" for home in _NAMESAKES.get(module, ()))
    twin = _REPLACED_BY.get(path) or next((twin for twin in namesakes if twin in CALLS), "")
    return f"paddle.nn.functional.{twin[2:]}" if twin.startswith("F.") else twin


def help_for(path: str) -> str:
    """Help that names the replacement of a function, or says that there is none."""
    if twin := replacement(path):
        return f"`{twin}` on tensors keeps one graph"
    return (
        f"Paddle has no replacement for `{path.rpartition('.')[2]}` that stays in the graph; "
        "give the call a statement of its own, or move it out of the compiled function"
    )
