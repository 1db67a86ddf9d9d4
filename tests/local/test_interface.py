"""The exact and neighbour models do all that a variational family does."""

import functools
import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from dense import Dual
from fitting_helpers import assert_same
from local.problems import LEVEL, NOISE, TEST, N, X, Y, assert_close, given, matern, model

import dualgp as gp

FITS = {
    "exact": gp.fit_exact,
    "neighbours": functools.partial(gp.fit_neighbours, num_neighbours=2, num_inducing=5),
}
each_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


@each_fit
def test_function_samples_have_the_joint_distribution(fit):
    """Five standard errors of 4,000 draws, and as many again for 4,096 random features."""
    q, near = given(fit), TEST[:1] + 0.1 * TEST
    draws, joint = q.sample_functions(jax.random.key(0), 4000, num_features=4096)(near), q(near)
    scale = np.asarray(joint.stddev())
    assert_close([(draws.mean(0) - joint.mean) / scale], [0], 5 / 4000**0.5)
    assert_close([(np.cov(draws.T) - joint.covariance()) / np.outer(scale, scale)], [0], 0.2)
    assert np.linalg.eigvalsh(joint.covariance()).min() > 0


@each_fit
def test_predictions_are_the_same_under_jit_and_have_slopes(fit):
    q = given(fit)
    assert_close(
        jax.jit(lambda q, X: q.marginals(X))(q, TEST), q.condition().marginals(TEST), 1e-12
    )
    slopes = jax.jit(jax.jacrev(lambda shift: q.marginals(TEST + shift * np.array([1.0, 2.0]))))(
        0.0
    )
    ahead, behind = (np.array(q.marginals(TEST + h * np.array([1, 2]))) for h in (1e-6, -1e-6))
    assert_close(slopes, (ahead - behind) / 2e-6, 1e-7)


@each_fit
def test_it_is_saved_summarised_and_drawn(fit, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b"])
    data = gp.Dataset(frame, Y)
    q = given(fit, data)
    gp.save(tmp_path / "q", q)
    for copy in (gp.load(tmp_path / "q"), pickle.loads(pickle.dumps(q))):
        assert_same(copy.marginals(frame[["b", "a"]]), q.marginals(X))
    assert gp.summary(q).rows["inputs"].status == "frozen"
    assert gp.plots.surface(q).get_xlim()[0] < X[:, 0].min()
    assert gp.plots.calibration(q, data).lines
    plt.close("all")


@each_fit
def test_a_monitored_run_resumes_exactly(fit, tmp_path):
    seen, data = [], gp.Dataset(X, Y)
    options = {"model": model(), "train_data": data, "check_every": 3, "tolerance": 0.0}
    options |= {"validation_data": gp.Dataset(X, Y, noise_stddev=np.ones(N)), "verbose": False}
    fit(**options, num_iters=8, checkpoint=tmp_path / "run")
    resumed = fit(**options, num_iters=12, checkpoint=tmp_path / "run", callback=seen.append)
    assert [progress.iteration for progress in seen] == [9, 12]
    assert_same(resumed, fit(**options, num_iters=12))
    assert type(gp.load(tmp_path / "run")) is type(resumed[0])
    mean, variance = seen[-1].model.marginals(X)
    variance = variance + 1 + seen[-1].model.likelihood.obs_stddev.unwrap() ** 2
    expected = np.mean(np.log(2 * np.pi * variance) + (Y - mean) ** 2 / variance) / 2
    assert seen[-1].validation_loss == pytest.approx(float(expected), rel=1e-10)


def test_leaving_a_row_out_of_a_sparse_model_is_fitting_without_it():
    data = gp.Dataset(X, Y)
    left_out = gp.leave_one_out(gp.update(Dual(model(jitter=0.0), TEST), data), data)
    features = np.linalg.solve(np.linalg.cholesky(matern(TEST, TEST)), matern(TEST, X)).T
    for row in range(0, N, 7):
        W, y, w = np.delete(features, row, 0), np.delete(Y, row) - LEVEL, features[row]
        S = np.linalg.inv(np.eye(7) + W.T @ W / NOISE**2)
        expected = LEVEL + w @ S @ W.T @ y / NOISE**2, 1.3 - w @ w + w @ S @ w + NOISE**2
        assert_close((left_out.mean[row], left_out.variance[row]), expected)
