import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxsgd as sg
from jaxsgd.training.sampling import Sampler

LEVEL = 1e-4


def orders(rows, epochs, seeds, mode="reshuffle"):
    sampler = Sampler(rows, rows, mode)
    one = lambda seed: sampler.batches(seed, sampler.cursor(0), epochs)  # noqa: E731
    return np.asarray(jax.jit(jax.vmap(one))(np.arange(seeds, dtype=np.uint32)))


def counts(codes, size):
    return np.bincount(codes.ravel(), minlength=size)


def ranks(permutations):
    size = permutations.shape[-1]
    weights = size ** np.arange(size)
    known = np.sort(np.array(list(itertools.permutations(range(size)))) @ weights)
    return np.searchsorted(known, permutations @ weights), len(known)


@pytest.mark.parametrize("rows", [1, 2, 13, 64, 1000, 65537])
def test_each_epoch_has_every_row_once(rows):
    assert (np.sort(orders(rows, 2, 2)) == np.arange(rows)).all()


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6])
@pytest.mark.parametrize(("epochs", "seeds"), [(100_000, 1), (1, 100_000)])
def test_all_orders_are_equally_likely(rows, epochs, seeds):
    assert stats.chisquare(counts(*ranks(orders(rows, epochs, seeds)))).pvalue > LEVEL


def test_neighbouring_epochs_and_seeds_are_independent():
    codes, size = ranks(orders(4, 400, 400))
    for first, second in [
        (codes[:, 0::2], codes[:, 1::2]),
        (codes[0::2], codes[1::2]),
        (codes[0::2, 1:], codes[1::2, :-1]),
    ]:
        assert stats.chisquare(counts(first * size + second, size**2)).pvalue > LEVEL


def test_neighbours_in_a_large_table_are_unrelated():
    rows = orders(1000, 300, 1)[0]
    gaps = (rows[:, 1::2] - rows[:, 0::2]) % 1000
    assert stats.chisquare(counts(gaps, 1000)[1:]).pvalue > LEVEL


def test_draws_with_replacement_are_independent_and_uniform():
    draws = orders(7, 20_000, 2, "replacement").ravel()
    assert stats.chisquare(counts(draws[0::2] * 7 + draws[1::2], 49)).pvalue > LEVEL


@pytest.mark.parametrize("mode", ["reshuffle", "replacement", "fixed"])
def test_rows_depend_on_the_position_and_not_on_the_batch_size(mode):
    whole = np.ravel(Sampler(10, 1, mode).batches(5, (0, 0), 42))
    sampler = Sampler(10, 7, mode)
    np.testing.assert_array_equal(np.ravel(sampler.batches(5, sampler.cursor(2), 4)), whole[14:])


def test_positions_may_pass_32_bits():
    sampler, step = Sampler(1000, 333, "fixed"), 2**31 - 10
    expected = [(step * 333 + i) % 1000 for i in range(666)]
    assert np.ravel(sampler.batches(0, sampler.cursor(step), 2)).tolist() == expected


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "0", [1, 2], None])
def test_bad_seeds_are_refused(bowl, seed):
    with pytest.raises(ValueError, match="seed must be one integer"):
        sg.train(bowl, sg.sgd(0.1), steps=1, seed=seed)
