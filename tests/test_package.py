import subprocess
import sys

SCRIPT = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxsgd
heavy = {"matplotlib", "xarray", "pandas", "llvmlite", "flax", "equinox", "optuna", "sklearn"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert dict(jax.config.values) == before
assert all(hasattr(jaxsgd, name) for name in jaxsgd.__all__)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert len(jax.devices("cpu")) == 3
"""


def test_importing_is_light_and_changes_nothing():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
