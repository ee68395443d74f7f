"""Valid arguments for every Paddle operation, for the tests of its facts and for the crash sweep.

A recipe is the text of an argument list, and a function may have several. An in-place function takes what its plain
twin does. One with no recipe takes the arguments of its first call in `lowering_expressions` that has no keywords, or
else a matrix for each required parameter.
"""

import ast
import inspect
import operator
from collections import defaultdict

import lowering_cases
import numpy as np
import paddle
from lowering_expressions import EXPRESSIONS, SINGLE_ONLY, calls

from astjit.bridge.paddle_api import callable_named, operation_of
from astjit.ops import CALLS

_RECIPES = """
f(3, 4), f(3, 4): operator.add operator.sub operator.mul operator.truediv operator.eq operator.ne operator.lt
f(3, 4), f(3, 4): operator.le operator.gt operator.ge operator.floordiv operator.mod operator.pow
f(3, 4): operator.neg operator.pos operator.abs Tensor.T Tensor.mT Tensor.clone Tensor.detach Tensor.contiguous
f(3, 4): _C_ops.numel _C_ops.square _C_ops.squared_l2_norm
f(3, 4), False: Tensor.set_stop_gradient
f(3, 4), i(3, 2): operator.getitem
f(3, 4), i(3, 1), f(1, 4): operator.setitem
i(9, 3) + 1, i(3, 3) + 1: operator.and_ operator.or_ operator.xor operator.lshift operator.rshift operator.floordiv
i(9, 3) + 1, i(3, 3) + 1: operator.mod bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd
i(9, 3) + 1, i(3, 3) + 1: lcm floor_divide mod
i(9, 3), 2: operator.pow pow
f(3, 4), 2.0: pow full_like Tensor.fill_ Tensor.fill_diagonal_ _C_ops.clip_by_norm
f(3, 4), i(3, 3, 4): ldexp
i(9, 6): operator.invert bitwise_not bitwise_invert bincount unique unique_consecutive F.one_hot F.sequence_mask
i(9, 6), 9: F.one_hot F.sequence_mask
i(2, 3, 4): nonzero argwhere
b(3, 4): all any where logical_not
b(3, 4), b(3, 4): logical_and logical_or logical_xor
b(3, 4), f(3, 4), f(3, 4): where
f(3, 4), b(3, 4): masked_select
f(3, 4), b(3, 4), 2.0: masked_fill
f(3, 4), b(3, 4), f(12): masked_scatter
f(3, 4), f(4, 4): operator.matmul matmul mm F.linear
f(2, 3, 3), f(2, 3, 3): bmm
f(3, 4), f(4): mv reduce_as
f(3, 3), f(3, 3), f(3, 3): addmm lerp F.margin_ranking_loss F.triplet_margin_loss F.gaussian_nll_loss
f(2, 3, 3), f(2, 3, 3), f(2, 3, 3): baddbmm
f(4), f(4): dot meshgrid
f(4): vander combinations
f(3, 4), sort(f(5)): bucketize
sort(f(5)), f(3): searchsorted
[f(3, 3), f(3, 3)]: add_n block_diag broadcast_tensors column_stack concat dstack hstack row_stack stack vstack
[f(3, 3), f(3, 3)]: linalg.multi_dot
[f(3)]: cartesian_prod concat add_n broadcast_tensors
[f(3, 3), f(3, 3)], 1: _C_ops.concat
[f(3, 3), f(3, 3)], i(2, 3, 1).int(): multiplex
f(4, 4), 1: flip roll polygamma multigammaln cumprod unsqueeze squeeze F.glu
f(4, 4), 2: chunk split tensor_split hsplit vsplit topk kthvalue repeat_interleave linalg.matrix_power
f(3, 4), i(3, 3) + 1, 0: repeat_interleave
f(2, 2, 4), 2: dsplit
f(3, 4), [1, 2]: tile Tensor.repeat Tensor.new_empty Tensor.new_ones Tensor.new_zeros crop
f(3, 4), [1, 2], 0: Tensor.split_with_sizes _C_ops.split
f(3, 4), [1, 2], 2.0: Tensor.new_full
f(3, 4), [4, 3]: reshape view _C_ops.reshape Tensor.resize_
f(3, 4), [3, 4]: expand broadcast_to
f(3, 4), [1, 0]: transpose permute
f(3, 4), 0, 1: moveaxis
f(3, 4), 1, 1, 2: narrow
f(3, 4), 1, 2, 1: unfold
f(3, 4), 1, [2, 2]: unflatten
f(3, 4), 2.0, 0, 1.0: renorm
f(3, 4), 0.5: quantile nanquantile
f(3, 4), 0.3, 0.6: clip Tensor.uniform_
f(3, 4), [2, 2], [4, 1]: as_strided
f(3, 4), [1], [1], [3]: slice
f(3, 4), [1], [0], [4], [2]: strided_slice
f(3, 4), f(3, 2), [1], [0], [4], [2]: slice_scatter
f(3, 4), f(4), 0, 1: select_scatter
f(3, 3), f(3): diagonal_scatter Tensor.fill_diagonal_tensor
f(3, 3), f(3, 3): cross
f(3, 4), 'float64': cast Tensor.astype Tensor.to
f(3, 4), 'float32': cast Tensor.astype Tensor.to
f(3, 2): as_complex view_as_complex
c(3, 4): as_real view_as_real real imag conj angle fft.hfft fft.hfft2 fft.hfftn fft.irfft fft.irfft2 fft.irfftn
f(3, 4): conj
[f(3, 4)]: stack hstack vstack dstack column_stack block_diag
f(3, 4), [1, 1]: tile Tensor.repeat
f(3, 4), []: flip
f(3, 4), 0: roll rot90
f(3, 4), 1: pow repeat_interleave
f(3, 4), 0.0: F.dropout F.alpha_dropout
'ij->ij', f(3, 4): einsum
image(), [0, 0, 0, 0]: F.pad
image(), [4, 4]: F.interpolate F.adaptive_avg_pool2d
f(3, 4): normal_ log_normal_ rot90
'ij,kj->ik', f(3, 4), f(2, 4): einsum
'ij->ji', f(3, 4): einsum
f(1): increment
f(3, 4), i(3, 2): gather index_select take
f(3, 4), i(3, 2, 1): gather_nd
f(3, 4), i(4, 3, 2): index_sample
f(3, 4), i(4, 3, 2), 1: take_along_axis
f(3, 4), i(4, 3, 1), f(3, 1), 1: put_along_axis
f(3, 4), 1, i(4, 3, 1), f(3, 1): scatter_add
f(3, 4), 1, i(4, 3, 1), f(3, 1), 'sum': scatter_reduce
f(3, 4), i(3, 2), 0, f(2, 4): index_add
f(3, 4), i(3, 2), 0, 2.0: index_fill
f(3, 4), (i(3, 1), i(4, 1)), f(1): index_put
f(3, 4), i(3, 2), f(2, 4): scatter
f(3, 4), i(3, 2, 1), f(2, 4): scatter_nd_add
i(3, 2, 1), f(2, 4), [3, 4]: scatter_nd
i(8, 3, 1), 8, 2, 0: shard_index
f(3, 4), f(3, 4) / 2: binomial
[2, 3]: empty ones zeros rand randn standard_normal uniform
[2, 3], 2.0: full
0, 9, [2, 3]: randint
i(3, 4), 0, 9: randint_like
0.0, 1.0, [2, 3]: normal log_normal
f(3, 4), 0.5: geometric_
6: eye randperm bartlett_window blackman_window hamming_window hann_window kaiser_window fft.fftfreq fft.rfftfreq
1, 7, 2: arange range linspace logspace
3, 3: tril_indices triu_indices
f(3, 4), -1, False, False: _C_ops.argsort
f(3, 4), 1, 1e-6, False: _C_ops.norm
f(3, 4), 'axis', -1: _legacy_C_ops.argsort
f(3, 4), f(3, 4): _legacy_C_ops.elementwise_add
f(3, 4),: _legacy_C_ops.relu _legacy_C_ops.relu6 _legacy_C_ops.sigmoid _legacy_C_ops.tanh
f(3, 4), f(3), f(4), 0, 1, 1e-6: _C_ops.spectral_norm
spd(3): cholesky eigvalsh inverse linalg.cholesky_inverse linalg.cond linalg.det linalg.eig linalg.eigh
spd(3): linalg.eigvals linalg.matrix_exp linalg.slogdet
spd(3), spd(3): linalg.cholesky_solve linalg.solve linalg.triangular_solve linalg.lstsq
f(3, 3), f(3): paddle.linalg.householder_product
f(3, 3), f(3), f(3, 3): paddle.linalg.ormqr
spd(3), n(1, 2, 3): linalg.lu_unpack
f(3, 1), spd(3), n(1, 2, 3): linalg.lu_solve
f(16), 4, 2: signal.frame signal.stft
f(4, 3), 2: signal.overlap_add
paddle.signal.stft(f(16), 4, 2), 4, 2: signal.istft
f(2, 4, 6), 2: F.adaptive_avg_pool1d F.adaptive_max_pool1d F.avg_pool1d F.max_pool1d
image(), 2: F.adaptive_avg_pool2d F.adaptive_max_pool2d F.avg_pool2d F.max_pool2d F.maxout
image(), 2: F.pixel_unshuffle F.unfold F.local_response_norm F.group_norm F.temporal_shift
image(), 2: F.fractional_max_pool2d
f(1, 2, 4, 4, 4), 2: F.adaptive_avg_pool3d F.adaptive_max_pool3d F.avg_pool3d F.max_pool3d F.fractional_max_pool3d
f(2, 4, 6), 2.0, 2: F.lp_pool1d
image(), 2.0, 2: F.lp_pool2d
f(1, 1, 2), i(4, 1, 1, 2).int(), 2: F.max_unpool1d
f(1, 1, 2, 2), i(16, 1, 1, 2, 2).int(), 2: F.max_unpool2d
f(1, 1, 1, 2, 2), i(32, 1, 1, 1, 2, 2).int(), 2: F.max_unpool3d
f(2, 4, 6), f(4, 4, 3): F.conv1d F.conv1d_transpose
image(), f(4, 4, 3, 3): F.conv2d F.conv2d_transpose
image(), f(4, 4, 3, 3), None, [1, 1], [0, 0], "EXPLICIT", [1, 1]: F.conv._conv_nd
f(1, 2, 4, 4, 4), f(2, 2, 3, 3, 3): F.conv3d F.conv3d_transpose
image(), [3, 6]: F.interpolate F.upsample
image(), [3, 6], None, 'bilinear': F.interpolate
image(), [1, 0, 2, 1]: F.pad F.zeropad2d
image(), [1, 0, 2, 1], 'reflect': F.pad
image(): F.instance_norm F.dropout2d
f(1, 2, 4, 4, 4): F.dropout3d
f(3, 4), 0.5, None, False: F.dropout
f(3, 4), 0.5, None, True, True: F.dropout
f(3, 4), True: F.silu
f(3, 4), f(3, 4): assign
f(3, 4): assign F.dropout F.silu
image(), f(4), f(4), f(4), f(4): F.batch_norm
image(), f(4), f(4), f(4), f(4), True: F.batch_norm
image(), f(4), f(4), f(4), f(4), False, 0.9, 1e-5, 'NCHW', False, False: _C_ops.batch_norm
image(), f(4), f(4), f(4), f(4), True, 0.9, 1e-5, 'NCHW', False, False: _C_ops.batch_norm
image(), f(2, 3, 3, 2): F.grid_sample
image(), image(), image(): F.scaled_dot_product_attention
f(3, 4), [4], f(4): F.layer_norm
f(1, 4, 9), [4, 4], 2: F.fold
f(1, 2, 3), [1, 1, 2, 2]: F.affine_grid
f(3, 4), f(3, 2), f(5, 4, 2): F.bilinear
i(3, 5), f(3, 4): F.embedding
i(3, 5), f(3, 4), None, 0.5: F.embedding
f(3, 4), i(4, 3): F.cross_entropy F.nll_loss F.multi_margin_loss
f(3, 4), i(4, 3, 1): F.softmax_with_cross_entropy F.dice_loss
f(3, 4), i(4, 3, 4): F.multi_label_margin_loss
f(3, 1), f(3, 1): F.log_loss
f(3, 4), f(3, 4), f(3): F.cosine_embedding_loss F.npair_loss
f(3, 4), i(4, 3), 4, f(3, 4): F.hsigmoid_loss
f(3, 4), i(4, 3), f(4, 3), [[f(4, 2), f(2, 2)]], [2, 4]: F.adaptive_log_softmax_with_loss
f(5, 2, 4), i(3, 2, 2).int() + 1, n(5, 4).long(), n(2, 1).long(): F.ctc_loss
f(1, 3, 3, 4), i(3, 1, 2).int() + 1, n(3), n(2): F.rnnt_loss
i(2, 3, 2, 2), i(2, 3, 2, 2): F.gather_tree
i(9, 4), 9, 3, False: F.class_center_sample
f(4, 3), sort(i(4, 4)): geometric.segment_max geometric.segment_mean geometric.segment_min geometric.segment_sum
f(4, 3), i(4, 5), i(4, 5): geometric.send_u_recv
f(4, 3), f(5, 3), i(4, 5), i(4, 5): geometric.send_ue_recv
f(4, 3), f(4, 3), i(4, 5), i(4, 5): geometric.send_uv
boxes(3), f(3, 4), boxes(2): vision.ops.box_coder
boxes(3), f(3, 4), boxes(2), 'code_type', 'encode_center_size': _legacy_C_ops.box_coder
image(), f(2, 18, 2, 2), f(4, 4, 3, 3): vision.ops.deform_conv2d
image(), image(), [2.0]: vision.ops.prior_box
image(), image(), 'min_sizes', [2.0], 'aspect_ratios', [1.0], 'variances', [0.1] * 4: _legacy_C_ops.prior_box
image(), 'anchor_sizes', [2.0], 'aspect_ratios', [1.0], 'variances', [0.1] * 4: _legacy_C_ops.anchor_generator
f(1, 7, 2, 2), n(8, 8)[None], [2, 3], 2, 0.1, 4: vision.ops.yolo_box
f(1, 7, 2, 2), f(1, 2, 4), i(2, 1, 2).int(), [2, 3], [0], 2, 0.5, 4: vision.ops.yolo_loss
f(2, 8, 4, 4), boxes(3), n(1, 2), 2: vision.ops.psroi_pool vision.ops.roi_align vision.ops.roi_pool
boxes(6): vision.ops.nms
boxes(6) * 9, 2, 3, 2, 8, False, n(6): vision.ops.distribute_fpn_proposals
boxes(6), n(6), 2, 2, 'min_level', 2, 'max_level', 3, 'refer_level', 2, 'refer_scale', 1: distribute_fpn_proposals
boxes(6)[None], f(1, 2, 6), 0.4, 0.4, 6, 6: vision.ops.matrix_nms
boxes(6)[None], f(1, 2, 6), 'score_threshold', 0.4, 'nms_top_k', 6, 'keep_top_k', 6: _legacy_C_ops.matrix_nms
boxes(6)[None], f(1, 2, 6), None, 0.4, 6, 6, 0.3, True, 1.0, 0: _C_ops.multiclass_nms3
boxes(6)[None], f(1, 2, 6), None, 'score_threshold', 0.4, 'nms_top_k', 6, 'keep_top_k', 6: multiclass_nms3
*proposals(), 4, 4, 0.5, 0.1, 1.0, False, True: vision.ops.generate_proposals
*proposals(), 'pre_nms_topN', 4, 'post_nms_topN', 4, 'nms_thresh', 0.5, 'min_size', 0.1, 'eta', 1: generate_proposals_v2
*recurrence(), 0.0, False, 2, 2, 1, 'RNN_TANH', 0, False: _C_ops.rnn
"""


