import jax
import pytest

from . import programs


@pytest.mark.parametrize(("seed", "optimizer"), list(enumerate(programs.OPTIMIZERS)))
def test_random_models_train_as_on_xla(seed, optimizer):
    with jax.enable_x64(seed % 2 == 1):
        programs.check_model(seed, (4, 8, 16)[seed % 3], optimizer)


@pytest.mark.parametrize("seed", range(25))
def test_random_loops_over_shared_arrays(seed):
    programs.check_tangle(seed, (4, 8, 16, 32, 64)[seed % 5])
