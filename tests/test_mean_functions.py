import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import paramax
import pytest
from numpy.testing import assert_allclose

from dualgp.mean_functions import AbstractMeanFunction, Constant, Linear, Zero
from dualgp.parameters import Real, learnable

X = np.arange(6.0).reshape(3, 2)
WEIGHTS = np.array([[1.0, -2.0, 0.5], [3.0, 0.0, 1.0]])


class Wave(AbstractMeanFunction):
    height: object = learnable(Real, "height")

    def at_row(self, x):
        return self.height * jnp.sin(x[0])


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (Zero, np.zeros((3, 1))),
        (lambda: Constant(-2), np.full((3, 1), -2.0)),
        (lambda: Constant([1, 2]), np.tile([1.0, 2.0], (3, 1))),
        (lambda: Linear([1, 3], 4), X @ WEIGHTS[:, :1] + 4),
        (lambda: Linear(WEIGHTS, [1, 2, 3]), X @ WEIGHTS + [1, 2, 3]),
        (lambda: Wave(2), 2 * np.sin(X[:, :1])),
    ],
)
def test_values_have_one_column_per_latent(build, expected):
    mean = build()
    mean.check_columns(2)
    assert_allclose(mean(pd.DataFrame(X.astype(int))), expected, strict=True)


def test_the_default_linear_mean_trains_on_one_column():
    gradient = jax.jit(jax.grad(lambda mean: mean([1, 2, 4]).sum()))(Linear())
    gradient = paramax.unwrap(gradient)
    assert (gradient.weights, gradient.bias) == (7, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(0.0).check_columns(2), r"Linear\(np.zeros\(2\)\)"),
        (lambda: Linear([1, 2, 3])(X), r"shape \(3,\), but the inputs have 2 columns"),
        (lambda: Linear(WEIGHTS, [1, 2])(X), r"bias .* shape \(2,\)"),
        (lambda: Constant([[1, 2]]).check_columns(2), r"gives shape \(1, 2\)"),
        (lambda: Constant(np.nan), "constant must be finite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
