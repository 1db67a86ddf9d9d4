"""Frames are read as numbers or refused, and their columns are known by name."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sine_problem import FAMILIES, build

import dualgp as gp

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
DAY = datetime.datetime(2024, 1, 1)
X = np.random.default_rng(0).uniform(-2, 2, (32, 2))
Y = np.sin(X[:, 0])
TRAIN = pd.DataFrame(X, columns=["a", "b"])
SWAPPED, RENAMED = TRAIN[["b", "a"]], TRAIN.rename(columns={"b": "c"})


@pytest.fixture(scope="module")
def q():
    return gp.update(build(Z=X[:6]), gp.Dataset(TRAIN, Y))


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("value", [DAY, DAY.date(), DAY.time(), DAY - DAY, "02134", b"7"])
def test_a_column_that_is_not_numbers_is_named(frame, value):
    with pytest.raises(TypeError, match=r"X must be.*'odd'"):
        gp.Dataset(frame({"fine": [0.5, 1.5], "odd": [value, value]}), [0, 1])


@pytest.mark.parametrize(
    "values",
    [
        pd.DataFrame({"odd": pd.Categorical([3, 5])}),
        pl.DataFrame({"odd": pl.Series(["3", "5"], dtype=pl.Categorical)}),
        pa.table({"odd": pa.array([3, 5]).dictionary_encode()}),
        pd.Series([3, 5], dtype="category"),
        pl.Series([DAY, DAY]),
        np.array([1.0, "02134"], object),
        np.array([1.0, np.datetime64(DAY)], object),
        [None, "02134"],
    ],
)
def test_categories_and_hidden_text_are_refused(values):
    with pytest.raises(TypeError, match="Encode text"):
        gp.Dataset(values, [0, 1])


@pytest.mark.parametrize(
    "y",
    [
        *(frame({"n": [2, None], "b": [None, True]}) for frame in FRAMES),
        pd.DataFrame({"n": [2, None], "b": [None, True]}).convert_dtypes(),
        pd.DataFrame({"n": [2, pd.NA], "b": [pd.NA, True]}),
        [[2, pd.NA], [None, True]],
    ],
)
def test_a_null_is_a_missing_output(y):
    np.testing.assert_array_equal(gp.Dataset([0, 1], y).y, [[2, np.nan], [np.nan, 1]])


@pytest.mark.parametrize(
    "call",
    [
        lambda q, X: q.marginals(X),
        lambda q, X: q.condition().marginals(X),
        lambda q, X: q.predict_y(X).mean,
        lambda q, X: q(X).covariance(),
        lambda q, X: q.sample_functions(jax.random.key(0), 2, num_features=8)(X),
        lambda q, X: gp.update(q, gp.Dataset(TRAIN, Y), inducing_inputs=X[:6]).inducing_inputs.raw,
    ],
)
def test_inputs_are_matched_by_name(q, call):
    for frame in (SWAPPED, pl.DataFrame(SWAPPED)):
        np.testing.assert_array_equal(call(q, frame), call(q, X))
    with pytest.raises(ValueError, match=r"\['a', 'c'\], but the model's inputs are \['a', 'b'\]"):
        call(q, RENAMED)


@pytest.mark.parametrize(
    "call",
    [
        gp.update,
        gp.objectives.elbo,
        lambda q, data: gp.fit_lbfgs(model=q, train_data=data),
        lambda q, data: gp.fit_natgrads(model=q, train_data=data),
        lambda q, data: gp.training.NaturalGradientStep(q, data),
        lambda q, data: gp.update(build(Z=TRAIN[:6]), data),
    ],
)
def test_data_in_another_order_is_refused(q, call):
    with pytest.raises(ValueError, match=r"has the columns \['b', 'a'\]"):
        call(q, gp.Dataset(SWAPPED, Y))


def test_names_do_not_change_a_model_that_is_being_scanned_over():
    data = gp.Dataset(TRAIN, Y)
    scanned, _ = jax.lax.scan(lambda q, _: (gp.update(q, data), None), build(Z=X[:6]), length=2)
    once = gp.update(build(Z=X[:6]), gp.Dataset(X, Y, weights=np.full(32, 2)))
    np.testing.assert_allclose(scanned.marginals(X), once.marginals(X), atol=1e-10)


def test_names_are_saved(q, tmp_path):
    gp.save(tmp_path / "q", q)
    assert gp.load(tmp_path / "q").input_names == ("a", "b")
    assert build(family=FAMILIES.VariationalGaussian, Z=X[:6]).input_names is None


def test_training_takes_the_names_and_holds_later_data_to_them():
    start, data, swapped = build(Z=X[:6]), gp.Dataset(TRAIN, Y), gp.Dataset(SWAPPED, Y)
    options = {"model": start, "num_iters": 0, "verbose": False}
    assert gp.fit_natgrads(train_data=data, **options)[0].input_names == ("a", "b")
    stream = {"n_total": 64, **options}
    assert gp.fit_natgrads(train_data=[data, (X, Y)], **stream)[0].input_names == ("a", "b")
    step = gp.training.NaturalGradientStep(start, data)
    for call in (
        lambda: gp.fit_natgrads(train_data=[data, swapped], **stream),
        lambda: gp.fit_lbfgs(model=start, train_data=data, validation_data=swapped),
        lambda: step(step.init(), swapped),
    ):
        with pytest.raises(ValueError, match=r"has the columns \['b', 'a'\]"):
            call()