def _parse(text):
    recipes = defaultdict(list)
    for line in text.strip().splitlines():
        recipe, _, names = line.rpartition(": ")
        for name in names.split():
            known = [path for path in (name, f"paddle.{name}", f"_legacy_C_ops.{name}") if path in CALLS]
            recipes[known[0] if known else name].append(recipe)
    return dict(recipes)


RECIPES = _parse(_RECIPES)


def _lowered_calls():
    """For each operation, the recipe that one of its calls in `lowering_expressions` gives."""
    recipes = {}
    for text, _ in calls(EXPRESSIONS + SINGLE_ONLY.lstrip()):
        match ast.parse(text).body[0].value:
            case ast.Call(ast.Attribute(owner, attribute), args, []):
                is_method = bool(lowering_cases.names_in(ast.unparse(owner)))
                op = operation_of(callable_named(f"{'Tensor' if is_method else ast.unparse(owner)}.{attribute}"))
                listed = ", ".join(map(ast.unparse, [owner] * is_method + args))
                recipes.setdefault(op and op.name, f"*drawn({f'[{listed}]'!r})")
    return recipes


LOWERED_CALLS = _lowered_calls()


def function_named(name):
    """What calls an operation. A few are attributes or operators, and a few functions exist only as methods."""
    namespace, _, attribute = name.partition(".")
    if namespace == "operator":
        return getattr(operator, attribute)
    if name in ("Tensor.T", "Tensor.mT"):
        return lambda x: getattr(x, attribute)
    if name == "Tensor.set_stop_gradient":
        return lambda x, stop: setattr(x, "stop_gradient", stop)
    return callable_named(name) or callable_named(f"Tensor.{attribute}")


