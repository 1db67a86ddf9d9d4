"""Bad input is refused at the call, with its cause."""

import subprocess
import sys

import numpy as np
import pytest
from dense import Dual, Moment, step
from sine_problem import X, Y, Z, build

import dualgp as gp
from dualgp.objectives import collapsed_elbo, dual_elbo, elbo, tight_elbo

DATA, TWO_COLUMNS = gp.Dataset(X, Y), np.c_[X, X]
BERNOULLI = gp.likelihoods.Bernoulli()


def natgrads(model=None, data=DATA, **options):
    return gp.fit_natgrads(model=model or build(), train_data=data, verbose=False, **options)


def negative(bound):
    return lambda q, data: -bound(q, data)


CASES = {
    "2 columns, but inducing_inputs has 1": lambda: natgrads(data=gp.Dataset(TWO_COLUMNS, Y)),
    "y has 2 columns": lambda: elbo(build(), gp.Dataset(X, TWO_COLUMNS)),
    "lengthscale": lambda: build(kernel=gp.kernels.RBF([1.0, 2.0])),
    "active_dims": lambda: build(kernel=gp.kernels.RBF(active_dims=[1])),
    "inducing_inputs must be finite": lambda: build(Z=[0.0, np.nan]),
    "inducing_inputs has no rows": lambda: build(Z=[]),
    "dual_vector must have shape": lambda: Dual(build().model, Z, np.zeros(3)),
    "lower triangular": lambda: Moment(build().model, Z, np.zeros(50), np.ones((50, 50))),
    "prior \\* likelihood": lambda: Dual(build().model.prior, Z),
    "jitter": lambda: build(jitter=-1.0),
    "0 or 1": lambda: natgrads(build(BERNOULLI), gp.Dataset(X, np.sign(Y))),
    "natgrad_lr must be between 0 and 1, but found -0.1": lambda: step(build(), DATA, -0.1),
    "natgrad_lr must be between 0 and 1, but found 1.5": lambda: natgrads(natgrad_lr=1.5),
    "beta_floor": lambda: natgrads(beta_floor=np.nan),
    "dual_elbo needs the sites": lambda: dual_elbo(build(family=Moment), DATA),
    "Use fit_natgrads": lambda: gp.fit(model=build(), train_data=DATA),
    "mini-batch": lambda: gp.fit(
        model=build(), train_data=DATA, objective=negative(collapsed_elbo), batch_size=50
    ),
    "no natural gradient": lambda: natgrads(objective=negative(collapsed_elbo)),
    "minus sign": lambda: natgrads(objective=dual_elbo),
    "minus sign is": lambda: natgrads(objective=lambda q, data: elbo(q, data) + 1),
    "minus sign is probably": lambda: gp.fit(
        model=build(family=Moment), train_data=DATA, objective=elbo
    ),
    "one scalar": lambda: natgrads(objective=lambda q, data: q.marginals(data.X)[0]),
    "Gaussian likelihood only": lambda: tight_elbo(build(BERNOULLI), gp.Dataset(X, Y > 0)),
    "variational family": lambda: natgrads(build().model),
    "dualgp.Dataset": lambda: elbo(build(), (X, Y)),
    "Optax optimiser": lambda: natgrads(optim=0.01),
    "dual_vector is frozen": lambda: natgrads(gp.freeze(build(), lambda q: q.dual_vector)),
    "beta_floor cannot apply": lambda: natgrads(build(family=Moment), beta_floor=1e-8),
    "beta_floor cannot apply here": lambda: natgrads(
        objective=lambda q, data: q.prior_kl() + q.marginals(data.X)[1].sum(), beta_floor=0.1
    ),
    "power must be": lambda: gp.fit_ep(model=build(), train_data=DATA, power=0.0),
    "fit_ep needs the sites": lambda: gp.fit_ep(model=build(family=Moment), train_data=DATA),
    "one latent function": lambda: gp.fit_ep(
        model=build(gp.likelihoods.HeteroscedasticGaussian()), train_data=DATA
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


def test_importing_changes_nothing_and_32_bit_mode_is_explained():
    script = """
import jax, jax._src.xla_bridge, dualgp as gp
assert not jax.config.jax_enable_x64 and not jax._src.xla_bridge.backends_are_initialized()
gp.kernels.RBF()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'jax.config.update("jax_enable_x64", True)' in result.stderr.splitlines()[-1]
