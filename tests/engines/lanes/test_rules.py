"""Every rule against XLA. Each group of functions is one program, to keep compilation short."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from jax.extend.random import threefry2x32_p

from jaxsgd.engines.lanes.normalize import CALLS, CONTROL
from jaxsgd.engines.lanes.rules import RULES

from .harness import check, on_lanes, trace

pytestmark = pytest.mark.usefixtures("x64")

RUNS = 16
# Primitives that only the newer of the supported JAX versions has a public function for.
NEWER = {"fma", "fmuladd", "log2", "one_minus_square", "polynomial"}
ABSENT = {name for name in NEWER if not hasattr(lax, name)}


def each(names, *args):
    return {name: getattr(lax, name)(*args) for name in names.split()}


def special_floats(dtype, *, subnormal=True):
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 17.25, 200, 3e9, 1e30, info.max]
    sizes += [np.inf, *[info.smallest_subnormal, info.tiny / 2] * subnormal]
    return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)


def special_integers(dtype):
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, 8, 31, 32, 33, 63, 64, 100, -1, -2, -7]).astype(dtype)
    return np.append(small, np.array([info.min, info.min + 1, info.max], dtype))


def all_pairs(values):
    """Two arrays of shape (RUNS, n) that hold every pair of the values between them."""
    length = -(-(len(values) ** 2) // RUNS)
    return [np.resize(grid, (RUNS, length)) for grid in np.meshgrid(values, values)]


def whole_numbers(*shape, low=-9, high=9, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def exact_floats(x, y):
    integers = [jnp.int8, jnp.uint8, jnp.int32, jnp.uint32, jnp.int64, jnp.uint64]
    return {
        **each("add sub mul eq ne lt le gt ge nextafter", x, y),
        **each("neg abs floor ceil sqrt square is_finite stop_gradient", x),
        "round": [lax.round(x, method) for method in lax.RoundingMethod],
        "convert": [x.astype(t) for t in (bool, jnp.float32, jnp.float64, *integers)],
        "bitcast": lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}"),
        "select": lax.select(x < 1, x, y),
        "total_order": [lax.lt_to_p.bind(x, y), lax.le_to_p.bind(x, y)],
    }


def ordered_floats(x, y):
    return {**each("max min rem", x, y), "sign": lax.sign(x), "clamp": lax.clamp(y, x, y + 1)}


def rounded_floats(x, y):
    names = "exp expm1 log log1p tanh logistic sin cos tan erf erfc erf_inv rsqrt"
    newer = {
        "fma": lambda: lax.fma(x, y, x),
        "fmuladd": lambda: lax.fmuladd(x, y, y),
        "log2": lambda: lax.log2(x),
        "one_minus_square": lambda: lax.one_minus_square(x),
        "polynomial": lambda: lax.polynomial(x, [1.0, 0.25, y]),
    }
    return {
        **each(f"{names} exp2 asin acos atan sinh cosh asinh acosh atanh cbrt", x),
        **each("div pow atan2", x, y),
        "integer_pow": [x**n for n in (-2, -1, 0, 1, 3)],
        "pow_by_integer": lax.pow(x, jnp.clip(y, -3, 3).astype(jnp.int32)),
        "div_by_constant": [x / c for c in (3.0, 4.0, 0.0, np.inf)],
        **{name: newer[name]() for name in NEWER - ABSENT},
    }


def integers(x, y):
    shifts = "shift_left shift_right_logical shift_right_arithmetic"
    return {
        **each(f"add sub mul div rem max min eq lt ge {shifts}", x, y),
        **each("bitwise_and bitwise_or bitwise_xor", x, y),
        **each("neg sign bitwise_not", x),
        "abs": jnp.abs(x),
        "cube": x**3,
        "convert": [x.astype(t) for t in (bool, "i1", "u2", "i4", "u4", "i8", "f4", "f8")],
        "select_n": lax.select_n((x & 3).astype(jnp.int32), x, y, x + y, x - y),
        "bool": each("bitwise_and bitwise_or bitwise_xor eq lt max min", x > y, x > 7),
    }


def rearrangements(x, empty):
    seven = np.float32(7)
    return {
        "transpose": x.transpose(2, 0, 1) + 1,
        "reshape": [x.reshape(s) for s in [(-1,), (4, 1, 6), (6, 4), (2, 2, 3, 2), (3, 8, 1)]],
        "reshape_permuted": lax.reshape(x, (4, 6), (2, 0, 1)),
        "slice": [
            x[1:, ::2, 1:3],
            x[0, 1, 2],
            x[:, :0],
            lax.slice(x, (0, 0, 1), (2, 3, 4), (1, 2, 2)),
        ],
        "rev": x[::-1, :, ::-1],
        "tile": jnp.tile(x, (2, 1, 3)),
        "split": jnp.split(x, [1, 1, 3], axis=2),
        "stack": jnp.stack(jnp.unstack(x, axis=1)[::-1], axis=2),
        "concatenate": jnp.concatenate([jnp.ones((2, 1, 4)), x, x[:, :0], x[:, :1]], axis=1),
        "pad": [
            lax.pad(x, x[0, 0, 0], [(1, 0, 0), (0, 2, 1), (2, 1, 3)]),
            lax.pad(x, seven, [(-1, 1, 0), (-1, -2, 2), (-3, -1, 1)]),
            lax.pad(x, seven, [(-2, 1, 0), (0, 0, 0), (0, 0, 0)]),
            lax.pad(empty, seven, [(1, 1, 1), (0, 0, 0)]),
        ],
        "diagonal": jnp.diag(x[0]),
        "platform": lax.platform_dependent(x, tpu=jnp.abs, cpu=jnp.negative, default=jnp.square),
        "all_bits": lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23),
        "iota": x + lax.broadcasted_iota(x.dtype, x.shape, 1),
        "constant": x * np.arange(1, 25, dtype=np.float32).reshape(x.shape),
        "identity": lax.optimization_barrier(
            [jnp.array(x), jax.device_put(checkpoint_name(x, "x"))]
        ),
        "empty": [empty.T, empty.reshape(3, 0), jnp.exp(empty), lax.empty((3,), "f4").at[:].set(1)],
    }


def reductions(x, wild, long):
    subsets = [0, 1, 2, (0, 2), None]
    flags, collectives = x > 0, (lax.psum, lax.pmax, lax.pmin)
    return {
        "sum": [x.sum(axis) for axis in subsets],
        "norm": [(x * x).sum(axis) for axis in subsets],
        "prod": jnp.prod(x, axis=0),
        "extreme": [f(wild, axis) for f in (jnp.max, jnp.min) for axis in (0, 1, None)],
        "arg": [f(a, axis) for f in (jnp.argmax, jnp.argmin) for a in (wild, x) for axis in (0, 1)],
        "order": [jnp.sort(wild, 0), lax.top_k(wild, 2)],
        "named": jax.vmap(lambda a: [f(a, "i") for f in collectives], 1, axis_name="i")(x),
        "logic": [flags.all(0), flags.any((1, 2)), lax.reduce_xor(x.astype(jnp.int32), (1,))],
        "long": [long[:n].sum() for n in (0, 1, 32, 33, 35, 67)],
        "wide": long[:64].reshape(2, 2, 2, 2, 2, 2).max() + long[:36].reshape(3, 3, 4).sum(),
        "empty": [x[:0].sum(0), x[:0].sum(1), x[:0].prod(), x[:0].max(0, initial=-np.inf)],
        "cumulative": [
            f(x[:, :, :3], axis=axis, reverse=reverse)
            for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
            for axis, reverse in [(0, False), (2, True)]
        ],
    }


def products(a, b):
    sizes = [(1, 1, 1), (1, 7, 29), (29, 1, 13), (13, 29, 1), (23, 17, 29), (16, 16, 16), (3, 0, 2)]
    cube, other = a[:6, :20].reshape(2, 3, 4, 5), b[:6, :20].reshape(5, 3, 2, 4)
    small = a.astype(jnp.int8)
    return {
        "matrix": [a[:m, :k] @ b[:k, :n] for m, k, n in sizes],
        "vector": [a[0] @ b, a @ b[0], a[0] @ b[0], a[:2].ravel() @ b[:2].ravel()],
        "batched": jnp.einsum("abcd,dbae->bcea", cube, other),
        "two_summed": jnp.einsum("abcd,dbec->ae", cube, other, precision="highest"),
        "fused": jnp.maximum((a @ b).T + b @ a, a),
        "algorithm": [lax.dot(a * 77, b, precision=p) for p in ("BF16_BF16_F32", "F32_F32_F32")],
        "widened": lax.dot(small, small, preferred_element_type=jnp.int32),
    }


def indexing(x, i, updates):
    modes = ["clip", "fill"]
    windows = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    blocks = lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
    corners, unsigned = i.reshape(2, 2), i.astype(jnp.uint32)
    return {
        "rows": [x.at[i].get(mode=mode) for mode in [*modes, "promise_in_bounds"]],
        "columns": [x.at[:, i].get(mode=mode, fill_value=-3) for mode in modes],
        "elements": [x[i, i[::-1]], x[unsigned], x[i.astype(jnp.int8)], (x > 0)[i], x[i[:0]]],
        "search": [jnp.searchsorted(jnp.arange(5.0), x[0], side) for side in ("left", "right")],
        "along": jnp.take_along_axis(x[:4], i[:, None], axis=1),
        "along_gradient": jax.grad(lambda x: jnp.take_along_axis(x, i[:, None], 1).sum())(x[:4]),
        "windows": [lax.gather(x, corners, windows, (2, 3), mode=mode) for mode in modes],
        "blocks": [
            lax.scatter_add(x, corners, updates[:, :3].reshape(2, 2, 3), blocks, mode=mode)
            for mode in modes
        ],
        "scatter": [
            getattr(x.at[i], name)(updates, mode=mode)
            for name in ("add", "subtract", "multiply", "min", "max")
            for mode in modes
        ],
        "set": [x.at[i[0]].set(updates[0]), x[0, :1].at[i[0]].set(5), (x > 0).at[i].set(True)],
        "promised": x.at[i].add(updates, mode="promise_in_bounds"),
        "slice": [lax.dynamic_slice(x, i[:2], size) for size in [(2, 3), (1, 1), (5, 19), (0, 2)]],
        "update": [lax.dynamic_update_slice(x, updates[:n, :3], i[:2]) for n in (0, 1, 3)],
    }


def random_bits(data, seed):
    random = jax.random
    key, closed_over = random.wrap_key_data(data), concrete_keys()
    keys = random.split(key, (2, 3))
    derived = [keys, keys[1, seed % 3], random.fold_in(key, seed), random.key(seed), closed_over]
    return {
        "keys": [random.key_data(k) for k in [*derived, random.clone(key)]],
        "bits": [random.bits(key, (3, 7), t) for t in ("u1", "u2", "u4", "u8")],
        "batched": jax.vmap(lambda k: random.bits(k, (2,)))(keys[0]),
        "uniform": [random.uniform(key, shape) for shape in [(), (0,), (37,)]],
        "bernoulli": random.bernoulli(data, 0.3, (5,)),
        "randint": random.randint(key, (9,), -5, 1000, jnp.int32),
        "cipher": threefry2x32_p.bind(*data, data, data + 1),
    }


def concrete_keys():
    with jax.ensure_compile_time_eval():
        return jax.random.split(jax.random.key(7), 3)


def random_samples(data):
    key, initializers = jax.random.wrap_key_data(data), jax.nn.initializers
    return [
        jax.random.normal(key, (50,), jnp.float32),
        jax.random.normal(key, (50,), jnp.float64),
        initializers.lecun_normal()(key, (5, 7), jnp.float32),
        initializers.glorot_uniform()(key, (5, 7), jnp.float32),
    ]


def gamma_and_linalg(x):
    factor = jnp.linalg.cholesky(jnp.diag(x) + 1)
    solution = lax.linalg.triangular_solve(factor, x[None], lower=True)
    solved = jax.scipy.linalg.solve(jnp.diag(x) + 1, x, assume_a="pos")
    return solution, solved, lax.lgamma(x), lax.digamma(x), lax.polygamma(1.0, x)


def control(x, n, k):
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    branches = [lambda x: (x, x[0]), lambda x: (x + 1, x.sum()), lambda x: (x[::-1], x[1])]

    def scan(xs, **options):
        return lax.scan(lambda s, row: (s + row, (s * row, 1)), 1.0, xs, **options)

    def pass_along(_, carried):
        return (x, *carried[:-1])  # Each pass makes one more of the carries vary.

    return {
        "calls": [jax.nn.relu(x), doubled(x), jax.checkpoint(jnp.abs)(x), jax.jit(jnp.negative)(x)],
        "gradient": jax.grad(lambda x: scan(x * x)[1][0].sum() + x.sum())(x),
        "scan": [scan(x), scan(x, reverse=True, unroll=2), scan(x[:1]), scan(x[:0])],
        "while": [lax.fori_loop(0, m, lambda i, x: x[::-1] + i, x) for m in (n, n - 9)],
        "spread": lax.fori_loop(0, n, pass_along, (jnp.zeros_like(x),) * 4),
        "swap": lax.fori_loop(0, n, lambda _, s: (s[1], s[0], s[0] + s[2]), (x, x + 1, x)),
        "switch": [lax.switch(which, branches, x) for which in (k, n, n - 2, n - 9)],
        "cond": lax.cond(n > 1, lambda: x.at[n].set(9), lambda: x),
        "cond_gradient": jax.grad(lambda x: lax.cond(k > 1, jnp.square, jnp.abs, x * x).sum())(x),
    }


def windows(x, kernel):
    def pools(x):
        pairs = (lax.add, 0.0), (lax.max, -np.inf), (lax.min, np.inf)
        return [
            lax.reduce_window(x, start, op, (1, 1, 2), (1, 1, 1), "SAME") for op, start in pairs
        ]

    apart = x + jnp.arange(x.shape[-1], dtype=x.dtype) / 64
    results, pullback = jax.vjp(pools, x)
    return lax.conv(x, kernel, (2,), "SAME"), pullback(results), jax.jvp(pools, (apart,), (x,))


def cases():
    """For each test: the function, its arguments for every run, and what `check` is told."""
    for dtype, rtol in [(np.float32, 2e-5), (np.float64, 1e-12)]:
        name, tiny = dtype.__name__, float(np.finfo(dtype).tiny)
        normal = all_pairs(special_floats(dtype, subnormal=False))
        yield f"exact-{name}", exact_floats, all_pairs(special_floats(dtype)), {}
        yield f"ordered-{name}", ordered_floats, normal, {}
        yield f"rounded-{name}", rounded_floats, normal, {"rtol": rtol, "atol": 2 * tiny}
    for dtype in (np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64):
        yield dtype.__name__, integers, all_pairs(special_integers(dtype)), {}

    rng = np.random.default_rng(0)
    blocks = [whole_numbers(RUNS, 2, 3, 4), whole_numbers(RUNS, 0, 3)]
    yield "rearrangements", rearrangements, blocks, {}
    wild = rng.choice(special_floats(np.float32, subnormal=False), (RUNS, 3, 5))
    terms = [whole_numbers(RUNS, 3, 5, 11), wild, whole_numbers(RUNS, 67)]
    yield "reductions", reductions, terms, {"atol": 1e-30}  # An empty or zero sum has either sign.
    yield "products", products, list(whole_numbers(2, RUNS, 29, 29)), {"atol": 1e-30}
    indices = rng.choice([*range(-6, 7), 18, 19, -(2**31), 2**31 - 1], (RUNS, 4)).astype(np.int32)
    indices[0] = [4, -1, 2**31 - 1, 1]
    tables = [whole_numbers(RUNS, 5, 19), indices, whole_numbers(RUNS, 4, 19)]
    yield "indexing", indexing, tables, {}
    data = rng.integers(2**32, size=(RUNS, 2), dtype=np.uint32)
    yield "random_bits", random_bits, [data, whole_numbers(RUNS, dtype=np.int32)], {}
    yield "windows", windows, list(whole_numbers(2, RUNS, 2, 3, 7)), {"atol": 1e-6}
    positive = rng.uniform(1, 9, (RUNS, 3))
    yield "gamma_and_linalg", gamma_and_linalg, [positive], {"atol": 1e-10}
    yield "random_samples", random_samples, [data], {"rtol": 1e-5, "atol": 1e-6}


CASES = {name: case for name, *case in cases()}
CONTROL_ARGS = [
    whole_numbers(RUNS, 5),
    np.int32(3),
    whole_numbers(RUNS, low=-1, high=4, dtype="i4"),
]
CONTROL_VARYING = [True, False, True]


@pytest.mark.parametrize("name", CASES)
def test_varying_operands(name):
    function, args, tolerance = CASES[name]
    check(function, args, [True] * len(args), **tolerance)


@pytest.mark.parametrize("name", CASES)
def test_uniform_operands(name):
    function, args, tolerance = CASES[name]
    for shared in {0, len(args) - 1}:
        varying = [k != shared for k in range(len(args))]
        mixed = [x if flag else x[0] for x, flag in zip(args, varying, strict=True)]
        check(function, mixed, varying, widths=[8], **tolerance)
    check(function, [x[0] for x in args], [False] * len(args), widths=[4], **tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_shared_divisor_keeps_special_values(dtype):
    # XLA's own reciprocal makes inf / max a NaN, so NumPy is the reference here.
    values = special_floats(dtype, subnormal=False)
    x, y = np.tile(values, (48, 1)), np.resize(values, 48)
    (got,) = on_lanes(lambda x, y: x / y, [x, y], [True, True])
    with np.errstate(all="ignore"):
        info = np.finfo(dtype)
        np.testing.assert_allclose(got, x / y[:, None], rtol=2 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("varying", [[True, False], [True, True], [False, False]])
def test_signed_and_unsigned_twins_keep_their_own_signs(varying):
    def twins(x, n):
        both = [x, x.astype(jnp.uint32)]
        return {
            "shift": [lax.shift_right_logical(x, n), lax.shift_right_arithmetic(x, n)],
            "convert": [(a + 1).astype(t) for a in both for t in ("f4", "i8")],
            "order": [(a * 2 < a * 3, jnp.maximum(a, n.astype(a.dtype))) for a in both],
            "narrow": [x.astype(t).astype("f4") for t in ("i1", "u1")],
        }

    args = [whole_numbers(4, 5, low=-999, high=99, dtype="i4"), np.arange(3, 7, dtype="i4")]
    args = [x if flag else x[0] for x, flag in zip(args, varying, strict=True)]
    check(twins, args, varying, widths=[4])


def test_control_flow():
    check(control, CONTROL_ARGS, CONTROL_VARYING, atol=1e-30)


@pytest.mark.parametrize("name", ["exact-float32", "rounded-float32", "int8", "uint32", "int64"])
def test_folded_constants_equal_computed_values(name):
    function, (x, y), _ = CASES[name]
    picked = np.random.default_rng(0).choice(x.size, RUNS)
    pairs = [x.reshape(-1, 1)[picked], y.reshape(-1, 1)[picked]]
    computed = on_lanes(function, pairs, [True, True])
    traced = jax.jit(function)
    for k, (a, b) in enumerate(zip(*pairs, strict=True)):
        folded = on_lanes(functools.partial(traced, a, b), [], [], width=4)
        for got, wanted in zip(folded, computed, strict=True):
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got[0], wanted[k], rtol=5e-7, atol=1e-37)
            else:
                np.testing.assert_array_equal(got[0], wanted[k])


def primitives_in(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            yield from primitives_in(inner)


def test_every_rule_is_tested():
    jaxprs = [trace(function, args, [True] * len(args)) for function, args, _ in CASES.values()]
    jaxprs.append(trace(control, CONTROL_ARGS, CONTROL_VARYING))
    tested = {name for jaxpr in jaxprs for name in primitives_in(jaxpr.jaxpr)}
    assert {*RULES, *CALLS, *CONTROL} - ABSENT - tested == set()
