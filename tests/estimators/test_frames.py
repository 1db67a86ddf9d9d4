"""Frames as users hold them: text, categories, dates and gaps."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor

EFFECTS = {"north": 1.0, "02134": -1.0, "<b>$x$": 0.0, None: 2.0}


def shop(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": np.where(rng.random(count) < 0.1, np.nan, rng.uniform(0, 600, count)),
            "region": rng.choice(np.array(list(EFFECTS), object), count),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(100, size=count), "D"),
            "open": rng.random(count) < 0.5,
        }
    )
    f = (
        np.sin(frame["size"] / 100).fillna(-2.0)
        + 0.5 * frame["open"]
        + (frame["day"].dt.day_of_week > 4)
    )
    f = f.to_numpy() + [EFFECTS[None if pd.isna(name) else name] for name in frame["region"]]
    return frame, f + 0.1 * rng.normal(size=count), f


(FRAME, Y, _), (TEST, _, F_TEST) = shop(250, 0), shop(200, 1)


@pytest.fixture(scope="module")
def model():
    return GPRegressor(random_state=0).fit(FRAME, Y)


def test_a_mixed_frame_is_learned_as_it_is(model):
    assert np.sqrt(np.mean((model.predict(TEST) - F_TEST) ** 2)) < 0.1  # The noise.
    names = "size", "day", "open", "day (cos of week)", "day (sin of week)"
    assert model.encoding_.names == [*names, "size (missing)", "region"]
    assert model.encoding_.columns[1].levels == ("02134", "<b>$x$", "north", None)
    text = str(gp.summary(model))
    assert "exact" in text and "lengthscale, day (cos of week)" in text


SPELLINGS = {
    "polars": pl.from_pandas,
    "polars dates": lambda f: pl.from_pandas(f).cast({"day": pl.Date, "region": pl.Categorical}),
    "arrow": lambda f: pa.Table.from_pandas(f, preserve_index=False),
    "seconds": lambda f: f.astype({"day": "M8[s]"}),
    "nanoseconds": lambda f: f.astype({"day": "M8[ns]"}),
    "nullable": lambda f: f.astype({"size": "Float64", "open": "boolean", "region": "string"}),
    "categories": lambda f: f.astype(
        {"region": pd.CategoricalDtype(["z", "north", "<b>$x$", "02134"])}
    ),
    "objects": lambda f: f.assign(day=f["day"].dt.date).astype(object),
}


@pytest.mark.parametrize("spelled", SPELLINGS.values(), ids=SPELLINGS)
def test_how_a_frame_is_held_changes_nothing(model, spelled):
    expected = model.predict(TEST)
    assert np.array_equal(model.predict(spelled(TEST)), expected)
    again = GPRegressor(random_state=0).fit(spelled(FRAME[::-1]), Y[::-1])
    assert np.array_equal(again.predict(spelled(TEST)), expected)


def test_arrays_of_objects_and_sparse_matrices(model):
    again = GPRegressor(random_state=0).fit(FRAME.to_numpy(), Y)
    assert np.array_equal(again.predict(TEST.to_numpy().tolist()), model.predict(TEST))
    X = np.maximum(np.random.default_rng(0).normal(size=(250, 3)), 0)
    dense, thin = (GPRegressor().fit(kind(X), X[:, 0] + Y) for kind in (np.array, sparse.csr_array))
    assert np.array_equal(thin.predict(sparse.coo_array(X)), dense.predict(X))
    with pytest.raises(ValueError, match="made dense"):
        GPRegressor().fit(sparse.csr_array((10**5, 10**5)), np.zeros(10**5))


def test_a_new_level_gets_what_the_others_share(model):
    rows = pd.concat([TEST[:1]] * 5).assign(region=[*EFFECTS, "south"])
    mean, stddev = model.predict(rows, return_std=True)
    assert mean[:4].min() < mean[4] < mean[:4].max() and stddev[4] > 3 * stddev[:4].max()
    alone = model.predict(rows[3:4].assign(region=np.nan))  # With no text to show its type.
    assert alone == pytest.approx(mean[3])


def test_a_day_follows_the_clocks_of_its_own_zone():
    times = pd.date_range("2024-03-24", periods=250, freq="77min", tz="Europe/London")
    y = np.cos(2 * np.pi * (times.hour + times.minute / 60) / 24).to_numpy()
    model = GPRegressor().fit(pd.DataFrame({"t": times}), y + 0.02 * np.cos(np.arange(250.0) ** 2))
    later = pd.DataFrame({"t": pd.to_datetime(["2024-04-09 06:00", "2024-04-09 12:00"])})
    local = later.assign(t=later["t"].dt.tz_localize("Europe/London"))
    np.testing.assert_allclose(model.predict(local), [0, -1], atol=0.05)
    abroad = local.assign(t=local["t"].dt.tz_convert("Asia/Tokyo"))
    for same in (abroad, pl.from_pandas(abroad)):
        assert np.array_equal(model.predict(same), model.predict(local))
    with pytest.raises(ValueError, match="Column 't' of X holds dates, but it held zoned dates"):
        model.predict(later)


def test_a_given_period_is_carried_forward():
    t = np.arange(300.0)
    y = (t % 9 < 2) + 0.1 * np.random.default_rng(0).normal(size=300)
    model = GPRegressor(periods={"t": 9}).fit(pd.DataFrame({"t": t[:250]}), y[:250])
    np.testing.assert_allclose(
        model.predict(pd.DataFrame({"t": t[250:]})), t[250:] % 9 < 2, atol=0.1
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_thousands_of_levels_are_one_input_and_are_shrunk_as_a_mixed_model_would():
    rng = np.random.default_rng(0)
    level, x = rng.integers(2000, size=9000), rng.uniform(-3, 3, 9000)
    effect = rng.normal(size=2000)[level]
    frame = pd.DataFrame({"id": [f"u{i}" for i in level], "x": x})
    rest = (effect + 0.5 * rng.normal(size=9000))[:8000]
    model = GPRegressor(random_state=0).fit(frame[:8000], rest + np.sin(2 * x[:8000]))
    # The best linear predictor, had it been told the smooth part and both variances.
    best = np.bincount(level[:8000], rest, 2000) / (np.bincount(level[:8000], None, 2000) + 0.25)
    found = model.predict(frame[8000:]) - np.sin(2 * x[8000:])
    assert model.model_.num_columns == 2
    assert np.std(found - effect[8000:]) < 1.1 * np.std(best[level[8000:]] - effect[8000:])


@pytest.mark.parametrize("method", ["inducing", pytest.param("neighbours", marks=pytest.mark.slow)])
def test_inducing_inputs_stay_on_the_levels(method):
    model = GPClassifier(16, method=method, random_state=0).fit(FRAME[["size", "region"]], Y > 1)
    Z = gp.summary(model.model_).rows["inducing_inputs"].value
    np.testing.assert_allclose(Z[:, -1], np.round(Z[:, -1]), atol=1e-9)
    assert model.score(TEST[["size", "region"]], F_TEST > 1) > 0.8


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, np.inf, 2.0], "'odd' of X is infinity in row 1"),
        ([1.0, "?", 2.0], r"'odd' of X mixes numbers \(2.0\) and text \('\?'\)"),
        ([[1], [2], [3]], "'odd' of X cannot be read"),
        (list(np.ones((3, 2))), "'odd' of X cannot be read"),
        ([1j, 2j, 3j], "'odd' of X cannot be read"),
        ([datetime.date(2024, 1, 1), 3, 4], "'odd' of X mixes dates"),
    ],
)
def test_an_error_names_its_column(column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GPRegressor().fit(pd.DataFrame({"x": [1, 2, 3], "odd": column}), [1, 2, 3])


def test_a_column_that_changes_its_kind_is_refused(model):
    with pytest.raises(ValueError, match="'region' of X holds numbers, but it held text"):
        model.predict(TEST.assign(region=2134))
    with pytest.raises(ValueError, match="'day' of X holds text, but it held dates"):
        model.predict(TEST.astype({"day": str}))
    ids = pd.DataFrame({"id": 2**60 + np.arange(250) % 3})
    with pytest.raises(ValueError, match="'id' of X holds numbers, but it held categories"):
        GPRegressor().fit(ids.astype("category"), Y).predict(ids)


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_columns_in_another_order_are_refused_whatever_their_names(model):
    batch = pa.RecordBatch.from_pandas(TEST[["open", "region", "day", "size"]])
    with pytest.raises(ValueError, match=r"columns|feature names"):
        model.predict(batch)
    numbered = FRAME.set_axis(range(4), axis=1)
    with pytest.raises(ValueError, match=r"X has the columns \[3, 1, 2, 0\]"):
        GPRegressor().fit(numbered, Y).predict(numbered[[3, 1, 2, 0]])


def test_a_column_that_training_never_saw_filled_is_ignored():
    frame = pd.DataFrame({"x": np.arange(250.0), "note": pd.Series([None] * 250, dtype="str")})
    model = GPRegressor().fit(frame, Y)
    assert np.array_equal(model.predict(frame.assign(note="new")), model.predict(frame))


def test_more_levels_than_inducing_inputs_are_kept_or_named():
    frame = pd.DataFrame({"id": pd.Categorical(np.arange(250) % 20)})
    assert GPRegressor(8).partial_fit(frame, Y).method_ == "exact"
    with pytest.warns(gp.training.TooFewInducingWarning, match="Column 'id' has more levels"):
        GPRegressor(8, method="inducing", num_iters=1).fit(frame, Y)


def test_a_missing_label_names_its_row():
    with pytest.raises(ValueError, match="y is missing in row 1"):
        GPClassifier().fit([[0], [1], [2]], pd.Series(["a", None, "b"], dtype="string"))
