"""scikit-learn's own checks, with none left out."""

import jax
import jaxtyping
from sklearn.utils.estimator_checks import parametrize_with_checks

from dualgp.estimators import GPClassifier, GPRegressor


@parametrize_with_checks([GPRegressor(), GPClassifier()])
def test_scikit_learn_accepts_it(estimator, check):
    jaxtyping.config.update(
        "jaxtyping_disable", True
    )  # Many checks pass the wrong type on purpose.
    try:
        with jax.enable_x64(False):
            check(estimator)
    finally:
        jaxtyping.config.update("jaxtyping_disable", False)
