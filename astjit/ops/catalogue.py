"""Paddle's rows of the operation table, grouped by their effects.

A function with several names (`cat`, `concat`) has one row. A call that gives Python values, takes a callback, warns
on every use or has an effect that `Op` cannot state has none, and so runs as Python.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from astjit.ops.registry import Condition, Writes, argument, declare, first

# The keywords, aliases included, through which Paddle takes a size or an axis. Most of them accept a tensor.
_SIZE_KEYWORDS = """
    axes axis axis1 axis2 bins chunks col destination dilation dilations dim dim0 dim1 dim2 dims end ends frame_length
    groups hop_length k keepdim kernel_size kernel_sizes length maxlen n n_fft normalized_shape num num_classes
    num_columns num_or_indices num_or_sections num_rows num_samples offset out_shape out_size output_size output_sizes
    pad padding paddings perm r repeat_times repeats row s scale_factor sections shape shape_or_dtype size sizes
    source split_size_or_sections split_sizes start start_axis start_dim end_dim starts step steps stop stop_axis
    stride strides window_length m indices_or_sections
"""
_MOST_POSITIONS = 16  # sizes may be spread out, as in `x.reshape(a, b, c)`


def after(operands: int) -> tuple[int | str, ...]:
    """The `sized_by` of a function whose leading parameters are data, and whose others may be sizes or axes."""
    return (*range(operands, _MOST_POSITIONS), *_SIZE_KEYWORDS.split())


def _omitted(position: int, keyword: str, default: Any = None) -> Condition:
    def is_omitted(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        given = argument(args, kwargs, position, keyword, default)
        return isinstance(given, type(default)) and given == default

    return is_omitted


def _first_if(position: int, keyword: str) -> Writes:
    return lambda args, kwargs: first(args, kwargs) if argument(args, kwargs, position, keyword) else []


def _assigned_output(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    output = argument(args, kwargs, 1, "output")
    return [] if output is None else [output]


def _renormalised_weight(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    return [argument(args, kwargs, 1, "weight")] if argument(args, kwargs, 3, "max_norm") else []


def _running_statistics(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    frozen = argument(args, kwargs, 9, "use_global_stats")
    updates = argument(args, kwargs, 5, "training", False) if frozen is None else not frozen
    return [argument(args, kwargs, 1, "running_mean"), argument(args, kwargs, 2, "running_var")] if updates else []


def _kernel_statistics(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    is_test, use_global_stats, trainable_statistics = args[5], args[9], args[10]
    return [] if use_global_stats or (is_test and not trainable_statistics) else args[1:3]


def _has_only_a_condition(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return sum(value is not None for value in (*args, *kwargs.values())) - ("name" in kwargs) < 3


# Operators

declare("operator", "add sub mul truediv matmul neg pos abs invert and_ or_ xor lshift rshift eq ne lt le gt ge")
declare("operator", "floordiv mod pow", fallible=True)
declare("operator", "getitem", view=True, fallible=True)
declare("operator", "setitem", writes=first, fallible=True)

# Pure functions of tensors

declare(
    "paddle",
    """abs acos acosh add add_n addmm allclose angle asin asinh atan atan2 atanh baddbmm bitwise_and bitwise_invert
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor block_diag bmm broadcast_tensors bucketize
    cdist ceil clip clone column_stack complex copysign cos cosh cross deg2rad diagonal_scatter digamma dist dot dstack
    equal equal_all erf erfinv exp expm1 flip floor fmax fmin frac frexp full_like gammaln greater greater_equal
    greater_than heaviside hstack hypot i0 i0e i1 i1e inner is_empty isclose isfinite isin isinf isnan isneginf isposinf
    isreal kron ldexp lerp less_equal less_than lgamma log log10 log1p log2 logaddexp logical_and logical_not logical_or
    logical_xor logit masked_fill matmul maximum minimum mm msort mul multigammaln multiply mv nan_to_num neg negative
    nextafter not_equal numel ones_like outer pdist polar polygamma rad2deg rank reciprocal reduce_as renorm roll round
    row_stack rsqrt scale searchsorted sgn shape sign signbit sin sinc sinh softmax sqrt square stanh subtract tan tanh
    to_tensor tril triu true_divide trunc vstack zeros_like empty_like""",
)
declare(
    "paddle",
    """all amax amin any argmax argmin argsort combinations concat count_nonzero crop cummax cummin cumprod cumsum diag
    diag_embed diagflat kthvalue logcumsumexp logsumexp max mean median min mode nanmean nanmedian nansum norm prod
    repeat_interleave rot90 sort stack std sum tile topk trace unstack vander var""",
    sized_by=after(1),
)
declare("paddle", "tensordot vecdot", sized_by=after(2))
declare("paddle", "diff", sized_by=(1, 2, "n", "axis", "dim"))
declare("paddle", "trapezoid cumulative_trapezoid", sized_by=(3, "axis"))
declare("paddle", "where", sized_when=_has_only_a_condition)
declare("paddle", "assign", writes=_assigned_output)
declare("Tensor", "clone")
declare("Tensor", "itself", view=True)  # the same tensor, under the type that a write in place has given it
declare("Tensor", "repeat new_empty new_ones new_zeros", sized_by=after(1))
declare("Tensor", "new_full", sized_by=(1, "size"))
declare("Tensor", "fill_diagonal_tensor")

# Constructors

declare(
    "paddle",
    """arange bartlett_window blackman_window empty eye hamming_window hann_window kaiser_window ones range tril_indices
    triu_indices zeros""",
    sized_by=after(0),
)
declare("paddle", "full", sized_by=(0, "shape", "size"))
declare("paddle", "linspace logspace", sized_by=(2, "num", "steps"))

# Results that may share memory with the first operand

declare(
    "paddle",
    """as_complex as_real as_tensor asarray atleast_1d atleast_2d atleast_3d cartesian_prod cast conj einsum expand_as
    imag matrix_transpose meshgrid positive ravel real t view_as view_as_complex view_as_real""",
    view=True,
)
declare(
    "paddle",
    """as_strided broadcast_to chunk diagonal dsplit expand flatten hsplit moveaxis narrow permute reshape slice split
    squeeze strided_slice tensor_split transpose unbind unflatten unfold unsqueeze view vsplit""",
    view=True,
    sized_by=after(1),
)
declare(
    "Tensor",
    """T mT astype bfloat16 bool byte cdouble cfloat char complex128 complex64 contiguous cpu detach double float
    float16 float32 float64 half int int16 int32 int64 int8 long short to type_as""",
    view=True,
)
declare("Tensor", "split_with_sizes", view=True, sized_by=after(1))

# Calls that raise for some values: an index out of range, an integer divisor of zero, a singular matrix

declare(
    "paddle",
    """divide floor_divide gammainc gammaincc gather_nd gcd index_add index_fill index_put index_sample lcm
    masked_scatter mod multiplex pow put_along_axis scatter scatter_add scatter_nd_add scatter_reduce select_scatter
    shard_index slice_scatter take""",
    fallible=True,
)
declare("paddle", "gather index_select take_along_axis", fallible=True, sized_by=(2, "axis", "dim"))
declare("paddle", "scatter_nd", fallible=True, sized_by=(2, "shape"))
declare("paddle", "quantile nanquantile", fallible=True, sized_by=(2, "axis", "dim"))
declare("paddle", "histogram histogram_bin_edges histogramdd", fallible=True, sized_by=(1, "bins"))

# Results whose size depends on the data

declare("paddle", "argwhere masked_select nonzero unique unique_consecutive", sized_by_values=True)
declare("paddle", "bincount", sized_by_values=True, fallible=True)

# Random draws

declare("paddle", "rand randn randperm standard_normal uniform", random=True, sized_by=after(0))
declare("paddle", "randint normal log_normal", random=True, sized_by=(2, "shape", "size"))
declare("paddle", "rand_like randn_like randint_like poisson standard_gamma", random=True)
declare("paddle", "bernoulli binomial", random=True, fallible=True)
declare("paddle", "multinomial", random=True, fallible=True, sized_by=after(1))

# In-place operations. Those that change their operand's shape or dtype (`reshape_`, `cast_`, `equal_`) have no row,
# because a value keeps one type.

declare(
    "paddle",
    """abs_ acos_ acosh_ addmm_ asin_ asinh_ atan_ atanh_ baddbmm_ bitwise_and_ bitwise_invert_ bitwise_left_shift_
    bitwise_not_ bitwise_or_ bitwise_right_shift_ bitwise_xor_ copysign_ cos_ cosh_ digamma_ erf_ expm1_ frac_ gammaln_
    hypot_ i0_ increment ldexp_ lgamma_ log10_ log1p_ log2_ log_ logit_ masked_fill_ multigammaln_ multiply_ nan_to_num_
    neg_ polygamma_ renorm_ sin_ sinc_ sinh_ square_ subtract_ tan_ tanh_ tril_ triu_ trunc_ add_ scale_ clip_""",
    writes=first,
)
declare(
    "paddle",
    """divide_ floor_divide_ gammainc_ gammaincc_ gcd_ index_add_ index_fill_ index_put_ lcm_ masked_scatter_ mod_ pow_
    scatter_ scatter_add_""",
    writes=first,
    fallible=True,
)
declare("paddle", "bernoulli_ cauchy_ geometric_ log_normal_ normal_", writes=first, random=True)
declare(
    "Tensor",
    """ceil_ erfinv_ exp_ fill_ fill_diagonal_ fill_diagonal_tensor_ floor_ lerp_ reciprocal_ round_ rsqrt_
    set_stop_gradient sigmoid_ sqrt_ zero_""",
    writes=first,
)
declare("Tensor", "put_along_axis_ set_value", writes=first, fallible=True)
declare("Tensor", "exponential_ random_ uniform_", writes=first, random=True)

# paddle.nn.functional

declare(
    "F",
    """bilinear binary_cross_entropy_with_logits celu channel_shuffle conv1d conv2d conv3d cosine_embedding_loss
    elu gelu grid_sample group_norm hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss
    instance_norm kl_div l1_loss label_smooth layer_norm leaky_relu linear local_response_norm log_loss log_sigmoid
    log_softmax margin_ranking_loss mish mse_loss multi_label_soft_margin_loss normalize npair_loss pairwise_distance
    poisson_nll_loss prelu relu relu6 selu sigmoid sigmoid_focal_loss smooth_l1_loss soft_margin_loss softmax
    softplus softshrink softsign square_error_cost swiglu swish tanhshrink temporal_shift thresholded_relu
    triplet_margin_loss""",
)
declare(
    "F",
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d affine_grid avg_pool1d avg_pool2d avg_pool3d fold glu interpolate lp_pool1d lp_pool2d max_pool1d
    max_pool2d max_pool3d maxout pixel_shuffle pixel_unshuffle unfold upsample zeropad2d""",
    sized_by=after(1),
)
declare("F", "conv._conv_nd", sized_by=after(3))  # what the convolution layers call
declare("paddle.incubate.nn.functional", "swiglu")
declare("F", "pad", sized_by=(1, "pad"))
declare("F", "cosine_similarity", sized_by=after(2))
declare("F", "diag_embed", sized_by=after(1))
declare("F", "conv1d_transpose conv2d_transpose conv3d_transpose", sized_by=after(3))
declare(
    "F",
    """binary_cross_entropy cross_entropy ctc_loss dice_loss gather_tree gaussian_nll_loss hsigmoid_loss
    multi_label_margin_loss multi_margin_loss nll_loss rnnt_loss softmax_with_cross_entropy""",
    fallible=True,
)
declare("F", "adaptive_log_softmax_with_loss", fallible=True)
declare("F", "max_unpool1d max_unpool2d max_unpool3d", fallible=True, sized_by=after(2))
declare("F", "one_hot", fallible=True, sized_by=after(1), sized_when=_omitted(1, "num_classes", -1))
declare("F", "sequence_mask", sized_by=after(1), sized_when=_omitted(1, "maxlen"))
declare("F", "alpha_dropout dropout2d dropout3d feature_alpha_dropout gumbel_softmax rrelu", random=True)
declare("F", "scaled_dot_product_attention", random=True)
declare("F", "fractional_max_pool2d fractional_max_pool3d", random=True, sized_by=after(1))
declare("F", "class_center_sample", random=True, fallible=True, sized_by_values=True)
declare("F", "dropout", random=True, writes=_first_if(4, "inplace"))
declare("F", "silu", writes=_first_if(1, "inplace"))
declare("F", "elu_ hardtanh_ leaky_relu_ relu_ softmax_ thresholded_relu_", writes=first)
declare("F", "embedding", fallible=True, writes=_renormalised_weight)
declare("F", "batch_norm", writes=_running_statistics)

