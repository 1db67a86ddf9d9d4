import importlib
import sys

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import norm

import dualgp as gp
from dualgp import likelihoods, plots
from dualgp.reference import ep_logit

MEAN, VARIANCE = 0.4, 0.25
GRID = np.linspace(-2, 2, 400)


def untrained(likelihood, columns=1):
    """A model at its prior, where f ~ N(MEAN * x[0], VARIANCE) and the answers are closed forms."""
    mean = gp.mean_functions.Linear(MEAN * np.eye(columns)[0])
    prior = gp.gps.Prior(gp.kernels.RBF(variance=VARIANCE), mean)
    Z = np.linspace(-1, 1, 3 * columns).reshape(3, columns)
    return gp.variational_families.DualVariationalGaussian(prior * likelihood, Z)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def line(ax, label):
    (found,) = [line for line in ax.lines if line.get_label().startswith(label)]
    return found.get_xydata().T


def band_at_zero(ax):
    x, y = ax.collections[0].get_paths()[0].vertices.T
    return np.unique(y[x == GRID[200]]), MEAN * GRID[200]


def test_regression_fit(ax):
    data = gp.Dataset([-1, 0, 1], [3, 4, 5], offset=[1, 1, 1], weights=[1, 0, 2])
    assert plots.fit(untrained(likelihoods.Gaussian(1.2)), data, X=GRID[::-1], ax=ax) is ax
    np.testing.assert_allclose(line(ax, "Mean"), [GRID, MEAN * GRID], atol=1e-12)
    np.testing.assert_array_equal(line(ax, "Inducing")[0], [-1, 0, 1])
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), [[-1, 2], [1, 4]])
    band, mean = band_at_zero(ax)
    np.testing.assert_allclose(band, norm.interval(0.95, mean, 1.3))


def test_a_binary_fit_bands_the_probability(ax):
    plots.fit(untrained(likelihoods.Bernoulli()), X=GRID, level=0.8, names=["no", "yes"], ax=ax)
    np.testing.assert_allclose(line(ax, "Mean")[1], norm.cdf(MEAN * GRID / np.sqrt(1 + VARIANCE)))
    band, mean = band_at_zero(ax)
    np.testing.assert_allclose(band, norm.cdf(norm.interval(0.8, mean, 0.5)))
    assert ax.get_ylabel() == "P(yes)"


def test_counts_with_exposure_are_drawn_as_rates(ax):
    data = gp.Dataset([0, 1], [10, 30], offset=np.log([5, 10]))
    plots.fit(untrained(likelihoods.Poisson()), data, X=GRID, ax=ax)
    np.testing.assert_allclose(ax.collections[1].get_offsets(), [[0, 2], [1, 3]])
    band, mean = band_at_zero(ax)
    np.testing.assert_allclose(band, np.exp(norm.interval(0.95, mean, 0.5)))


def test_the_mean_surface_is_the_right_way_round(ax):
    data = gp.Dataset([[-1, 0], [1, 5]], [0, 1])
    assert plots.surface(untrained(likelihoods.Gaussian(), 2), data, ax=ax) is ax
    mesh = ax.collections[0]
    np.testing.assert_allclose(mesh.get_array(), MEAN * mesh.get_coordinates()[..., 0], atol=1e-12)


def test_the_decision_boundary(ax):
    plots.surface(untrained(likelihoods.Bernoulli(), 2), ax=ax)
    np.testing.assert_allclose(ax.collections[1].get_paths()[0].vertices[:, 0], 0, atol=1e-4)


def test_each_class_colours_its_own_region(ax):
    mean = gp.mean_functions.Linear([[-5, 5, 0], [0, 0, 5]])
    model = gp.gps.Prior(gp.kernels.RBF(), mean) * likelihoods.Softmax(3)
    q = gp.variational_families.DualVariationalGaussian(model, [[-3, -3], [3, 3]])
    image = plots.surface(q, ax=ax).images[0].get_array()
    for pixel, colour in [((0, 0), "C0"), ((0, -1), "C1"), ((-1, 60), "C2")]:
        expected = 0.4 + 0.6 * np.array(matplotlib.colors.to_rgb(colour))
        np.testing.assert_allclose(image[pixel], expected, atol=1e-3)


