import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import paramax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.spatial.distance import cdist

from dualgp import kernels as gk
from dualgp.parameters import PositiveReal, learnable

SCALES = np.array([0.7, 1.3, 2.0])
PERIODS = np.array([1.1, 0.6, 3.0])
MATERNS = {gk.Matern12: 0.5, gk.Matern32: 1.5, gk.Matern52: 2.5}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


Z, X = normal(5, 3), normal(7, 3, seed=1)


def rbf(A, B, scales=1.0):
    return np.exp(-0.5 * cdist(A / scales, B / scales, "sqeuclidean"))


def matern(order, A, B, scales=1.0):
    """The general form, through the Bessel function."""
    r = np.maximum(np.sqrt(2 * order) * cdist(A / scales, B / scales), 1e-30)
    return 2 ** (1 - order) / special.gamma(order) * r**order * special.kv(order, r)


def periodic(A, B, scales=SCALES, periods=PERIODS):
    return np.exp(-0.5 * np.sum((np.sin(np.pi * (A[:, None] - B) / periods) / scales) ** 2, -1))


class Cauchy(gk.AbstractKernel):
    width: object = learnable(PositiveReal, "width", default=1.0)

    def __call__(self, x1, x2):
        return 1 / (1 + jnp.sum((x1 - x2) ** 2) / self.width)


