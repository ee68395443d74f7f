"""Random programs of Paddle calls on real-valued tensors, at sizes that leave a vector partly filled.

A program grows a statement at a time, and keeps those that eager runs to finite values. A statement that is not exact
ends in a comment, which tells `tests/rounding.py` what error to allow it.
"""

import random
import re
import textwrap

import numpy as np
import paddle
from agreement import load

SIZES = [1, 2, 3, 7, 8, 17, 20, 33, 40, 53, 65, 100]
HEAD = "import paddle.nn.functional as F\n\n\ndef program(x, y, row, w, image, kernel, index):\n"

# a, b, d are float tensors, and p is one of rank 4; i, j are integer; m is bool; t, u are any; `own` may be written to.
EXACT = """-{a}; {a}.abs(); F.relu({a}); paddle.maximum({t}, {u}); paddle.minimum({a}, {b}); {a}.clip(-0.5, {pos})
{a}.floor(); {a}.round(); paddle.sign({a}); {t} {cmp} {u}; {a} {cmp} {c}; ~{m}; {m} & ({a} > 0); {t}.astype({dtype})
paddle.where({m}, {t}, {u}); paddle.where({a} > {c}, {b}, {d}); {a}.masked_fill({m}, {c}); {i} {op} {j}; {i} {op} {k}
{i} // {k}; {i} % {k}; {i} // ({j}.abs() + 1); {i} % -({j}.abs() + 1); ({a} * 3).astype('int32'); {m}.sum({axis})
{t}.{top}({axis}, keepdim={flag}); {a}.arg{top}({axis}); {a}.a{top}({axis}); {m}.any({axis}); {m}.all({axis})
{i}.sum({axis}); {i}.cumsum({axis}); {t}.{top}(); {t}.flatten(); {t}.reshape([-1, {t}.shape[-1]]); {t}.T; {t}[{s}]
{t}.reshape([{t}.shape[-1], -1]); {p}.transpose({order}); {t}[..., {s}]; {t}[{s}, {s}]; {t}[{at}]; {t}[:, {at}]
{t}.unsqueeze({axis}); {t}.flip([{axis}]); {t}.roll({k}, {axis}); {t}.tile([{k}, 1]); {t}.expand([2, *{t}.shape])
paddle.concat([{t}, {u}], {axis}); paddle.stack([{a}, {b}], {axis}); {t}.chunk(2, {axis})[{at}]; paddle.tril({a})
paddle.gather({t}, index % {t}.shape[0]); {t}[{i} % {t}.shape[0]]; {t}.index_select(index % {t}.shape[-1], -1)
{a}.take_along_axis({a}.argmax(-1, keepdim=True), -1); F.embedding({i} % w.shape[0], w); F.one_hot({i} % 3, 3)
{i} == {j}; {i} != {k}; {i}.astype('bool')
{a}.clone(); {a}.detach(); paddle.arange({t}.shape[-1]); paddle.full_like({a}, {c}); {a}.sort({axis}); {a}[{a} > 0]
F.max_pool2d({p}, {k}, {n}, {pad}, ceil_mode={flag}); F.adaptive_max_pool2d({p}, {k}); {p}.flatten(2)
F.pad({p}, [{pad}, {n}, {n}, {pad}], mode={edge}); F.interpolate({p}, size=[{size}, {k}]); F.unfold({p}, {n})"""
ROUNDED = """{a} * {b}; {a} / {b}; {a} / ({b}.abs() + 1); {c} / {a}; {a} * {c}; {a} / {t}.shape[-1]; {t} * {u}
{i} / {k}; {a} ** {k}; {a}.abs() ** {c}; ({a}.abs() + 0.5) ** {b}.tanh(); {a}.sqrt(); ({a} * {a} + 1).rsqrt()
{a}.exp(); {a}.prod({axis}); {a}.reciprocal(); F.sigmoid({a}); F.leaky_relu({a}, 0.25); F.softmax({a}, {axis})"""
CANCELLING = """{a} + {b}; {a} - {b}; {t} + {u}; {c} - {a}; {a} * {b} + {d}; {a} % {pos}; {a}.log(); {a}.abs().log1p()
paddle.{unary}({a}); F.{activation}({a}); paddle.atan2({a}, {b}); {a}.sum(); {a}.{fold}({axis}, keepdim={flag})
{a}.{fold}({axis}); ({a} {ring} {b}).{fold}({axis})
{p}.{fold}([0, 2, 3]); {a}.cumsum({axis}); {a}.var({axis}); {a}.std({axis}); {a} @ {b}; {a} @ w
paddle.matmul({a}, {b}, {flag}, {flag2}); F.log_softmax({a}, {axis}); F.layer_norm({a}, {a}.shape[-1:])
F.normalize(paddle.concat([{a}, {b}], {axis}), axis={axis}); paddle.linalg.norm({a}, axis={axis})
F.mse_loss({a}, {b}); F.smooth_l1_loss({a}, {b})
F.cross_entropy({a}, {b}.argmax(-1)); F.cosine_similarity({a}, {b}, axis={axis})
F.group_norm({p}, 1, weight=(scale := paddle.full({p}.shape[1:2], 0.5, {p}.dtype)), bias=scale)
F.conv2d({p}, kernel, stride={n}, padding={pad}, dilation={n2}); F.conv2d({p}, kernel, padding='SAME')
F.conv2d({p}, kernel[:1].transpose([1, 0, 2, 3]), stride={n}, padding={pad}, groups=kernel.shape[1])
F.conv2d_transpose({p}, kernel.transpose([1, 0, 2, 3]), stride={n}, padding={pad}); F.instance_norm({p})
F.conv1d({p}.flatten(2), kernel.flatten(2), stride={k}, padding={pad}); F.adaptive_avg_pool2d({p}, [{k}, {n}])
F.avg_pool2d({p}, {k}, {n}, {pad}, ceil_mode={flag}, exclusive={flag2})
F.interpolate({p}, size=[{k}, {size}], mode='bilinear', align_corners={flag})
F.interpolate({p}, scale_factor={pos}, mode='bilinear')"""
STATEMENTS = """{v} = {t}.clone()|{v}[{s}] = {c}; {v} = {a}.clone()|{v}[..., {s}] = {b}[..., {s}]; {own}[{at}] = {c}
{own}.add_({b}); {own}.scale_(0.5); {own}[{s}] *= 2; {own}.clip_(-1, 1); {own} += {b}; {own}[{own} > {c}] = {pos}
{v} = {own}[{s}]|{v}.add_({v}.abs()); {v} = {a}.clone()|{v}[index[:1] % {v}.shape[0]] = {c}
if {a}.mean() > 0.013:|    {v} = {b} * 2|else:|    {v} = F.relu({b}); {v} = {a} if {m}.any() else -{a}
{v} = {a}|while {pos} < {v}.abs().max() < 1e9:|    {v} = {v} * 0.5
{v} = {a}|if {t}.shape[-1] > 7:|    {v} = {v} * {v}
{v} = {a}[0]|for step in range({a}.shape[0]):|    {v} = paddle.maximum({v} * 0.5, {a}[step])"""
# Lanes past the end of a row hold 0/0 or log 0 in these.
FOLDS = """({a} / {b}).{fold}({axis}); (x / y).{fold}(-1); ({a} / {a}.abs().sum({axis}, keepdim=True)).{top}({axis})
({a} * ({a} / {b}).abs().log()).{fold}(-1); {a}.abs().log().{fold}({axis}); ({a} / {b}).cumsum({axis})
({a} / {a}.abs().sqrt()).{fold}({axis}); F.softmax({a}, -1).log(); ({a} % {b}.abs()).{fold}(-1)"""


