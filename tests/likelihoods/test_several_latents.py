import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from likelihoods.oracles import computed_expected, softmax_integrals
from scipy import integrate, special, stats

from dualgp import likelihoods as lk
from dualgp.distributions import Marginals


def softmax_rows():
    rng = np.random.default_rng(0)
    scales = np.array([(m, v) for m in (1, 6) for v in (0.01, 1, 20)])
    mean = scales[:, :1] * rng.normal(size=(6, 10))
    return np.arange(6.0), mean, scales[:, 1:] * rng.lognormal(0, 0.7, (6, 10))


@jax.jit
def softmax_predictions(y, mean, variance):
    predictive = lk.Softmax(10)(Marginals(mean, variance))
    return predictive.probs, predictive.log_prob(y)


def test_the_softmax_oracle_agrees_with_a_product_rule():
    mean, variance = np.array([0.5, -1.0, 0.0]), np.array([0.3, 1.0, 0.1])
    z, weights = np.polynomial.hermite_e.hermegauss(30)
    index = np.indices((30,) * 3).reshape(3, -1).T
    f, weights = mean + np.sqrt(variance) * z[index], (weights / weights.sum())[index].prod(axis=1)
    p = special.softmax(f, axis=1)
    true = [weights @ values for values in (special.logsumexp(f, axis=1), p, p * (1 - p))]
    np.testing.assert_allclose(np.hstack(softmax_integrals(mean, variance)), np.hstack(true), 1e-8)


def test_softmax_expectations_and_predictions_match_dense_integration():
    y, mean, variance = softmax_rows()
    logsumexp, probs, ties = map(
        np.array, zip(*map(softmax_integrals, mean, variance, strict=True), strict=True)
    )
    value, alpha, beta = computed_expected(lk.Softmax(10), y, mean, variance)
    np.testing.assert_allclose(value, mean.diagonal() - logsumexp, atol=3e-3)
    np.testing.assert_allclose(alpha, np.eye(6, 10) - probs, atol=1e-3)
    np.testing.assert_allclose(beta, ties, atol=1e-3)
    found, log_prob = softmax_predictions(y, mean, variance)
    np.testing.assert_allclose(found, probs, atol=1e-5)
    np.testing.assert_allclose(log_prob, np.log(probs.diagonal()), atol=1e-2)


