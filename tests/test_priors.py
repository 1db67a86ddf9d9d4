import jax
import numpy as np
import pytest
from scipy import stats

from dualgp import priors
from dualgp.parameters import PositiveReal, log_prior

PAIRS = [
    (priors.Normal(-1, 2), stats.norm(-1, 2)),
    (priors.LogNormal(0.5, 0.3), stats.lognorm(0.3, scale=np.exp(0.5))),
    (priors.Gamma(2.5, 3), stats.gamma(2.5, scale=1 / 3)),
    (priors.Gamma(1, 3), stats.expon(scale=1 / 3)),
    (priors.HalfNormal(np.float32(2)), stats.halfnorm(scale=2)),
]


@pytest.mark.parametrize(("prior", "oracle"), PAIRS)
def test_log_prob_matches_scipy_inside_and_outside_the_support(prior, oracle):
    values = np.array([-1.0, 0.0, 1e-8, 0.7, 40.0])
    np.testing.assert_allclose(jax.jit(prior.log_prob)(values), oracle.logpdf(values), rtol=1e-12)


def test_equal_priors_hash_alike_whatever_type_their_numbers_had():
    assert {priors.Normal(0, np.array(1.0)), priors.Normal()} == {priors.Normal(0.0, 1.0)}
    assert priors.Normal() != priors.LogNormal()


def test_a_prior_applies_to_each_entry_of_a_parameter():
    parameter = PositiveReal([0.5, 2.0], prior=priors.LogNormal())
    assert jax.jit(log_prior)(parameter) == pytest.approx(stats.lognorm.logpdf([0.5, 2], 1).sum())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: priors.Normal(0, 0), "scale must be positive"),
        (lambda: priors.LogNormal(np.nan), "loc must be finite"),
        (lambda: priors.Gamma(1, -2), "rate must be positive"),
        (lambda: priors.HalfNormal([1, 2]), "scale must be one number"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_pooled_is_normal_in_the_mean_and_student_t_in_the_deviations():
    gaps = [
        priors.Pooled(0.2, 1.5, 0.4).log_prob(np.exp(logs))
        - stats.norm(0.2, 1.5).logpdf(logs.mean())
        - stats.t(4, logs.mean(), 0.4).logpdf(logs).sum()
        for logs in np.random.default_rng(0).normal(size=(4, 5))
    ]
    assert np.ptp(gaps) < 1e-12
