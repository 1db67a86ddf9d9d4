"""The sparse GP written the slow, obvious way, for autodiff to differentiate."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax

import dualgp as gp

Dual = gp.variational_families.DualVariationalGaussian
Moment = gp.variational_families.VariationalGaussian
Whitened = gp.variational_families.WhitenedVariationalGaussian
FAMILIES = [Dual, Moment, Whitened]


def parts(q, latent):
    """One latent function's kernel, mean function and jittered Kzz."""
    prior, Z = q.model.prior, q.inducing_inputs
    kernel = prior.kernels[latent % len(prior.kernels)]
    mean = prior.mean_functions[latent % len(prior.mean_functions)]
    Kzz = kernel.gram(Z).as_matrix() + prior.jitter * kernel.diagonal(Z).mean() * jnp.eye(len(Z))
    return kernel, lambda X: mean(X)[:, 0], Kzz


def stored(q, latent):
    vector, matrix = (getattr(q, name) for name in q.stored_fields)
    return vector[:, latent], matrix if matrix.ndim == 2 else matrix[latent]


def centred_moments(q, latent, sites_at=None):
    """Of u - μ(Z). `sites_at` holds the inducing inputs at which a dual family's sites were set."""
    (kernel, mean, Kzz), Z = parts(q, latent), q.inducing_inputs
    vector, matrix = stored(q, latent)
    if isinstance(q, Moment):
        return vector - mean(Z), matrix @ matrix.T
    if isinstance(q, Whitened):
        L = jnp.linalg.cholesky(Kzz)
        return L @ vector, L @ matrix @ matrix.T @ L.T
    if sites_at is not None:
        nugget = Kzz - kernel.cross_covariance(Z, Z)
        carry = jnp.linalg.solve(Kzz, kernel.cross_covariance(Z, sites_at) + nugget)
        vector, matrix = carry @ vector, carry @ matrix @ carry.T
    S = jnp.linalg.solve(jnp.eye(len(Z)) + Kzz @ matrix, Kzz)
    return S @ vector, S


def bound(q, data, tight=False, sites_at=None):
    q = paramax.unwrap(q)
    likelihood, Z, columns, kl = q.model.likelihood, q.inducing_inputs, [], 0.0
    for latent in range(likelihood.num_latents):
        kernel, mean, Kzz = parts(q, latent)
        m, S = centred_moments(q, latent, sites_at)
        Kzx = kernel.cross_covariance(Z, data.X)
        A = jnp.linalg.solve(Kzz, Kzx)
        residual = kernel.diagonal(data.X) - (A * Kzx).sum(0)
        columns.append([mean(data.X) + m @ A, residual + (A * (S @ A)).sum(0), residual])
        ratio = jnp.linalg.solve(Kzz, S)
        kl += jnp.trace(ratio) + m @ jnp.linalg.solve(Kzz, m) - len(Z)
        kl -= jnp.linalg.slogdet(ratio)[1]
    mean, variance, residual = jnp.array(columns).transpose(1, 2, 0)
    mean = mean if data.offset is None else mean + data.offset
    terms = likelihood.expected_log_likelihood(data.y, mean, variance)
    if tight:
        share = residual / likelihood.obs_stddev**2
        terms += (share - jnp.log1p(share)).sum(-1) / 2
    weights = 1.0 if data.weights is None else data.weights
    return data.n_total / data.n * jnp.sum(weights * terms) - kl / 2


def log_normal(residual, covariance):
    lower = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(lower, residual)
    return (
        -(whitened @ whitened + len(lower) * np.log(2 * np.pi)) / 2 - np.log(np.diag(lower)).sum()
    )


def step(q, data, rate, objective=None, **options):
    variational, hyper = gp.natural_gradients.partition_variational(q)
    moved, result = gp.natural_gradients.natural_gradient_step(
        variational, hyper, data, objective, rate, **options
    )
    return eqx.combine(moved, hyper), result


def steps(q, data, rate, count, **options):
    for _ in range(count):
        q, _ = step(q, data, rate, **options)
    return q


def gap(a, b):
    """The largest difference between the arrays of two trees."""
    pairs = zip(*(jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (a, b)), strict=True)
    return max(np.abs(np.subtract(x, y)).max() for x, y in pairs)


def fixed(q):
    """`q` with only `q(u)` left to train."""
    return gp.freeze(q, lambda q: (q.model, q.inducing_inputs))