# Linear algebra, spectra, vision and graphs

declare("paddle", "cholesky eigvalsh inverse", fallible=True)
declare(
    "paddle.linalg",
    """cholesky_inverse cholesky_solve cond corrcoef cov det eig eigh eigvals lu lu_solve lu_unpack
    matrix_exp matrix_power matrix_rank multi_dot pinv qr slogdet solve svd svdvals triangular_solve""",
    fallible=True,
)
declare("paddle.linalg", "matrix_norm vector_norm", sized_by=after(1))
declare("paddle.linalg", "lstsq", fallible=True, sized_by_values=True)
declare("paddle.linalg", "pca_lowrank svd_lowrank", random=True, fallible=True, sized_by=(1, "q"))
declare(
    "paddle.fft",
    """fft fft2 fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2 ihfftn irfft irfft2 irfftn rfft
    rfft2 rfftn""",
    sized_by=after(1),
)
declare("paddle.fft", "fftfreq rfftfreq", sized_by=after(0))
declare("paddle.signal", "frame overlap_add", sized_by=after(1))
declare("paddle.signal", "stft istft", fallible=True, sized_by=(1, 2, 8, "n_fft", "hop_length", "length"))
declare("paddle.vision.ops", "box_coder deform_conv2d prior_box yolo_box")
declare("paddle.vision.ops", "psroi_pool roi_align roi_pool yolo_loss", fallible=True)
declare(
    "paddle.vision.ops",
    "distribute_fpn_proposals generate_proposals matrix_nms nms",
    sized_by_values=True,
    fallible=True,
)
declare("paddle.geometric", "segment_max segment_mean segment_min segment_sum", sized_by_values=True, fallible=True)
declare("paddle.geometric", "send_u_recv", fallible=True, sized_by=(4, "out_size"))
declare("paddle.geometric", "send_ue_recv", fallible=True, sized_by=(6, "out_size"))
declare("paddle.geometric", "send_uv", fallible=True)

# Kernels that Layers and the model suites call directly

declare("_C_ops", "argsort clip_by_norm numel spectral_norm square squared_l2_norm")
declare("_C_ops", "norm", sized_by=after(1))
declare("_C_ops", "concat", sized_by=after(1))
declare("_C_ops", "reshape split", view=True, sized_by=after(1))
declare("_C_ops", "batch_norm", writes=_kernel_statistics)
declare("_C_ops", "rnn", random=True, fallible=True)
declare("_legacy_C_ops", "anchor_generator argsort box_coder elementwise_add prior_box relu relu6 sigmoid tanh")
declare(
    "_legacy_C_ops",
    "distribute_fpn_proposals generate_proposals_v2 matrix_nms multiclass_nms3",
    sized_by_values=True,
    fallible=True,
)
