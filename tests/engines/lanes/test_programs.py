import jax
import pytest

from jaxsgd.engines.lanes.mode import WIDTHS

from . import programs


@pytest.mark.parametrize(("seed", "optimizer"), list(enumerate(programs.OPTIMIZERS)))
def test_random_models_train_as_on_xla(seed, optimizer):
    with jax.enable_x64(seed % 2 == 1):
        programs.check_model(seed, (1, 2, 4, 8, 16)[seed % 5], optimizer)


@pytest.mark.parametrize("seed", range(25))
def test_random_loops_over_shared_arrays(seed):
    programs.check_tangle(seed, WIDTHS[seed % len(WIDTHS)])
