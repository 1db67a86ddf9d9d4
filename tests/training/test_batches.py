import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitting_helpers import NUM_ROWS, Whitened, arrays, assert_same, model, natgrads
from scipy import stats

import dualgp as gp
from dualgp._data.row_sums import Rows
from dualgp.training.sources.batches import shuffled
from dualgp.training.sources.shuffling import batches_per_epoch, seed_of, shuffled_rows

SEED = np.asarray(5, np.uint64)


def test_every_epoch_visits_every_row_and_no_batch_repeats_one():
    rng = np.random.default_rng(0)
    for num_rows in [*range(1, 70), *rng.integers(70, 50_000, 30).tolist()]:
        size = int(rng.integers(1, num_rows + 1))
        per_epoch = batches_per_epoch(num_rows, size)
        iterations = int(rng.integers(1000)) * per_epoch + np.arange(per_epoch)
        index = shuffled_rows(np, SEED, iterations, num_rows, size)
        np.testing.assert_array_equal(np.unique(index), np.arange(num_rows))
        assert np.diff(np.sort(index, axis=1), axis=1).all()
        assert np.bincount(index.astype(int).ravel()).max() <= 2


@pytest.mark.parametrize(
    ("num_rows", "size"), [(100, 10), (1600, 200), (10**6, 1000), (10**10, 64)]
)
def test_batches_of_sorted_rows_are_like_random_samples(num_rows, size):
    index = shuffled_rows(np, SEED, np.arange(4000), num_rows, size)
    standard_error = np.sqrt((1 - size / num_rows) / (12 * size))
    scores = (np.mean((index + 0.5) / num_rows, 1) - 0.5) / standard_error
    assert stats.kstest(scores, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(scores[1:], scores[:-1])[0, 1] + size / num_rows) < 0.07


def test_the_host_and_compiled_code_draw_the_same_rows():
    iterations = np.array([0, 1, 977, 2**40])
    for num_rows in (103, 2**33 + 7):
        draw = jax.jit(jax.vmap(lambda i, n=num_rows: shuffled_rows(jnp, SEED, i, n, 10)))
        assert_same(draw(iterations), shuffled_rows(np, SEED, iterations, num_rows, 10))


def test_weighted_batch_sums_equal_the_full_sum():
    X, y = arrays(num_rows=110)
    weights = np.linspace(0, 2, 110)
    batches = shuffled(gp.Dataset(X, y, weights=weights, n_total=500), SEED, 10).batches
    rows = jax.jit(jax.vmap(lambda i: Rows.of(batches.at(i)).weight @ batches.at(i).y))
    assert np.mean(rows(np.arange(11))) == pytest.approx(weights @ y * 500 / 110, rel=1e-12)


def test_old_and_new_keys_agree():
    assert seed_of(jax.random.key(3)) == seed_of(jax.random.PRNGKey(3)) != seed_of(None)


def test_a_batch_larger_than_the_data_is_the_data():
    expected = natgrads(batch_size=None)
    for size in (NUM_ROWS, 1000, -1):
        assert_same(natgrads(batch_size=size), expected)


def on_disk(folder, *columns):
    for number, column in enumerate(columns):
        np.save(folder / f"{number}.npy", column)
    return gp.Dataset(*(np.load(folder / f"{n}.npy", mmap_mode="r") for n in range(len(columns))))


def test_training_from_disk_equals_training_in_memory(tmp_path):
    X, y = arrays()
    X = X.astype(np.float32)
    disk, memory = on_disk(tmp_path, X, y), gp.Dataset(X, y)
    options = {"key": jax.random.key(2), "num_iters": 300}  # More than one window.
    expected = natgrads(train_data=memory, **options)
    options["checkpoint"] = tmp_path / "run.npz"
    natgrads(train_data=disk, **options | {"num_iters": 13})
    assert_same(natgrads(train_data=disk, **options), expected, 1e-9)


def test_everything_else_reads_from_disk(tmp_path):
    disk, memory = on_disk(tmp_path, *arrays()), gp.Dataset(*arrays())
    calls = [
        lambda data: gp.objectives.elbo(model(), data),
        lambda data: gp.fit_lbfgs(model=model(), train_data=data, num_iters=5, verbose=False),
        lambda data: gp.fit_ep(model=model(), train_data=data, num_iters=5, verbose=False),
        lambda data: gp.fit(
            model=model(Whitened), train_data=data, num_iters=5, batch_size=10, verbose=False
        ),
    ]
    for call in calls:
        assert_same(call(disk), call(memory), 1e-9)


@pytest.mark.parametrize(("num_rows", "size"), [(2000, -1), (100_001, 1024)])
def test_the_default_batch_does_not_depend_on_where_the_rows_are(tmp_path, num_rows, size):
    X, y = arrays(num_rows=num_rows)
    expected = natgrads(train_data=gp.Dataset(X, y), batch_size=size)
    for data in (on_disk(tmp_path, X, y), gp.Dataset(X, y)):
        assert_same(natgrads(train_data=data, batch_size=None), expected, 1e-9)
