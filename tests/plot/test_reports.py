import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsgd as sg


def test_schedules_that_wrap_optaxs(line):
    rate = sg.schedules.warmup(optax.linear_schedule(1.0, 0.0, 4), 2)
    assert_allclose(line(sg.plot.schedules({"rate": rate}, 4), "rate")[1], [0, 0.5, 1, 0.75])


def test_schedules_ours_optaxs_and_a_number(line, legend):
    rates = {
        "_ours $r$": sg.schedules.exponential(1.0, factor=0.5),
        "optax": optax.linear_schedule(1.0, 0.0, 4),
        "number": 0.3,
    }
    ax = sg.plot.schedules(rates, 3)
    drawn = [line(ax, name)[1] for name in rates]
    assert_allclose(drawn, [[1, 0.5, 0.25], [1, 0.75, 0.5], [0.3] * 3], rtol=1e-6)
    assert legend(ax) == list(rates)
    assert sg.plot.schedules(0.1, 10**7).lines[0].get_xdata()[-1] == 10**7 - 1


def test_the_range_test_keeps_the_descent_in_view(legend):
    report = sg.diagnostics.range_test(sg.Problem(lambda key: 1.0, lambda x, _: 50 * x**2 + 10))
    ax = sg.plot.range_test(report)
    assert ax.get_ylim()[0] < 10 < 60 < ax.get_ylim()[1] < 100
    assert_allclose(ax.lines[2].get_xdata(), report.suggestion)
    assert legend(ax)[-1] == "diverged"


def test_batch_variance_has_room_for_the_zero_of_a_full_batch():
    problem = sg.problems.study_hours("simple")
    report = sg.diagnostics.batch_variance(problem, batch_sizes=[1, 13], draws=50)
    ax = sg.plot.batch_variance(report)
    assert_allclose(ax.containers[0].lines[0].get_ydata().astype(float), report.measured)
    assert_allclose(ax.lines[-1].get_ydata(), [0.309690, 0], atol=1e-6)
    assert ax.get_yscale() == "symlog"
    assert ax.yaxis.get_transform().linthresh > 1e-3


def test_steps_against_batch_size(line, legend):
    space = sg.grid(sg.sgd, learning_rate=np.geomspace(0.003, 1, 12), batch_size=[1, 8, 64, 512])
    problem = sg.problems.quadratic(np.ones(16), noise=1.0)
    result = sg.sweep(problem, space, seeds=4, steps=400, record_every=1)
    report = sg.diagnostics.critical_batch_size(result, "full_loss", 0.2)
    report = dataclasses.replace(report, censored=np.array([True, False, False, False]))
    ax = sg.plot.critical_batch_size(report)
    assert_allclose(line(ax, "o"), [report.batch_sizes[1:], report.steps[1:]])
    assert_allclose(line(ax, "^"), [[1], report.steps[:1]])
    sizes, fit = ax.lines[1].get_data()
    assert_allclose(fit, report.predict(sizes))
    assert_allclose(ax.lines[-1].get_xdata(), report.value)
    assert legend(ax)[-1] == "95% interval"


@pytest.mark.parametrize("rate", [0.1, 30.0])
def test_health_has_a_panel_for_each_probe(rate, line, legend):
    problem = sg.Problem(lambda key: {"a": 1.0, "b": 2.0}, lambda p, _: p["a"] ** 2 + p["b"] ** 2)
    probes = [sg.probes.grad_norm(per_leaf=True), sg.probes.grad_histogram]
    run = sg.train(problem, sg.sgd(rate), steps=40, record_every=1, probes=probes)
    report = sg.diagnostics.health(run)
    loss, norms, histogram = sg.plot.health(report)
    assert legend(loss)[1:] == [name.replace("_", " ") for name in report.findings]
    assert legend(norms) == ["grad_norm", "a", "b"]
    assert_allclose(line(norms, "grad_norm.b")[1, :2], run.history["grad_norm.b"][:2])
    assert loss.get_ylim()[1] < 1e6
    assert_allclose(histogram.collections[0].get_array()[:, 0], run.history["grad_histogram"][0])
    with pytest.raises(TypeError, match="ax must be 3 matplotlib Axes"):
        sg.plot.health(report, ax=plt.subplots()[1])