def recipes_for(name):
    stem = name.partition(".")[2].removesuffix("_")
    twins = [name.removesuffix("_"), f"paddle.{stem}", f"Tensor.{stem}"] if name.endswith("_") else []
    for candidate in (name, *twins):
        if candidate in RECIPES:
            return RECIPES[candidate]
    if name in LOWERED_CALLS:
        return [LOWERED_CALLS[name]]
    parameters = inspect.signature(function_named(name)).parameters.values()
    required = [each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
    return [", ".join(["f(3, 4)"] * len(required))]


def arguments(recipe, seed=0):
    """Fresh arguments. Seeds differ in values, never in shapes, and Paddle's random stream is left alone."""
    rng = np.random.default_rng(seed)

    def f(*shape):
        return paddle.to_tensor(rng.uniform(0.1, 0.9, shape).astype("float32"))

    def boxes(count):
        corners = f(count, 2)
        return paddle.concat([corners, corners + 2 * f(count, 2)], axis=1)

    def spd(size):
        root = f(size, size)
        return root @ root.T + paddle.eye(size)

    def proposals():
        return f(1, 1, 2, 2), f(1, 4, 2, 2), f(1, 2) + 8, boxes(4).reshape([2, 2, 1, 4]), f(2, 2, 1, 4)

    def recurrence():
        return f(3, 1, 2), [f(1, 1, 2)], [f(2, 2), f(2, 2), f(2), f(2)], None, paddle.zeros([0], "uint8")

    def drawn(expression):
        inputs = lowering_cases.draw(expression, lowering_cases.RECORDED_SIZES, "float32", seed)
        return eval(expression, lowering_cases.NAMESPACE | lowering_cases.as_tensors(inputs))

    makers = {
        "i": lambda stop, *shape: paddle.to_tensor(rng.integers(0, stop, shape)),
        "n": lambda *numbers: paddle.to_tensor(numbers, "int32"),
        "b": lambda *shape: f(*shape) > 0.5,
        "c": lambda *shape: paddle.complex(f(*shape), f(*shape)),
        "image": lambda: f(2, 4, 4, 4),
        "sort": paddle.sort,
        "paddle": paddle,
    }
    makers |= {maker.__name__: maker for maker in (f, boxes, spd, proposals, recurrence, drawn)}
    return eval(f"[{recipe}]", makers)


def tensors_in(tree):
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, paddle.Tensor) and tree._is_initialized() else []


def parameters_of(function, args):
    """Each place where a call could be given something else: its position or keyword, its name, and what it holds."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    for position, value in enumerate(args):
        yield position, parameters[position].name if position < len(parameters) else f"#{position + 1}", value
    for parameter in parameters[len(args) :]:
        if parameter.default is not parameter.empty and parameter.name != "name":
            yield parameter.name, parameter.name, parameter.default


def replaced(args, place, value):
    """Positional and keyword arguments, with `value` in the place that `parameters_of` gave."""
    if isinstance(place, str):
        return args, {place: value}
    return [*args[:place], value, *args[place + 1 :]], {}


PADDLE_ROWS = [
    name for name in CALLS if not name.startswith(("numpy.", "ndarray.", "changed.", "Tensor.itself", "Tensor.numpy"))
]
if paddle.__version__.startswith("3.2."):  # it lacks some of them
    PADDLE_ROWS = [name for name in PADDLE_ROWS if function_named(name) is not None]
CASES = [(name, recipe) for name in PADDLE_ROWS for recipe in recipes_for(name)]