def _forms(table, template):
    return [template % form.replace("|", "\n") for form in re.split("; |\n", table)]


FOLDING_FORMS = _forms(FOLDS, "{v} = %s  # cancels")
FORMS = [
    *_forms(EXACT, "{v} = %s"),
    *_forms(ROUNDED, "{v} = %s  # rounds"),
    *_forms(CANCELLING, "{v} = %s  # cancels"),
    *_forms(STATEMENTS, "%s"),
]
WORDS = {
    "axis": "0 1 -1 -1 -2", "flag": "True False", "flag2": "True False", "k": "1 2 3 5", "n": "1 2 3", "n2": "1 1 2",
    "pad": "0 1 2", "at": "0 1 -1", "size": "1 4 7 17 33", "c": "-1.5 -0.3 0.0 0.5 0.7 2.0", "pos": "0.7 1.5 2.0",
    "cmp": "< <= > >=", "op": "+ - *", "ring": "- * / /", "top": "max min", "fold": "sum mean logsumexp",
    "dtype": "'float32' 'float64' 'int32' 'int64'", "edge": "'constant' 'reflect' 'replicate' 'circular'",
    "s": "1: :-1 ::2 1::3 ::-1 -2::-2 2:9 :1 -3:", "order": "[0,2,3,1] [1,0,2,3] [0,1,3,2] [3,2,1,0]",
    "unary": "tanh sin cos erf expm1 atan asinh", "activation": "gelu silu elu softplus mish hardswish log_sigmoid",
}  # fmt: skip


