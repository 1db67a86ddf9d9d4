import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from fitting_helpers import BATCH, NUM_ROWS, arrays, assert_same, model, natgrads, no_compiles

import dualgp as gp
from dualgp.training import StreamWarning, TrainingInterrupted
from dualgp.training.sources import streams
from dualgp.training.sources.devices import Devices
from dualgp.training.sources.shuffling import seed_of

pytestmark = pytest.mark.filterwarnings("error::dualgp.training.StreamWarning")


def pieces(X, y, cuts=(1, 40, 40, 47, 101)):
    return list(zip(np.split(X, cuts), np.split(y, cuts), strict=True))


def stream(items, n_total, batch_size=BATCH):
    options = {"n_total": n_total, "batch_size": batch_size, "num_iters": None}
    return streams.Stream(items, model(), seed=seed_of(None), devices=Devices(), **options)


def drain(source):
    """Each batch's `y`, and what each row counts for."""
    start = 0
    while (found := source.window(start, 1000))[0] is not None:
        batches, count = found[0].stacked.on_host(), found[1]
        weights = batches.weights * batches.n_total / batches.weights.shape[1]
        yield from zip(batches.y[:count, :, 0], weights[:count], strict=True)
        start += count


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_BATCHES", 20)


def test_a_stream_that_fits_the_buffer_equals_the_fit_in_memory():
    X, y = arrays()
    order = np.argsort(X[:, 0])
    X, y, key = X[order], y[order], jax.random.key(4)
    expected = natgrads(train_data=gp.Dataset(X, y), num_iters=55, key=key)
    found = natgrads(train_data=pieces(X, y), n_total=NUM_ROWS, num_iters=55, key=key)
    assert_same(found, expected, 1e-9)
    datasets = [gp.Dataset(*piece, n_total=NUM_ROWS) for piece in pieces(X, y, (3, 20, 77))]
    with no_compiles():
        assert_same(natgrads(train_data=itertools.cycle(datasets), num_iters=55, key=key), found)
        assert_same(natgrads(train_data=iter(5 * datasets), num_iters=None, key=key), found)


@pytest.mark.parametrize("num_rows", [600, 601, 609, 610, 611, 777])
def test_every_row_is_used_and_no_batch_is_short(num_rows, small_blocks):
    y = np.random.default_rng(0).permutation(num_rows)
    batches = list(drain(stream(pieces(y, y, (7, 300, 301, 590)), num_rows)))
    values, weights = map(np.array, zip(*batches, strict=True))
    np.testing.assert_array_equal(np.unique(values), np.arange(num_rows))
    assert values.size < num_rows + BATCH
    np.testing.assert_allclose(weights, num_rows / BATCH, rtol=1e-14)


def test_weights_and_offsets_come_through():
    X, y = arrays()
    weights, offset = np.r_[np.ones(50), np.linspace(1, 3, 53)], np.cos(X)
    items = [
        gp.Dataset(X[:50], y[:50], offset=offset[:50]),
        gp.Dataset(X[50:], y[50:], offset=offset[50:], weights=weights[50:]),
    ]
    rows = stream(items, NUM_ROWS, batch_size=NUM_ROWS).window(0, 1)[0].stacked.on_host()
    found = np.c_[rows.y[0], rows.weights[0], rows.offset[0]]
    assert sorted(found.tolist()) == sorted(np.c_[y, weights, offset].tolist())


def test_memory_does_not_grow_with_the_stream(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK_BYTES", 2**18)
    monkeypatch.setattr("dualgp.training.sources.batches._WINDOW_BYTES", 2**18)
    source = stream((arrays(seed, 10_000) for seed in range(100)), 10**6, 1000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in drain(source)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 4e6  # The stream is 16 MB.
    finally:
        tracemalloc.stop()


def test_a_sorted_stream_too_long_to_shuffle_is_reported(small_blocks):
    X, y = arrays(num_rows=2000)
    order = np.argsort(X[:, 0])
    with pytest.warns(StreamWarning, match=r"column 0 of X drifts.*dualgp\.update") as caught:
        assert len(list(drain(stream(pieces(X[order], y[order]), 2000)))) == 200
    assert len(caught) == 1


def test_a_stream_that_ends_early_is_reported():
    with pytest.warns(StreamWarning, match="ended after only 11 iterations"):
        _, history = natgrads(train_data=iter(pieces(*arrays())), n_total=NUM_ROWS)
    assert len(history) == 11


def test_ctrl_c_in_the_iterator_loses_nothing(tmp_path, small_blocks):
    def generate(interrupt_at=None):
        for seed in range(10):
            if seed == interrupt_at:
                raise KeyboardInterrupt
            yield arrays(seed)

    options = {"n_total": 10 * NUM_ROWS, "num_iters": None}
    expected = natgrads(train_data=generate(), **options)
    options["checkpoint"] = tmp_path / "run.npz"
    with pytest.raises(TrainingInterrupted, match="iteration 40") as caught:
        natgrads(train_data=generate(5), **options)
    assert_same(caught.value.history, np.asarray(expected[1])[:40])
    assert_same(natgrads(train_data=generate(), **options), expected)


def test_bad_streams_are_refused():
    X, y = good = arrays()
    cases = [
        ([good], None, "needs the total number of rows"),
        ([good], 50, "n_total must be at least 103"),
        ([], 500, "yielded no rows"),
        (good, 500, "item 0 is a ndarray"),
        ([good, (X, np.nan * y)], 500, "batch 1 of train_data: y must be finite"),
        ([good, (np.c_[X, X], y)], 500, "batch 1 of train_data: .*2 columns"),
        ([good, gp.Dataset(X, y, n_total=600)], 500, "n_total=600, but the stream has 500"),
        ([good, gp.Dataset(X, y, offset=y)], 500, "others have none"),
    ]
    for items, n_total, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            natgrads(train_data=items, n_total=n_total)
    with pytest.raises(TypeError, match=r"train_data must be a dualgp\.Dataset"):
        gp.fit_lbfgs(model=model(), train_data=[good])
