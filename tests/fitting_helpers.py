"""One small problem for the tests of the training loop, so that they share compiled code."""

import contextlib

import jax
import numpy as np

import dualgp as gp

NUM_ROWS, BATCH = 103, 10
Dual = gp.variational_families.DualVariationalGaussian
Whitened = gp.variational_families.WhitenedVariationalGaussian


def arrays(seed=0, num_rows=NUM_ROWS):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, (num_rows, 1))
    return X, np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=num_rows)


def model(family=Dual, kernel=None, num_inducing=8):
    joint = gp.gps.Prior(kernel or gp.kernels.RBF()) * gp.likelihoods.Gaussian()
    return family(joint, np.linspace(-3, 3, num_inducing))


def natgrads(**changes):
    options = {"model": model(), "train_data": gp.Dataset(*arrays()), "num_iters": 20}
    return gp.fit_natgrads(**options | {"batch_size": BATCH, "verbose": False} | changes)


def assert_same(found, expected, tolerance=0.0):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        assert np.abs(np.subtract(a, b)).max() <= tolerance * max(1.0, np.abs(b).max())


@contextlib.contextmanager
def no_compiles():
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled, compiled
