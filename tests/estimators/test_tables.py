"""The estimators on awkward tables of numbers."""

import pickle
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from fitting_helpers import no_compiles
from scipy import stats
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor, recipe

pytestmark = pytest.mark.slow


def table(num_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (num_rows, 3))
    f = np.sin(2 * X[:, 0]) + X[:, 1] / 2
    return X, f + 0.1 * rng.normal(size=num_rows), f


X, Y, F = table(250)
X_TEST, Y_TEST, F_TEST = table(1000, seed=1)


def regressor(**options):
    return GPRegressor(24, random_state=0, **options)


def small(**options):
    return regressor(method="inducing", **options)


def error(fitted, X=X_TEST):
    return np.sqrt(np.mean((fitted.predict(X) - F_TEST) ** 2))


@pytest.mark.parametrize(
    ("method", "num_rows"),
    [("auto", 250), ("inducing", 3000), ("neighbours", 1100)],
)
def test_units_and_row_order_change_nothing(method, num_rows):
    X, y, _ = table(num_rows)
    clean = regressor(method=method).fit(X, y)
    assert error(clean) < 0.04
    lower, upper = clean.predict_interval(X_TEST, 0.95)
    # The error of a share of 1,000 rows, and of a noise level that was learned from `num_rows`.
    standard_error = np.hypot(np.sqrt(0.95 * 0.05 / 1000), 0.23 / np.sqrt(2 * num_rows))
    assert abs(np.mean((lower < Y_TEST) & (upper > Y_TEST)) - 0.95) < 3 * standard_error

    order = np.argsort(y)
    assert np.array_equal(
        regressor(method=method).fit(X[order], y[order]).predict(X), clean.predict(X)
    )
    units, origin = np.array([1e6, 1e-4, 3.0]), np.array([1.7e9, 0.0, -50.0])
    raw = regressor(method=method).fit(X * units + origin, 1e4 * y + 1e6)
    mean, std = raw.predict(X_TEST * units + origin, return_std=True)
    expected_mean, expected_std = clean.predict(X_TEST, return_std=True)
    # Training magnifies the rounding in the scaled columns, to a small share of the noise.
    np.testing.assert_allclose((mean - 1e6) / 1e4, expected_mean, atol=0.01)
    np.testing.assert_allclose(std / 1e4, expected_std, rtol=0.02)
    found = raw.log_density(X_TEST * units + origin, 1e4 * Y_TEST + 1e6)
    np.testing.assert_allclose(found, stats.norm(mean, std).logpdf(1e4 * Y_TEST + 1e6))


def test_a_long_table_ends_with_the_sites_of_all_its_rows(monkeypatch):
    monkeypatch.setattr(recipe, "_MOST_AVERAGED", 2999)
    X, y, _ = table(3000)
    fitted = small().fit(X, y)
    with jax.enable_x64(True):
        data = gp.Dataset(fitted.x_scaling_.apply(X), fitted.y_scaling_.apply(y))
        best = float(gp.objectives.collapsed_elbo(fitted.model_, data))
        assert gp.objectives.elbo(fitted.model_, data) == pytest.approx(best, abs=1e-6)


def test_one_row_and_a_constant_target():
    for rows in (X[:1], X):
        mean, std = regressor().fit(rows, np.full(len(rows), 7.0)).predict(X_TEST, return_std=True)
        np.testing.assert_allclose(mean, 7.0, atol=1e-3)
        assert np.isfinite(std).all() and (std > 0).all()
    assert np.array_equal(GPClassifier(24).fit(X, ["a"] * 250).predict_proba(X), np.ones((250, 1)))


def test_a_quick_signal_is_not_taken_for_noise():
    x = np.random.default_rng(0).random((250, 1))
    fitted = GPRegressor(64, random_state=0).fit(x, np.sin(30 * np.pi * x[:, 0]) + Y - F)
    assert fitted.score(x, np.sin(30 * np.pi * x[:, 0])) > 0.98


def test_a_constant_column_counts_once_later_rows_vary_it():
    fitted = small().fit(X * [1, 0, 1], Y - X[:, 1] / 2)
    assert error(fitted) > 0.5
    assert error(fitted.partial_fit(X_TEST, Y_TEST)) < 0.15


def test_one_wild_value_spoils_nothing():
    X_wild, y_wild = X.copy(), Y.copy()
    X_wild[0, 0], y_wild[1] = 9999.0, 1e6
    assert error(regressor().fit(X_wild, Y)) < 0.04
    assert error(regressor(likelihood="student_t").fit(X, y_wild)) < 0.04


def test_two_columns_are_found_among_hundreds():
    wide = np.random.default_rng(0).normal(size=(300, 500))
    y = 2 * wide[:, 0] - wide[:, 1] + (Y_TEST - F_TEST)[:300]
    assert GPRegressor(random_state=0).fit(wide[:100], y[:100]).score(wide[100:], y[100:]) > 0.95


def test_a_constant_column_is_ignored():
    fitted = regressor().fit(np.c_[X[:, :2], np.full(250, 0.1)], Y)
    assert error(fitted, np.c_[X_TEST[:, :2], X_TEST[:, 2]]) < 0.04


