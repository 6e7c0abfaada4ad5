"""The compiler's edges: what it refuses, how it is called, and the shape of what it plans."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxsgd.engines.lanes.emit import emit
from jaxsgd.engines.lanes.fusion import Fusion, Loop, Nest
from jaxsgd.engines.lanes.graph import Reduce, Scatter
from jaxsgd.engines.lanes.kernel import Kernel
from jaxsgd.engines.lanes.mode import Mode
from jaxsgd.engines.lanes.normalize import Unsupported, normalize
from jaxsgd.engines.lanes.schedule import schedule
from jaxsgd.engines.lanes.target import Target, host

from .harness import check, on_lanes

AVX512 = Mode(Target.of("x86_64", "znver4", "+avx512f"), 16)
AVX2 = Mode(Target.of("x86_64", "haswell", "+avx2"), 8)
NEON = Mode(Target.of("aarch64", "neoverse-n1"), 8)


def program_of(function, *args, varying):
    return normalize(jax.make_jaxpr(function)(*args), varying)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.linalg.eigh(jnp.diag(x)), "the primitive eigh"),
        (lambda x: jax.debug.print("{}", x), "the primitive debug"),
        (lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype), "dtype float8_e5m2"),
        (lambda x: x * 1j, "dtype complex64"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)), "exp with accuracy="),
        (lambda x: lax.dot(x, x, precision="F16_F16_F16"), "dot_general with precision="),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "float32 to uint8"),
        (lambda x: x.at[x.astype(int)].apply(jnp.sin), "scatter with an update_jaxpr"),
        (lambda x: jax.random.uniform(jax.random.key(0, impl="rbg")), "dtype key<rbg>"),
        (lambda x: lax.reduce_precision(x, 5, 10), "reduce_precision with fewer bits"),
        (lambda x: lax.select_n(x.astype(int), *[x, -x] * 600), "select_n with a chain of more"),
        (lambda x: jax.random.key(0), "pass its key data"),
    ],
)
def test_what_is_unsupported_is_named(function, message):
    with pytest.raises(Unsupported, match=message):
        program_of(function, np.ones(3, np.float32), varying=[True])


def test_a_long_chain_of_views():
    def shuffle(x):
        for _ in range(400):
            x = lax.rev(x.reshape(2, 3).T.reshape(6), [0])
        return x

    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    wanted = x
    for _ in range(400):
        wanted = wanted[:, [5, 2, 4, 1, 3, 0]]
    np.testing.assert_array_equal(on_lanes(shuffle, [x], [True], width=4)[0], wanted)


def test_nesting_beyond_the_recursion_limit_is_refused():
    jaxpr = jax.make_jaxpr(jax.jit(jnp.exp))(1.0)
    (call,) = jaxpr.eqns
    for _ in range(sys.getrecursionlimit()):
        deeper = call.replace(params={**call.params, "jaxpr": jaxpr})
        jaxpr = ClosedJaxpr(jaxpr.jaxpr.replace(eqns=[deeper]), [])
    with pytest.raises(Unsupported, match="nested this deeply"):
        normalize(jaxpr, [True])


def test_the_older_random_stream_is_refused():
    with jax.threefry_partitionable(False), pytest.raises(Unsupported, match="partitionable"):
        program_of(jax.random.uniform, np.zeros(2, np.uint32), varying=[True])


def test_normalizing_does_not_load_llvm():
    code = "import sys, jaxsgd.engines.lanes.normalize; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.fixture(scope="module")
def product():
    args = np.ones((2, 3), np.float32), np.ones((3, 3), np.float32)
    return Kernel(
        program_of(lambda a, b: (a @ b, b.sum()), *args, varying=[True, False]), Mode(host(), 4)
    )


def test_views_and_shared_blocks(product):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(9, size=s).astype(np.float32) for s in [(6, 4, 2, 3), (6, 3, 3)])
    unaligned = np.frombuffer(b"\0" + b[:3].tobytes(), np.float32, offset=1).reshape(3, 3, 3)
    earlier = product(a[:3], b[:3])[0]
    for x in (a[:3], a[:1], a[::-2, ::-1], np.broadcast_to(a[0, 0], (3, 4, 2, 3)), earlier):
        for y in (b[:1], b[::-2], b[:3].mT, np.broadcast_to(b[0], (3, 3, 3)), unaligned):
            got, total = product(x, y)
            np.testing.assert_array_equal(got, x @ y[:, None])
            np.testing.assert_array_equal(total.T, np.broadcast_to(y.sum((1, 2)), (4, len(got))))
    assert [y.shape for y in product(a[:0], b[:1])] == [(0, 4, 2, 3), (0, 4)]


def test_bad_arguments_are_refused(product):
    a, b = np.ones((2, 4, 2, 3), np.float32), np.ones((2, 3, 3), np.float32)
    with pytest.raises(TypeError, match="takes 2 arrays"):
        product(a)
    with pytest.raises(ValueError, match=r"input 0 is float32\[2, 3, 2, 3\]"):
        product(a[:, :3], b)
    with pytest.raises(ValueError, match=r"needs to be float32\[blocks, 3, 3\]"):
        product(a, b.astype(np.float64))
    with pytest.raises(ValueError, match="disagree on the number of blocks"):
        product(a, np.ones((3, 3, 3), np.float32))
    with pytest.raises(ValueError, match="width is 12"):
        Kernel(product.program, Mode(host(), 12))
    with pytest.raises(ValueError, match="2 flags for 1 inputs"):
        program_of(jnp.exp, 1.0, varying=[True, True])


def test_a_data_set_is_read_in_place():
    data, rows = np.arange(2**20, dtype=np.float32), np.arange(8, dtype=np.int32).reshape(2, 4)
    kernel = Kernel(
        program_of(lambda x, i: x[i], data, rows[0, 0], varying=[False, True]), Mode(host(), 4)
    )
    tracemalloc.start()
    (got,) = kernel(np.broadcast_to(data, (2, 2**20)), rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(got, rows)
    assert peak < data.nbytes / 16


def test_threads_compile_and_call_at_once():
    def count(x):
        return lax.fori_loop(0, 20_000, lambda _, x: x[::-1] + 1, x)

    jaxpr = jax.make_jaxpr(count)(np.zeros(8, np.float32))
    with ThreadPoolExecutor(4) as pool:
        kernels = list(
            pool.map(lambda _: Kernel(normalize(jaxpr, [True]), Mode(host(), 4)), range(4))
        )
        starts = [np.full((2, 4, 8), k, np.float32) for k in range(32)]
        results = pool.map(lambda k: kernels[k // 8](starts[k])[0], range(32))
        np.testing.assert_array_equal(list(results), np.array(starts) + 20_000)


def test_subnormals_are_flushed_only_inside_the_kernel():
    tiny = np.full((1, 4), np.finfo(np.float32).tiny)
    kernel = Kernel(program_of(lambda x: x * 0.3, tiny[0, 0], varying=[True]), Mode(host(), 4))
    assert not kernel(tiny)[0].any()
    assert (tiny * 0.3).view(np.int32).all()
    assert "mul" in host().assembly(kernel.source)


@pytest.mark.parametrize("size", [1, 3, 4, 7, 16, 30, 70])
def test_rows_that_differ_between_lanes(size):
    rng = np.random.default_rng(size)
    data = rng.integers(99, size=(9, size), dtype=np.int32)
    rows = rng.integers(-12, 12, size=(64, 3), dtype=np.int32)

    def batches(x, small, rows):
        return x[rows], x[rows[0]] + 1, x[rows].T * 2, small[rows], x.at[rows].get(mode="fill")

    check(batches, [data, data > 50, rows], [False, False, True], widths=(4, 16, 64))


def training_plan(mode):
    def loss(params, x):
        return jnp.mean((jnp.tanh(x @ params[0]) @ params[1]) ** 2)

    def train(first, second, data, steps):
        def step(i, state):
            params, moments, records = state
            value, grads = jax.value_and_grad(loss)(params, data[i])
            updates, moments = adam.update(grads, moments)
            records = lax.cond(i % 2, lambda r: r.at[i].set(value), lambda r: r, records)
            return optax.apply_updates(params, updates), moments, records

        adam, params = optax.adam(0.1), (first, second)
        return lax.fori_loop(0, steps, step, (params, adam.init(params), jnp.zeros(99)))

    args = [np.ones(shape, np.float32) for shape in [(23, 64), (64, 7), (5, 16, 23)]]
    plan = schedule(program_of(train, *args, 3, varying=[True, True, False, False]), mode)
    (loop,) = (s for s in plan.statements if isinstance(s, Loop))
    return plan, loop


@pytest.mark.parametrize("shape", [(23, 64), (64, 7)])
def test_adam_runs_in_place_in_the_nest_that_makes_its_gradient(shape):
    plan, loop = training_plan(AVX512)
    (nest,) = (s for s in loop.body if isinstance(s, Nest) and sorted(s.shape) == sorted(shape))
    assert any(isinstance(node, Reduce) for node in nest.members)
    carried = {plan.buffers[carry] for carry in loop.carries if carry.shape == shape}
    assert {plan.buffers[node] for node in nest.stored} == carried
    assert len(carried) == 3


def test_records_are_written_in_place_under_a_condition():
    _, loop = training_plan(AVX512)
    inner = [s for branch in loop.body if isinstance(branch, Loop) for s in branch.body]
    assert [type(s) for s in loop.body + inner if getattr(s, "shape", ()) == (99,)] == [Scatter]


@pytest.mark.parametrize("mode", [AVX512, AVX2, NEON, AVX512._replace(width=64)])
def test_tiles_fit_the_registers_and_rows_miss_each_other_in_the_cache(mode):
    plan, loop = training_plan(mode)
    each = mode.width * 4 // mode.target.vector_bytes
    largest = max(np.prod(s.tile) for s in loop.body if isinstance(s, Nest))
    assert mode.target.registers / 2 <= largest * each < mode.target.registers
    scratch = [buffer for buffer in plan.buffers.values() if buffer.argument is None]
    assert all(stride % 1024 for buffer in scratch for stride in buffer.strides)


def test_the_stack_does_not_grow_with_the_program():
    def slots(layers):
        def chain(x):
            for _ in range(layers):
                x = x @ x + x.T @ x
            return x

        program = program_of(chain, np.ones((8, 8), np.float32), varying=[True])
        return emit(schedule(program, AVX512)).count("alloca")

    assert slots(10) == slots(1) == 2


def test_the_parts_of_a_long_concatenation_lead_straight_to_their_memory():
    def flatten(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.concatenate(jnp.split(x, 50)[::-1], 0), x)

    program = program_of(flatten, np.ones(100, np.float32), varying=[True])
    fusion = Fusion(program.nodes, [port.node for port in program.outputs])
    fusion.arrange(program.block)
    parts = {node for node in program.nodes if isinstance(node, Scatter)}
    assert len(parts) == 50
    assert len({fusion.shares[part] for part in parts}) == 1


def test_memory_is_reused():
    def chain(x):
        for _ in range(20):
            x = jnp.tanh(x @ x)
        return x

    x = np.ones((8, 8), np.float32)
    assert schedule(program_of(chain, x, varying=[True]), AVX512).scratch_bytes <= 2 * 16 * x.nbytes
