import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from likelihoods import oracles
from likelihoods.oracles import CASES, computed_expected, computed_tilted, error, grid
from scipy import special

from dualgp import likelihoods as lk
from dualgp.likelihoods.links import log_normal_cdf

MEANS, VARIANCES = [-9.0, 0.3, 25.0], [0.01, 2.0, 100.0, 1e4]


def on_rows(name, y, mean, variance):
    """The value, α and β of one row, padded to the grid's shape so that nothing recompiles."""
    _, columns = grid(CASES[name], MEANS, VARIANCES)
    row = [np.full_like(c, x) for c, x in zip(columns, (y, mean, variance), strict=True)]
    return np.array(computed_expected(CASES[name].likelihood, *row))[:, 0]


@pytest.mark.parametrize("name", CASES)
def test_value_alpha_and_beta_match_adaptive_quadrature(name):
    case = CASES[name]
    rows, (y, mean, variance) = grid(case, MEANS, VARIANCES)
    found = np.array(computed_expected(case.likelihood, y, mean, variance))
    errors = error(found, np.array([oracles.expected(case, *row) for row in rows]).T)
    assert errors[:, variance <= 2].max() < (1e-4 if name == "own insensitive" else 1e-6)
    assert errors[:, variance <= 100].max() < 1e-4
    assert errors.max() < 2e-3
    assert not case.likelihood.log_concave or found[2].min() > -1e-9


@pytest.mark.parametrize("name", CASES)
def test_zero_variance_gives_the_log_density_and_its_derivatives(name):
    case, step = CASES[name], 3e-4
    y = case.targets[0]
    left, middle, right = case.log_density(y, 0.2 + step * np.arange(-1, 2))
    true = [middle, (right - left) / (2 * step), (2 * middle - left - right) / step**2]
    assert error(on_rows(name, y, 0.2, 0.0), true).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "row", "true"),
    [
        ("probit", (1, -5, 0.1), (-15.11, 5.187, 0.967)),
        ("probit", (1, 0, 100), (-26.38, 4.121, 0.504)),
    ],
)
def test_the_probit_is_exact_in_its_tail(name, row, true):
    np.testing.assert_allclose(on_rows(name, *row), true, rtol=1e-3)


def test_student_t_pulls_the_right_way_under_a_wide_marginal():
    assert on_rows("student", 0, 0.3, 1)[1] == pytest.approx(-1.147, abs=1e-3)


def test_a_row_does_not_depend_on_its_neighbours():
    case = CASES["own insensitive"]
    rows, columns = grid(case, MEANS, VARIANCES)
    together = np.array(computed_expected(case.likelihood, *columns)).T
    alone = [on_rows("own insensitive", *row) for row in rows]
    np.testing.assert_allclose(alone, together, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("logit", "noisy logit")])
def test_tilted_normaliser_and_its_derivatives_match_adaptive_quadrature(name):
    case = CASES[name]
    rows, (y, mean, variance) = grid(case, [-40.0, 0.3], [0.1, 100.0])
    for power in (1.0, 1e-3):
        # EP divides both derivatives by the power.
        scale = np.array([[1], [1 / power], [1 / power]])
        found = scale * np.array(computed_tilted(case.likelihood, y, mean, variance, power))
        true = scale * np.array([oracles.tilted(case, *row, power) for row in rows]).T
        assert error(found, true).max() < 1e-6


def test_tilted_student_t_weighs_both_of_its_modes():
    case = CASES["student"]
    mean, variance = np.linspace(-2.2, -0.8, 8), np.full(8, 0.1)
    found = np.array(computed_tilted(case.likelihood, np.zeros(8), mean, variance, 1.0))
    true = np.array([oracles.tilted(case, 0.0, m, 0.1, 1.0) for m in mean]).T
    assert true[2].max() > 0
    assert error(found, true).max() < 1e-8


@pytest.mark.parametrize("name", ["negative binomial", "student", "ordinal"])
def test_gradients_in_the_parameters_and_variance_match_differences(name):
    y, mean = np.array([0.0, 3.0]), np.array([0.4, -1.0])
    start, unravel = ravel_pytree((CASES[name].likelihood, np.array([0.3, 4.0])))

    @jax.jit
    @jax.value_and_grad
    def total(flat):
        likelihood, variance = unravel(flat)
        expected = likelihood.expected_log_likelihood(y, mean, variance)
        return jnp.sum(expected + likelihood.log_tilted(y, mean, variance, 0.5))

    start, steps = np.asarray(start), 1e-5 * np.eye(len(start))
    differences = [(float(total(start + h)[0]) - float(total(start - h)[0])) / 2e-5 for h in steps]
    np.testing.assert_allclose(total(start)[1], differences, rtol=1e-6, atol=1e-7)


def test_the_hessian_in_the_mean_is_minus_beta():
    def total(mean):
        return lk.Bernoulli().expected_log_likelihood([1], mean[None], [0.7])[0]

    beta = oracles.expected(CASES["probit"], 1, -1.5, 0.7)[2]
    assert jax.jit(jax.hessian(total))(-1.5) == pytest.approx(-beta, rel=1e-9)


def test_log_normal_cdf_matches_scipy_far_into_the_tail():
    x = np.concatenate([-np.geomspace(1e6, 10, 50), np.linspace(-10, 10, 201)])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(log_normal_cdf)))(x)
    np.testing.assert_allclose(value, special.log_ndtr(x), rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(slope, np.sqrt(2 / np.pi) / special.erfcx(-x / 2**0.5), rtol=1e-12)


@pytest.mark.parametrize("units", [1e-6, 1e6])
def test_a_change_of_units_only_shifts_the_value(units):
    for name, scaled in [
        ("student", lk.StudentT(4.0, 0.1 * units)),
        ("own laplace", oracles.Laplace(0.2 * units)),
    ]:
        _, (y, mean, variance) = grid(CASES[name], MEANS, VARIANCES)
        true = np.array(computed_expected(CASES[name].likelihood, y, mean, variance))
        value, alpha, beta = computed_expected(scaled, y * units, mean * units, variance * units**2)
        assert error([value + np.log(units), alpha * units, beta * units**2], true).max() < 1e-7


def test_wrapped_and_unwrapped_likelihoods_agree():
    unwrapped = eqx.tree_at(lambda m: m.obs_stddev, lk.Gaussian(), jnp.asarray(0.3))
    row = [1.0], [0.2], [0.5]
    found = lk.Gaussian(0.3).expected_log_likelihood(*row)
    np.testing.assert_allclose(found, unwrapped.expected_log_likelihood(*row), rtol=1e-14)


def test_only_a_log_link_or_an_unknown_one_limits_a_natural_step():
    def radius(likelihood):
        return np.ravel(likelihood.trust_radius(jnp.full(likelihood.num_latents, 10.0))).tolist()

    assert radius(lk.HeteroscedasticGaussian()) == [np.inf, 3]
    assert all(radius(kind()) == [3] for kind in (*lk.LOG_LINKED, lk.Beta))
    free = lk.Gaussian, lk.StudentT, lk.Bernoulli, lk.Binomial
    assert all(radius(kind()) == [np.inf] for kind in free)
    assert radius(oracles.Insensitive()) == [30]
