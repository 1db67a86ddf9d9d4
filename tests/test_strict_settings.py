"""The optional parts under the strictest settings of NumPy and JAX that a host program may have."""

import contextlib

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor

X = np.random.default_rng(0).uniform(-3, 3, (2100, 2))
Y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=len(X))


@contextlib.contextmanager
def strict():
    with np.errstate(all="raise"), jax.numpy_rank_promotion("raise"), jax.default_prng_impl("rbg"):
        yield


@pytest.mark.parametrize(
    ("kind", "y", "count"), [(GPRegressor, Y, 2100), (GPClassifier, Y > 0, 60)]
)
@pytest.mark.slow
def test_estimators_give_the_same_fit(kind, y, count):
    def predict():
        fitted = kind(8, num_iters=4, random_state=0).fit(X[:count], y[:count])
        fitted.partial_fit(X[:8] + 100, y[:8])  # So far away that the kernel underflows.
        return getattr(fitted, "predict_log_proba", fitted.predict)(X[:8])

    with strict():
        found = predict()
    np.testing.assert_allclose(found, predict(), rtol=1e-9)


@pytest.mark.parametrize("likelihood", [gp.likelihoods.Gaussian, gp.likelihoods.Bernoulli])
def test_plots_summaries_and_files(likelihood, tmp_path):
    with strict():
        for columns, draw in [(1, gp.plots.fit), (2, gp.plots.surface)]:
            data = gp.Dataset(X[:40, :columns], Y[:40] > 0)
            model = gp.gps.Prior(gp.kernels.RBF(0.05)) * likelihood()
            q = gp.variational_families.DualVariationalGaussian(model, data.X[:4])
            draw(q, data, ax=Figure().add_subplot())
        gp.plots.calibration(q, data, ax=Figure().add_subplot())
        gp.plots.history([3.0, 2.0], ax=Figure().add_subplot())
        gp.save(tmp_path / "q", (q, jax.random.key(0)))
        loaded, key = gp.load(tmp_path / "q")
        assert str(gp.summary(loaded)) == str(gp.summary(q)) and key == jax.random.key(0)


def test_the_reference_does_not_take_underflow_for_divergence():
    problem = [0, 1, 40, 50], 50, np.c_[np.ones(4), [-30, 0, 1, 30]]

    def answers():
        result, grid = gp.reference.ep_logit(*problem), gp.reference.exact_logit(*problem)
        gp.plots.ep_ellipse(result, ax=Figure().add_subplot())
        return (
            result.changes,
            result.skewed_interval(),
            grid.interval(),
            grid.kl_divergence(result.posterior),
        )

    with strict():
        found = answers()
    np.testing.assert_equal(found, answers())
