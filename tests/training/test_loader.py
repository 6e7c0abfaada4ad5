import dataclasses

import jax
import numpy as np
import pytest

import jaxsgd as sg


class Batches:
    def __init__(self, data, size):
        self.data, self.starts = jax.device_get(data), range(0, len(data[0]), size)

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        return ([leaf[i : i + self.starts.step] for leaf in self.data] for i in self.starts)


def test_a_loader_gives_the_result_of_the_same_rows(logistic):
    streamed = dataclasses.replace(logistic, data=Batches(logistic.data, 1))
    run = sg.train(streamed, sg.adam(0.1), epochs=3)
    expected = sg.train(logistic, sg.adam(0.1), epochs=3, batch_size=1, sampling="fixed")
    for name, values in expected.history.items():
        np.testing.assert_allclose(run.history[name], values, rtol=1e-5)


def test_a_short_last_batch_is_a_step_too(logistic):
    batches = Batches(logistic.data, 8)
    run = sg.train(dataclasses.replace(logistic, data=batches), sg.sgd(0.1), epochs=2)
    params = logistic.init(jax.random.key(0))
    for batch in [*batches, *batches]:
        params = jax.tree.map(
            lambda p, g: p - 0.1 * g, params, jax.grad(logistic.loss)(params, batch)
        )
    np.testing.assert_allclose(run.params["w"], params["w"], rtol=1e-5)


def test_a_run_takes_no_more_batches_than_it_needs_and_can_go_on():
    numbers = (np.full(1, float(i)) for i in range(100))
    problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), numbers)
    run = sg.train(problem, sg.sgd(1.0), steps=40)
    assert sg.resume(problem, sg.sgd(1.0), run, steps=5).params == sum(range(45))


@pytest.mark.parametrize("count", [7, 32, 40])
def test_a_loader_that_runs_out_loses_nothing(count):
    problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), iter([np.ones(2)] * count))
    with pytest.raises(sg.OutOfData, match=f"after {count} steps") as caught:
        sg.train(problem, sg.sgd(1.0), steps=100, record_every=5)
    assert caught.value.run.params == caught.value.run.history["step"][-1] == count


def test_a_short_batch_counts_by_its_rows():
    batches = Batches([np.r_[[1.0] * 9, 11]], 9)
    problem = sg.Problem(lambda key: 0.0, lambda p, batch: 0 * p + batch[0].mean(), batches)
    assert sg.train(problem, sg.sgd(0.1), epochs=2).history["train_loss"].tolist() == [1, 2, 2]


@pytest.mark.parametrize("hand_over", [jax.device_put, lambda x: x])
def test_a_loader_may_refill_one_buffer(hand_over):
    def batches():
        memory = np.zeros(1040, np.float32)
        buffer = memory[-memory.ctypes.data % 64 // 4 :][:1024]  # JAX shares aligned memory.
        for value in range(6):
            buffer[:] = value
            yield hand_over(buffer)

    problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), batches())
    assert sg.train(problem, sg.sgd(1.0), steps=6).params == 15


class Powers:
    def __iter__(self):
        return (np.full(1, 10.0**power) for power in range(5))


class SizedPowers(Powers):
    def __len__(self):
        return 5


@pytest.mark.parametrize("loader", [Powers(), SizedPowers()])
@pytest.mark.parametrize(("first", "total"), [(2, 11111), (5, 11222), (13, 33334)])
def test_a_loader_that_can_be_read_again_goes_on_where_it_was(loader, first, total):
    problem = sg.Problem(lambda key: 0.0, lambda p, x: -p * x.mean(), loader)
    run = sg.train(problem, sg.sgd(1.0), steps=first)
    assert sg.resume(problem, sg.sgd(1.0), run, steps=3).params == total
