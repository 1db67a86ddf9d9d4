"""Columns that are not plain numbers: places on a sphere, and levels."""

import numpy as np
import optax
import paramax
import pytest

import dualgp as gp
from dualgp import kernels
from dualgp.variational_families import DualVariationalGaussian

RNG = np.random.default_rng(0)
PLACES = np.c_[RNG.uniform(-180, 180, 300), np.degrees(np.arcsin(RNG.uniform(-1, 1, 300)))]


def field(places):
    east, north = np.radians(places.T)
    return np.cos(north) * np.sin(east + 1) + np.sin(north) ** 2


def test_the_distance_is_the_chord_of_the_haversine_formula():
    places = np.r_[PLACES[:9], [[179.9, 10], [-179.9, 10], [0, 90], [77, 90], [540, -89.99]]]
    east, north = np.radians(places.T)[:, :, None]
    half = np.sin((north - north.T) / 2) ** 2
    half += np.cos(north) * np.cos(north.T) * np.sin((east - east.T) / 2) ** 2
    kernel = kernels.OnSphere(kernels.Matern12(900.0), active_dims=[2, 1])
    found = kernel.gram(np.c_[east, places[:, ::-1]]).as_matrix()
    np.testing.assert_allclose(found, np.exp(-2 * 6371 * half**0.5 / 900), atol=1e-12)


@pytest.mark.optimised
def test_a_fit_does_not_depend_on_where_the_date_line_is():
    y, model = field(PLACES) + 0.05 * RNG.normal(size=300), kernels.OnSphere(kernels.Matern52())
    model, test = gp.gps.Prior(model) * gp.likelihoods.Gaussian(), np.array([[180, 0], [9, 90.0]])
    means = []
    for turned in (PLACES, np.c_[PLACES[:, 0] % 360, PLACES[:, 1]]):
        q, _ = gp.fit_exact(model=model, train_data=gp.Dataset(turned, y), verbose=False)
        means.append(q.marginals(test)[0])
    assert paramax.unwrap(q.prior.kernel.base.lengthscale).shape == ()
    np.testing.assert_allclose(*means, atol=1e-3)
    np.testing.assert_allclose(means[0], field(test), atol=0.06)


def test_swapped_or_extra_columns_are_named():
    model = gp.gps.Prior(kernels.OnSphere(kernels.RBF())) * gp.likelihoods.Gaussian()
    with pytest.raises(ValueError, match="longitude first"):
        gp.initialise(model, gp.Dataset(PLACES[:, ::-1], field(PLACES)))
    with pytest.raises(ValueError, match="given 3 column"):
        model.check_columns(3)


X = np.c_[RNG.uniform(0, 5, 90), RNG.choice([0.0, 1.0, 2.5, 7.0], 90)]
DATA = gp.Dataset(X, np.sin(X[:, 0]) + X[:, 1] % 2)
# The RBF reads the levels too, so they have a gradient.
KERNEL = kernels.RBF(2.0, 1.0) * kernels.Categorical(1.0, 1.0, active_dims=[1])
MODEL = gp.gps.Prior(KERNEL) * gp.likelihoods.Gaussian(0.3)


def test_kmeans_keeps_to_the_levels_that_a_kernel_reads():
    Z = gp.inducing.kmeans(X, 8, kernel=KERNEL)
    assert set(Z[:, 1]) <= set(X[:, 1]) and len(np.unique(Z, axis=0)) == 8


def test_training_puts_inducing_inputs_on_levels_and_keeps_them_there():
    start = np.c_[np.linspace(0, 5, 5), [0.2, 1.0, 2.1, 6.5, 2.5]]
    options = {"train_data": DATA, "num_iters": 20, "keep_given": True, "verbose": False}
    q, optim = DualVariationalGaussian(MODEL, start), optax.adamw(0.05, weight_decay=0.1)
    Z = paramax.unwrap(gp.fit_natgrads(model=q, optim=optim, **options)[0].inducing_inputs)
    assert Z[:, 1].tolist() == [0, 1, 2.5, 7, 2.5] and not np.allclose(Z[:, 0], start[:, 0])
    with pytest.raises(ValueError, match=r"levels in the columns \[1\]"):
        gp.fit_natgrads(model=gp.freeze(q, lambda q: q.inducing_inputs), **options)