class Program:
    """`source` defines `program`, and `calls` holds its arguments at each set of sizes."""

    def __init__(self, seed, trains, sizes_vary):
        self.trains = trains
        self._random = random.Random(seed)
        self.calls = self._draw_calls(np.random.default_rng(seed), 3 if sizes_vary else 1)
        self.source = self._grow(self._random.randint(4, 12))

    def run(self, function, arrays):
        """A call's results, arguments and gradients, as arrays."""
        inputs = {
            name: paddle.to_tensor(array, stop_gradient=not self.trains or name == "index")
            for name, array in arrays.items()
        }
        results = inputs | function(**inputs)
        if any(size < 0 for value in results.values() for size in value.shape):
            raise ValueError("Paddle made a tensor of a negative size, and would die reading it")
        seen = {name: np.array(value.numpy()) for name, value in results.items()}
        if self.trains:
            results["loss"].backward()
            seen |= {f"{name}.grad": leaf.grad.numpy() for name, leaf in inputs.items() if leaf.grad is not None}
        return seen

    def _draw_calls(self, values, count):
        pick = self._random.choice
        dtype, is_positive = pick(["float32", "float32", "float64"]), pick([False, True])
        kernel = [pick([1, 2, 3, 17]), pick([1, 2, 3, 17]), *pick([[1, 1], [3, 3], [3, 3], [2, 3], [5, 1]])]
        sizes, calls = self._random.choices(SIZES, k=6), []
        for _ in range(count):
            n, m, k, batch, height, width = sizes
            image = [batch % 3 + 1, kernel[1], height % 41, width % 41]
            shapes = {"x": [n, m], "y": [n, m], "row": [m], "w": [m, k], "image": image, "kernel": kernel}
            arrays = {
                name: (values.uniform(0.5, 1.5, shape) if is_positive else values.standard_normal(shape)).astype(dtype)
                for name, shape in shapes.items()
            }
            calls.append({**arrays, "index": values.integers(0, 100, [k])})
            sizes = [pick([size, pick(SIZES)]) for size in sizes]
        return calls

    def _grow(self, length):
        statements, names, known = [], [], dict(self.calls[0])
        while len(statements) < length:
            name = f"v{len(statements)}"
            form = self._random.choice(FOLDING_FORMS if self._random.random() < 0.25 else FORMS)
            statement = self._fill(form, name, known)
            made = [name] if name in statement else []
            if seen := self._try(self._write([*statements, statement], [*names, *made])):
                statements.append(statement)
                names += made
                known |= {name: seen[name] for name in made}
        read = {name for name in names if sum(bool(re.search(rf"\b{name}\b", line)) for line in statements) > 1}
        return self._write(statements, [name for name in names if name not in read or self._random.random() < 0.2])

    def _try(self, source):
        """What the first call gives, if eager runs every call to values that are small and finite."""
        program = load(source)["program"]
        try:
            runs = [self.run(program, arrays) for arrays in self.calls]
        except Exception:
            return None
        is_tame = all(a.size < 200_000 and a.ndim < 6 and (abs(a) < 1e5).all() for seen in runs for a in seen.values())
        return runs[0] if is_tame else None

    def _write(self, statements, results):
        """In training only the loss has a gradient, so that a program can be one native segment."""
        items = [f"{name!r}: {name}{'.detach()' if self.trains else ''}" for name in results]
        if self.trains:
            terms = " + ".join(f"{name}.astype(x.dtype).sin().sum()" for name in ["row", *results])
            statements, items = [*statements, f"loss = {terms}  # cancels"], [*items, "'loss': loss"]
        return HEAD + textwrap.indent("\n".join([*statements, f"return {{{', '.join(items)}}}\n"]), "    ")

    def _fill(self, form, result, known):
        floats, integers, masks = ([name for name in known if known[name].dtype.kind == kind] for kind in "fib")
        pools = dict.fromkeys("abd", floats) | dict.fromkeys("ij", integers) | dict.fromkeys("tu", known.keys())
        pools["m"] = ["(x > 0)", *masks]
        pools["p"] = [name for name in floats if known[name].ndim == 4 and name != "kernel"]
        pools["own"] = ["x", *(name for name in floats if name.startswith("v"))]
        fields = {field: self._random.choice(words.split()) for field, words in WORDS.items()}
        for field, pool in pools.items():
            growth = 1.2 if field in "bdju" else 3  # a first operand is mostly the latest result, so that chains fuse
            weights = [growth**age * (1 if np.size(known.get(name)) > 3 else 0.1) for age, name in enumerate(pool)]
            (fields[field],) = self._random.choices([*pool], weights)
        return form.format(v=result, **fields)
