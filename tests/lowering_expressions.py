"""Calls that must be lowered, one on a line. Those marked `# pins` may exit when sizes or numbers change."""

import ast

EXPRESSIONS = """
x + y, x - row, x * column, x / y, -x, +x, abs(x), x + point, cube * x
x + 1, 2.5 - x, x * 0.1, 3 * x, x / 3, 1 / x, x + True, x * np.float64(0.1), x * np.float32(0.1), x + np.int64(2)
x * rate + k, rate - x, k / x, x > rate, x * single, i * k, i * rate, i + single, narrow + k, mask * k
i + j, i * j - 1, i // j, i % j, i // -2, i % -4, 7 // j, 7 % j, -i, abs(i), i / j, i / 2, 2 / j, i * 2.5, i // 2.5
i * np.float32(2.5), i * np.float64(2.5), i > 2.5, i == np.float32(3.5), i + True, i << 2, i >> 1, i ** 2, j ** 0.5
narrow * narrow, narrow + 7, -narrow, narrow * count, narrow.sum(), narrow.cumsum(1), narrow > count, narrow.square()
large + 1, large % 1000, large // 3, large * 3, large.max(), large.clip(min=0), large == 2**53, large.sum()
x // 0.3, x % 0.3, x % -2, 2 % p, 2 // p, paddle.floor_divide(x, y), paddle.remainder(x, y)
mask + flags, mask * flags, mask + 1, mask * 2.5, mask / 2, mask > 0.5, mask == 1, 1 - mask, mask == flags
mask & flags, mask | flags, mask ^ flags, ~mask, ~i, i & j, paddle.bitwise_xor(i, j), paddle.bitwise_not(i)
paddle.logical_and(x, y), paddle.logical_or(mask, flags), paddle.logical_xor(i, j), paddle.logical_not(i)
i * point, x * count, point * count, i > point, mask * point, x * point.astype("float64"), x + y.astype("float64")
x < y, x <= 0, x > row, x >= y, i == j, i != 2, x.equal(y), paddle.not_equal(i, j), paddle.less_than(x, y)
paddle.greater_equal(x, y), paddle.greater_than(x, y), paddle.less_equal(x, y), paddle.greater(x, y)
paddle.add(x, y, alpha=2), paddle.subtract(x, other=y), paddle.multiply(x, y), paddle.divide(i, j), x.mul(y)
x ** 2, x ** 3, x ** 4, p ** 0.5, p ** -0.5, p ** -1, p ** -2, p ** 0.1, x ** 0, x ** 1, p.pow(rate), x ** k
2.0 ** x, p ** y.detach(), paddle.pow(p, y.detach())
paddle.maximum(x, y), paddle.minimum(x, row), paddle.maximum(i, j), paddle.fmax(x, y), paddle.fmin(x, y)
paddle.scale(x, 0.1, 0.3), x.scale(rate, 1, bias_after_scale=False), paddle.scale(i, 2.5, 1.5), x.scale(point.detach())
paddle.lerp(x, y, 0.3), paddle.lerp(x, y, p), paddle.add_n([x, y, p])
paddle.where(mask, x, y), paddle.where(flags, x, 0.5), paddle.where(mask, 1, 0), paddle.where(mask, 1.0, 0.0)
paddle.where(mask, x, np.float64(0.1)), x.masked_fill(flags, -1e9), paddle.masked_fill(i, mask, 7)
x.exp(), x.expm1(), p.log(), p.log1p(), p.sqrt(), p.rsqrt(), p.reciprocal(), j.exp(), j.sqrt()
x.tanh(), x.erf(), x.sin(), x.cos(), p.tan(), x.square(), x.abs(), x.neg(), x.sign(), i.sign(), (x * 3).frac()
x.floor(), x.ceil(), x.round(), x.trunc(), i.floor(), x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num()
x.clip(-0.1, 0.7), x.clip(min=0), x.clip(max=rate), i.clip(0, 3), i.clip(0, 2.5), x.clamp(-rate, rate)
x.detach().astype("int32"), x.detach().cast("bool"), i.astype(paddle.float32)
x.astype("float64"), mask.astype("int64"), i.float()
x.clone(), x.detach(), x.contiguous(), paddle.assign(x), i.type_as(x)
paddle.zeros([k, 3]), paddle.ones(2, 3), paddle.zeros([2], "int32"), paddle.ones(shape=[x.shape[0]], dtype="bool")
paddle.full([2, k], rate), paddle.full([], 0.1, "float64"), paddle.full([2], 2.7, "int64"), paddle.full([2], True)
paddle.zeros_like(x), paddle.ones_like(i, dtype="float32"), paddle.full_like(x, 0.1), x.new_zeros([2]), x.new_ones([k])
paddle.arange(5), paddle.arange(k, 11, 3), paddle.arange(9, k, -2), paddle.arange(x.shape[1], dtype="float32")
paddle.arange(0, 1, 0.3), paddle.arange(0, 1, 0.1, "float64"), paddle.arange(2.0, -1.0, -0.25), paddle.arange(0.5, 900)
paddle.linspace(0, 1, 7), paddle.linspace(-rate, 3, x.shape[1], "float64"), paddle.eye(3), paddle.eye(k, 4, "int32")
paddle.to_tensor(0.1), paddle.to_tensor([[1, 2.5]]), paddle.to_tensor(k), paddle.to_tensor([rate, 1], "float64")
paddle.to_tensor(x), paddle.to_tensor(np.float64(0.1)), paddle.to_tensor([True, False]), paddle.to_tensor(2.7, "int64")
x.sum(), x.sum(0), x.sum(-1, keepdim=True), cube.sum([0, 2]), x.sum(dim=1), mask.sum(), x.sum(dtype="float64")
x.mean(), cube.mean((1, 2), True), x.mean(axis=-1), point.sum(), point.mean(), point.max(), x.sum([])
x.max(), x.min(1), cube.amax([0, 1]), x.amin(0, keepdim=True), i.max(0), p.detach().prod(1), j.prod(0)
mask.any(), mask.all(1), x.any(0), i.all(), paddle.count_nonzero(i, 1)
x.argmax(), x.argmin(1), i.argmax(0, keepdim=True), x.argmax(keepdim=True), x.argmax(-1, dtype="int32")
x.var(), x.var(1, unbiased=False), x.std(0), x.var(1, correction=2, keepdim=True), (x + 4096).var(-1)
x.logsumexp(), x.logsumexp(1, keepdim=True), x.cumsum(), x.cumsum(0), cube.cumsum(-1)
x.norm(), paddle.linalg.norm(x, 1, axis=1), x.norm(p=inf, axis=0), x.norm("fro", keepdim=True), x.norm(2, -1, True)
paddle.linalg.vector_norm(x, axis=1)
x.reshape([-1]), x.reshape([0, 2, -1]), x.reshape(-1, 2), cube.reshape([x.shape[0] * 2, -1]), x.view([-1, 2])
cube.flatten(), cube.flatten(1), cube.flatten(start_axis=0, stop_axis=1), point.flatten(), x.unflatten(1, [2, -1])
column.squeeze(), column.squeeze(1), column.squeeze(0), x.unsqueeze(0), x.unsqueeze([1, -1]), x.unsqueeze(axis=-2)
x.T, x.t(), cube.mT, cube.transpose([2, 0, 1]), cube.transpose(0, 2), cube.permute(1, 0, 2), cube.moveaxis(0, -1)
column.expand([2, -1, k]), row.expand(3, -1), row.broadcast_to([x.shape[0], x.shape[1]]), column.expand_as(x.detach())
x.tile([2, 1]), row.tile([k, 2]), x.repeat(1, 3), x.repeat_interleave(2, 1), x.repeat_interleave(k)
paddle.meshgrid(row, shift), paddle.meshgrid([shift, row])
x.split(2, axis=1), x.split([1, -1, 2], 1), paddle.chunk(x, 3, axis=-1), cube.unbind(), paddle.unstack(other, 2)
paddle.concat([x, y]), paddle.concat((x, column, y), -1), paddle.stack([x, y], 1), paddle.stack([point, point])
x.flip(0), cube.flip([1, -1]), x.roll(1, 0), x.roll(-3), cube.roll([1, k], [1, 2]), x.tril(), cube.triu(k), i.tril(-1)
F.pad(x, [1, 2, 0, 3]), F.pad(image, [1, 0, 2, 1], value=2.0), F.pad(image, [1, 2]), F.pad(x, [0, k], value=1.5)
F.pad(image, [1, 2, 3, 0], "reflect"), F.pad(signal, [2, 1], "replicate"), F.pad(image, [1, 2, 1, 1], "circular")
F.pad(image, [1, 2, 0, 1], data_format="NHWC"), F.pixel_shuffle(image, 2)
x.reshape([paddle.shape(x)[1], -1]), paddle.zeros(paddle.shape(x)), x.numel(), paddle.arange(paddle.shape(x)[0] * 2)
x[0], x[-1], x[k], x[1:], x[:-1] + x[1:], x[:, ::2], x[::-1], x[:, 4:1:-2], x[:k], x[:100], x[-100:3], x[k:, k]
cube[..., 1], cube[:, None, :, 1:3], cube[None, 1, ..., None], x[:, None]
row[2], point[None], x[:, -k:], x[np.int64(1)]
x[index], x[:, signed], x[grid], x[[0, 2]], x[index, signed], cube[:, index[:, None], grid], cube[1, index], x[count]
cube[..., signed], x[1:, index], x[:, index, None], cube[:, 1, signed], x[paddle.arange(x.shape[0]), index]
paddle.slice(cube, [1, 2], [1, -3], [100, -1]), paddle.strided_slice(x, [1], [1], [100], [2]), F.sequence_mask(grid, 4)
x.ravel(), row[:5].split_with_sizes([2, 3]), F.channel_shuffle(image, 2), x.new_full([2], rate)
x.to("float64"), i.int32()
F.swiglu(x), F.swiglu(x, y), F.sigmoid_focal_loss(x, p.detach(), p[0, :1].detach()), paddle.add(x, y, None)
x.reshape([count * 0 + 2, -1]), paddle.ones([count, 2]), row.expand([count, -1]), paddle.full(index[:2] + 1, 0.5)
paddle.gather(x, signed), x.gather(index, axis=1), x.gather(count), x.gather(index[:, None]), x.gather(1, grid)
x.index_select(index, 1), i.index_select(signed)
x.take_along_axis(grid, 1), x.take_along_axis(signed[:, None], 1), x.gather(dim=0, index=grid)
paddle.gather_nd(cube.transpose([1, 2, 0]), grid[:, :2]), paddle.index_sample(x, grid), x.take_along_axis(grid[:1], 0)
F.embedding(grid, x), F.embedding(index, x, padding_idx=1), F.one_hot(grid, 5)
paddle.index_add(x, index, 0, y), paddle.scatter(x, index, y, overwrite=False), x.scatter_nd_add(index[:, None], y)
paddle.scatter(x, paddle.to_tensor([2, 0]), y[:2])
x @ matrix, cube @ matrix, cube @ other, x @ other, row @ matrix, x @ row, row @ row, cube @ row, row @ other
paddle.matmul(x, y, transpose_y=True), paddle.matmul(cube, x, True), paddle.bmm(cube, other), x.mm(matrix), x.mv(row)
F.linear(x, matrix), F.linear(cube, matrix, shift[:3]), F.linear(row, matrix, shift[:3]), x.dot(y), row.outer(shift)
paddle.einsum("ij,jk->ik", x, matrix)
paddle.einsum("bij,bjk", cube, other), paddle.einsum("...j,jk->k...", cube, matrix)
paddle.einsum("ij->j", x), paddle.einsum("i,j->ij", row, shift), paddle.einsum("bij,ij,jk->bk", cube, x, matrix)
F.conv2d(image, filters)
F.conv2d(image, filters, filters[:, 0, 0, 0], 2, 1), F.conv2d(image, square, groups=4, dilation=2)
F.conv2d(image, filters, padding=[1, 0, 2, 1]), F.conv2d(image, filters, stride=[2, 1], padding="same")
F.conv2d(image.transpose([0, 2, 3, 1]), filters, padding=[1, 2], data_format="NHWC")
F.conv1d(signal, taps, shift, 2, [1, 0])
F.conv2d_transpose(image, square, None, 2, 1, 1), F.conv2d_transpose(image, square, shift, groups=4, dilation=2)
F.conv1d_transpose(signal, taps, shift, stride=2, padding=1)
F.max_pool2d(image, 2), F.max_pool2d(image, 3, 2, 1)
F.max_pool2d(image, 3, 2, ceil_mode=True), F.max_pool1d(signal, 3, 2, 1)
F.avg_pool2d(image, 3, 2, 1), F.avg_pool2d(image, 3, 1, 1, exclusive=False), F.avg_pool2d(image, 3, 2, ceil_mode=True)
F.avg_pool1d(signal, 2), F.adaptive_avg_pool2d(image, 1)
F.adaptive_avg_pool1d(signal, 1), F.adaptive_avg_pool2d(image, [None, 1])
F.adaptive_avg_pool2d(image, [2, 3]), F.adaptive_avg_pool1d(signal, 4), F.adaptive_max_pool2d(image, 2)  # pins
F.interpolate(image, scale_factor=2), F.interpolate(image, [5, 23]), F.interpolate(image, scale_factor=[0.5, 1.5])
F.batch_norm(image, mean.detach(), spread.detach(), scale, shift), F.batch_norm(signal, mean.detach(), spread.detach())
F.batch_norm(image, mean.detach(), spread.detach(), scale, shift, training=True, momentum=0.8)
F.layer_norm(x, x.shape[1], row, row), F.layer_norm(cube, [x.shape[0], x.shape[1]], epsilon=0.001)
F.group_norm(image, 2, weight=scale, bias=shift), F.instance_norm(image, weight=scale, bias=shift, eps=0.01)
F.normalize(x), F.normalize(cube, p=1, axis=-1), F.cosine_similarity(x, y)
F.relu(x), F.relu6(x * 5), F.leaky_relu(x, 0.1), F.prelu(image, scale), F.prelu(x, scale[:1]), F.hardtanh(x, -0.3, 0.7)
F.hardsigmoid(x * 3), F.hardswish(x * 3), F.sigmoid(x), F.silu(x), F.swish(x), F.glu(x), F.gelu(x), F.gelu(x, True)
F.softplus(x), F.softplus(x, 0.3, 0.1), F.mish(x), F.log_sigmoid(x), F.softsign(x), F.tanhshrink(x)
F.elu(x, 0.3), F.celu(x, 0.3), F.selu(x)
F.softmax(x), F.softmax(cube, 1), F.softmax(x, dtype="float64"), F.log_softmax(x), F.log_softmax(cube, axis=0)
F.softmax(logits), F.log_softmax(logits), F.cross_entropy(logits, paddle.to_tensor([1, 0, 2]), reduction="none")
F.dropout(x, 0.3, training=False), F.dropout(x, 0.0), F.dropout2d(image, training=False)
F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
F.scaled_dot_product_attention(heads, keys, keys, x)
F.scaled_dot_product_attention(heads, keys, keys, x > -1.5, dropout_p=0.1, training=False, scale=0.3)
F.mse_loss(x, y), F.mse_loss(x, row, "none"), F.l1_loss(x, y, "sum"), F.square_error_cost(x, y)
F.smooth_l1_loss(x, y), F.smooth_l1_loss(x, y, "none", 0.3, is_huber=False)
F.binary_cross_entropy(p, q.detach()), F.binary_cross_entropy(p, q.detach(), row, "none")
F.binary_cross_entropy_with_logits(x, p.detach())
F.binary_cross_entropy_with_logits(x, p.detach(), q, "sum", row.detach())
F.kl_div(x, y.detach()), F.kl_div(x, p.detach(), "batchmean"), F.kl_div(x, y.detach(), "none", log_target=True)
F.nll_loss(x, index), F.nll_loss(x, index, p[0].detach()), F.nll_loss(x, index, row.detach(), 1, "none")
F.nll_loss(cube.transpose([1, 2, 0]), grid[:, :2], reduction="sum")
F.cross_entropy(x, index)
F.cross_entropy(x, index[:, None], reduction="none"), F.cross_entropy(x, index, ignore_index=1)
F.cross_entropy(x, index * -100 * (index < 2).astype("int64")), F.cross_entropy(x, index, p[0].detach(), ignore_index=2)
F.cross_entropy(x, p.detach(), soft_label=True, reduction="none")
F.cross_entropy(cube, grid % 2, axis=0, reduction="sum")
x.clone().add_(y), x.clone().scale_(2.0, 1.0), x.clone().clip_(0, 1), x.detach().clone().zero_(), i.clone().fill_(k)
operator.setitem(x * 1, 1, row), operator.setitem(x * 1, (k, k), 2.0), operator.setitem(x * 1, mask, 0.5)
operator.setitem(x * 1, (np.s_[1:], np.s_[::2]), y[1:, 1::2]), operator.setitem(cube * 1, (..., np.s_[1:3]), column)
operator.setitem(x * 1, np.s_[::-1], y), operator.setitem(i * 1, (..., -1), 7), operator.setitem(i * 1, np.s_[:-99], 7)
"""

# These are lowered only in single precision.
SINGLE_ONLY = """
p.log2(), p.log10()
F.interpolate(image, [13, 7], mode="bilinear")
F.interpolate(image, scale_factor=2, mode="bilinear", align_corners=True)
F.upsample(image, scale_factor=1.25, mode="bilinear"), F.interpolate(image, [13, 17], mode="bilinear", align_mode=1)
F.interpolate(signal, [17], mode="linear"), F.interpolate(image, [7, 9], mode="bilinear", data_format="NHWC")
paddle.addmm(shift[:3], x, matrix, 0.5, 2.0)
F.cross_entropy(x, index, label_smoothing=0.1), F.label_smooth(p)  # pins
F.dropout(x, 0.3, training=False, mode="downscale_in_infer")
"""


def calls(text):
    """Each call by itself, and whether it may pin."""
    for line in text.strip().splitlines():
        tree = ast.parse(line, mode="eval").body
        yield from ((ast.unparse(call), "# pins" in line) for call in getattr(tree, "elts", [tree]))
