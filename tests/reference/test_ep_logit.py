import json
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from dualgp.reference import ep_logit, exact_logit, laplace_logit
from dualgp.reference.tilted import Tilted, panels

# R's output, from ep_logit.R, on the reconstructed dose-response table.
R = json.loads(Path(__file__).with_name("ep_logit.json").read_text())
SUCCESSES, DOSE = np.array(R["successes"]), np.array(R["dose"], dtype=float)


def line(dose):
    return np.column_stack([np.ones(len(dose)), dose])


TABLE = (SUCCESSES, R["trials"], line(DOSE))


def flatten(gaussian):
    return np.append(gaussian.mean, gaussian.covariance)


def assert_same_gaussian(found, mean, covariance, tolerance):
    """Compare in units of the expected standard deviations."""
    sd = np.sqrt(np.diag(covariance))
    assert np.abs((found.mean - mean) / sd).max() < tolerance
    assert np.abs((found.covariance - covariance) / np.outer(sd, sd)).max() < tolerance


@pytest.fixture(scope="module")
def result():
    return ep_logit(*TABLE)


@pytest.fixture(scope="module")
def grid():
    return exact_logit(*TABLE)


def test_every_update_matches_r(result):
    expected = R["default"]["mean_then_covariance_after_each_update"]
    found = [flatten(update.posterior) for update in result.trace]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    assert (len(found), result.sweeps, result.converged) == (35, 5, True)
    assert all(u.site_precision > 0 and u.quadrature == "adaptive" for u in result.trace)


@pytest.mark.parametrize(
    ("run", "options", "distance"),
    [
        ("init_0.01", {"init_site_precision": 0.01}, 3.6e-10),
        ("init_100", {"init_site_precision": 100}, 5.5e-10),
        ("damping_0.5", {"damping": 0.5}, 2.76e-7),
    ],
)
def test_starts_and_damping_match_r(result, run, options, distance):
    other = ep_logit(*TABLE, **options)
    expected = R[run]["mean"] + R[run]["covariance"]
    assert other.sweeps == R[run]["sweeps"]
    np.testing.assert_allclose(flatten(other), expected, rtol=0, atol=1e-12)
    assert np.abs(flatten(other) - flatten(result)).max() == pytest.approx(distance, rel=0.02)


def test_published_figures(result, grid):
    assert [result.mean[1], grid.mean[1]] == pytest.approx([0.31420, 0.31433], abs=5e-6)
    assert result.posterior.interval()[1] == pytest.approx([0.056, 0.573], abs=5e-4)
    assert grid.interval()[1] == pytest.approx([0.063, 0.582], abs=5e-4)
    gaussians = [result.posterior, grid.best_gaussian, laplace_logit(*TABLE)]
    divergences = [grid.kl_divergence(gaussian) for gaussian in gaussians]
    assert divergences == pytest.approx([0.002743, 0.002733, 0.008495], abs=5e-7)


def test_trace_is_consistent(result):
    assert_same_gaussian(result.after(0), [0, 0], np.eye(2) / 7, 1e-14)
    for count, u in enumerate(result.trace, start=1):
        x, posterior = line(DOSE)[u.row], result.after(np.int64(count))
        assert (u.sweep - 1, u.row) == divmod(count - 1, 7)
        assert x @ posterior.mean == pytest.approx(u.tilted_mean)
        assert x @ posterior.covariance @ x == pytest.approx(u.tilted_variance)
        assert 1 / u.cavity_variance + u.site_precision == pytest.approx(1 / u.tilted_variance)
        shift = u.cavity_mean / u.cavity_variance + u.site_shift
        assert shift * u.tilted_variance == pytest.approx(u.tilted_mean)
    precisions = [np.linalg.inv(result.after(7 * k).covariance) for k in range(6)]
    natural = np.array([[*q.flat, *q @ result.after(7 * k).mean] for k, q in enumerate(precisions)])
    changes = np.abs(np.diff(natural, axis=0) / natural[1:]).max(axis=1)
    assert result.changes == pytest.approx(changes, rel=1e-5)
    with pytest.raises(ValueError, match="from 0 to 35"):
        result.after(-1)


def test_trace_exposes_the_integral_that_r_gets_wrong(result):
    assert [k for k, u in enumerate(result.trace) if u.integration_error > 1e-7] == [5]
    u = result.trace[5]
    eta = np.linspace(-8, 10, 2001)
    weights = stats.norm.pdf(eta, u.cavity_mean, np.sqrt(u.cavity_variance))
    weights *= stats.binom.pmf(7, 10, special.expit(eta))
    precision = 1 / np.cov(eta, aweights=weights, ddof=0) - 1 / u.cavity_variance
    assert u.integration_error == pytest.approx(abs(u.site_precision / precision - 1))


