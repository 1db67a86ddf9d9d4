"""The guard's two rules, for one inducing value under a unit prior, in closed form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from sine_problem import build

import dualgp as gp
from dualgp._sparse.sites import Sites
from dualgp.natural_gradients.guard import Trial, guarded_step, is_gentle


def site(shift, precision):
    return Sites(jnp.full((1, 1), shift), jnp.full((1, 1, 1), precision))


def at_the_prior(q, bound):
    posterior = site(0.0, 0.0).posterior()
    return q.sparse_model().factorise(), Trial(site(0.0, 0.0), posterior, bound(posterior))


@pytest.mark.parametrize("share", [0.99, 1.01])
def test_a_step_is_gentle_until_the_inflated_curvature_cancels_its_gain(share):
    """At a rate of 0.2 a slope of 4 moves the mean by at most 1, which gains 4 - e (β + 1) / 2."""

    @eqx.filter_jit
    def judge(q, beta):
        return is_gentle(*at_the_prior(q, lambda p: -p.kl()), site(4.0, beta), jnp.array(0.2))

    q = build(gp.likelihoods.Poisson(), Z=[0.0])
    assert judge(q, np.array(share * 8 / np.e - 1)) == (share < 1)


def test_a_floored_step_is_judged_by_the_bound_that_it_ascends():
    """The full step is that bound's maximum, although the unfloored one falls by 25 nats."""

    @eqx.filter_jit
    def rate_taken(q):
        target, lift = site(0.5, 1.0), jnp.full((1, 1, 1), 100.0)

        def bound(p):
            return target.expected_log(p) - p.kl() + jnp.sum(lift * p.covariance) / 2

        start = at_the_prior(q, bound)
        return guarded_step(*start, target, jnp.ones(()), lambda _, p: (bound(p), None), lift).rate

    assert rate_taken(build(gp.likelihoods.StudentT(), Z=[0.0])) == 1
