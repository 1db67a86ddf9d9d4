"""scikit-learn's own checks, with none left out."""

import jax
import jaxtyping
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from dualgp.estimators import GPClassifier, GPRegressor

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_type_checks():
    """The checks pass the wrong types on purpose."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@parametrize_with_checks([GPRegressor(), GPClassifier()])
def test_scikit_learn_accepts_it(estimator, check):
    with jax.enable_x64(False):
        check(estimator)
