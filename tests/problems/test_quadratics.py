import numpy as np
import pytest

import jaxsgd as sg
from jaxsgd.problems import finite_sum, quadratic


def test_a_sweep_varies_the_noise_and_the_batch_size():
    space = sg.grid(sg.sgd, learning_rate=1.0, noise=[1.0, 9.0], batch_size=[1, 4])
    result = sg.sweep(quadratic(np.ones(2000), noise=1.0), space, seeds=1, steps=1)
    variances = result.history["full_squared_distance"].values[:, 0, -1] / 2000
    assert variances == pytest.approx([1, 1 / 4, 9, 9 / 4], rel=4 * np.sqrt(2 / 2000))


def test_a_finite_sum_of_vectors():
    run = sg.train(finite_sum([[0, 2], [2, 6]], curvatures=[1, 0.5]), sg.sgd(1.0), steps=1)
    assert run.params.tolist() == [1, 2]
    assert run.history["full_squared_distance"].tolist() == [17, 4]
    assert run.history["full_loss"].tolist() == [6, 2.5]


def test_bad_input():
    with pytest.raises(ValueError, match="noise is a variance"):
        quadratic(noise=-1)
    with pytest.raises(ValueError, match=r"curvatures \(2,\), start \(3,\)"):
        quadratic([1, 2], start=[1, 2, 3])
    with pytest.raises(ValueError, match="each minimum has shape"):
        finite_sum([1, 2], curvatures=[1, 2])