def test_softmax_gradient_is_the_slope_of_its_value():
    y, mean, variance = softmax_rows()
    along_mean, along_variance = np.random.default_rng(1).normal(size=(2, 6, 10))

    def at(h):
        moved = mean + h * along_mean, variance + h * along_variance
        return [np.asarray(a) for a in computed_expected(lk.Softmax(10), y, *moved)]

    _, alpha, beta = at(0.0)
    slope = (alpha * along_mean - beta / 2 * along_variance).sum(axis=1)
    np.testing.assert_allclose((at(1e-4)[0] - at(-1e-4)[0]) / 2e-4, slope, atol=3e-4)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    arrays(float, (6, 10), elements=st.floats(-100, 100)),
    arrays(float, (6, 10), elements=st.floats(0, 1e4)),
)
def test_softmax_stays_valid_and_treats_classes_alike(mean, variance):
    y = np.arange(6.0)
    value, alpha, beta = map(np.asarray, computed_expected(lk.Softmax(10), y, mean, variance))
    probs, log_prob = map(np.asarray, softmax_predictions(y, mean, variance))
    assert np.isfinite(value).all() and np.isfinite(log_prob).all() and beta.min() >= 0
    np.testing.assert_allclose(alpha.sum(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-9)
    mirrored, _ = softmax_predictions(y, mean[:, ::-1], variance[:, ::-1])
    np.testing.assert_allclose(np.asarray(mirrored)[:, ::-1], probs, atol=1e-12)


def test_softmax_scores_a_hopeless_label_by_its_margin():
    mean = np.zeros((6, 10))
    mean[:, 0] = margins = np.array([5, 10, 20, 30, 60, 500.0])
    _, log_prob = softmax_predictions(np.ones(6), mean, np.zeros((6, 10)))
    np.testing.assert_allclose(log_prob, -np.logaddexp(margins, np.log(9)), atol=0.05)


def test_class_probabilities_do_not_depend_on_the_batch():
    rng = np.random.default_rng(2)
    mean, variance = jax.device_put((rng.normal(size=(60, 3)), rng.uniform(0, 3, (60, 3))))
    whole, *parts = (
        np.asarray(lk.Softmax(3)(Marginals(mean[:size], variance[:size])).probs)
        for size in (60, 7, 1)
    )
    for part in parts:
        np.testing.assert_allclose(part, whole[: len(part)], atol=1e-14)


def test_a_missing_output_contributes_exactly_nothing():
    stddev, y = np.array([0.5, 2.0]), np.array([[1.0, np.nan], [np.nan, np.nan], [0.0, 3.0]])
    mean, variance = np.array([[0.2, 0.4]] * 3), np.array([[0.3, 0.1]] * 3)
    likelihood = lk.Gaussian(stddev, num_outputs=2)
    value, alpha, beta = computed_expected(likelihood, y, mean, variance)
    terms = stats.norm.logpdf(y, mean, stddev) - variance / (2 * stddev**2)
    np.testing.assert_allclose(value, np.nansum(terms, axis=1))
    np.testing.assert_allclose(alpha, np.nan_to_num((y - mean) / stddev**2))
    np.testing.assert_allclose(beta, ~np.isnan(y) / stddev**2)

    row = y[:1], mean[:1], variance[:1]
    gradient = jax.jit(jax.grad(lambda m: m.expected_log_likelihood(*row)[0]))(likelihood)
    assert (np.asarray(gradient.obs_stddev.raw) != 0).tolist() == [True, False]

    predictive = likelihood(Marginals(*jax.device_put((mean, variance))))
    oracle = stats.norm(mean, np.sqrt(variance + stddev**2))
    np.testing.assert_allclose(predictive.log_prob(y), np.nansum(oracle.logpdf(y), axis=1))
    np.testing.assert_allclose(predictive.interval(0.9), oracle.interval(0.9))


def test_each_output_gets_its_own_noise():
    assert lk.Gaussian(0.5, num_outputs=3).obs_stddev.raw.shape == (3,)


class OwnHeteroscedastic(lk.AbstractLikelihood):
    num_latents = 2

    def log_density(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f[0], 0.5 * jnp.exp(f[1] / 2))

    def conditional_mean(self, f):
        return f[0]

    def conditional_variance(self, f):
        return 0.25 * jnp.exp(f[1])


def test_heteroscedastic_closed_forms_match_a_users_version_of_it():
    y, mean, variance = np.array([0.7]), np.array([[0.2, 0.5]]), np.array([[0.1, 0.3]])

    @jax.jit
    def everything(likelihood):
        predictive = likelihood(Marginals(jnp.asarray(mean), jnp.asarray(variance)))
        predicted = predictive.mean, predictive.variance, predictive.log_prob(y)
        return jnp.concatenate(
            [*predicted, *computed_expected(likelihood, y, mean, variance)], None
        )

    built_in, own = everything(lk.HeteroscedasticGaussian(0.5)), everything(OwnHeteroscedastic())
    np.testing.assert_allclose(built_in, own, rtol=1e-6)


@jax.jit
def heteroscedastic_predictions(y, mean, variance):
    predictive = lk.HeteroscedasticGaussian(0.5)(Marginals(mean, variance))
    draws = predictive.sample(jax.random.key(0), 10_000)
    return predictive.log_prob(y), predictive.interval(), draws


@pytest.mark.parametrize(("y", "variance"), [(0.7, [0.1, 0.3]), (40, [0, 1]), (0.21, [1e-4, 25])])
def test_heteroscedastic_predictions_match_quadrature(y, variance):
    def average(function):
        def integrand(z):
            noise = 0.25 * np.exp(-1 + np.sqrt(variance[1]) * z)
            return function(np.sqrt(variance[0] + noise)) * stats.norm.pdf(z)

        edges = np.linspace(-12, 12, 25)
        return integrate.tanhsinh(integrand, edges[:-1], edges[1:], minlevel=4).integral.sum()

    row = np.array([y], float), np.array([[0.2, -1.0]]), np.array([variance], float)
    log_prob, (lower, upper), draws = jax.device_get(heteroscedastic_predictions(*row))
    assert log_prob[0] == pytest.approx(np.log(average(lambda s: stats.norm.pdf(y, 0.2, s))))
    assert average(lambda s: stats.norm.cdf(lower[0], 0.2, s)) == pytest.approx(0.025, abs=1e-7)
    assert average(lambda s: stats.norm.cdf(upper[0], 0.2, s)) == pytest.approx(0.975, abs=1e-7)
    assert np.mean((lower <= draws) & (draws <= upper)) == pytest.approx(0.95, abs=0.01)


class Ridges(lk.AbstractLikelihood):
    """The second column of y picks a density that is far sharper than the marginals."""

    num_latents = num_target_columns = 2

    def log_density(self, y, f):
        count = y[0] * f[0] - jnp.exp(f[0]) - jax.scipy.special.gammaln(y[0] + 1)
        product = jax.scipy.stats.norm.logpdf(-y[0], f[0] * f[1], 0.05)
        either = jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(y[0], f, 0.01))
        return jnp.array([count + jax.nn.log_sigmoid(-f[1]), product, either])[y[1].astype(int)]


