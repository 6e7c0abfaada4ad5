"""Runs a function on lanes and on XLA, and compares the two."""

import jax
import numpy as np

from jaxsgd.engines.lanes.kernel import Kernel
from jaxsgd.engines.lanes.normalize import normalize
from jaxsgd.engines.lanes.verifier import verify


def trace(function, args, varying):
    """The jaxpr of one run. A varying argument has a leading axis of runs."""
    return jax.make_jaxpr(function)(*one_run(args, varying, 0))


def one_run(args, varying, run):
    return [x[run] if flag else x for x, flag in zip(args, varying, strict=True)]


def count_runs(args, varying, default):
    return next((len(x) for x, flag in zip(args, varying, strict=True) if flag), default)


def program_of(function, args, varying):
    """The lane compiler's program for one run, verified."""
    program = normalize(trace(function, args, varying), varying)
    verify(program)
    return program


def on_lanes(function, args, varying, width=16):
    """The flattened results, each with a leading axis of runs."""
    runs = count_runs(args, varying, width)
    kernel = Kernel(program_of(function, args, varying), width)
    blocks = [
        x.reshape(runs // width, width, *x.shape[1:]) if flag else np.asarray(x)[None]
        for x, flag in zip(args, varying, strict=True)
    ]
    return [y.reshape(runs, *y.shape[2:]) for y in kernel(*blocks)]


def on_xla(function, args, varying):
    """The name and value of each result, from one call for each run."""
    compiled = jax.jit(function)
    runs = [compiled(*one_run(args, varying, k)) for k in range(count_runs(args, varying, 1))]
    stacked = jax.tree.map(lambda *ys: np.stack(ys), *runs)
    return [(jax.tree_util.keystr(path), y) for path, y in jax.tree.leaves_with_path(stacked)]


def draw_varying(rng, args):
    """Makes a random few of the arguments uniform, but never all. Returns them and their flags."""
    varying = rng.random(len(args)) < 0.6
    varying[rng.integers(len(args))] = True
    return [x if flag else x[0] for x, flag in zip(args, varying, strict=True)], varying.tolist()


def check(function, args, varying, *, widths=(1, 4, 16), rtol=0.0, atol=0.0):
    """Asserts that lanes and XLA agree. With no tolerance, zeros must have the same sign too."""
    expected = on_xla(function, args, varying)
    for width in widths:
        results = on_lanes(function, args, varying, width)
        for (name, wanted), got in zip(expected, results, strict=True):
            label = f"result {name} at width {width}"
            assert (got.dtype, got.shape[1:]) == (wanted.dtype, wanted.shape[1:]), label
            wanted = np.broadcast_to(wanted, got.shape)
            if got.dtype.name in ("bfloat16", "float16"):
                got, wanted = got.astype(np.float32), wanted.astype(np.float32)
            if got.dtype.kind == "f" and (rtol or atol):
                np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=label)
                continue
            np.testing.assert_array_equal(got, wanted, err_msg=label)
            if got.dtype.kind == "f":
                zeros = wanted == 0
                np.testing.assert_array_equal(
                    np.signbit(got[zeros]), np.signbit(wanted[zeros]), err_msg=label
                )
