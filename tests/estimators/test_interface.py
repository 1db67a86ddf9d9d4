"""Weights, offsets, joint predictions, nested arguments and files."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from data import write_estimators
from sklearn.base import clone

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor

RNG = np.random.default_rng(0)
X, T = RNG.normal(size=(120, 2)), RNG.normal(size=(1000, 2))
NOISE, WEIGHTS = RNG.normal(size=120), RNG.uniform(0.5, 2.0, 120)


def truth(X):
    return np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1]


Y = truth(X) + 0.2 * NOISE


def same(first, second):
    """Training magnifies rounding, to a small share of the noise."""
    for a, b in zip(*(m.predict(T, return_std=True) for m in (first, second)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3)


def test_the_scale_of_relative_weights_changes_nothing():
    same(GPRegressor().fit(X, Y, np.full(120, 1 / 120)), plain := GPRegressor().fit(X, Y))
    same(*(GPRegressor().fit(X, Y, scale * WEIGHTS) for scale in (1e-6, 1e6)))
    assert plain.score(T, truth(T)) > 0.94
    first, second = (GPClassifier().fit(X, Y > 0, scale * WEIGHTS) for scale in (1e-6, 1e6))
    np.testing.assert_allclose(first.predict_proba(T), second.predict_proba(T), atol=2e-3)


def test_whole_weights_are_repeats_and_copies_do_not_hide_the_noise():
    counts = np.arange(120) % 3
    repeated = GPRegressor(random_state=0).fit(X.repeat(counts, 0), Y.repeat(counts))
    assert np.array_equal(
        GPRegressor(random_state=0).fit(X, Y, counts).predict(T), repeated.predict(T)
    )
    same(GPRegressor().fit(np.tile(X, (2, 1)), np.tile(Y, 2)), GPRegressor().fit(X, Y))


def test_counts_of_replicates_are_evidence():
    """Each of two inputs has 0 and 1, many times: its mean is known to a binomial's error."""
    model = GPRegressor(random_state=0).fit(
        [[0], [0], [1], [1]], [0, 1, 0, 1], [600, 400, 400, 600]
    )
    mean, stddev = model.predict([[0], [1]], return_std=True)
    np.testing.assert_allclose(mean, [0.4, 0.6], atol=0.016)
    np.testing.assert_allclose(stddev, 0.24**0.5, rtol=0.05)


def test_class_weights_multiply_the_odds():
    labels = np.where(Y > 0.7, "rare", "common")
    plain = GPClassifier().fit(X, labels).decision_function(T)
    ratio = np.sum(labels == "common") / np.sum(labels == "rare")
    for model in (
        GPClassifier(class_weight="balanced").fit(X, labels),
        GPClassifier(class_weight={"rare": ratio}).fit(X, labels),
        GPClassifier().fit(X, labels, np.where(labels == "rare", 0.3 * ratio, 0.3)),
    ):
        np.testing.assert_allclose(model.decision_function(T), plain + np.log(ratio), atol=1e-4)


def test_an_offset_is_a_known_part_of_the_mean_or_of_its_link():
    shift, plain = 100 * WEIGHTS, GPRegressor().fit(X, Y)
    model = GPRegressor().fit(X, Y + shift, offset=shift)
    np.testing.assert_allclose(model.predict(X, offset=shift), plain.predict(X) + shift, atol=2e-3)
    np.testing.assert_allclose(
        model.log_density(X, Y + shift, shift), plain.log_density(X, Y), atol=0.02
    )
    exposure = np.exp(5 + 2 * NOISE)
    counts = np.random.default_rng(1).poisson(exposure * np.exp(truth(X)))
    rates = GPRegressor(likelihood="poisson").fit(X, counts, offset=np.log(exposure))
    assert np.median(np.abs(np.log(rates.predict(X)) - truth(X))) < 0.05
    np.testing.assert_allclose(rates.predict(X, offset=np.log(7)), 7 * rates.predict(X))
    draws = rates.sample_y(X[:3], 4000, offset=3.0)
    mean, stddev = rates.predict(X[:3], return_std=True, offset=3.0)
    assert np.all(np.abs(draws.mean(1) - mean) < 4 * stddev / 4000**0.5)


@pytest.mark.parametrize("first", [120, 80])
def test_the_joint_prediction_is_that_of_a_dense_gp_however_the_rows_came(first):
    model = GPRegressor(kernel="rbf").fit(X[:first], 10 * Y[:first])
    before = model.lengthscales_
    model = model if first == 120 else model.partial_fit(X[first:], 10 * Y[first:])
    assert model.method_ == "exact" and model.lengthscales_ == before
    rows = gp.summary(model).rows
    variance, level, noise = (
        rows[name].value
        for name in (
            "prior.kernel.variance",
            "prior.mean_function.constant",
            "likelihood.obs_stddev",
        )
    )
    scales, unit = list(model.lengthscales_["RBF"].values()), model.y_scaling_.spread
    both = np.vstack([X, T[:5]]) / scales
    gram = variance * np.exp(-np.sum((both[:, None] - both) ** 2, axis=-1) / 2)
    gram = unit**2 * (gram + noise**2 * np.eye(125))
    gain, level = (
        np.linalg.solve(gram[:120, :120], gram[:120, 120:]).T,
        model.y_scaling_.undo(level),
    )
    mean, covariance = model.predict(T[:5], return_cov=True)
    np.testing.assert_allclose(mean, level + gain @ (10 * Y - level), atol=1e-7)
    np.testing.assert_allclose(covariance, gram[120:, 120:] - gain @ gram[:120, 120:], atol=1e-7)


