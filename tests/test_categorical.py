"""The kernel on levels, against one-hot columns and its own formula."""

import equinox as eqx
import jax
import numpy as np
import paramax
import pytest

import dualgp as gp
from dualgp.kernels import RBF, Categorical

RNG = np.random.default_rng(0)
X, SCALES = RNG.integers(3, size=(12, 10)).astype(float), RNG.uniform(2, 4, 10)
LOADINGS = RNG.normal(size=(3, 2))


def test_it_is_an_rbf_on_one_hot_columns_and_so_is_its_gradient():
    one_hot = np.eye(3)[X.astype(int)].reshape(12, 30)

    def ours(scales):
        return Categorical(scales, 2.0).cross_covariance(X, X[:5])

    def theirs(scales):
        return RBF(scales.repeat(3), 2.0).cross_covariance(one_hot, one_hot[:5])

    np.testing.assert_allclose(ours(SCALES), theirs(SCALES), rtol=1e-12)
    np.testing.assert_allclose(*(jax.jacrev(f)(SCALES) for f in (ours, theirs)), atol=1e-12)


def test_loadings_add_a_covariance_and_a_new_level_has_none():
    kernel, levels = Categorical(1.0, 0.5, LOADINGS), np.array([2.0, 0, 1, 7, -1, 0.5])
    W = np.vstack([LOADINGS[[2, 0, 1]], np.zeros((3, 2))])
    expected = 0.5 * np.where(np.eye(6), 1, np.exp(-1)) + W @ W.T
    np.testing.assert_allclose(kernel.gram(levels).as_matrix(), expected, rtol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(levels), expected.diagonal(), rtol=1e-12)
    with pytest.raises(ValueError, match="for one column"):
        kernel.gram(X)


@pytest.mark.parametrize(("width", "loadings"), [(10, None), (1, LOADINGS)])
def test_random_features_have_its_covariance(width, loadings):
    kernel, rows = Categorical(SCALES[:width] / 2, 2.0, loadings), X[:, :width]
    features, gram = (
        kernel.sample_features(jax.random.key(0), 40_000, width)(rows),
        kernel.gram(rows),
    )
    # Five standard errors, for a product whose variance is at most twice the diagonal's square.
    bound = 5 * 2**0.5 * kernel.diagonal(rows).max() / 200
    np.testing.assert_allclose(features @ features.T, gram.as_matrix(), atol=bound)


def test_it_learns_which_levels_move_together(tmp_path):
    x, level = RNG.uniform(-3, 3, 90), np.arange(90) % 3
    y = np.array([1.0, -1.0, 0.8])[level] * np.sin(2 * x) + 0.1 * RNG.normal(size=90)
    between = Categorical(loadings=np.full((3, 1), 0.3), active_dims=[1])
    model = gp.gps.Prior(RBF(active_dims=[0]) * between) * gp.likelihoods.Gaussian()
    q, _ = gp.fit_exact(model=model, train_data=gp.Dataset(np.c_[x, level], y), verbose=False)
    gram = (
        paramax.unwrap(q.prior.kernel.kernels[1]).gram(np.c_[np.zeros(3), np.arange(3)]).as_matrix()
    )
    np.testing.assert_allclose(gram[0] / gram[0, 0], [1.0, -1.0, 0.8], atol=0.15)
    gp.save(tmp_path / "q", q)
    assert eqx.tree_equal(gp.load(tmp_path / "q"), q)
