"""Tests that need processes of their own: kills, several devices and several hosts."""

import random
import socket
import subprocess
import sys
import time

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
    return sg.sweep(names["problem"], names["space"], **names["options"] | more)


def assert_close(result, expected):
    assert result.status.identical(expected.status)
    np.testing.assert_allclose(
        result.history.to_dataarray(), expected.history.to_dataarray(), rtol=1e-4
    )


def test_a_sweep_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path, engine):
    body = """
from jaxsgd.runtime import tiles
from jaxsgd.storage import writer
# Checkpoint and write after every step, so that most kills land in a write.
tiles._SEGMENT_SECONDS = tiles._CHECKPOINT_SECONDS = writer._FLUSH_SECONDS = 0
tiles._CHECKPOINT_BYTES_PER_SECOND = writer._WRITING_SHARE = float("inf")
sg.sweep(problem, space, store=sys.argv[1], engine=sys.argv[2], **options | dict(steps=400))
"""
    delays, seen = random.Random(0), set()
    for _ in range(3):
        with start(body, tmp_path, engine) as process:
            while set(tmp_path.glob("checkpoint-*")) <= seen and process.poll() is None:
                time.sleep(0.005)
            assert (sg.load(tmp_path).status == "pending").any()
            time.sleep(delays.uniform(0, 0.02))
            process.kill()
        seen |= set(tmp_path.glob("checkpoint-*"))
    resumed, whole = (
        alone(engine=engine, steps=400, store=tmp_path),
        alone(engine=engine, steps=400),
    )
    assert resumed.history.identical(whole.history)
    np.testing.assert_array_equal(resumed.params(6, 4), whole.params(6, 4))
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