def test_coverage_of_right_and_overconfident_models(ax):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 2000)
    for label, spread in [("right", 1.3), ("narrow", 2.6)]:
        data = gp.Dataset(x, MEAN * x + 7 + spread * rng.normal(size=2000), offset=np.full(2000, 7))
        plots.calibration(untrained(likelihoods.Gaussian(1.2)), data, label=label, ax=ax)
        levels, share = line(ax, label)
        expected = 2 * norm.cdf(norm.ppf((1 + levels) / 2) * 1.3 / spread) - 1
        np.testing.assert_allclose(share[:-1], expected[:-1], atol=0.04)


def test_whole_numbers_do_not_look_miscalibrated(ax):
    class Rounded(likelihoods.AbstractLikelihood):
        def log_density(self, y, f):
            return jax.numpy.log(y == f.round())

        def conditional_sample(self, key, f):
            return f.round()

    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 2000)
    data = gp.Dataset(x, rng.normal(MEAN * x, 0.5).round())
    levels, share = line(plots.calibration(untrained(Rounded()), data, ax=ax), "Model")
    np.testing.assert_allclose(share, levels, atol=0.04)


def test_reliability_counts_weights(ax):
    data = gp.Dataset(np.repeat([-2, 2], 200), np.tile([0, 1], 200), weights=np.tile([3, 1], 200))
    plots.calibration(untrained(likelihoods.Bernoulli()), data, ax=ax)
    stated, share = ax.containers[0].lines[0].get_data()
    np.testing.assert_allclose(list(stated), norm.cdf(np.array([-0.8, 0.8]) / np.sqrt(1.25)))
    np.testing.assert_allclose(list(share), 0.25)


def test_history_cuts_a_steep_start_but_no_later_spike(ax):
    losses = np.r_[1e9, np.linspace(5, 1, 99)]
    losses[60] = 40
    plots.history(losses, ax=ax)
    assert 40 < ax.get_ylim()[1] < 200
    assert "1e+09" in ax.get_legend().get_texts()[0].get_text()


def test_labels_stay_text(ax):
    plots.history({r"$\nope$": [2, 1], "_first": [3, 2]}, ax=ax)
    ax.figure.draw_without_rendering()  # Typesetting the first as maths would raise.
    assert ax.get_legend().get_texts()[1].get_text().endswith("_first")


@pytest.mark.parametrize("prior", [{}, {"prior_mean": 1.0, "prior_covariance": [0.1, 0.01]}])
def test_ep_ellipse(prior, ax):
    result = ep_logit([3, 4, 4, 6, 6, 7, 7], 10, np.c_[np.ones(7), np.arange(7)], **prior)
    assert plots.ep_ellipse(result, 3, levels=0.9, ax=ax) is ax
    gaussian = result.after(3)
    offsets = line(ax, "EP").T - gaussian.mean
    distances = np.sum(offsets @ np.linalg.inv(gaussian.covariance) * offsets, axis=1)
    np.testing.assert_allclose(distances, -2 * np.log(0.1))
    np.testing.assert_allclose(line(ax, "Exact mean")[:, 0], result.mean, atol=1e-3)


def test_bad_input(ax):
    q = untrained(likelihoods.Gaussian())
    with pytest.raises(ValueError, match=r"1 input column.*plots\.fit"):
        plots.surface(q, ax=ax)
    with pytest.raises(ValueError, match=r"pass 0\.95"):
        plots.fit(q, level=95, ax=ax)
    with pytest.raises(ValueError, match="names must have 1"):
        plots.fit(q, names=["a", "b"], ax=ax)
    with pytest.raises(ValueError, match="losses must be a vector"):
        plots.history([], ax=ax)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.delitem(sys.modules, "dualgp.plots")
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        importlib.import_module("dualgp.plots")
