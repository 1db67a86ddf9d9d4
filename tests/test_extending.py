"""What a user's own parts may and may not do, and the built-in parts as guests in their process."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paramax import NonTrainable

import dualgp as gp
from dualgp import kernels as gk
from dualgp import likelihoods as lk
from dualgp import mean_functions, parameters
from dualgp.distributions import Marginals
from dualgp.parameters import Learnable, PositiveReal, learnable, trainable_mask

X = np.random.default_rng(0).normal(size=(6, 3))


def concrete(package, base):
    kinds = [getattr(package, name) for name in dir(package) if not name.startswith("Abstract")]
    return [(kind, base) for kind in kinds if isinstance(kind, type) and issubclass(kind, base)]


def test_every_built_in_part_refuses_a_subclass_and_names_the_base_to_use():
    kinds = concrete(gk, gk.AbstractKernel) + concrete(lk, lk.AbstractLikelihood)
    kinds += concrete(mean_functions, mean_functions.AbstractMeanFunction)
    kinds += concrete(parameters, parameters.AbstractParameter)
    assert len(kinds) >= 31
    for kind, base in kinds:
        with pytest.raises(TypeError, match=f"is final.*Subclass {base.__name__} instead"):
            type(kind)("Mine", (kind,), {})
    for kind in (gp.gps.Prior, gp.gps.JointModel):
        with pytest.raises(TypeError, match=r"is final.*Hold one in a field"):
            type(kind)("Mine", (kind,), {})


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (gk.AbstractKernel, "gram cross_covariance diagonal check_columns sample_features"),
        (mean_functions.AbstractMeanFunction, "__call__"),
        (lk.AbstractLikelihood, "log_tilted is_gaussian"),
    ],
)
def test_an_override_that_would_be_half_used_is_refused_even_from_a_mixin(base, names):
    for name in names.split():
        body = {name: lambda self: None}
        for bases, own in (((base,), body), ((type("Mixin", (), body), base), {})):
            with pytest.raises(TypeError, match=f"cannot override {base.__name__}.{name}"):
                type(base)("Mine", bases, own)


class Cauchy(gk.AbstractKernel):
    width: Learnable = learnable(PositiveReal, "width")

    def __call__(self, x1, x2):
        return 1 / (1 + jnp.sum(((x1 - x2) / self.width) ** 2))


class SquaredCauchy(Cauchy):
    def __call__(self, x1, x2):
        return super().__call__(x1, x2) ** 2


class Holder(gk.AbstractKernel):
    inner: gk.AbstractKernel

    def __call__(self, x1, x2):
        return self.inner(x1, x2)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        # The rows below differ by 1, 2 and 4.
        (Cauchy(2.0), 1 / (1 + 21 / 4)),
        (Cauchy(2.0, active_dims=slice(1, None)), 1 / (1 + 20 / 4)),
        (SquaredCauchy(2.0, active_dims=slice(1, None)), 1 / (1 + 20 / 4) ** 2),
        (Holder(Cauchy(2.0, active_dims=[0]), active_dims=[2, 0]), 1 / (1 + 16 / 4)),
    ],
)
def test_a_users_kernel_called_directly_agrees_with_its_matrices(kernel, expected):
    rows = [[0, 0, 0], [1, 2, 4]]
    assert_allclose([kernel(*rows), kernel.gram(rows).as_matrix()[0, 1]], expected)


class Mixing(lk.AbstractLikelihood):
    """Quadratic in f, but not separable, as the built-in Gaussian is."""

    num_latents = num_target_columns = 2
    conjugate = log_concave = True
    weights = ((1.0, 0.5), (0.2, 1.0))

    def log_density(self, y, f):
        return -0.5 * jnp.sum((y - jnp.array(self.weights) @ f) ** 2) / 0.3**2

    def expected_log_likelihood(self, y, mean, variance):
        weights = jnp.array(self.weights)
        return -0.5 * jnp.sum((y - mean @ weights.T) ** 2 + variance @ weights.T**2, 1) / 0.3**2


def test_a_quadratic_likelihood_that_mixes_latents_reaches_the_dense_mean():
    x, y = np.arange(6.0), X[:, :2]
    model = gp.gps.Prior(gk.RBF(0.5), jitter=0.0) * Mixing()
    q = gp.variational_families.DualVariationalGaussian(model, x)
    q = gp.freeze(q, lambda q: (q.model, q.inducing_inputs))
    q, _ = gp.fit_lbfgs(model=q, train_data=gp.Dataset(x, y), verbose=False)
    K, W = np.exp(-2 * np.subtract.outer(x, x) ** 2), np.array(Mixing.weights)
    covariance = np.kron(K, W @ W.T) + 0.3**2 * np.eye(12)
    dense = np.kron(K, W.T) @ np.linalg.solve(covariance, y.ravel())
    assert_allclose(q.marginals(x)[0].ravel(), dense, atol=1e-6)


def test_a_part_that_is_frozen_whole_is_the_part_with_its_arrays_frozen():
    kernel, mean, noise = gk.RBF(), mean_functions.Constant(), lk.Gaussian()
    prior, freeze, Prior = gp.gps.Prior(kernel, mean), paramax.non_trainable, gp.gps.Prior
    network = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    for build in (
        lambda frozen: prior * frozen(noise),
        lambda frozen: frozen(noise) * prior,
        lambda frozen: frozen(prior) * noise,
        lambda frozen: Prior(frozen(kernel), frozen(mean)),
        lambda frozen: Prior([kernel, frozen(kernel)], frozen([mean, mean])),
        lambda frozen: frozen(kernel) * kernel + frozen(kernel),
        lambda frozen: gk.Sum([frozen(kernel), gk.Deep(frozen(kernel), frozen(network))]),
    ):
        assert eqx.tree_equal(build(NonTrainable), build(freeze))
        assert not all(jax.tree.leaves(trainable_mask(build(NonTrainable))))


def test_inducing_inputs_can_be_chosen_from_wrapped_inputs_and_kernels():
    wrapped = NonTrainable(jnp.asarray(X))
    assert_array_equal(gp.inducing.kmeans(wrapped, 3), gp.inducing.kmeans(X, 3))
    found = gp.inducing.greedy_variance(wrapped, 1, NonTrainable(gk.Linear()))
    assert_array_equal(found[0], X[np.argmax(np.sum(X**2, axis=1))])


def test_a_float32_network_is_promoted_and_keeps_its_values():
    network = eqx.nn.MLP(3, 2, 4, 1, dtype=jnp.float32, key=jax.random.key(0))
    old, new = (eqx.filter(n, eqx.is_array) for n in (network, gk.Deep(gk.RBF(), network).network))
    for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        assert_array_equal(after, np.float64(before), strict=True)


def test_thousands_of_classes_hold_no_more_than_their_cutpoints():
    for likelihood, size in ((lk.Softmax(30_000), 2), (lk.Ordinal(30_000), 30_001)):
        model = gp.gps.Prior(gk.RBF()) * likelihood
        assert sum(leaf.size for leaf in jax.tree.leaves(model)) == size


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), np.errstate(all="raise"):
        yield


@pytest.mark.parametrize("columns", [3, 20])
def test_kernels_and_means_trace_under_strict_settings(strict, columns):
    each, A = np.full(columns, 900.0), jnp.ones((4, columns))
    kinds = [gk.RBF, gk.Matern12, gk.Matern32, gk.Matern52, gk.RationalQuadratic, gk.Linear]
    kernel = gk.Periodic(each, period=each) * gk.Polynomial(variance=each) + 1.0
    kernel += sum(kind(each) for kind in kinds)
    prior = gp.gps.Prior(kernel + gk.White(), mean_functions.Linear(each))

    def total(kernel, prior, A, B):
        features = kernel.sample_features(jax.random.key(0), 4, columns)(A)
        values = prior.jittered_gram(A), prior.cross(A, B), prior.mean(A), features
        return sum(map(jnp.sum, values))

    jax.eval_shape(jax.grad(total, (0, 1, 2)), kernel, prior, A, A[:2])


def test_inducing_inputs_are_chosen_under_strict_settings(strict):
    rows = np.linspace(0, 60, 40)  # Far enough apart for products of covariances to underflow.
    assert len(gp.inducing.greedy_variance(rows, 8, gk.RBF())) == 8
    assert len(gp.inducing.kmeans(np.append(1e-200, rows), 8)) == 8


def test_likelihoods_trace_under_strict_settings(strict):
    likelihoods = [lk.Gaussian(900.0, 2), lk.Ordinal(3), lk.Softmax(3), lk.Bernoulli("logit", 0.1)]
    likelihoods += [lk.HeteroscedasticGaussian(), lk.StudentT(), lk.Gamma(), lk.Beta()]
    likelihoods += [lk.Poisson(), lk.NegativeBinomial(), lk.Binomial("probit")]

    def total(likelihood, mean, y):
        predictive = likelihood(Marginals(mean, mean))
        return jnp.sum(likelihood.expected_log_likelihood(y, mean, mean) + predictive.log_prob(y))

    for likelihood in likelihoods:
        mean, y = np.ones((5, likelihood.num_latents)), np.ones((5, likelihood.num_target_columns))
        jax.eval_shape(jax.grad(total, (0, 1)), likelihood, mean, y)