@pytest.mark.parametrize("quadrature", ["gauss-hermite", "panels"])
def test_other_rules_reach_the_same_answer(result, quadrature):
    other = ep_logit(*TABLE, quadrature=quadrature)
    assert_same_gaussian(other, result.mean, result.covariance, 1e-7)
    assert {u.quadrature for u in other.trace} == {quadrature}


@pytest.mark.parametrize(
    ("mean", "sd", "y", "n"), [(0, 1, 3, 10), (0, 300, 1, 1), (-40, 1, 5, 5), (3, 50, 0, 5000)]
)
def test_panels_match_a_dense_sum(mean, sd, y, n):
    eta = np.linspace(mean - 15 * sd, mean + 15 * sd, 60001)
    log_p = y * special.log_expit(eta) + (n - y) * special.log_expit(-eta)
    weights = special.softmax(log_p - ((eta - mean) / sd) ** 2 / 2)
    first, second = weights @ eta, weights @ (eta - weights @ eta) ** 2
    match = panels(Tilted(sd**-2.0, mean / sd**2, float(y), float(n)))
    site = [1 / second - sd**-2.0, first / second - mean / sd**2]
    assert match[:4] == pytest.approx([first, second, *site], rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("factor", [500, 10**6])
def test_many_trials(factor):
    data = (SUCCESSES * factor, 10 * factor, line(DOSE))
    exact = exact_logit(*data)
    assert_same_gaussian(ep_logit(*data), exact.mean, exact.covariance, 1e-5)


@pytest.mark.parametrize(("scale", "origin"), [(1e3, 0), (1e-3, 0), (1e-12, 0), (60, 1.7e9)])
def test_units_do_not_matter(result, scale, origin):
    other = ep_logit(SUCCESSES, 10, line(origin + scale * DOSE))
    back = np.array([[1, origin], [0, scale]])
    restored = type(other.posterior)(back @ other.mean, back @ other.posterior.scale)
    assert_same_gaussian(restored, result.mean, result.covariance, 1e-6)


def test_symmetric_data_converge():
    symmetric = ep_logit([4, 5, 4], 8, line([-1, 0, 1]))
    balanced = ep_logit([4, 4, 4], 8, line([-1, 0, 1]))
    assert max(symmetric.sweeps, balanced.sweeps) < 10
    zeros = [symmetric.mean[1], symmetric.covariance[0, 1], *balanced.mean]
    assert zeros == pytest.approx([0] * 4, abs=1e-7)


def test_uninformative_rows_change_nothing(result):
    design = np.vstack([[1, 99], [0, 0], line(DOSE)])
    padded = ep_logit([0, 4, *SUCCESSES], [0, 5, *R["trials"]], design.tolist())
    np.testing.assert_array_equal(flatten(padded), flatten(result))
    assert padded.trace[0].row == 2
    empty = ep_logit([0], [0], [[1, 2]], prior_mean=[1, 2], prior_covariance=[3, 4])
    assert_same_gaussian(empty, [1, 2], np.diag([3, 4]), 1e-14)


def test_one_row_per_coefficient_gives_the_moments_of_a_logit_beta():
    y, n = np.array([1, 30]), np.array([4, 1000])
    to_beta = np.linalg.inv(line([0, 1]))
    mean = to_beta @ (special.digamma(y) - special.digamma(n - y))
    variance = special.polygamma(1, y) + special.polygamma(1, n - y)
    covariance = to_beta @ np.diag(variance) @ to_beta.T
    assert_same_gaussian(ep_logit(y, n, line([0, 1])), mean, covariance, 1e-7)


def test_hundreds_of_sorted_binary_rows():
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 6000, 200)
    y = rng.random(200) < special.expit(dose / 2000 - 1)
    y, design = np.sort(y), line(dose[np.argsort(y)])
    found = ep_logit(y, 1, design)
    # EP's definition: swapping any site for its likelihood leaves the moments where they are.
    tau, nu = np.array([(u.site_precision, u.site_shift) for u in found.trace[-200:]]).T
    covariance = np.linalg.inv(design.T * tau @ design)
    assert_same_gaussian(found, covariance @ (nu @ design), covariance, 1e-10)
    z = np.linspace(-12, 12, 201)[:, None]
    eta = design @ found.mean + z * np.sqrt(np.sum(design @ covariance * design, axis=1))
    log_ratio = special.log_expit(np.where(y, eta, -eta)) - nu * eta + tau * eta**2 / 2
    weights = special.softmax(log_ratio - z**2 / 2, axis=0)
    assert np.abs([(weights * z).sum(axis=0), (weights * z**2).sum(axis=0) - 1]).max() < 1e-7


