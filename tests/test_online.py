import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from fitting_helpers import no_compiles
from scipy.special import ndtr
from sine_problem import FAMILIES, GRID, X, Y, Z, assert_marginals, build, titsias, whitened

import dualgp as gp

TEN = np.split(np.arange(500), 10)
FIRST, SECOND = gp.Dataset(X[::10], Y[::10]), gp.Dataset(X[5::10], Y[5::10])


def stream(q, y, batches):
    for rows in batches:
        q = gp.update(q, gp.Dataset(X[rows], y[rows]))
    return q


@pytest.mark.parametrize(
    "family",
    [
        FAMILIES.DualVariationalGaussian,
        FAMILIES.WhitenedVariationalGaussian,
        FAMILIES.VariationalGaussian,
    ],
)
def test_gaussian_batches_give_the_batch_fit_in_any_order(family):
    q = build(family=family)
    for order in (range(10), range(9, -1, -1), [3, 8, 0, 5, 9, 1, 7, 2, 6, 4]):
        assert_marginals(stream(q, Y, [TEN[i] for i in order]).marginals(GRID), *titsias(GRID))
    assert_marginals(q.marginals(GRID), np.zeros(32), np.eye(32))


def test_rows_count_as_their_weights_whatever_the_total():
    x, y, weights = X[::10], Y[::10], np.arange(50) % 4
    expected = titsias(GRID, x, y, 100.0 * weights)
    data = gp.Dataset(x, y + x, weights=weights, offset=x, n_total=10_000)
    assert_marginals(gp.update(build(), data).marginals(GRID), *expected)


def test_a_file_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("dualgp._inference.online._BLOCK_ROWS", 64)
    np.save(tmp_path / "X.npy", X)
    data = gp.Dataset(np.load(tmp_path / "X.npy", mmap_mode="r"), Y)
    assert_marginals(gp.update(build(), data).marginals(GRID), *titsias(GRID))


def test_bernoulli_streams_predict_as_well_as_the_batch():
    rng = np.random.default_rng(2)
    test = rng.uniform(-3, 3, 1500)
    labels, test_labels = (rng.random(len(x)) < ndtr(2 * np.sin(2 * x)) for x in (X, test))
    q = build(gp.likelihoods.Bernoulli())

    def nlpd(mean, variance):
        return -np.log(ndtr((2 * test_labels - 1) * mean / np.sqrt(1 + variance))).mean()

    # The batch fit, by natural steps with Gauss-Hermite derivatives.
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)
    W, sign, masses = whitened(X), (2 * labels - 1)[:, None], masses / masses.sum()
    mean, variance = np.zeros(500), np.ones(500)
    for _ in range(40):
        margin = sign * (mean[:, None] + np.sqrt(variance)[:, None] * nodes)
        hazard = np.exp(-(margin**2) / 2) / np.sqrt(2 * np.pi) / ndtr(margin)
        alpha, beta = (sign * hazard) @ masses, (hazard * (hazard + margin)) @ masses
        pseudo = mean + alpha / beta
        S = np.linalg.inv(np.eye(50) + (W * beta) @ W.T)
        mean, variance = W.T @ S @ W @ (beta * pseudo), 1 + np.sum(W * (S @ W - W), axis=0)
    mean, covariance = titsias(test, X, pseudo, beta)
    best = nlpd(mean, np.diag(covariance))
    for batches in (TEN, TEN[::-1]):
        assert (
            abs(nlpd(*map(np.asarray, stream(q, labels, batches).marginals(test))) - best) < 0.005
        )


def test_huge_counts_converge_from_the_prior():
    x, exposure = X[::10], np.linspace(1, 2, 50)
    y = np.random.default_rng(3).poisson(1e5 * exposure * np.exp(np.sin(2 * x) / 2))
    q = build(gp.likelihoods.Poisson())
    q = gp.update(q, gp.Dataset(x, y, offset=np.log(exposure)))
    mean, variance = map(np.asarray, q.marginals(x))
    rate = exposure * np.exp(mean + variance / 2)
    # The optimum is the Gaussian fit to its own linearisation.
    assert_marginals((mean, variance), *titsias(x, x, mean + (y - rate) / rate, rate), atol=1e-6)

    with pytest.raises(FloatingPointError, match="not finite"):
        gp.update(q, gp.Dataset(x, y, offset=np.full(50, 1e4)))


def test_student_t_ignores_outliers():
    y = Y + 5.0 * (np.arange(500) % 10 == 0)
    q = stream(build(gp.likelihoods.StudentT(4.0, 0.1)), y, TEN)
    x = np.linspace(-2.9, 2.9, 32)
    assert np.abs(q.marginals(x)[0] - np.sin(2 * x)).max() < 0.1


