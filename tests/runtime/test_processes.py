"""Tests that need processes of their own: kills, several devices and several hosts."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxsgd as sg

PRELUDE = """
import sys, jax, jax.numpy as jnp, numpy as np, jaxsgd as sg
{setup}
x = np.random.default_rng(0).normal(size=(40, 4))
problem = sg.Problem(
    lambda key: jax.random.normal(key, (4,)),
    lambda w, x: jnp.mean((jnp.tanh(x @ w) - x[:, 0] * x[:, 1]) ** 2),
    x,
    dict(val=x[:9]),
)
space = sg.grid(sg.adam, learning_rate=np.geomspace(1e-3, 0.3, 7))
options = dict(seeds=5, steps=64, batch_size=8, record_every=4)
def sweep(**more):
    return sg.sweep(problem, space, **options | more)
def train(**more):
    return sg.train(problem, sg.adam(0.1), steps=64, batch_size=8, record_every=4, **more)
"""


def start(body, *args, setup=""):
    command = [sys.executable, "-c", PRELUDE.format(setup=setup) + body, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(*processes):
    for process in processes:
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0, output


def alone(**more):
    names = {}
    exec(PRELUDE.format(setup=""), names)
    return names["sweep"](**more)


def assert_close(result, expected):
    assert result.status.identical(expected.status)
    np.testing.assert_allclose(
        result.history.to_dataarray(), expected.history.to_dataarray(), rtol=1e-4
    )


@pytest.mark.parametrize("call", ["sweep", "train"])
def test_a_call_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path, engine, call):
    body = """
import os
from jaxsgd.runtime import tiles
from jaxsgd.storage import writer
# Checkpoint and write after every step, and die in a write, just before its file would appear.
tiles._SEGMENT_SECONDS = tiles._CHECKPOINT_SECONDS = writer._FLUSH_SECONDS = 0
tiles._CHECKPOINT_BYTES_PER_SECOND = writer._WRITING_SHARE = float("inf")
left, replace = [int(sys.argv[4])], os.replace
def dying(*paths):
    left[0] -= 1
    return replace(*paths) if left[0] else os.kill(os.getpid(), 9)
os.replace = dying
globals()[sys.argv[3]](store=sys.argv[1], engine=sys.argv[2])
"""
    reached = 0
    for writes in (9, 14):
        with start(body, tmp_path, engine, call, writes) as process:
            assert process.wait(300), process.stdout.read()
        assert reached < (reached := int(sg.load(tmp_path).history.val_loss.count()))
    names = {}
    exec(PRELUDE.format(setup=""), names)
    resumed, whole = names[call](engine=engine, store=tmp_path), names[call](engine=engine)
    if call == "sweep":
        assert resumed.history.identical(whole.history)
        resumed, whole = resumed.run(6, 4), whole.run(6, 4)
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert not list(tmp_path.glob("*.partial"))


def test_four_devices_match_one(tmp_path):
    body = """
from jaxsgd.engines.xla import XlaEngine
used, place = set(), XlaEngine.place
XlaEngine.place = lambda self, array, device: used.add(device) or place(self, array, device)
sg.sweep(problem, space, engine="xla", store=sys.argv[1], **options)
assert len(used) > 1, used

rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
def run(**more):
    return sg.train(problem, sg.adam(0.1), steps=20, batch_size=8, **more).params
np.testing.assert_allclose(run(sharding=rows), run(), rtol=1e-4)
assert "all-reduce" in jax.jit(lambda: run(sharding=rows)).lower().compile().as_text()
"""
    setup = 'jax.config.update("jax_platforms", "cpu"); jax.config.update("jax_num_cpu_devices", 4)'
    finish(start(body, tmp_path, setup=setup))
    assert_close(sg.load(tmp_path), alone(engine="xla"))


@pytest.mark.skipif(sys.platform == "win32", reason="JAX has no CPU collectives on Windows")
def test_two_hosts_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    setup = f"""
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize("{address}", 2, int(sys.argv[2]), coordinator_bind_address="{address}")
"""
    body = """
from jaxsgd.runtime import driver
ran, run_task = [], driver.run_task
driver.run_task = lambda task, *rest: ran.append(task) or run_task(task, *rest)
plain = sg.sweep(problem, space, engine="xla", **options)
assert 0 < sum(len(task.seeds) * len(task.configs) for task in ran) < 35
folder, halving = sys.argv[1], sg.Halving("val_loss")
halved = sg.sweep(problem, space, halving=halving, store=f"{folder}/store", **options)
np.savez(f"{folder}/{sys.argv[2]}", plain=plain.history.val_loss, halved=halved.history.val_loss)
"""
    finish(*(start(body, tmp_path, process, setup=setup) for process in range(2)))
    plain, halved = alone(engine="xla"), alone(halving=sg.Halving("val_loss"))
    assert_close(sg.load(tmp_path / "store"), halved)
    for process in range(2):
        with np.load(tmp_path / f"{process}.npz") as seen:
            np.testing.assert_allclose(seen["plain"], plain.history.val_loss, rtol=1e-4)
            np.testing.assert_allclose(seen["halved"], halved.history.val_loss, rtol=1e-4)
