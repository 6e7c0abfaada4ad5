"""The allocator's record of memory, against a table of every byte at every time."""

import numpy as np
import pytest

from jaxsgd.engines.lanes.allocation import _Memory


@pytest.mark.parametrize("times", [1, 2, 7, 32, 33, 100])
def test_each_claim_gets_the_lowest_free_offset(times):
    rng = np.random.default_rng(times)
    memory, taken = _Memory(times - 1), np.zeros((times, 1000), bool)
    for size in rng.integers(1, 6, 150).tolist():
        birth, death = sorted(rng.integers(times, size=2).tolist())
        life = taken[birth : death + 1]
        lowest = next(k for k in range(1000) if not life[:, k : k + size].any())
        assert memory.claim(size, birth, death) == lowest
        life[:, lowest : lowest + size] = True