@pytest.mark.parametrize("count", [12, 120])
def test_samples_have_the_predicted_moments(count):
    model, far = GPRegressor(random_state=0).fit(X[:count], Y[:count]), 3 + T[:4] / 3
    (mean, covariance), draws = model.predict(far, return_cov=True), model.sample_y(far, 20_000)
    stddev = model.predict(far, return_std=True)[1]
    np.testing.assert_allclose(covariance.diagonal(), stddev**2)
    assert np.all(np.abs(draws.mean(1) - mean) < 4 * stddev / 20_000**0.5)
    assert np.all(np.abs(np.cov(draws) - covariance) < 0.04 * np.outer(stddev, stddev))


def test_a_stream_gets_a_model_that_does_not_grow():
    assert GPRegressor(16).partial_fit(X, Y).method_ == "inducing"


def test_nested_arguments_keep_their_priors_and_leave_the_original_alone():
    with jax.enable_x64(True):
        prior = gp.priors.LogNormal()
        kernel = gp.kernels.RBF(gp.parameters.PositiveReal(2.0, prior)) + gp.kernels.Linear()
    key = "kernel__kernels__0__lengthscale"
    changed = clone(original := GPRegressor(kernel=kernel)).set_params(num_iters=3, **{key: 0.1})
    assert changed.get_params()[key] == pytest.approx(0.1, rel=1e-12) and changed.num_iters == 3
    assert changed.kernel.kernels[0].lengthscale.prior == prior
    assert original.get_params()[key] == pytest.approx(2.0)
    with pytest.raises(ValueError, match="Pass an instance as kernel"):
        GPRegressor().set_params(kernel__lengthscale=1.0)


FRAME = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", None), "same": 1})
FRAME["day"] = pd.date_range("2024-01-01", periods=120, tz="Europe/Paris")


@pytest.mark.parametrize(
    ("model", "count", "y"),
    [
        (GPRegressor(callback=lambda _: False, random_state=np.random.RandomState(0)), 20, Y),
        (
            GPClassifier(8, method="inducing", class_weight={np.str_("no"): 2}),
            120,
            np.where(Y > 0, "yes", "no").astype(object),
        ),
    ],
)
def test_a_whole_estimator_is_saved(model, count, y, tmp_path):
    model.fit(FRAME[:count], y[:count])
    gp.save(tmp_path / "model", model)
    loaded, model.callback = gp.load(tmp_path / "model"), None
    predict = "predict_proba" if isinstance(model, GPClassifier) else "sample_y"
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert np.array_equal(getattr(copy, predict)(FRAME), getattr(model, predict)(FRAME))
        assert np.array_equal(copy.predict(FRAME), model.predict(FRAME))
        assert list(copy.feature_names_in_) == list(FRAME)
        assert str(gp.summary(copy)) == str(gp.summary(model))
    more = [each.partial_fit(FRAME[:9].assign(kind="new"), y[:9]) for each in (loaded, model)]
    assert np.array_equal(*(each.predict(FRAME) for each in more))


def test_local_error_bars_are_saved_and_stay_where_they_are(tmp_path):
    y = truth(T[:250]) + np.where(T[:250, 0] > 0, 1.0, 0.02) * np.resize(NOISE, 250)
    gp.save(tmp_path / "model", model := GPRegressor().fit(T[:250], y))
    assert model.error_bars_.kind == "local"
    assert np.array_equal(
        gp.load(tmp_path / "model").predict_interval(X), model.predict_interval(X)
    )
    before = model.predict(X, return_std=True)[1]
    model.partial_fit([[-30.0, -30.0]], [-15.0])  # Too far away to say anything of the others.
    np.testing.assert_allclose(model.predict(X, return_std=True)[1], before, rtol=0.05)


def test_committed_estimators_still_predict_the_same():
    files = list((Path(write_estimators.__file__).parent / "estimators").glob("*.dualgp"))
    assert files
    for saved in map(gp.load, files):
        found = write_estimators.predictions(*saved["models"])
        np.testing.assert_allclose(found, saved["predictions"], rtol=1e-6, atol=1e-6)


def test_the_small_model_holds_no_rows(tmp_path):
    gp.save(tmp_path / "model", GPRegressor(8, method="inducing").fit(X, Y))
    with np.load(tmp_path / "model") as arrays:
        assert not any(120 in arrays[name].shape for name in arrays)
    with pytest.raises(ValueError, match="holds its rows"):
        GPRegressor(method="inducing").fit(X, Y, noise_stddev=WEIGHTS)