def deep():
    network = eqx.nn.MLP(3, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    first, last = ((np.asarray(n.weight), np.asarray(n.bias)) for n in network.layers)

    def embed(A):
        return (np.tanh(A @ first[0].T + first[1]) @ last[0].T + last[1])[:, 1:]

    kernel = gk.Deep(gk.RBF(0.2, active_dims=[1]), network)
    return kernel, lambda A, B: rbf(embed(A), embed(B), 0.2)


# Each case builds a kernel and its formula in NumPy.
CASES = {
    "rbf": lambda: (gk.RBF(SCALES, 1.7), lambda A, B: 1.7 * rbf(A, B, SCALES)),
    **{
        cls.__name__: lambda cls=cls, order=order: (
            cls(SCALES, 1.7),
            lambda A, B: 1.7 * matern(order, A, B, SCALES),
        )
        for cls, order in MATERNS.items()
    },
    "rational": lambda: (
        gk.RationalQuadratic(2.0, 1.7, alpha=0.6),
        lambda A, B: 1.7 * (1 + cdist(A, B, "sqeuclidean") / (4 * 1.2)) ** -0.6,
    ),
    "periodic": lambda: (gk.Periodic(SCALES, 1.7, PERIODS), lambda A, B: 1.7 * periodic(A, B)),
    "polynomial": lambda: (gk.Polynomial(3, 0.5, 0.1), lambda A, B: (0.5 + 0.1 * A @ B.T) ** 3),
    "algebra": lambda: (
        0.3 + 2 * gk.RBF(active_dims=slice(1, None)) * gk.Linear([1, 2], active_dims=[2, 0]) + 0.4,
        lambda A, B: 0.7 + 2 * rbf(A[:, 1:], B[:, 1:]) * ((A * [2, 0, 1]) @ B.T),
    ),
    "deep": deep,
}


@eqx.filter_jit
def evaluate(kernel, A, B):
    return kernel.cross_covariance(A, B), kernel.gram(A).as_matrix(), kernel.diagonal(A)


@pytest.mark.parametrize("case", CASES)
def test_values_match_the_formula(case):
    kernel, formula = CASES[case]()
    cross, gram, diagonal = evaluate(kernel, Z, X)
    assert_allclose(cross, formula(Z, X), rtol=1e-12)
    assert_allclose(gram, formula(Z, Z), rtol=1e-12)
    assert_allclose(diagonal, formula(Z, Z).diagonal(), rtol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_random_features_are_unbiased(case):
    kernel, formula = CASES[case]()
    count = 200_001
    features = np.asarray(kernel.sample_features(jax.random.key(0), count, 3)(Z))
    assert features.shape == (5, count)
    # Five standard errors, allowing for columns that come in dependent pairs.
    error = 5 * np.sqrt(2 * count) * (features[:, None] * features).std(axis=-1)
    assert np.all(np.abs(features @ features.T - formula(Z, Z)) <= error)
    assert error.max() < 0.1 * formula(Z, Z).max()


def test_random_features_can_be_mapped_over_keys_and_differentiated():
    kernel, _ = deep()
    keys = jax.random.split(jax.random.key(0), 2)
    stacked = jax.vmap(lambda key: kernel.sample_features(key, 4, 3))(keys)
    values = jax.jit(jax.vmap(lambda features, A: features(A), (0, None)))
    direction = normal(5, 3, seed=2)
    value, slope = jax.jvp(lambda A: values(stacked, A), (Z,), (direction,))
    ahead, behind = (np.asarray(values(stacked, Z + h * direction)) for h in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-7)
    assert not np.allclose(*np.asarray(value))


@pytest.mark.parametrize("cls", [gk.White, Cauchy])
def test_a_kernel_that_cannot_be_sampled_says_so(cls):
    with pytest.raises(NotImplementedError, match=f"{cls.__name__} cannot be sampled"):
        (gk.RBF() + cls()).sample_features(jax.random.key(0), 4, 3)


def plain_distance(A, B, scales):
    return jnp.sqrt(jnp.sum(((A[:, None] - B) / scales) ** 2, -1))


PLAIN = {
    gk.RBF: lambda r: jnp.exp(-(r**2) / 2),
    gk.Matern12: lambda r: jnp.exp(-r),
    gk.Matern52: lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * jnp.exp(-(5**0.5) * r),
}


@pytest.mark.parametrize(
    ("cls", "columns"), [(gk.RBF, 1), (gk.RBF, 20), (gk.Matern12, 2), (gk.Matern52, 2)]
)
def test_first_and_second_derivatives_match_plain_autodiff(cls, columns):
    point = (np.linspace(1, 2, columns) * columns**0.5, 1.7, normal(4, columns))
    point += (normal(6, columns, seed=1),)
    direction = jax.tree.map(lambda leaf: np.asarray(normal(*np.shape(leaf), seed=2)), point)
    weights = normal(4, 6, seed=3)

    def ours(scales, variance, A, B):
        return cls(scales, variance).cross_covariance(A, B)

    def plain(scales, variance, A, B):
        return variance * PLAIN[cls](plain_distance(A, B, scales))

    def derivatives(function):
        gradient = jax.grad(lambda point: jnp.sum(weights * function(*point)))
        return jax.jit(lambda *both: jax.jvp(gradient, *both))((point,), (direction,))

    for found, expected in zip(*map(jax.tree.leaves, map(derivatives, (ours, plain))), strict=True):
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_gradients_at_fixed_data_match_differences_on_timestamps():
    A, B = Z + 1.7e9, X + 1.7e9

    def ours(scales, periods, A):
        kernel = gk.RBF(scales) + gk.Periodic(scales, period=periods)
        return kernel.cross_covariance(A, B).sum()

    def formula(scales, periods, A):
        return np.sum(rbf(A, B - 1.7e9, scales) + periodic(A, B - 1.7e9, scales, periods))

    gradient = jax.jit(jax.grad(ours, (0, 1, 2)))(SCALES, PERIODS, A)
    point = [SCALES, PERIODS, A - 1.7e9]
    for i, found in enumerate(map(np.asarray, gradient)):
        step = 1e-6 * normal(*found.shape, seed=4)
        ahead, behind = ([*point[:i], point[i] + h, *point[i + 1 :]] for h in (step, -step))
        assert_allclose(2 * np.sum(found * step), formula(*ahead) - formula(*behind), rtol=1e-6)


@pytest.mark.parametrize("columns", [1, 8, 20])
def test_offsets_repeats_and_extreme_lengthscales_lose_nothing(columns):
    rows = normal(10, columns) + 1.7e9
    A, B = np.vstack([rows, rows]), np.vstack([rows, normal(5, columns, seed=1) + 1.7e9])
    for scale in (1e-3, 1.0, 100.0):
        cross, gram, diagonal = map(np.asarray, evaluate(gk.Matern12(scale, 1.7), A, B))
        assert_allclose(cross, 1.7 * matern(0.5, A - 1.7e9, B - 1.7e9, scale), atol=1e-11)
        assert_array_equal(gram.diagonal(), diagonal)
        assert_array_equal(gram.diagonal(10), diagonal[:10])
        assert_array_equal(gram, gram.T)
        assert np.linalg.eigvalsh(gram).min() > -1e-12


def test_one_huge_column_among_many_does_not_swamp_the_others():
    A, B = normal(20, 20), normal(15, 20, seed=1)
    A[::2, 3] += 1e9
    B[::3, 3] += 1e9
    cross, _, _ = evaluate(gk.Matern12(4.0, 1.7), A, B)
    assert_allclose(cross, 1.7 * matern(0.5, A, B, 4.0), atol=1e-12)


def test_periodic_is_positive_definite_and_repeats_over_a_billion_periods():
    A = np.round(normal(40, 3) * 64) / 64
    later = A + np.arange(40)[:, None] * 2.0**26
    cross, gram, _ = evaluate(gk.Periodic(SCALES, period=64.0), later, A)
    assert_allclose(cross, periodic(A, A, SCALES, 64.0), rtol=1e-12)
    assert np.linalg.eigvalsh(gram).min() > -1e-12


@pytest.mark.parametrize(("cls", "curvature"), [(gk.Matern32, -3), (gk.Matern52, -5 / 3)])
def test_matern_curvature_on_coincident_points(cls, curvature):
    kernel, gaps = cls(), np.array([0, 1e-300, 1e-160, 1e-16, 1e-12, 1e-9])
    hessian = jax.jit(jax.vmap(jax.hessian(lambda x: kernel(x, np.zeros(2)))))
    found = hessian(gaps[:, None] * [1.0, -0.5])
    assert_allclose(found, np.broadcast_to(curvature * np.eye(2), (6, 2, 2)), atol=1e-7)


def test_matern12_gradients_stay_bounded_on_nearly_coincident_points():
    def last_pair(scales, A, B):
        return gk.Matern12(scales).cross_covariance(A, B)[-1, -1]

    gradient = jax.jit(jax.grad(last_pair, (0, 1, 2)))
    for gap in (0, 2e-16, 1e-14, 1e-12, 1e-9, 1e-6):
        by_scale, by_A, by_B = gradient(SCALES, Z, Z + gap)
        assert np.abs(by_scale).max() < 1e-5
        assert max(np.abs(by_A).max(), np.abs(by_B).max()) <= 1 / SCALES.min()


def test_white_noise_is_only_on_the_diagonal_of_sums_and_products():
    cross, gram, diagonal = evaluate((gk.RBF() + gk.White(0.3)) * gk.Linear(), Z, Z)
    assert_allclose(cross, rbf(Z, Z) * (Z @ Z.T))
    assert_allclose(gram, (rbf(Z, Z) + 0.3 * np.eye(5)) * (Z @ Z.T))
    assert_allclose(diagonal, 1.3 * np.sum(Z**2, axis=1))


def test_a_users_kernel_needs_one_method_and_can_call_a_built_in_one():
    class Doubled(gk.AbstractKernel):
        inner: gk.AbstractKernel

        def __init__(self):
            self.inner = gk.RBF(active_dims=[1])

        def __call__(self, x1, x2):
            return 2 * self.inner(x1, x2)

    def formula(A, B):
        return 1 / (1 + cdist(A[:, :2], B[:, :2]) ** 2 / 3) + 2 * rbf(A[:, [1]], B[:, [1]])

    cross, gram, diagonal = evaluate(Cauchy(3.0, active_dims=slice(2)) + Doubled(), Z, X)
    assert_allclose(cross, formula(Z, X))
    assert_allclose(gram, formula(Z, Z))
    assert_allclose(diagonal, 3.0)


def test_loose_input_and_unwrapped_kernels_give_the_same_values():
    kernel, column = gk.RBF(2), np.array([[0.0], [1.0], [3.0]])
    expected = rbf(column, column, 2.0)
    for loose in ([0, 1, 3], np.float32(column), pd.DataFrame({"x": [0, 1, 3]})):
        assert_allclose(kernel.gram(loose).as_matrix(), expected)
    assert_allclose(paramax.unwrap(kernel).gram(column).as_matrix(), expected)
    assert_allclose(kernel(0, [3]), expected[0, 2])
    assert kernel.cross_covariance(np.empty((0, 20)), np.ones((2, 20))).shape == (0, 2)


def test_new_values_cause_no_new_trace():
    traces = []

    class Counted(gk.AbstractKernel):
        width: object = learnable(PositiveReal, "width")

        def __call__(self, x1, x2):
            traces.append(1)
            return self.width * x1 @ x2

    Counted(1.0).diagonal(Z)
    traces.clear()
    assert_allclose(Counted(2.0).diagonal(Z + 1), 2 * np.sum((Z + 1) ** 2, axis=1))
    assert not traces


def test_sums_are_flat_unless_a_part_selects_columns():
    assert len(sum([gk.RBF(), gk.RBF() + gk.White(), gk.Linear()]).kernels) == 4
    selecting = gk.Sum([gk.RBF(), gk.White()], active_dims=[0])
    assert (selecting + gk.Linear()).kernels[0] is selecting


class Unsummed(gk.AbstractKernel):
    def __call__(self, x1, x2):
        return x1 * x2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gk.RBF().cross_covariance(Z, X[:, :1]), "X1 has 3 columns, but X2 has 1"),
        (lambda: gk.RBF([1, 2]).gram(Z), r"lengthscale of RBF has shape \(2,\).*3 columns"),
        (lambda: gk.RBF([1]).diagonal(Z), r"lengthscale of RBF has shape \(1,\)"),
        (lambda: gk.RBF(SCALES, active_dims=[0, 1]).check_columns(3), "reads 2 columns"),
        (lambda: (gk.White() + gk.RBF(active_dims=[3])).check_columns(3), "out of range"),
        (lambda: gk.RBF(active_dims=slice(3, None)).check_columns(3), "out of range"),
        (lambda: gk.RBF(variance=SCALES).check_columns(3), "variance of RBF must be one number"),
        (lambda: gk.RationalQuadratic(alpha=SCALES).check_columns(3), "alpha .* one number"),
        (lambda: gk.Periodic(period=[1, 2]).check_columns(3), "period of Periodic"),
        (lambda: deep()[0].check_columns(4), "network of Deep cannot read a row of 4"),
        (lambda: Unsummed().check_columns(3), "must return a scalar"),
        (lambda: gk.RBF(active_dims=[0, 0]), "distinct columns"),
        (lambda: gk.RBF(active_dims=[True, False]), "list of integers"),
        (lambda: gk.RBF(lengthscale=-1), "lengthscale must be positive"),
        (lambda: -2 * gk.RBF(), "variance must be positive"),
        (lambda: gk.Polynomial(degree=1.5), "degree must be an integer"),
        (lambda: gk.RBF().gram([0, np.nan]), "X must be finite"),
        (lambda: gk.RBF()(Z, Z), "x1 must be one row"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