def test_a_sharp_density_of_two_latents_is_integrated_along_curved_and_crossing_ridges():
    level, normal = np.log(200) + 0.05, stats.norm.pdf
    # Each is one integral once the other latent is integrated out by hand.
    z = np.linspace(-9, 9, 20_001)
    inflated = np.trapezoid(stats.poisson.pmf(200, np.exp(level + z)) * normal(z), z) / 2
    product = np.trapezoid(normal(-1, 0, np.hypot(z, 0.05)) * normal(z), z)
    either = normal(0, [2, -1], np.hypot(1, 0.01)).sum()
    latent = Marginals(jnp.array([[level, 0], [0, 0], [2, -1]]), jnp.ones((3, 2)))
    found = jax.jit(lambda latent: Ridges()(latent).log_prob([[200, 0], [1, 1], [0, 2]]))(latent)
    np.testing.assert_allclose(found, np.log([inflated, product, either]), atol=1e-5)


@pytest.mark.parametrize("size", [3, 5])
def test_a_sharp_density_of_more_latents_matches_the_gaussian_closed_form(size):
    weights = np.random.default_rng(0).normal(size=(2, size))

    class Mixed(lk.AbstractLikelihood):
        num_latents, num_target_columns = size, 2

        def log_density(self, y, f):
            return jax.scipy.stats.norm.logpdf(y, weights @ f, 0.02).sum()

    mean, variance, y = np.linspace(-1, 1, size), np.linspace(0.3, 2, size), np.array([[3.0, -4.0]])
    true = stats.multivariate_normal(
        weights @ mean, weights * variance @ weights.T + 0.02**2 * np.eye(2)
    )
    found = jax.jit(lambda latent: Mixed()(latent).log_prob(y))(
        Marginals(*jax.device_put((mean[None], variance[None])))
    )
    np.testing.assert_allclose(found, true.logpdf(y), atol=1e-5)


def test_rows_whose_density_is_smooth_cost_only_two_grids():
    seen = []

    class Counted(lk.AbstractLikelihood):
        num_latents = 5

        def log_density(self, y, f):
            # With no argument to map over, this runs once for each whole grid.
            jax.debug.callback(lambda: seen.append(1))
            return 0.01 * y * jnp.sum(f)

    found = Counted()(Marginals(jnp.zeros((1, 5)), jnp.ones((1, 5)))).log_prob([1.0])
    jax.effects_barrier()
    assert len(seen) == 2
    np.testing.assert_allclose(found, 5 * 0.01**2 / 2)