def test_several_latents_and_missing_outputs():
    y = np.column_stack([Y, np.where(X > 0, np.nan, -Y)])
    mean, variance = stream(build(gp.likelihoods.Gaussian(0.1, 2)), y, TEN).marginals(GRID)
    assert_marginals((mean[:, 0], variance[:, 0]), *titsias(GRID))
    assert_marginals((mean[:, 1], variance[:, 1]), *titsias(GRID, X[X <= 0], -Y[X <= 0]))


def test_softmax_learns_classes_that_arrive_in_blocks():
    q = stream(build(gp.likelihoods.Softmax(3), Z=Z[::5]), np.digitize(X, [-1, 1]), TEN)
    assert np.argmax(q.marginals([-2.0, 0.0, 2.0])[0], axis=1).tolist() == [0, 1, 2]


def test_carrying_to_a_superset_loses_nothing():
    kernel = gp.kernels.Matern32() + gp.kernels.White(0.3)
    old = np.append(Z[::5], Z[5])
    q = gp.update(gp.freeze(build(kernel=kernel, Z=old), lambda q: q.inducing_inputs), FIRST)
    nothing = gp.Dataset([0.0], [0.0], weights=[1e-300])
    moved = gp.update(q, nothing, inducing_inputs=np.concatenate([[0.3, 4.0, Z[0]], old[::-1]]))
    np.testing.assert_allclose(moved.marginals(GRID), q.marginals(GRID), rtol=0, atol=1e-10)
    assert moved.dual_matrix.raw.shape == (14, 14)
    assert jax.tree.structure(moved) == jax.tree.structure(q)


def test_carrying_to_other_inputs_is_the_projection():
    new = np.linspace(-3.2, 3.3, 40)
    q = gp.update(gp.update(build(), FIRST), SECOND, inducing_inputs=new)
    np.testing.assert_array_equal(paramax.unwrap(q.inducing_inputs)[:, 0], new)
    inside = GRID[4:-4]
    assert_marginals(q.marginals(inside), *titsias(inside, X[::5], Y[::5], Z=new), atol=1e-4)


def test_fantasies_under_jit_and_vmap():
    q, outcomes = gp.update(build(), FIRST), np.array([-1.0, 0.0, 2.0])

    def fantasise(y):
        return gp.update(q, gp.Dataset([3.5], y[None], n_total=9)).marginals(GRID)

    means, variances = jax.jit(jax.vmap(fantasise))(outcomes)
    for y, *found in zip(outcomes, np.asarray(means), np.asarray(variances), strict=True):
        assert_marginals(found, *titsias(GRID, np.append(X[::10], 3.5), np.append(Y[::10], y)))


def test_gradient_through_a_converged_update():
    q = build(gp.likelihoods.Poisson(), Z=Z[::8])

    def forecast(x):
        mean, variance = gp.update(q, gp.Dataset(x, [4, 0])).marginals([0.5])
        return jnp.sum(mean + variance)

    x, step = np.array([0.2, 0.9]), 1e-3
    points = x + step * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(forecast)))(points)
    values = np.asarray(values)
    np.testing.assert_allclose(gradients[0], (values[1::2] - values[2::2]) / (2 * step), rtol=1e-3)


def test_fifty_rounds_compile_a_bounded_number_of_times():
    def play(q, rounds):
        for count in rounds:
            q = gp.update(q, gp.Dataset(X[:count], Y[:count]))
            q = gp.update(q, gp.Dataset(X[count : count + 1], Y[count : count + 1]))
            q.marginals(X[:count])
        return q

    q = play(build(), [2, 33])
    with no_compiles():
        play(q, range(3, 53))


@pytest.mark.parametrize(
    ("data", "inducing_inputs", "error", "message"),
    [
        ((X, Y), None, TypeError, "new_data must be a dualgp.Dataset"),
        (gp.Dataset(np.ones((3, 2)), np.ones(3)), None, ValueError, "new_data.X has 2 columns"),
        (FIRST, np.ones((3, 2)), ValueError, "inducing_inputs has 2 columns"),
        (FIRST, [np.nan], ValueError, "inducing_inputs must be finite"),
        (FIRST, [], ValueError, "inducing_inputs has no rows"),
    ],
)
def test_bad_input(data, inducing_inputs, error, message):
    with pytest.raises(error, match=message):
        gp.update(build(), data, inducing_inputs=inducing_inputs)


def test_constrained_inducing_inputs_must_be_wrapped_again():
    q = build(Z=gp.parameters.SigmoidBounded(Z[:, None], -5, 5))
    with pytest.raises(ValueError, match="Wrap them"):
        gp.update(q, FIRST, inducing_inputs=Z)
