import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

from dualgp import Dataset
from dualgp._data import tables
from dualgp._data.row_sums import Rows, sum_rows

X, Y = np.arange(10.0).reshape(5, 2), np.array([0.0, 1, 1, 0, 1])


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (X.tolist(), Y.tolist()),
        (X.astype(int), Y.astype(bool)),
        (X.astype(np.float32), Y[:, None]),
        (np.asfortranarray(X), Y.astype(np.uint8)),
        (pd.DataFrame(X), pd.Series(Y)),
    ],
)
def test_ordinary_input_is_read_as_float64_columns(inputs, targets):
    data = Dataset(inputs, targets)
    np.testing.assert_array_equal(data.X, X, strict=True)
    np.testing.assert_array_equal(data.y, Y[:, None], strict=True)
    assert (data.n, data.n_total, data.is_batch, data.on_disk) == (5, 5, False, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.where(X == 5, np.nan, X)}, r"X must be finite, but found nan in row 2, column 1"),
        ({"y": np.where(Y == 1, np.nan, Y)}, "y must be finite"),
        ({"y": np.c_[Y, Y + np.inf]}, "y must be finite, or NaN"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"y": Y[:4]}, "X has 5 rows but y has 4"),
        ({"y": None}, "both X and y"),
        ({"y": list("abcde")}, "y must be a rectangular array of real numbers"),
        ({"X": X[None]}, r"X must have shape \(rows, columns\)"),
        ({"weights": -Y}, "weights must be non-negative"),
        ({"weights": 0 * Y}, "weights are all zero"),
        ({"weights": X}, "weights must be one number per row"),
        ({"offset": Y + np.inf}, "offset must be finite"),
        ({"n_total": 4}, "n_total must be at least 5"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(**{"X": X, "y": Y} | changes)


def test_later_changes_to_the_arrays_do_not_reach_it():
    inputs = X.copy()
    data = Dataset(inputs, Y)
    inputs[:] = np.nan
    np.testing.assert_array_equal(data.X, X)


@pytest.mark.parametrize("chunk", [2, 3, 8])
def test_padding_and_chunks_leave_the_sum_alone(chunk):
    weights = np.arange(5.0)
    data = Dataset(X, Y, weights=weights, n_total=20).padded(8)
    visit = lambda rows: (rows.weight @ rows.X, rows.y)  # noqa: E731
    total, per_row = jax.jit(lambda data: sum_rows(visit, Rows.of(data), chunk))(data)
    np.testing.assert_allclose(total, 4 * weights @ X, rtol=1e-14)
    np.testing.assert_array_equal(per_row, data.y)


def test_a_memory_map_is_checked_without_being_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 2**16)
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", np.float32, (200_000, 5))
    tracemalloc.start()
    try:
        data = Dataset(table[:, :4], table[:, 4])
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 10
    finally:
        tracemalloc.stop()
    assert data.on_disk
    assert np.may_share_memory(data.X, table)
    assert np.may_share_memory(data.y, table)
    table[2**17 + 3, 2] = np.inf
    with pytest.raises(ValueError, match=r"X must be finite.* row 131075, column 2"):
        Dataset(table[:, :4], table[:, 4])


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="Dataset has no field 'weight'"):
        Dataset(X, Y).replace(weight=Y)


def test_a_memory_map_holds_what_the_array_would(tmp_path):
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    mapped = Dataset(np.load(tmp_path / "X.npy", mmap_mode="r"), Y.astype(bool), weights=Y + 1)
    jax.tree.map(np.testing.assert_array_equal, mapped, Dataset(X, Y, weights=Y + 1))
