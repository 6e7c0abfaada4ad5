import itertools

import jax
import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd.engines import xla
from jaxsgd.engines.interface import even_tile
from jaxsgd.runtime import driver, program, tiles
from jaxsgd.training.timeline import EqualIntervals

SPACE = sg.grid(sg.adam, learning_rate=[0.01, 0.03, 0.1])


def test_tiles_respect_their_limit_and_occupy_every_worker():
    sizes = [1, 2, 7, 33, 1000]
    for seeds, configs, most, workers in itertools.product(sizes, sizes, sizes, [1, 2, 8]):
        rows, columns = even_tile(seeds, configs, most, workers)
        count = -(-seeds // rows) * -(-configs // columns)
        assert rows * columns <= most
        assert count * rows * columns < 2 * seeds * configs
        assert 2 * count >= min(workers, seeds * configs)


def test_the_accelerator_plan_gives_the_same_result(logistic, monkeypatch):
    options = {"seeds": 2, "steps": 107, "batch_size": 3, "record_every": 25, "engine": "xla"}
    expected = sg.sweep(logistic, SPACE, **options).history
    for module in (tiles, driver):
        monkeypatch.setattr(module, "has_equal_intervals", lambda group, device: True)
    monkeypatch.setattr(program, "_UNROLL_FROM", 0)
    history = sg.sweep(logistic, SPACE, **options).history
    np.testing.assert_allclose(history.to_dataarray(), expected.to_dataarray(), rtol=1e-5)


def test_an_accelerator_tile_fits_in_the_free_memory(logistic):
    cost = sg.plan(logistic, SPACE, seeds=1, steps=100, batch_size=4).groups[0].program.cost
    small, large = (xla.fit_in_memory(cost, 32, free) for free in (2**20, 2**30))
    assert 0 < small * cost.peak_bytes < 2**20
    assert large >= 1024 * small


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_tile_lowers_for_accelerators_with_no_loop_of_unknown_length(logistic, platform):
    (group,) = sg.plan(logistic, SPACE, seeds=4, steps=20_000, batch_size=4, engine="xla").groups
    advance = group.program.advance_for(EqualIntervals(3, 21, True), group.tile, group.bound.scope)
    assert "while" not in str(advance.jaxpr)
    for stage in (group.program.initialize, group.program.begin, group.program.order, advance):
        export = jax.export.export(jax.jit(xla.over_tile(stage, group.tile)), platforms=[platform])
        assert export(*xla.tile_shapes(stage, group.tile)).platforms == (platform,)
