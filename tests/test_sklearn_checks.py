"""scikit-learn's own checks, with none left out."""

import jax
from sklearn.utils.estimator_checks import parametrize_with_checks

from dualgp.estimators import GPClassifier, GPRegressor


@parametrize_with_checks([GPRegressor(), GPClassifier()])
def test_scikit_learn_accepts_it(estimator, check):
    with jax.enable_x64(False):
        check(estimator)
