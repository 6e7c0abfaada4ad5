"""Runs a function on lanes and on XLA, and compares the two."""

import dataclasses
import os
import zlib

import jax
import numpy as np

from jaxsgd.engines.lanes.kernel import Kernel
from jaxsgd.engines.lanes.mode import Mode
from jaxsgd.engines.lanes.normalize import normalize
from jaxsgd.engines.lanes.printer import show
from jaxsgd.engines.lanes.target import Target, host
from jaxsgd.engines.lanes.verifier import verify

# This tuning takes every transformation that the compiler has, even on the smallest program.
EAGER = host().tuning._replace(
    hot_depth=0, long_chain=0, outlined_terms=1, piece_cycles=50, piece_of_work=1e-3
)
_OLDER = [Target.of("x86_64", "haswell", "+avx2"), Target.of("x86_64", "x86-64")]
TARGETS = [host()] + [
    x for x in _OLDER if x.machine == host().machine and x.vector_bytes < host().vector_bytes
]


def _modes(target):
    """One run, a few, a vector of them and two vectors: as tuned, and eager on three threads.

    Code that hardly runs is compiled in a hurry, which takes other ways through LLVM.
    """
    room, eager = target.vector_bytes // 4, dataclasses.replace(target, tuning=EAGER)
    for width in sorted({1, 2, room // 2, room, 2 * room}):
        yield from (Mode(target, width), Mode(eager, width, 3))
    yield from (Mode(target.hurried(), width) for width in (1, room))


MODES = [mode for target in TARGETS for mode in _modes(target)]


def modes_for(widths, program):
    """This machine at the first width, and then modes that the program's text picks.

    Over the suite every mode gets many programs. With EVERY_MODE=1, each program gets every mode.
    """
    if os.environ.get("EVERY_MODE"):
        return [*(Mode(host(), width) for width in widths), *MODES]
    rng = np.random.default_rng(zlib.crc32(show(program).encode()))
    others = rng.choice(len(MODES), max(1, len(widths) - 1), replace=False)
    return [Mode(host(), widths[0]), *(MODES[k] for k in others)]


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
    return in_mode(program_of(function, args, varying), args, varying, Mode(host(), width))


def in_mode(program, args, varying, mode):
    """The runs are repeated as far as needed to fill the last block."""
    runs = count_runs(args, varying, mode.width)
    places = np.arange(runs + -runs % mode.width).reshape(-1, mode.width) % runs
    blocks = [
        np.asarray(x)[places if flag else None] for x, flag in zip(args, varying, strict=True)
    ]
    return [y.reshape(places.size, *y.shape[2:])[:runs] for y in Kernel(program, mode)(*blocks)]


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
    expected, program = on_xla(function, args, varying), program_of(function, args, varying)
    for mode in modes_for(widths, program):
        results = in_mode(program, args, varying, mode)
        for (name, wanted), got in zip(expected, results, strict=True):
            label = (
                f"result {name} on {mode.target.cpu}, width {mode.width}, {mode.threads} threads"
            )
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