def test_a_prior_makes_separated_data_proper():
    data = ([0, 0, 2, 5], 5, line([0, 1, 2, 3]))
    prior = {"prior_mean": [1, -1], "prior_covariance": [[9, 2], [2, 4]]}
    points = np.stack(np.meshgrid(*[np.linspace(-20, 15, 300)] * 2), axis=-1).reshape(-1, 2)
    weights = stats.multivariate_normal(*prior.values()).pdf(points)
    weights *= stats.binom.pmf(data[0], 5, special.expit(points @ data[2].T)).prod(axis=1)
    moments = np.average(points, 0, weights), np.cov(points.T, aweights=weights, ddof=0)
    assert_same_gaussian(exact_logit(*data, **prior), *moments, 1e-7)
    assert_same_gaussian(ep_logit(*data, **prior), *moments, 0.03)


@pytest.mark.parametrize("seed", range(6))
def test_wild_tables_reach_a_fixed_point_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(6, 3))
    trials = (10 ** rng.uniform(0, 7, 6)).astype(int)
    y = rng.binomial(trials, special.expit(design @ rng.normal(0, 3, 3) + rng.normal(size=6)))
    design *= 10.0 ** rng.integers(-2, 4, 3)
    forward = ep_logit(y, trials, design, prior_covariance=100)
    backward = ep_logit(y[::-1], trials[::-1], design[::-1], prior_covariance=100)
    assert all(u.site_precision >= 0 for u in forward.trace)
    assert_same_gaussian(forward, backward.mean, backward.covariance, 1e-5)


def test_laplace_is_the_mode_and_curvature():
    design = line(DOSE)
    mode = optimize.root(lambda b: (SUCCESSES - 10 * special.expit(design @ b)) @ design, [0, 0]).x
    p = special.expit(design @ mode)
    covariance = np.linalg.inv(design.T * 10 * p * (1 - p) @ design)
    assert_same_gaussian(laplace_logit(*TABLE), mode, covariance, 1e-8)


def test_intervals_respect_skew():
    # Independent groups: each coefficient is the logit of a beta variable.
    y, n = np.array([1, 18, 3]), np.array([10, 20, 4])
    expected = special.logit(stats.beta.ppf([0.05, 0.95], y[:, None], (n - y)[:, None]))
    assert ep_logit(y, n, np.eye(3)).skewed_interval(0.9) == pytest.approx(expected, abs=0.02)
    exact = exact_logit(y[:2], n[:2], np.eye(2))
    assert exact.interval(0.9) == pytest.approx(expected[:2], abs=1e-4)


def test_drawing_aids(result, grid):
    offsets = result.posterior.ellipse(0.9).T - result.mean
    distances = np.sum(offsets @ np.linalg.inv(result.covariance) * offsets, axis=1)
    assert distances == pytest.approx(stats.chi2.ppf(0.9, 2))
    density = grid.density
    enclosed = [density[density > c].sum() / density.sum() for c in grid.contour_levels()]
    assert enclosed == pytest.approx([0.95, 0.8, 0.5], abs=2e-3)
    assert [integrate.trapezoid(p, x) for x, p in grid.marginals] == pytest.approx([1, 1])


@pytest.mark.parametrize("damping", [1, 1e-9])
def test_an_unfinished_run_says_so(damping):
    with pytest.warns(RuntimeWarning, match="not converged after 2 sweeps"):
        assert not ep_logit(*TABLE, max_sweeps=2, damping=damping).converged


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"successes": [0, 0, 0, 10, 10, 10, 10]}, "separated"),
        ({"successes": [0, 0, 0, 4, 10, 10, 10]}, "separated"),
        ({"successes": [0, 0, 0, 4, 10, 10, 10], "design": line(DOSE * 1e-9)}, "separated"),
        ({"successes": [0] * 7}, "separated"),
        ({"design": np.column_stack([line(DOSE), 3 - DOSE / 7])}, "rank deficient"),
        ({"successes": 0, "trials": 0}, "rank deficient"),
        ({"trials": 6}, "must not exceed trials, but row 5 has 7 of 6"),
        ({"successes": SUCCESSES / 10}, "successes must be whole numbers"),
        ({"trials": [10, 10]}, "one per row"),
        ({"design": line(DOSE * np.nan)}, "design must be finite"),
        ({"prior_mean": 0}, "needs a prior_covariance"),
        ({"prior_covariance": [1, -1]}, "positive definite"),
        ({"prior_covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"damping": 0}, "damping must be a positive"),
        ({"damping": 2}, "damping must be at most 1"),
        ({"max_sweeps": 0}, "max_sweeps"),
        ({"quadrature": "simpson"}, "quadrature must be one of"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        ep_logit(**{"successes": SUCCESSES, "trials": 10, "design": line(DOSE), **change})
