"""Several outputs, explanations and pictures, through the estimators and in their users' units."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import dualgp as gp
from dualgp import plots
from dualgp.estimators import GPClassifier, GPRegressor

pytestmark = pytest.mark.optimised

RNG, N = np.random.default_rng(0), 200
FRAME = pd.DataFrame({"$dose$": RNG.uniform(100, 300, N), "idle": RNG.normal(size=N)})
FRAME["shop"] = RNG.choice(["north", "south", None], N)
FRAME["day"] = pd.date_range("2024-03-25", periods=N, freq="h", tz="Europe/Paris")
SALES = 0.5 * FRAME["$dose$"] + 20 * (FRAME["shop"] == "north") + RNG.normal(size=N)
SALES = SALES.rename("sales")


@pytest.fixture(scope="module")
def regressor():
    return GPRegressor(kernel="rbf").fit(FRAME, SALES)


def axes(count):
    return Figure().subplots(1, count)


def test_effects_and_the_ranking_are_in_the_tables_own_terms(regressor):
    """Noise of 1 on 200 rows leaves each of these contrasts a standard error under 0.5."""
    dose = gp.effect(regressor, FRAME, "$dose$", values=[150, 250])
    assert np.diff(dose.mean) == pytest.approx(50, abs=1.5) and (dose.stddev < 0.5).all()
    shop = gp.effect(regressor, FRAME, "shop")
    assert shop.values.tolist() == ["north", "south", None]
    assert shop.mean[:2] - shop.mean[2] == pytest.approx([20, 0], abs=1.5)
    day = gp.effect(regressor, FRAME, "day")
    assert day.values[0] == np.datetime64("2024-03-24T23:00") and np.abs(day.mean).max() < 1.5
    assert list(gp.importance(regressor, FRAME))[:2] == ["$dose$", "shop"]
    with pytest.raises(ValueError, match=r"no column 'price'.*'idle'"):
        gp.effect(regressor, FRAME, "price")


def test_a_map_is_the_prediction_at_the_rows_that_it_stands_for(regressor):
    at = {"shop": "south", "idle": 0.3}
    mean, _ = plots.maps(regressor, FRAME, ("$dose$", "day"), at=at, axes=axes(2))
    row = FRAME[-1:].assign(**at, **{"$dose$": np.sort(FRAME["$dose$"])[1]})
    assert mean.collections[0].get_array()[-1, 0] == pytest.approx(regressor.predict(row)[0])
    assert (mean.get_xlabel(), mean.get_ylabel()) == (r"\$dose\$", "day")
    assert mean.collections[0].colorbar.ax.get_ylabel() == "Mean of sales"


def test_the_other_pictures_draw_what_was_computed(regressor):
    first, second, third, fourth = axes(4)
    plots.effect(regressor, FRAME, "$dose$", ax=first)
    np.testing.assert_allclose(first.lines[1].get_ydata(), gp.effect(regressor, FRAME, 0).mean)
    assert first.get_ylabel() == "Effect on sales"
    plots.importance(regressor, FRAME, most=2, ax=second)
    assert [label.get_text() for label in second.get_yticklabels()] == [r"\$dose\$", "shop"]
    plots.calibration(regressor, (FRAME, SALES), left_out=True, ax=third)
    # Kolmogorov's bound for 200 uniform ranks, at 0.1%.
    assert np.abs(np.subtract(*third.lines[1].get_data())).max() < 1.95 / N**0.5
    found = plots.components(regressor, FRAME, "shop", axes=[fourth, Figure().add_subplot()])
    assert found[0].get_title("left") == "RBF × Categorical"
    assert [label.get_text() for label in fourth.get_xticklabels()][-1] == "missing"


def test_scores_are_in_the_targets_units(regressor):
    """Dividing y by 8 multiplies its density by 8."""
    other = GPRegressor(kernel="rbf").fit(FRAME, SALES / 8)
    ours, theirs = gp.summary(regressor, (FRAME, SALES)), gp.summary(other, (FRAME, SALES / 8))
    for name, count in ("log evidence", N), ("left-out log density", 1):
        assert theirs.rows[name].value - ours.rows[name].value == pytest.approx(count * np.log(8))
    assert ours.rows[name].value == pytest.approx(-stats.norm.entropy(), abs=0.2)


@pytest.mark.slow
def test_a_classifier_is_drawn_by_its_labels():
    X, y = FRAME[["$dose$"]], np.where(SALES > 105, "high", "low")
    classifier, (first, second) = GPClassifier().fit(X, y), axes(2)
    plots.fit(classifier, (X, y), X=[120, 280], ax=first)
    expected = classifier.predict_proba(pd.DataFrame({"$dose$": [120, 280]}))
    np.testing.assert_allclose([line.get_ydata() for line in first.lines], expected.T)
    assert plots.effect(classifier, X, 0, ax=second).get_ylabel() == "Effect on the score for low"
    high, low = (gp.effect(classifier, X, 0, values=[280], output=k) for k in ("high", "low"))
    assert high.mean == -low.mean > 0
    plots.calibration(classifier, (X, y), left_out=True, ax=Figure().add_subplot())
    assert -np.log(2) < gp.summary(classifier, (X, y)).rows["left-out log density"].value < 0


@pytest.mark.slow
def test_one_of_many_equal_rows_is_left_out_at_a_time():
    """One of 200 moves a cell's share by under 0.005, so the score is minus the entropy to 0.01."""
    X = pd.DataFrame({"cell": np.repeat(["a", "b"], 200)})
    y = np.repeat([1, 0, 1, 0], [150, 50, 50, 150])
    found = gp.summary(GPClassifier().fit(X, y), (X, y)).rows["left-out log density"].value
    assert found == pytest.approx(-stats.bernoulli.entropy(0.25), abs=0.01)