def test_ten_rows_repeated_give_their_means_and_distinct_inducing_inputs():
    noise = 0.1 * np.random.default_rng(0).normal(size=(100, 10))
    fitted = GPRegressor(method="inducing").fit(np.tile(X[:10], (100, 1)), (F[:10] + noise).ravel())
    np.testing.assert_allclose(fitted.predict(X[:10]), F[:10] + noise.mean(0), atol=2e-3)
    Z = np.asarray(jax.tree.leaves(fitted.model_.inducing_inputs)[0])
    assert len(np.unique(Z, axis=0)) == len(Z)


def test_data_frames_and_string_labels():
    frame = pd.DataFrame({"a": X[:, 0], "b": (100 * X[:, 1]).astype(int), "c": X[:, 2] > 0})
    labels = pd.Series(np.where(F > 0, "<yes>", "no"), dtype="category")
    fitted = GPClassifier(24, random_state=0).fit(frame, labels)
    assert list(fitted.feature_names_in_) == ["a", "b", "c"]
    assert list(fitted.classes_) == ["<yes>", "no"]
    assert fitted.score(frame, labels) > 0.97
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(frame[["b", "a", "c"]])


def test_counts_keep_their_scale():
    counts = np.random.default_rng(0).poisson(1e4 * np.exp(F / 10))
    fitted = regressor(likelihood="poisson", kernel="matern52").fit(X, counts)
    assert np.abs(fitted.predict(X_TEST) / (1e4 * np.exp(F_TEST / 10)) - 1).mean() < 0.01


def test_folds_share_compiled_code():
    cross_val_score(regressor(), X, Y, cv=5)
    with no_compiles():
        search = GridSearchCV(
            make_pipeline(StandardScaler(), regressor()), {"gpregressor__random_state": [1, 2]}
        ).fit(X[:247], Y[:247])
    assert search.best_score_ > 0.97


def test_pickling_keeps_every_digit():
    with jax.enable_x64(True):
        kernel = gp.kernels.RBF([0.1 + 1 / 3, 1.0, 2.0])
    fitted = regressor(kernel=kernel).fit(X, Y)
    copy = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(copy.predict(X_TEST), fitted.predict(X_TEST))
    assert np.array_equal(copy.fit(X, Y).predict(X_TEST), fitted.predict(X_TEST))


def test_partial_fit_learns_from_more_rows_and_follows_a_drift():
    fitted = small().fit(X, Y)
    before, (more, y, _) = error(fitted), table(2000, seed=2)
    for rows in np.split(np.arange(2000), 8):
        fitted.partial_fit(more[rows], y[rows])
    assert error(fitted) < 0.6 * before

    x = np.linspace(0, 12, 750)[:, None]
    drifting = regressor()
    for rows in np.split(x, 3):
        drifting.partial_fit(rows, np.sin(2 * rows[:, 0]) + Y - F)
    assert np.abs(drifting.predict(x) - np.sin(2 * x[:, 0])).mean() < 0.03


def test_mini_batch_training_obeys_a_count_and_a_callback():
    X, y, _ = table(3000)
    assert small(num_iters=251).fit(X, y).n_iter_ == 251
    assert small(callback=lambda fitted: fitted.n_iter_ == 100).fit(X, y).n_iter_ == 100


def test_fits_in_threads_leave_the_warning_filters_alone():
    """The second table is read while the first is, and for longer, unless they take turns."""
    first_is_being_read = threading.Event()

    class SlowTable:
        def __init__(self, seconds):
            self.seconds = seconds

        def __array__(self, dtype=None, copy=None):
            first_is_being_read.set()
            time.sleep(self.seconds)
            return X

    expected, before = regressor().fit(X, Y).predict(X), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(regressor().fit, SlowTable(0.2), Y)
        first_is_being_read.wait()
        fits = pool.submit(regressor().fit, SlowTable(0.4), Y).result(), first.result()
    assert warnings.filters == before
    assert all(np.array_equal(fitted.predict(X), expected) for fitted in fits)


def test_ctrl_c_keeps_the_model_and_still_stops_the_caller():
    def interrupt(fitted):
        if fitted.n_iter_ == 10:
            raise KeyboardInterrupt

    estimator = regressor(callback=interrupt)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, Y)
    assert estimator.n_iter_ == 10 and error(estimator) < 0.1


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (GPRegressor(0), Y, "num_inducing"),
        (GPRegressor(method="dense"), Y, "method must be one of"),
        (GPRegressor(8, method="exact"), Y, "leave num_inducing out"),
        (GPRegressor(periods={"t": 7}), Y, "periods names 't'"),
        (GPRegressor(periods={0: -7}), Y, "must be positive"),
        (GPClassifier(class_weight={"b": 2.0}), Y > 0, "class_weight names"),
        (GPRegressor(kernel="cubic"), Y, "kernel must be one of 'rbf'"),
        (GPRegressor(likelihood="poisson"), Y, "whole numbers"),
        (GPClassifier(likelihood="probit"), np.arange(250) % 3, "found 2"),
        (GPClassifier(likelihood="ordinal"), ["low", "high"] * 125, "alphabetically"),
    ],
)
def test_bad_arguments_are_named(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