UNITS, NOISE = np.array([1.0, -40.0]), np.array([0.05, 0.15])


def outputs(count):
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"t": rng.uniform(0, 20, count)})
    f = 3 + np.outer(np.sin(X["t"] + np.sin(X["t"] / 3)), UNITS)
    y = pd.DataFrame(f + UNITS * NOISE * rng.normal(size=f.shape), columns=["a", "b"])
    return X, y, X["t"].between(8, 14).to_numpy()


@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("exact", 150),
        pytest.param("neighbours", 1500, marks=pytest.mark.slow),
        pytest.param("inducing", 1500, marks=pytest.mark.slow),
    ],
)
def test_outputs_fill_each_others_gaps(method, count, tmp_path):
    """Alone, the error in the gap would be 0.7 units. Coverage of 45 rows has an error of 3%."""
    X, y, is_gap = outputs(count)
    fitted = GPRegressor(method=method, random_state=0).fit(X, y.assign(b=y["b"].mask(is_gap)))
    gp.save(tmp_path / "fitted", fitted)
    fitted, X, y = gp.load(tmp_path / "fitted"), X[is_gap][:45], y[is_gap][:45]
    mean, stddev = fitted.predict(X, return_std=True)
    np.testing.assert_array_less(
        np.sqrt(np.mean((mean - y) ** 2, axis=0)), 1.5 * NOISE * abs(UNITS)
    )
    lower, upper = fitted.predict_interval(X)
    assert (((lower < y) & (y < upper)).mean() > 0.85).all()

    covariance = fitted.predict(X, return_cov=True)[1]
    np.testing.assert_allclose(np.einsum("ipip->ip", covariance), stddev**2)
    within = fitted.output_covariance(X)
    np.testing.assert_allclose(within, np.einsum("ipir->ipr", covariance), rtol=1e-6)
    assert (within[:, 0, 1] < 0).all() and fitted.sample_y(X, 3).shape == (len(X), 2, 3)
    gaps = y.assign(a=np.nan)
    densities = fitted.log_density(X, gaps)
    assert np.isnan(densities[:, 0]).all() and fitted.score(X, gaps) > 0.85
    assert densities[:, 1].mean() == pytest.approx(-stats.norm(0, 6).entropy(), abs=0.45)
    effect = gp.effect(fitted, X, "t", values=X["t"][:2], output="b")
    assert np.diff(effect.mean) == pytest.approx(np.diff(mean[:2, 1]))
    assert plots.fit(fitted, (X, y), ax=Figure().add_subplot()).lines[1].get_label() == "b"
    assert fitted.partial_fit(X, y).predict(X).shape == y.shape
    with pytest.raises(ValueError, match=r"training had \['a', 'b'\]"):
        fitted.partial_fit(X, y[["b", "a"]])
    for method in fitted.score, fitted.log_density:
        with pytest.raises(ValueError, match="training had"):
            method(X, y[["b", "a"]])


def test_outputs_that_cannot_be_fitted_are_named():
    X, y, _ = outputs(20)
    with pytest.raises(ValueError, match="Output 'b' of y has fewer than two values"):
        GPRegressor().fit(X, y.assign(b=np.nan))
    with pytest.raises(ValueError, match="2 outputs, which need likelihood='gaussian'"):
        GPRegressor(likelihood="student_t").fit(X, y)


@pytest.mark.slow
def test_a_kernel_on_a_sphere_gets_its_degrees_as_they_are():
    rng = np.random.default_rng(0)
    X = np.c_[(rng.uniform(170, 190, 150) + 180) % 360 - 180, rng.uniform(60, 70, 150)]
    with jax.enable_x64(True):
        kernel = gp.kernels.OnSphere(gp.kernels.RBF())
    fitted = GPRegressor(kernel=kernel).fit(X, np.sin(X[:, 0] % 360 / 3))
    np.testing.assert_allclose(fitted.predict([[180, 65], [-180, 65]]), np.sin(60), atol=0.01)
